//! Examples as a CSV file, from which the same model can be fitted without the recordings.
//!
//! A row is a window: its `application`, `run`, `view` and `fault` (0 or 1), and a column for each feature. A cell is
//! empty where the signal was missing, or the view has no such feature.

use std::io::Write;
use std::path::Path;

use super::{Example, Examples};
use crate::features::View;
use crate::recording::{RecordingError, table};

fn word(view: View) -> String {
    serde_json::to_value(view).ok().and_then(|word| Some(word.as_str()?.to_owned())).unwrap_or_default()
}

/// Compressed if `path` ends in `.gz`.
pub fn to_bytes(runs: &[Examples], path: &Path) -> std::io::Result<Vec<u8>> {
    let mut names: Vec<_> = View::ALL.iter().flat_map(|view| view.feature_names()).collect();
    names.sort_unstable();
    names.dedup();
    // A spreadsheet would take such a name for a formula.
    let text = |name: &str| {
        if name.starts_with(['=', '+', '-', '@']) { format!("'{name}") } else { name.to_owned() }
    };
    let mut csv = csv::Writer::from_writer(Vec::new());
    csv.write_record(["application", "run", "view", "fault"].iter().chain(&names))?;
    for (run, window) in runs.iter().flat_map(|run| run.windows.iter().map(move |window| (run, window))) {
        let own = window.view.feature_names();
        let value = |name| {
            own.iter().position(|it| it == name).map(|at| window.values[at]).filter(|value| !value.is_nan())
        };
        let head = [
            text(&run.application),
            text(&run.run),
            word(window.view),
            u8::from(window.is_fault).to_string(),
        ];
        csv.write_record(
            head.into_iter()
                .chain(names.iter().map(|name| value(name).map_or_else(String::new, |it| it.to_string()))),
        )?;
    }
    let plain = csv.into_inner().map_err(|error| error.into_error())?;
    if !table::is_gzip(path) {
        return Ok(plain);
    }
    let mut packed = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::best());
    packed.write_all(&plain).and_then(|()| packed.finish())
}

pub fn read(path: &Path) -> Result<Vec<Examples>, RecordingError> {
    let mut runs: Vec<Examples> = Vec::new();
    table::read(path, &["view"], table::Lines::Whole, |row| {
        if row.is_remark() {
            return Ok(());
        }
        let cell = |name| row.text(row.column(name)).ok_or_else(|| row.fault(format!("it has no {name}")));
        let named = cell("view")?;
        let view = View::ALL.into_iter().find(|&view| word(view).eq_ignore_ascii_case(named));
        let view = view.ok_or_else(|| row.fault(format!("this release has no view {named:?}")))?;
        let value = |name: &str| {
            let column = row
                .column(name)
                .ok_or_else(|| row.fault(format!("the header above has no column {name}")))?;
            Ok(row.real(column)?.unwrap_or(f64::NAN))
        };
        let values = view.feature_names().into_iter().map(value).collect::<Result<_, RecordingError>>()?;
        let is_fault = row
            .count(row.column("fault"))?
            .filter(|&it| it < 2)
            .ok_or_else(|| row.fault("its fault is not 0 or 1"))?
            == 1;
        let (application, run) = (cell("application")?, cell("run")?);
        let known =
            runs.iter().rposition(|it| (it.application.as_str(), it.run.as_str()) == (application, run));
        let index = known.unwrap_or(runs.len());
        runs.extend(known.is_none().then(|| Examples {
            application: application.into(),
            run: run.into(),
            windows: Vec::new(),
        }));
        runs[index].windows.push(Example { view, values, is_fault });
        Ok(())
    })?;
    Ok(runs)
}
