//! What LAMMPS notes down in the workspace while it runs, and where in the script that places a checkpoint.
//!
//! Each note is a small file that a `print` command writes. Its time tells which of two runs with the same steps
//! wrote a restart file.

use std::collections::BTreeMap;
use std::fs;
use std::io;
use std::path::Path;
use std::time::SystemTime;

use super::frames::Span;
use super::plan::Plan;
use super::run::{self, Run};
use super::syntax::{self, is_named_by};

pub const FOLDER: &str = "notes";
/// relume's own note of the run and the step from which the last attempt resumed.
const RESUMED: &str = "resumed";
/// Its note that the job began under relume, and not from a checkpoint.
pub const STARTED: &str = "started";

/// Has the step and the simulated time at the start of a run.
pub fn began(run: usize) -> String {
    format!("run-{}-began", run + 1)
}

/// Below a title, has the step and the simulated time after the setup of a run that follows `read_restart`.
pub fn set_up(run: usize) -> String {
    format!("run-{}-set-up", run + 1)
}

/// Has the step at its end.
pub fn ended(run: usize) -> String {
    format!("run-{}-ended", run + 1)
}

/// The two files between which relume's saves alternate.
pub fn save_names(run: &Run) -> [String; 2] {
    ["a", "b"].map(|letter| format!("stage-{}-{letter}.rst", run.stage))
}

/// Where an attempt resumes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Position {
    pub run: usize,
    pub step: u64,
}

/// Notes where the next attempt begins, and forgets the runs that a dead attempt reached beyond it.
pub fn note_position(plan: &Plan, workspace: &Path, position: Option<Position>) -> io::Result<()> {
    let folder = workspace.join(FOLDER);
    let next = position.map_or(0, |position| position.run + 1);
    let later = (next..plan.runs.len()).flat_map(|run| [began(run), ended(run)]);
    for name in later.chain([RESUMED.to_owned()]).filter(|name| folder.join(name).exists()) {
        fs::remove_file(folder.join(name))?;
    }
    let Some(Position { run, step }) = position else { return fs::write(folder.join(STARTED), "\n") };
    let end = folder.join(ended(run));
    if fs::read_to_string(&end).is_ok_and(|text| text.trim() != step.to_string()) {
        fs::remove_file(end)?;
    }
    fs::write(folder.join(RESUMED), format!("{run} {step}\n"))
}

#[derive(Default)]
pub struct Notes(pub BTreeMap<String, (String, SystemTime)>);

impl Notes {
    pub fn read(workspace: &Path) -> io::Result<Self> {
        let mut notes = BTreeMap::new();
        for entry in workspace.join(FOLDER).read_dir()? {
            let entry = entry?;
            // A kill may have left it empty.
            if let Some(text) = fs::read_to_string(entry.path())?.strip_suffix('\n') {
                let name = entry.file_name().to_string_lossy().into_owned();
                notes.insert(name, (text.to_owned(), entry.metadata()?.modified()?));
            }
        }
        Ok(Self(notes))
    }

    pub fn text(&self, name: &str) -> Option<&str> {
        self.0.get(name).map(|(text, _)| text.as_str())
    }

    pub fn number<T: std::str::FromStr>(&self, name: &str, index: usize) -> Option<T> {
        self.text(name)?.split(' ').nth(index)?.parse().ok()
    }

    /// A word of a command, with the values of its captures.
    pub fn resolved(&self, word: &str) -> String {
        syntax::substitute(word, |found| {
            self.text(found.trim_matches(['$', '{', '}'])).unwrap_or(found).to_owned()
        })
    }

    pub fn resumed(&self) -> Option<Position> {
        Some(Position { run: self.number(RESUMED, 0)?, step: self.number(RESUMED, 1)? })
    }

    pub fn first(&self, plan: &Plan, run: usize) -> Option<u64> {
        self.number(&began(run), 0).or(plan.runs[run].first)
    }

    /// The step and the simulated time at the start of a run.
    pub fn start_time(&self, run: usize) -> Option<(u64, f64)> {
        let first = self.number(&began(run), 0)?;
        let after_setup = || {
            let line = self.text(&set_up(run))?.lines().nth(1)?;
            line.strip_prefix(&format!("{first} "))?.parse().ok()
        };
        Some((first, after_setup().or_else(|| self.number(&began(run), 1))?))
    }

    /// The step at which a run was meant to end.
    pub fn goal(&self, plan: &Plan, run: usize) -> Option<u64> {
        let command = run::options(&plan.entries[plan.runs[run].at].command);
        let index = if plan.runs[run].is_minimization { 3 } else { 1 };
        let count: u64 = self.resolved(command.word(index)).parse().ok()?;
        if command.after("upto").is_some() { Some(count) } else { self.first(plan, run)?.checked_add(count) }
    }

    pub fn span(&self, plan: &Plan, run: usize) -> Option<Span> {
        let last = self.number(&ended(run), 0).or_else(|| self.goal(plan, run))?;
        Some(Span { steps: self.first(plan, run)?..=last, is_minimization: plan.runs[run].is_minimization })
    }

    /// The run that wrote a restart file of this name and step at this time.
    pub fn locate(&self, plan: &Plan, name: &str, step: u64, written: SystemTime) -> Option<Position> {
        let could_have = |&index: &usize| {
            let run = &plan.runs[index];
            let mut patterns =
                run.restart_files.iter().map(|path| path.rsplit('/').next().unwrap_or_default());
            let is_own = run.schedule.is_some() && save_names(run).iter().any(|own| own == name);
            (is_own || patterns.any(|pattern| is_named_by(name, pattern)))
                && self
                    .span(plan, index)
                    .is_some_and(|span| *span.steps.start() < step && step <= *span.steps.end())
        };
        let runs: Vec<usize> = (0..plan.runs.len()).filter(could_have).collect();
        let had_begun = |run: &&usize| self.0.get(&began(**run)).is_some_and(|(_, time)| *time < written);
        let run = match runs[..] {
            [only] => only,
            _ => *runs.iter().rfind(had_begun)?,
        };
        Some(Position { run, step })
    }
}
