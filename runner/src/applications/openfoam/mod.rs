//! OpenFOAM: a solver resumes from a time folder, which [`stand_in`] makes it choose.

mod control;
mod stand_in;

use std::path::{Path, PathBuf};

use relume_protocol::job_file::{Defaults, Format, Job, Request, RequestBy};

use super::adapter::{Adapted, Adapter, Application, Invocation, Launch, Refusal};
use super::command_line::{check_launch, environment_after, program_name, signal_target};
use super::{probe, record};
use crate::checkpoint::formats::openfoam::{Contents, contents, rank_prefix, time_folders, time_of};
use control::ControlDict;

pub(super) const APPLICATION: Application = Application { format: Format::OpenFoam, recognise, adapt };

const STOP_SWITCH: &str = "stopAtWriteNowSignal";
/// The solver exits 0 after this signal, so it is one that no scheduler or launcher sends.
const STOP_SIGNAL: i32 = libc::SIGPWR;

fn value_of<'a>(words: &'a [String], flag: &str) -> Option<&'a str> {
    words.get(words.iter().position(|word| word == flag)? + 1).map(String::as_str)
}

/// The case from the job's folder, its settings, and where the solver stands in the command.
fn find(invocation: &Invocation) -> Option<(PathBuf, ControlDict, usize)> {
    let command = &invocation.written.command;
    let case = PathBuf::from(value_of(command, "-case").filter(|&case| case != ".").unwrap_or_default());
    let control = ControlDict::read(&invocation.folder.join(&case)).ok()?;
    let is_solver = |word: &String| {
        let name = program_name(word);
        let is_named_so = name.ends_with("Foam") && !name.ends_with("ToFoam") && !name.contains('.');
        let is_known =
            ["foamRun", "foamMultiRun"].contains(&name) || control.word("application") == Some(name);
        (is_named_so || is_known) && !invocation.folder.join(word).is_dir()
    };
    let at = command.iter().position(is_solver)?;
    Some((case, control, at))
}

fn recognise(invocation: &Invocation) -> bool {
    find(invocation).is_some()
}

fn adapt(invocation: &Invocation) -> Result<Adapted, Refusal> {
    let (written, command) = (invocation.written, &invocation.written.command);
    let Some((place, control, at)) = find(invocation) else {
        if written.checkpoint.as_ref().is_some_and(|checkpoint| checkpoint.path.is_some()) {
            return Ok(None);
        }
        return Err(Refusal(
            "the command is no OpenFOAM solver in a case that has system/controlDict\n  In a script, put \
             `relume run --format auto --` before the solver or its mpirun"
                .into(),
        ));
    };
    check_launch(command, at)?;
    let has = |flag: &str| command.iter().any(|word| program_name(word) == flag);
    if let Some(word) =
        ["-roots", "-hostRoots", "-postProcess", "-dry-run", "foamJob"].into_iter().find(|it| has(it))
    {
        return Err(Refusal(format!(
            "with {word}, relume cannot follow a solver's time folders; leave it out, or run this without --format"
        )));
    }
    let case = invocation.folder.join(&place);
    let case = case.canonicalize().map_err(|cause| Refusal(format!("cannot read {case:?}: {cause}")))?;

    let switch_prefix = format!("{STOP_SWITCH}=");
    let own_signal = (command.iter().find_map(|word| word.strip_prefix(&switch_prefix)))
        .or(control.word(&format!("OptimisationSwitches/{STOP_SWITCH}")))
        .map(|number| number.parse().unwrap_or(-1));
    let takes_switches = || {
        let environment = environment_after(&command[..at], invocation.environment);
        let help = probe::first_output(&[&command[at], "-help-full"], invocation.folder, &environment);
        help.is_some_and(|help| help.contains("-opt-switch"))
    };
    let has_request = written.checkpoint.as_ref().is_some_and(|checkpoint| checkpoint.request.is_some());
    let adds_signal =
        own_signal.is_none() && !has_request && !control.writes_by_simulated_time() && takes_switches();
    Ok(Some(Box::new(Solver {
        is_parallel: has("-parallel"),
        has_own_resume: written.resume.is_some() || written.resume_args.is_some(),
        own_signal: own_signal.filter(|&number| number > 0),
        command: command.clone(),
        adds_signal,
        at,
        place,
        case,
        control,
    })))
}

struct Solver {
    command: Vec<String>,
    /// Where the solver stands in the command.
    at: usize,
    /// The case as the command names it, and its full path.
    place: PathBuf,
    case: PathBuf,
    control: ControlDict,
    is_parallel: bool,
    has_own_resume: bool,
    /// The signal on which the user has told the solver to save and stop.
    own_signal: Option<i32>,
    adds_signal: bool,
}

fn time_name(folder: &Path) -> String {
    folder.file_name().unwrap_or_default().to_string_lossy().into_owned()
}

impl Solver {
    /// The time folders of all ranks, earliest first, and each time once.
    fn times(&self) -> Vec<PathBuf> {
        if !self.is_parallel {
            return time_folders(&self.case);
        }
        let entries = self.case.read_dir().into_iter().flatten().flatten().map(|entry| entry.path());
        let mut all: Vec<PathBuf> =
            entries.filter(|it| rank_prefix(it).is_some()).flat_map(|it| time_folders(&it)).collect();
        all.sort_by(|a, b| time_of(a).unwrap_or(0.0).total_cmp(&time_of(b).unwrap_or(0.0)).then(a.cmp(b)));
        all.dedup_by_key(|folder| time_name(folder));
        all
    }

