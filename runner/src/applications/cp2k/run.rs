//! What an input says of its run: its kind, its length and the names of its files.

use std::time::Duration;

use super::frames::Layout;
use super::input::Section;
use crate::applications::Refusal;

/// The files that grow with each step: their print key below `MOTION`, the middle of their name, and their ending.
const OUTPUTS: [(&str, &str, &str); 6] = [
    ("PRINT/TRAJECTORY", "pos", ""),
    ("PRINT/VELOCITIES", "vel", ""),
    ("PRINT/FORCES", "frc", ""),
    ("PRINT/CELL", "", "cell"),
    ("PRINT/STRESS", "", "stress"),
    ("MD/PRINT/ENERGY", "", "ener"),
];

pub struct Run {
    pub input: Section,
    pub project: String,
    /// `MD`, `GEO_OPT` or `CELL_OPT`, which is also its section below `MOTION`.
    pub kind: &'static str,
    pub outputs: Vec<(String, Layout)>,
}

impl Run {
    /// An error says why the run might not resume, and what to change.
    pub fn new(input: Section) -> Result<Self, Refusal> {
        let kind = match input.word("GLOBAL/RUN_TYPE").as_deref().unwrap_or("ENERGY_FORCE") {
            "MD" | "MOLECULAR_DYNAMICS" => "MD",
            "GEO_OPT" | "GEOMETRY_OPTIMIZATION" => "GEO_OPT",
            "CELL_OPT" => "CELL_OPT",
            other => {
                return Err(Refusal(format!(
                    "relume resumes the RUN_TYPEs MD, GEO_OPT and CELL_OPT, and not {other}; to have it begin again \
                     after a failure, give --max-restarts in place of --format"
                )));
            }
        };
        let has = |path: &str, value: &str| input.word(path).as_deref() == Some(value);
        if input.section("MOTION/PRINT/RESTART").is_some_and(Section::is_off) {
            return Err(Refusal(
                "it writes no restart file; change `&RESTART OFF` in &MOTION &PRINT to `&RESTART ON`".into(),
            ));
        } else if input.switch("MOTION/PRINT/RESTART/SPLIT_RESTART_FILE") == Some(true) {
            return Err(Refusal(
                "relume cannot check a split restart file; remove SPLIT_RESTART_FILE".into(),
            ));
        } else if kind == "MD" && has("MOTION/MD/ENSEMBLE", "REFTRAJ") {
            return Err(Refusal(
                "ENSEMBLE REFTRAJ does not go on from a restart file; run it without --format".into(),
            ));
        } else if kind == "CELL_OPT"
            && (has("MOTION/CELL_OPT/TYPE", "MD") || has("MOTION/CELL_OPT/TYPE", "GEO_OPT"))
        {
            return Err(Refusal(
                "relume cannot resume a nested CELL_OPT; give it `TYPE DIRECT_CELL_OPT`".into(),
            ));
        }
        let project = input.section("GLOBAL").and_then(|global| global.value(&["PROJECT", "PROJECT_NAME"]));
        let mut run =
            Self { project: project.unwrap_or("PROJECT").to_owned(), input, kind, outputs: Vec::new() };
        for (key, middle, ending) in OUTPUTS {
            let output = run.output(&format!("MOTION/{key}"), middle, ending)?;
            run.outputs.extend(output);
        }
        Ok(run)
    }

    fn output(&self, key: &str, middle: &str, ending: &str) -> Result<Option<(String, Layout)>, Refusal> {
        let format = self.input.word(&format!("{key}/FORMAT"));
        let (ending, layout) = match format.as_deref().unwrap_or("XMOL") {
            _ if self.input.section(key).is_some_and(Section::is_off) => return Ok(None),
            _ if !ending.is_empty() => (ending, Layout::Rows),
            "XMOL" | "XYZ" => ("xyz", Layout::Xyz),
            "PDB" => ("pdb", Layout::Pdb),
            "DCD" | "DCD_ALIGNED_CELL"
                if self.input.word(&format!("{key}/ADD_LAST")).is_none_or(|it| it == "NO") =>
            {
                ("dcd", Layout::Dcd { stride: self.stride(key).unwrap_or(1) })
            }
            other => {
                return Err(Refusal(format!(
                    "relume cannot tell the steps of the frames in {key} with FORMAT {other}, so some would be written \
                     twice; give it `FORMAT XYZ`, or DCD without ADD_LAST"
                )));
            }
        };
        Ok(Some((self.file_name(key, middle, ending), layout)))
    }

    fn stride(&self, key: &str) -> Option<u64> {
        self.input.number(&format!("{key}/EACH/{}", self.kind)).filter(|&stride| stride > 0)
    }

    /// `=name` is the whole name, `./name` takes the project's place, and `name` is added to it.
    fn file_name(&self, key: &str, middle: &str, ending: &str) -> String {
        let given =
            self.input.section(key).and_then(|section| section.value(&["FILENAME"])).unwrap_or_default();
        if let Some(whole) = given.strip_prefix('=') {
            return whole.to_owned();
        }
        let (folder, name) = given.split_at(given.rfind('/').map_or(0, |slash| slash + 1));
        let project = if folder.is_empty() || name.is_empty() { self.project.as_str() } else { "" };
        let parts: Vec<&str> = [project, name, middle].into_iter().filter(|part| !part.is_empty()).collect();
        format!("{}{}-1.{ending}", folder.trim_start_matches("./"), parts.join("-"))
    }

