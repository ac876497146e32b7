//! One `mdrun` of a job: where it ends, how it resumes, and whether it has finished.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::time::SystemTime;

use relume_protocol::job_file::Defaults;
use serde::{Deserialize, Serialize};

use super::log::{self, Ending, Parameters};
use super::mdrun::{Mdrun, Resume};
use super::saves;
use crate::applications::adapter::Refusal;
use crate::applications::command_line::{check_launch, environment_after, program_name};
use crate::applications::{probe, record};
use crate::checkpoint::formats::gromacs::Saved;

/// The line below "Step Time" in the log.
const LOGGED_STEP: &str = r"^ +(\d+) +\d+\.\d{5}$";
/// `-cpi` takes one name for all folders of `-multidir`. Where their checkpoints' names differ, links have this one.
const COMMON_NAME: &str = ".relume-resume.cpt";

/// What held when the job began.
#[derive(Default, Serialize, Deserialize)]
struct Beginning {
    /// The step of the checkpoint that the command itself names, which the run may overwrite.
    input_step: Option<u64>,
    /// It began with a checkpoint, so files from before then may be its own.
    has_adopted: bool,
}

pub struct Simulation {
    pub mdrun: Mdrun,
    /// The job's folder, and below it the one in which `mdrun` starts.
    job_folder: PathBuf,
    start_folder: PathBuf,
    environment: BTreeMap<String, String>,
    /// Tells its files in the workspace from those of the job's other runs.
    number: usize,
    dumped: OnceLock<Option<Parameters>>,
}

fn modified(path: &Path) -> Option<SystemTime> {
    path.metadata().ok()?.modified().ok()
}

impl Simulation {
    pub fn new(
        mdrun: Mdrun,
        (job_folder, start_folder): (&Path, &Path),
        environment: &BTreeMap<String, String>,
        number: usize,
    ) -> Result<Self, Refusal> {
        check_launch(&mdrun.words, mdrun.program_at)?;
        if mdrun.number("cpt").is_some_and(|minutes| minutes < 0.0) {
            return Err(Refusal("with a negative -cpt, mdrun writes no checkpoints; leave -cpt out".into()));
        } else if mdrun.has("multidir") && mdrun.steps() > Some(0) && !mdrun.exchanges_replicas() {
            return Err(Refusal(
                "the simulations of -multidir save at different steps, so that no -nsteps would resume them all to \
                 the same end; leave -nsteps out, and set nsteps in the .mdp files or with gmx convert-tpr"
                    .into(),
            ));
        }
        Ok(Self {
            environment: environment_after(&mdrun.words[..mdrun.program_at], environment),
            mdrun,
            job_folder: job_folder.to_owned(),
            start_folder: start_folder.to_owned(),
            number,
            dumped: OnceLock::new(),
        })
    }

    /// Where its files are, from the job's folder.
    fn places(&self) -> Vec<PathBuf> {
        match self.mdrun.values("multidir") {
            [] => vec![self.start_folder.clone()],
            names => names.iter().map(|name| self.start_folder.join(name)).collect(),
        }
    }

    fn folders(&self) -> Vec<PathBuf> {
        self.places().iter().map(|place| self.job_folder.join(place)).collect()
    }

    pub fn stems(&self) -> Vec<PathBuf> {
        self.folders().iter().map(|folder| folder.join(self.mdrun.checkpoint_stem())).collect()
    }

    fn is_named_for(&self, checkpoint: &Path) -> bool {
        let name = checkpoint.file_name().unwrap_or_default().to_string_lossy();
        saves::is_named_for(&name, program_name(&self.mdrun.checkpoint_stem()))
    }

    /// Whether it writes a checkpoint at this very path.
    pub fn writes(&self, checkpoint: &Path) -> bool {
        self.is_named_for(checkpoint) && self.stems().iter().any(|stem| stem.parent() == checkpoint.parent())
    }

