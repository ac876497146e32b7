//! GROMACS: `gmx mdrun` resumes with `-cpi`, whether it is the job's command or one step of a shell script.

mod log;
mod mdrun;
mod saves;
mod script;
mod shell;
mod simulation;

use std::path::Path;

use relume_protocol::job_file::{Defaults, Format, Job, Request, RequestBy};

use super::adapter::{Adapted, Adapter, Application, Invocation, Launch, Refusal};
use mdrun::Mdrun;
use script::Source;
use simulation::Simulation;

pub(super) const APPLICATION: Application = Application { format: Format::Gromacs, recognise, adapt };

fn recognise(invocation: &Invocation) -> bool {
    Mdrun::find(&invocation.written.command).is_some()
        || Source::find(invocation).is_some_and(|source| source.mentions_mdrun())
}

fn adapt(invocation: &Invocation) -> Result<Adapted, Refusal> {
    let written = invocation.written;
    let has_own_resume = written.resume.is_some() || written.resume_args.is_some();
    let adapted = match (Mdrun::find(&written.command), Source::find(invocation)) {
        (Some(mdrun), _) => {
            Simulation::new(mdrun, (invocation.folder, Path::new("")), invocation.environment, 0).map(
                |simulation| {
                    Box::new(Direct { simulation, is_auto: invocation.is_auto, has_own_resume }) as _
                },
            )
        }
        (None, Some(source)) if !has_own_resume && (invocation.is_auto || !source.takes_checkpoint()) => {
            script::Script::new(source, invocation).map(|script| Box::new(script) as _)
        }
        (None, _) => return Ok(None),
    };
    match adapted {
        // Whoever names the format may have seen to it that `-cpi` at the end of the command is enough.
        Err(refusal) if !invocation.is_auto => {
            tracing::warn!(
                "relume will only add -cpi to the command, and is not sure that it resumes: {refusal}"
            );
            Ok(None)
        }
        other => other.map(Some),
    }
}

/// A job whose command is `mdrun`, perhaps behind a launcher.
struct Direct {
    simulation: Simulation,
    is_auto: bool,
    has_own_resume: bool,
}

impl Adapter for Direct {
    fn defaults(&self, workspace: &Path) -> Defaults {
        let by = RequestBy::Signal { number: libc::SIGTERM, to: self.simulation.mdrun.signal_target() };
        Defaults {
            request: self.simulation.writes_checkpoints().then_some(Request { by, stops: true }),
            total: self.simulation.total(workspace),
            ..self.simulation.defaults(workspace)
        }
    }

    fn describe(&self) -> String {
        if !self.simulation.writes_checkpoints() {
            return "it cannot: a minimisation or a rerun writes no checkpoint, so each attempt begins again"
                .into();
        }
        let minutes = self.simulation.mdrun.number("cpt").unwrap_or(15.0);
        let how = if self.has_own_resume { "as the job file says" } else { "with -cpi" };
        format!("{how}; mdrun saves every {minutes} min (-cpt), and when it is stopped")
    }

    fn adopts_checkpoints(&self) -> bool {
        self.simulation.continues_earlier_run(self.is_auto)
    }

    /// Runs of different inputs all write `state.cpt`, unless they are told otherwise.
    fn identity(&self) -> Option<String> {
        let mdrun = &self.simulation.mdrun;
        let is_shared = self.is_auto && mdrun.checkpoint_stem() == "state";
        is_shared.then(|| [&[mdrun.run_input()], mdrun.values("multidir")].concat().join("\0"))
    }

    fn launch(&self, job: &Job, workspace: &Path, checkpoint: Option<&Path>) -> Result<Launch, Refusal> {
        self.simulation.note_beginning(workspace, checkpoint.is_some())?;
        self.simulation.link_log(workspace, checkpoint)?;
        let command = match checkpoint {
            None => job.command.clone(),
            Some(path) if self.has_own_resume => crate::checkpoint::formats::resume_command(job, path),
            Some(path) => {
                let resume = self.simulation.resume(workspace, path)?;
                self.simulation.mdrun.resumed(&resume, &job.command, str::to_owned)
            }
        };
        Ok(Launch { command, ..Launch::default() })
    }

    fn shortfall(&self, _job: &Job, workspace: &Path) -> Option<String> {
        self.simulation.shortfall(workspace)
    }

    fn release(&self, _workspace: &Path) {
        self.simulation.remove_links();
    }
}
