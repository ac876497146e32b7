//! The runner of a submitted job, or its helper on a further node, as an agent starts it.
//!
//! It becomes the job's user before it opens any path of the job's. It claims the job last, so that a node which
//! cannot run the job fences no other. Until then, what goes wrong goes to the agent by standard error.

use std::fs::{self, OpenOptions};
use std::path::Path;
use std::sync::Arc;

use relume_host::process::close_inherited;
use relume_protocol::command::Start;
use relume_protocol::event::{Event, Gang, Needs, Outcome};
use relume_protocol::id::{self, JobId, NodeName};
use relume_protocol::job_file::{JobFile, Row, Task, sweep_name};
use relume_protocol::settings_file::SettingsError;
use relume_protocol::submission::{Submission, output_path};
use relume_store::fence::{Fence, FenceError};
use relume_store::{Access, Store, StoreError};
use serde::{Deserialize, Serialize};

use crate::applications::AdaptedJob;
use crate::checkpoint::{Tracker, standing_of};
use crate::journal::{self, Journal, JournalError, Record};
use crate::members::sealed::JobKey;
use crate::site::copies::Copies;
use crate::site::{User, limits};
use crate::socket::Address;
use crate::store_lease::StoreLease;
use crate::supervisor::Placed;
use crate::{Connection, Place, Runner, identity};

/// The first argument with which either binary is a runner.
pub const SUBCOMMAND: &str = "runner";
/// It marks the processes of one placement.
pub const PLACEMENT_VARIABLE: &str = "RELUME_PLACEMENT";

/// The exit status of a runner that could not use the store: `EX_TEMPFAIL`.
pub const NO_STORE_STATUS: u8 = 75;

/// The status with which a runner exits after this failure.
pub fn status_of(failure: &Failure) -> u8 {
    if failure.is::<StoreError>() || failure.is::<FenceError>() { NO_STORE_STATUS } else { 1 }
}

pub type Failure = Box<dyn std::error::Error + Send + Sync>;

/// What the agent writes to the runner's standard input.
#[derive(Serialize, Deserialize)]
pub struct Assignment {
    pub start: Start,
    pub submission: Submission,
    pub role: Role,
    pub needs: Needs,
    /// The UUIDs of its GPUs.
    pub cards: Vec<String>,
    pub store: Access,
    pub agent: Address,
    /// For a job of several nodes.
    pub membership: Option<Membership>,
}