    /// The run input's parameters. A build for MPI is not asked, since it may not start without its launcher.
    fn dumped(&self) -> Option<&Parameters> {
        let ask = || {
            let program = &self.mdrun.words[self.mdrun.program_at];
            let (folder, name) = program.split_at(program.len() - program_name(program).len());
            let gmx = format!("{folder}{}", name.replace("mdrun", "gmx").replace("_mpi", ""));
            let input = self.folders()[0].join(self.mdrun.run_input());
            let words = [&gmx, "-quiet", "dump", "-s", input.to_str()?];
            let start_folder = self.job_folder.join(&self.start_folder);
            Parameters::parse(&probe::first_output(&words, &start_folder, &self.environment)?)
        };
        self.dumped.get_or_init(ask).as_ref()
    }

    /// The log has the parameters of the first part only, after which the run may have been extended.
    fn first_parameters(&self) -> Option<Parameters> {
        let logged = || Parameters::parse(&log::head(&self.folders()[0].join(self.mdrun.log())));
        self.dumped().cloned().or_else(logged)
    }

    pub fn writes_checkpoints(&self) -> bool {
        !self.mdrun.has("rerun") && self.dumped().is_none_or(|parameters| parameters.is_dynamics)
    }

    fn beginning_path(&self, workspace: &Path) -> PathBuf {
        workspace.join(format!("mdrun-{}.json", self.number))
    }

    fn input_checkpoint(&self) -> Option<PathBuf> {
        Some(self.folders()[0].join(self.mdrun.input_checkpoint()?))
    }

    fn input_step(&self) -> Option<u64> {
        Some(Saved::read(&self.input_checkpoint()?)?.step)
    }

    /// To be called before each attempt.
    pub fn note_beginning(&self, workspace: &Path, has_checkpoint: bool) -> Result<(), Refusal> {
        let beginning = || Beginning { input_step: self.input_step(), has_adopted: has_checkpoint };
        record::first(&self.beginning_path(workspace), beginning).map(drop)
    }

    /// `None` if it has none, or that is not known.
    fn last_step(&self, workspace: Option<&Path>) -> Option<u64> {
        let Some(steps) = self.mdrun.steps() else {
            return self.dumped().and_then(|parameters| Some(parameters.first_step + parameters.steps?));
        };
        let overwrites_input = self.input_checkpoint().is_some_and(|path| self.writes(&path));
        let noted =
            workspace.and_then(|workspace| record::read::<Beginning>(&self.beginning_path(workspace)));
        let input_step = match noted {
            Some(noted) if overwrites_input => noted.input_step,
            _ => self.input_step(),
        };
        let first_step = input_step.or_else(|| Some(self.first_parameters()?.first_step)).unwrap_or(0);
        Some(first_step + u64::try_from(steps).ok()?)
    }

    fn is_endless(&self) -> bool {
        match self.mdrun.steps() {
            Some(steps) => steps < 0,
            None => self.first_parameters().is_some_and(|parameters| parameters.steps.is_none()),
        }
    }

    /// Independent simulations may differ in their lengths, and only the first one's is known.
    fn has_one_end(&self) -> bool {
        self.places().len() == 1 || self.mdrun.exchanges_replicas()
    }

    fn common_last_step(&self, workspace: Option<&Path>) -> Option<u64> {
        if self.has_one_end() { self.last_step(workspace) } else { None }
    }

    /// Each attempt with `-noappend` has a log of another name, which this link follows.
    fn log_link(&self, workspace: &Path) -> PathBuf {
        workspace.join(format!("mdrun-{}.log", self.number))
    }

    /// Points the link at the log of the attempt that is about to start from `checkpoint`, or as the command says.
    pub fn link_log(&self, workspace: &Path, checkpoint: Option<&Path>) -> Result<(), Refusal> {
        let input = checkpoint.map(Path::to_owned).or_else(|| self.input_checkpoint());
        let part = input.and_then(|path| Saved::read(&path)).map_or(1, |saved| saved.part + 1);
        let log = self.folders()[0].join(self.mdrun.log()).with_extension(format!("part{part:04}.log"));
        let link = self.log_link(workspace);
        let _ = std::fs::remove_file(&link);
        std::os::unix::fs::symlink(log, &link).map_err(record::cannot_write(&link))
    }

