//! What the adapters for Python libraries share. Each has the job's interpreters load a few hooks at their start,
//! through a `sitecustomize` in the workspace, and these pass the checkpoint and report steps and saves.

mod command;
mod sources;
#[cfg(test)]
mod tests;

use std::path::Path;

use relume_protocol::job_file::{Defaults, Interval, Job, Request, RequestBy};

use super::adapter::{Adapter, Invocation, Launch, Refusal};
pub(super) use sources::Sources;

/// A file's path among the hooks, and its text.
pub(super) type HookFile = (&'static str, &'static str);

const SHARED: &[HookFile] = &[
    ("sitecustomize.py", include_str!("sitecustomize.py")),
    ("relume_hooks/__init__.py", include_str!("relume_hooks/__init__.py")),
    ("relume_hooks/calls.py", include_str!("relume_hooks/calls.py")),
    ("relume_hooks/place.py", include_str!("relume_hooks/place.py")),
    ("relume_hooks/first_draws.py", include_str!("relume_hooks/first_draws.py")),
    ("relume_hooks/runner.py", include_str!("relume_hooks/runner.py")),
    ("relume_hooks/saves.py", include_str!("relume_hooks/saves.py")),
    ("relume_hooks/torch_state.py", include_str!("relume_hooks/torch_state.py")),
    ("relume_hooks/wrapping.py", include_str!("relume_hooks/wrapping.py")),
];
/// The hooks look for this file in the workspace between two steps.
const REQUEST_FILE: &str = "save-request";
/// In this file of the workspace the hooks say why a call has stopped short of its end.
const SHORTFALL_FILE: &str = "shortfall";
/// Unless a job declares `stall_after`, it may work this long outside its library, where no hook sees progress.
const UNSEEN_WITHIN_SECONDS: u64 = 30 * 24 * 3600;

pub(super) struct Library {
    /// The package among `files` whose `install` is called with each of the `watched` modules.
    pub package: &'static str,
    pub watched: &'static [&'static str],
    pub files: &'static [HookFile],
    /// See [`Adapter::describe`].
    pub description: &'static str,
}

pub(super) struct Hooks {
    library: &'static Library,
    python_path: Option<String>,
    /// The hooks announce every save, so most jobs have no paths here.
    pub defaults: Defaults,
    pub identity: Option<String>,
    pub adopts_checkpoints: bool,
}

impl Hooks {
    pub fn new(
        library: &'static Library,
        invocation: &Invocation,
        sources: &Sources,
    ) -> Result<Self, Refusal> {
        if let Some(obstacle) = &sources.obstacle {
            return Err(Refusal(format!("Python would not load the lines that resume this job: {obstacle}")));
        }
        let written = invocation.written;
        let has_paths = written.checkpoint.as_ref().is_some_and(|table| table.path.is_some());
        Ok(Self {
            library,
            python_path: invocation.environment.get("PYTHONPATH").cloned(),
            defaults: Defaults::default(),
            identity: (!has_paths).then(|| written.command.join("\0")),
            adopts_checkpoints: has_paths,
        })
    }

    fn write(&self, folder: &Path) -> std::io::Result<()> {
        for (name, text) in SHARED.iter().chain(self.library.files) {
            let path = folder.join(name);
            std::fs::create_dir_all(path.parent().unwrap_or(folder))?;
            std::fs::write(path, text)?;
        }
        std::fs::write(folder.with_file_name(SHORTFALL_FILE), "")
    }
}

impl Adapter for Hooks {
    fn defaults(&self, workspace: &Path) -> Defaults {
        let request = Request { by: RequestBy::File(workspace.join(REQUEST_FILE)), stops: false };
        Defaults { request: Some(request), ..self.defaults.clone() }
    }

    fn describe(&self) -> String {
        self.library.description.to_owned()
    }

    fn adopts_checkpoints(&self) -> bool {
        self.adopts_checkpoints
    }

    fn identity(&self) -> Option<String> {
        self.identity.clone()
    }

    fn launch(&self, job: &Job, workspace: &Path, checkpoint: Option<&Path>) -> Result<Launch, Refusal> {
        let folder = workspace.join("python");
        let Some(hooks) = folder.to_str().filter(|folder| !folder.contains([':', '\n'])) else {
            return Err(Refusal(format!("PYTHONPATH cannot hold {folder:?}; give another --state-dir")));
        };
        self.write(&folder).map_err(|cause| Refusal(format!("cannot write to {folder:?}: {cause}")))?;

        let checkpoint = checkpoint.map(|path| path.display().to_string());
        let mut command = job.command_from(checkpoint.as_deref());
        command::keep_on_python_path(&mut command, hooks);
        let interval = match job.checkpoint.as_ref().map(|spec| spec.interval) {
            Some(Interval::Auto) => "auto",
            Some(Interval::Every(_)) => "every",
            Some(Interval::Never) | None => "never",
        };
        let save_within = job.checkpoint.as_ref().map_or(0, |spec| spec.save_within.as_secs());
        let unseen_within = if job.progress.stall_after.is_some() { 0 } else { UNSEEN_WITHIN_SECONDS };
        let variables = [
            ("PYTHONPATH", command::prepended(hooks, self.python_path.as_deref().unwrap_or_default())),
            ("RELUME_HOOKS", format!("{}:{}", self.library.package, self.library.watched.join(","))),
            ("RELUME_INTERVAL", interval.to_owned()),
            ("RELUME_SAVE_WITHIN", save_within.to_string()),
            ("RELUME_UNSEEN_WITHIN", unseen_within.to_string()),
        ];
        Ok(Launch { command, variables: variables.map(|(name, value)| (name.to_owned(), value)).into() })
    }

    fn shortfall(&self, _job: &Job, workspace: &Path) -> Option<String> {
        std::fs::read_to_string(workspace.join(SHORTFALL_FILE)).ok().filter(|text| !text.is_empty())
    }
}
