//! A job whose script resumes by itself.

use std::path::Path;

use relume_protocol::job_file::{Defaults, Format, Job};

use super::self_resuming::SelfResuming;
use super::{SCRIPT, glob_of};
use crate::applications::adapter::{Adapter, Launch, Refusal};
use crate::checkpoint::formats;

pub struct UnchangedJob {
    pub how: SelfResuming,
    pub identity: String,
    /// If relume has taken it from a pipe.
    pub script: Option<String>,
}

impl Adapter for UnchangedJob {
    fn defaults(&self, _workspace: &Path) -> Defaults {
        let defaults = Defaults::of(Format::Lammps, &[]);
        match &self.how {
            SelfResuming::FromFiles(names) if !names.iter().any(|name| name.contains('$')) => {
                Defaults { paths: names.iter().map(|name| glob_of(name)).collect(), ..defaults }
            }
            _ => defaults,
        }
    }

    fn describe(&self) -> String {
        match self.how {
            SelfResuming::FromVariable => "the script reads its checkpoint from ${from}".to_owned(),
            SelfResuming::FromFiles(_) => {
                "the script finds its own restart files, and is left as it is".to_owned()
            }
        }
    }

    fn adopts_checkpoints(&self) -> bool {
        true
    }

    fn identity(&self) -> Option<String> {
        self.script.is_some().then(|| self.identity.clone())
    }

    fn launch(&self, job: &Job, workspace: &Path, checkpoint: Option<&Path>) -> Result<Launch, Refusal> {
        let mut command =
            checkpoint.map_or_else(|| job.command.clone(), |path| formats::resume_command(job, path));
        if let Some(text) = &self.script {
            let path = workspace.join(SCRIPT);
            std::fs::write(&path, text)
                .map_err(|cause| Refusal(format!("cannot write {path:?}: {cause}")))?;
            command.extend(["-in".to_owned(), path.to_string_lossy().into_owned()]);
        }
        Ok(Launch { command, ..Launch::default() })
    }
}
