//! A job whose attempts run a derived script.

use std::collections::BTreeSet;
use std::fs;
use std::io;
use std::path::Path;

use relume_protocol::id::stable_hash;
use relume_protocol::job_file::{Defaults, Format, Job};

use super::command::CommandLine;
use super::continuation::{self, Outputs};
use super::derive::{self, Resume};
use super::notes::{self, Notes, Position};
use super::plan::Plan;
use super::syntax::{is_named_by, quoted};
use super::{SCRIPT, glob_of, styles};
use crate::applications::adapter::{Adapter, Input, Launch, Refusal};
use crate::checkpoint::formats;

const DEFAULT_LOG: &str = "log.lammps";
/// In the workspace, for a job whose user does not want to see it.
const SCREEN: &str = "screen";

pub struct DerivedJob {
    pub plan: Plan,
    pub line: CommandLine,
    /// Of the script.
    pub name: String,
    pub identity: String,
}

fn unprepared(cause: io::Error) -> Refusal {
    Refusal(format!("cannot prepare the attempt: {cause}"))
}

/// As LAMMPS is to be given it. It reads a meaning into some parts of a restart file's path, so the shortest is best.
fn relative(path: &Path, folder: &Path) -> String {
    path.strip_prefix(folder).unwrap_or(path).to_string_lossy().into_owned()
}

impl DerivedJob {
    fn screen(&self, workspace: &Path) -> Option<String> {
        let own = || workspace.join(SCREEN).to_string_lossy().into_owned();
        self.line.screen.clone().map(|file| if file == "none" { own() } else { file })
    }

    /// The last step, if steps only rise on the way there.
    fn total(&self) -> Option<u64> {
        let last = self.plan.runs.iter().rfind(|run| run.takes_steps())?;
        let mut dynamics = self.plan.runs.iter().filter(|run| run.takes_steps() && !run.is_minimization);
        if dynamics.all(|run| run.stage == last.stage) { last.last } else { None }
    }

    fn prints_step_first(&self) -> bool {
        let mut styles =
            self.plan.runs.iter().filter_map(|run| self.plan.in_effect("thermo_style", run.at).last());
        styles
            .all(|(_, style)| style.word(1) != "custom" || (style.word(2) == "step" && style.words.len() > 3))
    }

    fn locate(&self, notes: &Notes, folder: &Path, checkpoint: &Path) -> Result<Position, Refusal> {
        let unplaced =
            |why: &str| Refusal(format!("cannot resume from {checkpoint:?}: {why}; start over with --fresh"));
        let (step, mut written) =
            formats::lammps::step_and_time(checkpoint).ok_or_else(|| unplaced("it has no step"))?;
        let name = checkpoint.file_name().unwrap_or_default().to_string_lossy();
        // A copy is younger than the save, so the file that the script wrote is asked.
        for pattern in self.plan.runs.iter().flat_map(|run| &run.restart_files).map(Path::new) {
            if is_named_by(&name, &pattern.file_name().unwrap_or_default().to_string_lossy())
                && let Some(original) =
                    formats::lammps::step_and_time(&folder.join(pattern).with_file_name(&*name))
                && original.0 == step
            {
                written = written.min(original.1);
            }
        }
        let position = notes.locate(&self.plan, &name, step, written);
        position.ok_or_else(|| unplaced(&format!("relume cannot tell which run of {} wrote it", self.name)))
    }

    /// The log that is open at the command at `at`.
    fn log_at(&self, at: usize, notes: &Notes) -> String {
        let own = self.plan.in_effect("log", at).last().map(|(_, log)| notes.resolved(log.word(1)));
        own.or(self.line.log.clone()).unwrap_or_else(|| DEFAULT_LOG.to_owned())
    }

    fn continue_outputs(&self, outputs: &Outputs, position: Option<Position>, log: &Path) -> io::Result<()> {
        outputs.join_parts()?;
        outputs.cut_back(position)?;
        continuation::end_last_line(log)?;
        // LAMMPS empties this file.
        if let Some(path) =
            self.line.screen.as_ref().map(|file| outputs.folder.join(file)).filter(|it| it.is_file())
        {
            io::copy(&mut fs::File::open(&path)?, &mut outputs.keeper_of(&path)?)?;
        }
        Ok(())
    }
}

impl Adapter for DerivedJob {
    fn defaults(&self, workspace: &Path) -> Defaults {
        let usual = Defaults::of(Format::Lammps, &[]);
        let names: BTreeSet<&String> = self.plan.runs.iter().flat_map(|run| &run.restart_files).collect();
        let saves = glob::Pattern::escape(&workspace.join(derive::SAVES).to_string_lossy()) + "/*.rst";
        Defaults {
            paths: names.into_iter().map(|name| glob_of(name)).chain([saves]).collect(),
            log: self.screen(workspace),
            // Otherwise any output counts as progress.
            pattern: if self.prints_step_first() { usual.pattern } else { None },
            total: self.total(),
            ..Defaults::default()
        }
    }