    fn latest_usable(&self) -> Option<PathBuf> {
        self.times().into_iter().rfind(|folder| !matches!(contents(folder), Ok(Contents::Torn)))
    }

    /// The time at which this attempt must start, unless the solver would choose that one itself.
    fn forced_time(&self, workspace: &Path, checkpoint: Option<&Path>) -> Result<Option<String>, Refusal> {
        let times: Vec<String> = self.times().iter().map(|folder| time_name(folder)).collect();
        let first = || self.latest_usable().map(|folder| time_name(&folder));
        let first = record::first(&workspace.join("first-time.json"), first)?;
        let time = match checkpoint.map(time_name) {
            Some(time) if !times.contains(&time) => {
                return Err(Refusal(format!("the case {:?} has no time folder {time}", self.case)));
            }
            None if self.control.starts_from_latest() => first,
            other => other,
        };
        Ok(time.filter(|time| !self.control.starts_from_latest() || times.last() != Some(time)))
    }

    /// Such a run may be meant to end before its `endTime`.
    fn may_converge(&self) -> bool {
        let files =
            glob::glob(&format!("{}/system/**/*", glob::Pattern::escape(&self.case.to_string_lossy())));
        let settings = files.into_iter().flatten().flatten().filter(|path| path.ends_with("fvSolution"));
        settings
            .filter_map(|path| std::fs::read_to_string(path).ok())
            .any(|text| text.contains("residualControl"))
            || ["runTimeControl", "abort", "stopAtFile"].iter().any(|kind| self.control.has_value(kind))
    }
}

impl Adapter for Solver {
    fn defaults(&self, _workspace: &Path) -> Defaults {
        let case = glob::Pattern::escape(&self.place.join("").to_string_lossy());
        let ranks = if self.is_parallel { "processor*/" } else { "" };
        let signal = self.own_signal.or(self.adds_signal.then_some(STOP_SIGNAL));
        let to = signal_target(&self.command[..self.at]);
        // A solver prints its time and no count of steps. The two are the same in most steady runs.
        let counts_steps = self.control.fixed_time_step() == Some(1.0);
        Defaults {
            paths: vec![format!("{case}{ranks}[-0-9]*")],
            request: (if self.control.writes_by_simulated_time() { None } else { signal })
                .map(|number| Request { by: RequestBy::Signal { number, to }, stops: true }),
            pattern: counts_steps.then_some(r"^Time = (\d+)s?$"),
            total: self
                .control
                .number("endTime")
                .filter(|&end| counts_steps && end >= 1.0)
                .map(|end| end as u64),
            ..Defaults::default()
        }
    }

    fn describe(&self) -> String {
        "from the newest whole time folder, whatever startFrom says; system/controlDict stays as it is".into()
    }

    /// A later folder that the user has prepared is where the solver is meant to start.
    fn adopts_checkpoints(&self) -> bool {
        let is_saved = |folder: PathBuf| matches!(contents(&folder), Ok(Contents::Saved { .. }));
        self.control.starts_from_latest() && self.latest_usable().is_some_and(is_saved)
    }

    fn identity(&self) -> Option<String> {
        None
    }

    fn launch(&self, job: &Job, workspace: &Path, checkpoint: Option<&Path>) -> Result<Launch, Refusal> {
        stand_in::remove(workspace, &self.case).map_err(record::cannot_write(&self.case))?;
        let mut command = self.command.clone();
        let mut wrapper = Vec::new();
        if self.has_own_resume {
            command = job.command_from(checkpoint.map(|path| path.to_string_lossy()).as_deref());
        } else if let Some(time) = self.forced_time(workspace, checkpoint)? {
            let start = stand_in::make(workspace, &self.case, &time, self.is_parallel);
            let start = start.map_err(record::cannot_write(workspace))?;
            if let Some(flag) = command.iter().position(|word| word == "-case") {
                command.drain(flag..command.len().min(flag + 2));
            }
            command.extend(["-case".into(), start.case]);
            wrapper = start.wrapper;
        }
        if self.adds_signal && !self.has_own_resume {
            command.extend(["-opt-switch".into(), format!("{STOP_SWITCH}={STOP_SIGNAL}")]);
        }
        let at = self.at.min(command.len());
        command.splice(at..at, wrapper);
        Ok(Launch { command, ..Launch::default() })
    }

    /// Only the user's own signal makes a solver exit 0 with work left. Its other early ends are meant.
    fn shortfall(&self, _job: &Job, workspace: &Path) -> Option<String> {
        if self.own_signal.is_none() || self.may_converge() {
            return None;
        }
        let began = workspace.join("first-time.json").metadata().ok()?.modified().ok()?;
        let written = |folder: &PathBuf| {
            folder
                .join("uniform")
                .read_dir()
                .ok()?
                .flatten()
                .filter_map(|it| it.metadata().ok()?.modified().ok())
                .max()
        };
        let last = self.times().into_iter().rfind(|folder| written(folder) >= Some(began))?;
        let Ok(Contents::Saved { index }) = contents(&last) else { return None };
        // The user may have edited it meanwhile, in order to stop the run.
        let control = ControlDict::read(&self.case).ok()?;
        let end = control.word("endTime")?;
        control
            .ends_after(time_of(&last)?, index)?
            .then(|| format!("it stopped at time {} of {end}", time_name(&last)))
    }

    fn release(&self, workspace: &Path) {
        if let Err(error) = stand_in::remove(workspace, &self.case) {
            tracing::warn!("cannot move the solver's outputs from {workspace:?} into the case: {error}");
        }
    }
}
