//! Which job is meant: its file, and the file's keys as flags.

use std::path::PathBuf;

use relume_protocol::job_file::{JobFile, Paths, Written, WrittenCheckpoint, WrittenRequest};
use relume_runner::applications::AdaptedJob;
use relume_runner::slurm;

use super::task;

#[derive(clap::Args)]
pub struct JobChoice {
    /// The job file
    #[arg(value_name = "JOB.toml", required_unless_present = "command")]
    job_file: Option<PathBuf>,
    /// The command, in place of the job file's
    #[arg(last = true, value_name = "CMD")]
    command: Vec<String>,
    /// The folder for the job's journal and history [default: .relume/NAME in the job's folder]
    #[arg(long, value_name = "DIR")]
    state_dir: Option<PathBuf>,
    #[command(flatten)]
    flags: JobFlags,
}

impl JobChoice {
    /// The job, and its state folder.
    pub fn load(self) -> anyhow::Result<(AdaptedJob, PathBuf)> {
        let array_task = slurm::array_task();
        let mut file = JobFile::read(self.job_file.map(|path| task::fill(array_task, path)).as_deref())?;
        self.flags.apply_to(&mut file, self.command);
        if let Some(array_task) = array_task {
            file.assign(array_task);
        }
        let adapted = AdaptedJob::new(file, None)?;
        let state = self.state_dir.map(|given| task::own_state_folder(array_task, given));
        let state = state.unwrap_or_else(|| relume_runner::state_folder(&adapted));
        let workspace = std::path::absolute(state.join(relume_runner::WORKSPACE))?;
        Ok((adapted.in_workspace(workspace)?, state))
    }
}

/// Each takes the place of its key in the job file, and is checked with it.
#[derive(clap::Args, Clone, Default)]
#[command(next_help_heading = "Job settings")]
pub struct JobFlags {
    /// The job's name
    #[arg(long)]
    name: Option<String>,
    /// A glob for the job's checkpoints
    #[arg(long, value_name = "GLOB")]
    checkpoint: Option<String>,
    /// Their format: auto finds the application. Or files, lammps, gromacs, openfoam, cp2k, openmm, lightning, huggingface, torch, torch-dcp, orbax or criu
    #[arg(long, value_name = "F")]
    format: Option<String>,
    /// A word to add to the command when it resumes; {checkpoint} stands for the path. Repeat it for more
    #[arg(long, value_name = "WORD", allow_hyphen_values = true)]
    resume_arg: Vec<String>,
    /// The signal on which the job saves
    #[arg(long, value_name = "SIGNAL")]
    request_signal: Option<String>,
    /// How often to ask for a checkpoint: a duration, auto or never
    #[arg(long, value_name = "D")]
    checkpoint_interval: Option<String>,
    /// What becomes of an attempt that ignores its checkpoint and begins again: stop or continue
    #[arg(long, value_name = "WORD")]
    if_ignored: Option<String>,
    /// The memory that the job must stay below
    #[arg(long, value_name = "SIZE")]
    memory_limit: Option<String>,
    /// Restarts in a row without progress
    #[arg(long, value_name = "N")]
    max_restarts: Option<u32>,
    /// Read progress from this file instead of the job's output
    #[arg(long, value_name = "FILE")]
    progress_log: Option<String>,
    /// A regular expression whose group is the step count
    #[arg(long, value_name = "REGEX")]
    progress_pattern: Option<String>,
    /// The job's last step
    #[arg(long, value_name = "N")]
    total: Option<u64>,
    /// The time without progress that is a hang: a duration, or auto
    #[arg(long, value_name = "D")]
    stall_after: Option<String>,
    /// How many nodes the job works on. The rest of a Slurm allocation are spares
    #[arg(long, value_name = "N")]
    nodes: Option<u32>,
    /// With no spare left, go on with as few nodes as this
    #[arg(long, value_name = "N")]
    min_nodes: Option<u32>,
    /// Whether the command runs on the first node, or on each
    #[arg(long, value_name = "first|each")]
    launch: Option<String>,
    /// In a Slurm batch job, save ahead of the time limit or on a bad node, and requeue
    #[arg(long)]
    requeue: bool,
}

fn set<T>(key: &mut Option<T>, flag: Option<T>) {
    *key = flag.or(key.take());
}

impl JobFlags {
    /// An empty `command` leaves the file's.
    pub fn apply_to(self, file: &mut JobFile, command: Vec<String>) {
        if !command.is_empty() {
            file.written.command = command;
        }
        set(&mut file.if_ignored, self.if_ignored.clone());
        set(&mut file.written_layout.nodes, self.nodes);
        set(&mut file.written_layout.min_nodes, self.min_nodes);
        set(&mut file.written_layout.launch, self.launch.clone());
        self.apply(&mut file.written);
    }

    fn apply(self, job: &mut Written) {
        set(&mut job.name, self.name);
        set(&mut job.memory_limit, self.memory_limit);
        set(&mut job.max_restarts, self.max_restarts);
        set(&mut job.progress.log, self.progress_log);
        set(&mut job.progress.pattern, self.progress_pattern);
        set(&mut job.progress.total, self.total);
        set(&mut job.progress.stall_after, self.stall_after);
        job.slurm.requeue |= self.requeue;
        if !self.resume_arg.is_empty() {
            job.resume = None;
            job.resume_args = Some(self.resume_arg);
        }
        let texts = [
            &self.checkpoint,
            &self.format,
            &self.request_signal,
            &self.checkpoint_interval,
            &self.if_ignored,
        ];
        if texts.iter().any(|flag| flag.is_some()) {
            let checkpoint = job.checkpoint.get_or_insert_with(WrittenCheckpoint::default);
            let request = self
                .request_signal
                .map(|signal| WrittenRequest { signal: Some(signal), ..Default::default() });
            set(&mut checkpoint.path, self.checkpoint.map(Paths::One));
            set(&mut checkpoint.format, self.format);
            set(&mut checkpoint.request, request);
            set(&mut checkpoint.interval, self.checkpoint_interval);
        }
    }
}