    pub fn is_md(&self) -> bool {
        self.kind == "MD"
    }

    pub fn restart_file(&self) -> String {
        self.file_name("MOTION/PRINT/RESTART", "", "restart")
    }

    /// The steps from one restart file to the next.
    pub fn save_stride(&self) -> u64 {
        self.stride("MOTION/PRINT/RESTART").unwrap_or(if self.is_md() { 20 } else { 1 })
    }

    pub fn saves_last_step(&self) -> bool {
        self.input.word("MOTION/PRINT/RESTART/ADD_LAST").is_none_or(|word| word != "NO")
    }

    pub fn energy_file(&self) -> Option<&str> {
        let name = self.file_name("MOTION/MD/PRINT/ENERGY", "", "ener");
        self.outputs.iter().map(|(it, _)| it.as_str()).find(|it| self.is_md() && *it == name)
    }

    /// The restart file from which the input itself takes its count of steps.
    pub fn counter_file(&self) -> Option<&str> {
        let switch = |name| self.input.switch(&format!("EXT_RESTART/{name}"));
        let takes_counters = switch("RESTART_COUNTERS").or(switch("RESTART_DEFAULT")).unwrap_or(true);
        let file = self.input.section("EXT_RESTART")?.value(&["RESTART_FILE_NAME", "EXTERNAL_FILE"]);
        if takes_counters { file } else { None }
    }

    pub fn written_first_step(&self) -> u64 {
        self.input.number(&format!("MOTION/{}/STEP_START_VAL", self.kind)).unwrap_or(0)
    }

    /// `STEPS` counts from where MD starts. An optimisation may converge before its `MAX_ITER`.
    pub fn last_step(&self, first_step: u64) -> u64 {
        if !self.is_md() {
            return self.input.number(&format!("MOTION/{}/MAX_ITER", self.kind)).unwrap_or(200);
        }
        let last = first_step.saturating_add(self.input.number("MOTION/MD/STEPS").unwrap_or(3));
        last.min(self.input.number("MOTION/MD/MAX_STEPS").unwrap_or(u64::MAX))
    }

    /// Seconds, or `HH:MM:SS`.
    pub fn time_limit(&self) -> Option<Duration> {
        let text = self.input.section("GLOBAL")?.value(&["WALLTIME", "WALLTI"])?;
        let seconds =
            text.split(':').try_fold(0.0, |sum, part| Some(sum * 60.0 + part.parse::<f64>().ok()?))?;
        Duration::try_from_secs_f64(seconds).ok().filter(|limit| !limit.is_zero())
    }

    /// The name of the saved wavefunction, if the input has one SCF that writes it where it usually goes.
    pub fn wavefunction_file(&self) -> Option<String> {
        let dft = self.input.section("FORCE_EVAL/DFT")?;
        let is_usual = self.input.sections("FORCE_EVAL").count() == 1
            && dft.section("KPOINTS").is_none()
            && dft.word("SCF/PRINT/RESTART/FILENAME").is_none()
            && dft.word("SCF/SCF_GUESS").is_none_or(|guess| guess != "HISTORY_RESTART");
        is_usual.then(|| format!("{}-RESTART.wfn", self.project))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn run(run_type: &str, motion: &str) -> Result<Run, Refusal> {
        let text =
            format!("&GLOBAL;PROJECT p;RUN_TYPE {run_type};WALLTIME 0:01:30;&END;&MOTION;{motion};&END");
        Run::new(Section::parse(text.split(';').map(String::from).collect())?)
    }

    #[test]
    fn names_and_lengths_follow_from_the_input() {
        let print = "&TRAJECTORY;FILENAME =t.xyz;&END;&VELOCITIES;FILENAME ./v;FORMAT dcd;&EACH;MD 5;&END;&END;\
                     &FORCES;FILENAME out/;&END;&CELL;FILENAME c;&END;&STRESS OFF;&END";
        let md = run("md", &format!("&MD;STEPS 100;MAX_STEPS 150;&END;&PRINT;{print};&END")).unwrap();
        let names: Vec<&str> = md.outputs.iter().map(|(name, _)| name.as_str()).collect();
        assert_eq!(names, ["t.xyz", "v-vel-1.dcd", "out/p-frc-1.xyz", "p-c-1.cell", "p-1.ener"]);
        assert_eq!(md.outputs[1].1, Layout::Dcd { stride: 5 });
        assert_eq!([md.last_step(20), md.last_step(80)], [120, 150]);
        assert_eq!(
            (md.restart_file().as_str(), md.time_limit()),
            ("p-1.restart", Some(Duration::from_secs(90)))
        );
    }

    #[test]
    fn a_run_that_might_not_resume_is_refused_with_the_edit() {
        for (run_type, motion, edit) in [
            ("ENERGY", "", "--max-restarts"),
            ("MD", "&PRINT;&RESTART off;&END;&END", "`&RESTART ON`"),
            ("MD", "&PRINT;&TRAJECTORY;FORMAT ATOMIC;&END;&END", "`FORMAT XYZ`"),
            ("CELL_OPT", "&CELL_OPT;TYPE GEO_OPT;&END", "`TYPE DIRECT_CELL_OPT`"),
        ] {
            assert!(run(run_type, motion).err().unwrap().0.contains(edit), "{motion}");
        }
    }
}