    pub fn checkpoint_globs(&self) -> Vec<String> {
        let endings: &[&str] = if self.mdrun.has("cpnum") { &["_step*"] } else { &["", "_prev", "_step*"] };
        let mut globs = Vec::new();
        for place in self.places() {
            let stem = glob::Pattern::escape(&place.join(self.mdrun.checkpoint_stem()).to_string_lossy());
            globs.extend(endings.iter().map(|ending| format!("{stem}{ending}.cpt")));
        }
        globs
    }

    /// Its checkpoints, and its steps where one log shows them to the end.
    pub fn defaults(&self, workspace: &Path) -> Defaults {
        let paths = self.checkpoint_globs();
        if !self.has_one_end() {
            return Defaults { paths, ..Defaults::default() };
        }
        let log = if self.mdrun.appends() {
            self.places()[0].join(self.mdrun.log())
        } else {
            self.log_link(workspace)
        };
        Defaults {
            paths,
            log: Some(log.to_string_lossy().into_owned()),
            pattern: Some(LOGGED_STEP),
            ..Defaults::default()
        }
    }

    pub fn total(&self, workspace: &Path) -> Option<u64> {
        self.common_last_step(Some(workspace)).filter(|&step| step > 0 && self.writes_checkpoints())
    }

    /// A checkpoint names its run's log first among its outputs.
    fn log_of(&self, folder: &Path, saved: &Saved) -> PathBuf {
        folder.join(saved.outputs.first().map_or_else(|| self.mdrun.log(), |(name, _)| name.clone()))
    }

    fn ending(&self, folder: &Path, saved: &Saved) -> Ending {
        Ending::parse(&log::tail(&self.log_of(folder, saved)))
    }

    /// The newest checkpoint of each folder that has one.
    fn newest(&self) -> Vec<(PathBuf, Saved)> {
        let newest =
            |(folder, stem): (PathBuf, PathBuf)| Some((folder, saves::list(&stem, None).into_iter().next()?));
        self.folders().into_iter().zip(self.stems()).filter_map(newest).collect()
    }

    /// Whether checkpoints from before the job are of a run that has yet to reach this one's end. With `needs_proof`,
    /// they must also come from the same run input.
    pub fn continues_earlier_run(&self, needs_proof: bool) -> bool {
        let newest = self.newest();
        let is_unfinished = |(folder, saved): &(PathBuf, Saved)| match self.common_last_step(None) {
            Some(last_step) => saved.step < last_step,
            None => self.ending(folder, saved) != Ending::Finished,
        };
        let is_of_this_input = |(folder, saved): &(PathBuf, Saved)| {
            let earlier = Mdrun::find(&log::command(&log::head(&self.log_of(folder, saved))));
            earlier.is_some_and(|earlier| earlier.run_input() == self.mdrun.run_input())
                && modified(&saved.path) >= modified(&folder.join(self.mdrun.run_input()))
        };
        let names_its_own = self.input_checkpoint().is_some_and(|path| self.writes(&path));
        let names_another = !names_its_own && self.input_checkpoint().is_some_and(|path| path.exists());
        let is_proven = names_its_own || (!names_another && newest.iter().all(is_of_this_input));
        // If none is whole, the runner says so, and nothing overwrites what is left of them.
        let may_be_torn = newest.is_empty() && (names_its_own || !needs_proof);
        self.writes_checkpoints()
            && (may_be_torn || (newest.iter().any(is_unfinished) && (is_proven || !needs_proof)))
    }