#[derive(Serialize, Deserialize)]
pub enum Role {
    Job,
    /// Of a sweep. That of an array has no row.
    Task {
        columns: Vec<String>,
        values: Vec<String>,
    },
    /// Of a replicated job.
    Copy,
    /// It runs nothing, and moves the result of this copy into a replicated job's folder.
    Keeper {
        winner: u32,
    },
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Membership {
    /// By node rank. The first has the runner.
    pub nodes: Vec<NodeName>,
    /// This one, and the address at which the others reach it.
    pub node: NodeName,
    pub host: String,
    pub slots: u32,
    pub key: JobKey,
}

pub fn placement_mark(job: &JobId, placement: u32) -> String {
    format!("{job}.{placement}")
}

fn brief(error: SettingsError) -> String {
    format!("{:?}: {}", error.path, error.problem)
}

/// The job file as this task or copy runs it. A task's variables are added to the `submission`.
fn job_file(submission: &mut Submission, id: &JobId, role: &Role) -> Result<JobFile, Failure> {
    let mut file = JobFile::from_text(&submission.path, &submission.text).map_err(brief)?;
    match (role, id.whole()) {
        (Role::Task { columns, values }, Some((_, task))) => {
            let row = Row { task: Task(task), columns, values };
            file.assign_row(&sweep_name(&file.name()), row);
            submission.environment.extend(row.variables());
        }
        (Role::Copy, Some((job, copy))) => {
            let folder = Copies { folder: &file.folder().map_err(brief)?, job: &job }.provide(copy)?;
            let path = folder.join(submission.path.file_name().unwrap_or_default());
            file = JobFile::from_text(&path, &submission.text).map_err(brief)?;
        }
        _ => {}
    }
    Ok(file)
}

fn open_output(path: &Path) -> Result<fs::File, Failure> {
    let open = || {
        fs::create_dir_all(path.parent().unwrap_or(path))?;
        OpenOptions::new().create(true).append(true).open(path)
    };
    Ok(open().map_err(|cause| format!("cannot write {path:?}: {cause}"))?)
}

/// Reads its assignment, and runs the job until it ends or leaves. `on_event` gets each event, and the job's folder.
pub fn run(mut on_event: impl FnMut(&Event, &Path)) -> Result<(), Failure> {
    close_inherited()?;
    // After a launcher it leads a session already.
    let _ = rustix::process::setsid();
    let _ = rustix::thread::set_name(c"relume-runner");
    let Assignment { start, mut submission, role, needs, cards, store, agent, membership } =
        serde_json::from_reader(std::io::stdin())?;
    rustix::stdio::dup2_stdin(fs::File::open("/dev/null")?)?;
    let (id, placement) = (start.about.job_id.clone(), start.placement);
    let unenforced = limits::impose(&placement_mark(&id, placement), needs);
    if start.uid != rustix::process::geteuid().as_raw() {
        let user = User::find(&start.uid.to_string())?;
        store.provide_for(&id, user.uid, user.gid);
        user.assume()?;
        for (name, value) in [("HOME", &user.home), ("USER", &user.name), ("LOGNAME", &user.name)] {
            submission.environment.entry(name.into()).or_insert_with(|| value.clone());
        }
    }
    rustix::process::umask(rustix::fs::Mode::from_bits_truncate(submission.umask & 0o077));
    submission.environment.insert(PLACEMENT_VARIABLE.into(), placement_mark(&id, placement));
    limits::announce(needs, &cards, &mut submission.environment);
    let file = job_file(&mut submission, &id, &role)?;
    let home = submission.path.parent().unwrap_or(&submission.path).to_owned();
    let winner = if let Role::Keeper { winner } = role { Some(winner) } else { None };
    if let Some(winner) = winner {
        Copies { folder: &home, job: &id }.keep(winner)?;
    }
    let adapted = AdaptedJob::new(file, Some(submission.environment))?;
    let placements = adapted.job.folder.join(identity::STATE_FOLDERS).join(id.as_str());
    let adapted = adapted.in_workspace(placements.join(crate::WORKSPACE)).map_err(brief)?;
    let job = &adapted.job;
    crate::check_host(job)?;

    let output = open_output(&output_path(&home, &id))?;
    let state = placements.join(placement.to_string());
    let open_store = || match store.is_empty() {
        true => Store::of_job(&Access::folder(&placements), &"store".parse()?).map_err(Failure::from),
        false => Ok(Store::of_job(&store, &id)?),
    };
    let detach =
        || Ok(rustix::stdio::dup2_stdout(&output).and_then(|()| rustix::stdio::dup2_stderr(&output))?);
    if let Some(membership) = membership.clone().filter(|it| it.nodes[0] != it.node) {
        fs::create_dir_all(&placements)?;
        let store = open_store()?;
        return super::helper::serve((adapted, id, placement), membership, (store, agent), &state, detach);
    } else if membership.is_none() && Gang::of(adapted.file.layout().map_err(brief)?).nodes > 1 {
        return Err(
            "the job needs several nodes, and this site's controller has given it one; upgrade that".into()
        );
    }
    if !start.has_run && winner.is_none() {
        crate::check_guess(&adapted, &state)?;
    }
    let (mut journal, mut past) = match Journal::open(&state) {
        Err(JournalError::Locked(_)) => return Ok(()),
        opened => opened?,
    };
    journal.note(&Record::job(id.clone(), &state, true));
    journal.commit(&Record::Command(job.command.clone()))?;
    let connection = Connection::to(&agent, &id)?;

    let store = open_store()?;
    let mut fence = Fence::open(store.log(), Some(placement), id::random())?;
    if start.has_run && fence.state().attempt == 0 {
        return Err(
            "the store here does not have the job's log, so it is not the one that the job's last node used"
                .into(),
        );
    }
    let (attempts, mut finished) = match super::claim::take_over(&mut fence, winner) {
        // The order came late or twice, and the job has its runner.
        Err(FenceError::Fenced(_)) => return Ok(()),
        taken => taken?,
    };
    detach()?;
    unenforced.iter().for_each(|sentence| tracing::warn!("{sentence}"));
    if membership.is_some() {
        super::helper::end_predecessors(&id, placement);
    }
    let allows = job.allows(false);
    if attempts > 0 && !allows.restart && !allows.resume && !needs.is_repeatable && finished.is_none() {
        finished = Some((
            Outcome::Failed,
            "it may have run on another node, and its settings allow no restart".into(),
        ));
    }
    past.attempts = attempts;
    let mut standings = Vec::new();
    for earlier in (1..placement).map(|earlier| journal::peek(&placements.join(earlier.to_string()))) {
        past.unconfirmed.extend(earlier.unconfirmed);
        past.began = past.began.or(earlier.began);
        if earlier.steps != Default::default() {
            past.steps = earlier.steps;
        }
        // A file's bytes may not show that it is torn, or not the job's.
        standings.extend(earlier.standings.into_iter().filter(|(_, standing)| !standing.is_usable()));
    }
    standings.extend(fence.state().sets.iter().map(standing_of));
    let ownership = identity::ownership(&adapted, &state, &past);
    let mut tracker =
        job.checkpoint.as_ref().map(|spec| Tracker::new(spec, &job.folder, &state, &standings, ownership));
    if let Some(tracker) = tracker.as_mut()
        && attempts == 0
        && !adapted.adopts_checkpoints()
    {
        crate::start_over(tracker, None, &mut journal)?;
    }
    let lease = Arc::new(StoreLease::new(store, placement, fence));
    let place = Place::Site(Placed { placement, action: start.action, finished }, lease.clone(), membership);
    let folder = job.folder.clone();
    // After a later placement the log stays, since an earlier runner may yet come back and must find itself fenced.
    let awaits_record = matches!(role, Role::Task { .. }) && placement == 1;
    let is_copy = matches!(role, Role::Copy);
    let runner =
        Runner { adapted, id, journal, past, tracker, state, place, frames: None, awaits_record, is_copy };
    if runner.run_placed(connection, |event| on_event(event, &folder))? {
        let _ = fs::remove_dir_all(placements);
        lease.store.remove();
    }
    Ok(())
}