    fn describe(&self) -> String {
        let has_own = self.plan.runs.iter().any(|run| !run.restart_files.is_empty());
        let saves = match (has_own, self.plan.runs.iter().any(|run| run.schedule.is_some())) {
            (true, true) => "its own restart files, and relume's where it writes none",
            (true, false) => "its own restart files",
            (false, true) => "restart files that relume adds",
            (false, false) => {
                return format!("{} takes too few steps to save, so it begins again", self.name);
            }
        };
        format!("with a script derived from {}, from {saves}", self.name)
    }

    fn adopts_checkpoints(&self) -> bool {
        false
    }

    fn identity(&self) -> Option<String> {
        Some(self.identity.clone())
    }

    fn input(&self) -> Option<Input> {
        let commands = self.plan.entries.iter().map(|entry| entry.command.words.join(" "));
        let text = commands.filter(|command| !command.is_empty()).collect::<Vec<_>>().join("\n");
        Some(Input { name: self.name.clone(), digest: stable_hash(text.as_bytes()) })
    }

    fn launch(&self, job: &Job, workspace: &Path, checkpoint: Option<&Path>) -> Result<Launch, Refusal> {
        let (plan, folder) = (&self.plan, job.folder.as_path());
        let home = relative(workspace, folder);
        if let Some(part) = ["*", "%", ".mpi"].into_iter().find(|part| home.contains(part)) {
            let problem = format!("LAMMPS would read a meaning into the {part:?} in {home:?}");
            return Err(Refusal(format!("{problem}; give the job a name or a state folder without it")));
        }
        for name in [notes::FOLDER, derive::SAVES, continuation::PARTS, continuation::CUT] {
            fs::create_dir_all(workspace.join(name)).map_err(unprepared)?;
        }
        let notes = Notes::read(workspace).map_err(unprepared)?;
        let position = checkpoint.map(|path| self.locate(&notes, folder, path)).transpose()?;
        let mut lines = match checkpoint.zip(position) {
            Some((path, position)) => {
                let resume = Resume { position, checkpoint: &relative(path, folder), notes: &notes, folder };
                derive::resuming(plan, &home, &resume)?
            }
            None => derive::from_start(plan, &home),
        };

        let is_first = position.is_none() && notes.text(notes::STARTED).is_none();
        let outputs = Outputs { plan, notes: &notes, folder, workspace };
        let mut log = self.line.log.clone();
        if is_first {
            outputs.note_sizes().map_err(unprepared)?;
        } else {
            let file = self.log_at(position.map_or(0, |position| plan.runs[position.run].at), &notes);
            self.continue_outputs(&outputs, position, &folder.join(&file)).map_err(unprepared)?;
            // Under `-log`, LAMMPS would empty the file.
            log = Some("none".to_owned());
            lines.insert(0, format!("log {} append", quoted(&file)));
        }
        notes::note_position(plan, workspace, position).map_err(unprepared)?;
        fs::write(workspace.join(SCRIPT), lines.join("\n") + "\n").map_err(unprepared)?;

        let screen = self.screen(Path::new(&home));
        let mut command = self.line.words.clone();
        for (flag, file) in [("-in", Some(format!("{home}/{SCRIPT}"))), ("-log", log), ("-screen", screen)] {
            command.extend(file.into_iter().flat_map(|file| [flag.to_owned(), file]));
        }
        Ok(Launch { command, ..Launch::default() })
    }

    fn gather_output(&self, job: &Job, workspace: &Path) -> io::Result<()> {
        Outputs { plan: &self.plan, notes: &Notes::read(workspace)?, folder: &job.folder, workspace }
            .join_parts()
    }

    fn shortfall(&self, _job: &Job, workspace: &Path) -> Option<String> {
        let (plan, notes) = (&self.plan, Notes::read(workspace).ok()?);
        plan.runs.iter().enumerate().filter(|(_, run)| !run.is_minimization).find_map(|(index, run)| {
            let halts: Vec<_> =
                plan.fixes(run.at).into_iter().filter(|(_, fix)| styles::style(fix) == "halt").collect();
            let has_timer =
                plan.in_effect("timer", run.at).any(|(_, timer)| timer.after("timeout").is_some());
            // Any other `fix halt` ends the run where its author wants it to end.
            let is_timed =
                (has_timer || !halts.is_empty()) && halts.iter().all(|(_, fix)| fix.word(5) == "tlimit");
            let (ended, goal) = (notes.number::<u64>(&notes::ended(index), 0)?, notes.goal(plan, index)?);
            (is_timed && ended < goal)
                .then(|| format!("LAMMPS's time limit stopped it at step {ended} of {goal}"))
        })
    }
}