    /// The checkpoints that a folder could go on from, best first. `given` is the newest that the runner accepts.
    fn candidates(&self, workspace: &Path, folder: &Path, given: &Path) -> Result<Vec<Saved>, Refusal> {
        let noted = self.beginning_path(workspace);
        let has_adopted = record::read::<Beginning>(&noted).is_none_or(|beginning| beginning.has_adopted);
        let stem = folder.join(self.mdrun.checkpoint_stem());
        let mut list = saves::list(&stem, if has_adopted { None } else { modified(&noted) });
        if (self.places().len() == 1 || stem.parent() == given.parent())
            && let Some(given) = Saved::read(given)
        {
            list.retain(|saved| saved.step < given.step);
            list.insert(0, given);
        }
        // The final coordinates follow the last checkpoint, and a run that resumes at its last step writes none.
        let is_cut_off = |saved: &Saved| {
            Some(saved.step) == self.common_last_step(Some(workspace))
                && self.ending(folder, saved) == Ending::Unknown
        };
        match list.as_slice() {
            [last, _, ..] if is_cut_off(last) => drop(list.remove(0)),
            [last] if is_cut_off(last) => {
                let name = self.mdrun.final_coordinates();
                if self.mdrun.appends() && modified(&folder.join(&name)) < modified(&last.path) {
                    return Err(Refusal(format!(
                        "mdrun reached its last step, and died before it wrote {name}; write that with \
                         gmx trjconv -s {} -f {:?} -o {name}",
                        self.mdrun.run_input(),
                        last.path
                    )));
                }
            }
            _ => {}
        }
        Ok(list)
    }

    /// The name by which each folder finds its checkpoint.
    fn common_name(&self, chosen: &[Saved]) -> Result<String, Refusal> {
        let folders = self.folders();
        let name = chosen[0].path.strip_prefix(&folders[0]).unwrap_or(&chosen[0].path);
        if folders.iter().zip(chosen).all(|(folder, saved)| folder.join(name) == saved.path) {
            return Ok(name.to_string_lossy().into_owned());
        }
        for (folder, saved) in folders.iter().zip(chosen) {
            let link = folder.join(COMMON_NAME);
            let _ = std::fs::remove_file(&link);
            std::os::unix::fs::symlink(&saved.path, &link).map_err(record::cannot_write(&link))?;
        }
        Ok(COMMON_NAME.into())
    }

    pub fn remove_links(&self) {
        for folder in self.folders() {
            let _ = std::fs::remove_file(folder.join(COMMON_NAME));
        }
    }

    pub fn resume(&self, workspace: &Path, given: &Path) -> Result<Resume, Refusal> {
        let folders = self.folders();
        let lists: Result<Vec<_>, _> =
            folders.iter().map(|folder| self.candidates(workspace, folder, given)).collect();
        let chosen = saves::in_common(&lists?, self.mdrun.exchanges_replicas()).ok_or_else(|| {
            Refusal(format!(
                "not every folder has a whole checkpoint that goes with {given:?}; start over with --fresh"
            ))
        })?;
        self.link_log(workspace, Some(&chosen[0].path))?;
        let reason =
            folders.iter().zip(&chosen).find_map(|(folder, saved)| saved.reason_for_new_files(folder));
        if let Some(reason) = reason.as_ref()
            && self.mdrun.appends()
            && !self.mdrun.has("append")
        {
            tracing::warn!("{reason}, so GROMACS goes on in new files (-noappend)");
        }
        let last_step = self.mdrun.steps().and_then(|_| self.last_step(Some(workspace)));
        Ok(Resume {
            checkpoint: self.common_name(&chosen)?,
            steps_left: last_step.map(|last_step| last_step.saturating_sub(chosen[0].step)),
            needs_new_files: reason.is_some(),
        })
    }

    /// A run without a last step has done what it was asked to when its time is up.
    pub fn shortfall(&self, workspace: &Path) -> Option<String> {
        if !self.writes_checkpoints() || self.is_endless() {
            return None;
        }
        let last_step = self.common_last_step(Some(workspace));
        self.newest().iter().filter(|(_, saved)| last_step.is_none_or(|last| saved.step < last)).find_map(
            |(folder, saved)| {
                let cause = match self.ending(folder, saved) {
                    Ending::OutOfTime => "-maxh",
                    Ending::Signalled => "a signal",
                    Ending::Finished | Ending::Unknown => return None,
                };
                let of_total = last_step.map(|last| format!(" of {last}")).unwrap_or_default();
                Some(format!("{cause} stopped it at step {}{of_total}", saved.step))
            },
        )
    }
}
