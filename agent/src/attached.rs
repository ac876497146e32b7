//! The runners that are connected to an agent.
//!
//! Any local user may connect. A caller speaks only for jobs whose id carries the caller's uid, and its
//! job's processes are the caller's descendants, and those of the same user's that it names as its Slurm tasks.

use std::collections::{BTreeMap, HashMap};
use std::io::{self, BufReader};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::sync::mpsc::{Receiver, sync_channel};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use relume_bus::ClusterKey;
use relume_host::procfs::Proc;
use relume_host::sampler::{Runners, Tasks};
use relume_protocol::command::{Confirmed, FromAgent, FromRunner};
use relume_protocol::event::{ActionKind, Actor, Entry, EventKind, Failure, JobRef, Outcome, json_line};
use relume_protocol::facts::JobFacts;
use relume_protocol::id::JobId;
use relume_protocol::quota::Quota;
use relume_protocol::sample::{JobSample, Phase, ProcessKey, Sample};
use relume_runner::running_attempt::RunningAttempt;
use relume_runner::socket::receive;
use rustix::net::SendFlags;

use super::Node;

const CONNECTIONS_PER_USER: usize = 256;
const QUEUED_ENTRIES: usize = 256;
const MAX_NAME_BYTES: usize = 1024;
const HELLO_WITHIN: Duration = Duration::from_secs(5);
/// The kernel closes a dying process's sockets before it shows the process as ended.
const DEATH_WITHIN: Duration = Duration::from_secs(2);

struct Runner {
    pid: u32,
    line: Arc<Line>,
    status: Option<(JobSample, Instant)>,
    facts: JobFacts,
    tasks: Vec<ProcessKey>,
    /// As of the entries that have gone to the outbox.
    attempt: Arc<Mutex<RunningAttempt>>,
}

#[derive(Default)]
pub struct Attached {
    runners: Mutex<BTreeMap<JobId, Runner>>,
    connections_by_uid: Mutex<HashMap<u32, usize>>,
    quota: Mutex<Quota>,
}

impl Attached {
    pub fn jobs(&self, interval: Duration) -> (Runners, Vec<JobSample>) {
        let runners = crate::lock(&self.runners);
        let sample = |(job, heard): &(JobSample, Instant)| {
            let is_stale = heard.elapsed() > 3 * interval + Duration::from_secs(2);
            JobSample { phase: if is_stale { Phase::Unknown } else { job.phase }, ..job.clone() }
        };
        (
            runners.iter().map(|(id, runner)| (runner.pid, id.clone())).collect(),
            runners.values().filter_map(|runner| runner.status.as_ref().map(sample)).collect(),
        )
    }

    pub fn add_facts(&self, sample: &mut Sample) {
        for (id, runner) in crate::lock(&self.runners).iter() {
            runner.facts.add_to(sample, id);
        }
    }

    pub fn tasks(&self) -> Tasks {
        let runners = crate::lock(&self.runners);
        runners.iter().flat_map(|(id, runner)| runner.tasks.iter().map(|&task| (task, id.clone()))).collect()
    }

    pub fn attempt_of(&self, job: &JobId) -> Option<Arc<Mutex<RunningAttempt>>> {
        Some(crate::lock(&self.runners).get(job)?.attempt.clone())
    }

    pub fn deliver(&self, job: &JobId, message: &FromAgent) {
        if let Some(runner) = crate::lock(&self.runners).get(job) {
            runner.line.send(message);
        }
    }
}

/// The writing half of a connection.
struct Line(Mutex<UnixStream>);

impl Line {
    /// Never waits: a runner that does not read is cut off, and connects again when it wakes.
    fn send(&self, message: &FromAgent) -> bool {
        let (stream, line) = (crate::lock(&self.0), json_line(message));
        let sent =
            rustix::net::send(&*stream, &line, SendFlags::DONTWAIT | SendFlags::NOSIGNAL) == Ok(line.len());
        if !sent {
            let _ = stream.shutdown(Shutdown::Both);
        }
        sent
    }
}

/// Serves one connection on a new thread.
pub fn serve(node: &Arc<Node>, stream: UnixStream) -> io::Result<()> {
    let caller = relume_runner::socket::peer(&stream)?;
    let (uid, pid) = (caller.uid, caller.pid as u32);
    let line = Arc::new(Line(Mutex::new(stream.try_clone()?)));
    let mut connections = crate::lock(&node.attached.connections_by_uid);
    let count = connections.entry(uid).or_default();
    if *count >= CONNECTIONS_PER_USER {
        line.send(&FromAgent::Refused {
            cause: format!("one user may attach {CONNECTIONS_PER_USER} jobs to a node"),
        });
        return Ok(());
    }
    let node = node.clone();
    std::thread::Builder::new().name("runner".into()).spawn(move || {
        converse(&node, &stream, &line, uid, pid);
        *crate::lock(&node.attached.connections_by_uid).entry(uid).or_insert(1) -= 1;
    })?;
    *count += 1;
    Ok(())
}

fn converse(node: &Node, stream: &UnixStream, line: &Arc<Line>, uid: u32, pid: u32) {
    let mut reader = BufReader::new(stream);
    let hello = stream.set_read_timeout(Some(HELLO_WITHIN)).ok().and_then(|()| receive(&mut reader));
    let (Some(FromRunner::Hello { job_id }), Ok(())) = (hello, stream.set_read_timeout(None)) else { return };
    if !job_id.belongs_to(uid) {
        line.send(&FromAgent::Refused { cause: format!("job {job_id} does not belong to user {uid}") });
        return;
    }
    if pid == 0 {
        let cause = "it cannot see this process from its pid namespace; run it in the host's".into();
        line.send(&FromAgent::Refused { cause });
        return;
    }
    line.send(&FromAgent::Welcome { node: node.name.clone(), interval: node.interval });
    let running = Arc::<Mutex<RunningAttempt>>::default();
    crate::lock(&node.attached.runners).insert(
        job_id.clone(),
        Runner {
            pid,
            line: line.clone(),
            status: None,
            facts: JobFacts::default(),
            tasks: Vec::new(),
            attempt: running.clone(),
        },
    );

    let (entries, queued) = sync_channel(QUEUED_ENTRIES);
    let (mut attempt, mut has_said_its_end) = (None, false);
    std::thread::scope(|scope| {
        // On a thread of its own, so that statuses keep coming while the bus is down.
        scope.spawn(|| forward(node, uid, queued, line, &running));
        while let Some(message) = receive(&mut reader) {
            match message {
                FromRunner::Status(job) if job.id == job_id && job.name.len() <= MAX_NAME_BYTES => {
                    attempt = Some(JobRef::from(&job));
                    if let Some(runner) = crate::lock(&node.attached.runners).get_mut(&job_id) {
                        runner.status = Some((job, Instant::now()));
                    }
                }
                FromRunner::Facts(facts) => {
                    if let Some(runner) = crate::lock(&node.attached.runners).get_mut(&job_id) {
                        runner.facts = facts;
                    }
                }
                FromRunner::Tasks(pids) => {
                    let tasks = owned_by(uid, &pids);
                    if let Some(runner) = crate::lock(&node.attached.runners).get_mut(&job_id) {
                        runner.tasks = tasks;
                    }
                }
                FromRunner::Entry(entry) if may_say(uid, &entry) => {
                    if entry.event.about.as_ref().is_some_and(|about| about.job_id == job_id) {
                        attempt.clone_from(&entry.event.about);
                        has_said_its_end = match entry.event.what {
                            EventKind::AttemptStarted { .. } => false,
                            EventKind::JobFinished { .. } | EventKind::JobRequeued { .. } => true,
                            _ => has_said_its_end,
                        };
                    }
                    let _ = entries.send(Queued::Entry(entry));
                }
                FromRunner::Attempt(began) if began.iter().all(|entry| may_say(uid, entry)) => {
                    let _ = entries.send(Queued::Attempt(began));
                }
                _ => tracing::warn!(%job_id, "skipping a message that this runner may not send"),
            }
        }
        drop(entries);
        crate::lock(&node.attached.runners).retain(|_, runner| !Arc::ptr_eq(&runner.line, line));
    });
    // The end of a submitted job's runner is told by its slot.
    let is_submitted = node.slots.as_ref().is_some_and(|slots| slots.knows(&job_id));
    if let Some(about) = attempt
        && !has_said_its_end
        && !is_submitted
        && is_seen_to_end(pid)
    {
        let (attempts, detail) = (about.attempt, "its `relume run` was killed".into());
        node.outbox.record(EventKind::JobFinished { outcome: Outcome::Failed, attempts, detail }, about);
    }
}

fn is_seen_to_end(pid: u32) -> bool {
    let deadline = Instant::now() + DEATH_WITHIN;
    while Proc::host().stat(pid).is_some_and(|stat| stat.state != b'Z') {
        if Instant::now() > deadline {
            return false;
        }
        std::thread::sleep(Duration::from_millis(20));
    }
    true
}

fn owned_by(uid: u32, pids: &[u32]) -> Vec<ProcessKey> {
    let mut proc = Proc::host();
    let key = |&pid: &u32| {
        let start_ticks = proc.stat(pid)?.start_ticks;
        (proc.owner(pid) == Some(uid)).then_some((pid, start_ticks))
    };
    pids.iter().filter_map(key).collect()
}

/// A runner also delivers what the user's earlier job in the same folder could not.
fn may_say(uid: u32, entry: &Entry) -> bool {
    let is_a_runners = match &entry.event.what {
        EventKind::AttemptStarted { .. }
        | EventKind::AttemptEnded { .. }
        | EventKind::ProgressResumed { .. }
        | EventKind::ResumeChecked { .. }
        | EventKind::CheckpointRequested
        | EventKind::CheckpointCompleted { .. }
        | EventKind::CheckpointRejected { .. }
        | EventKind::CheckpointFailed { .. }
        | EventKind::WaitsRecorded { .. }
        | EventKind::CheckpointStored { .. }
        | EventKind::PlacementEnded { .. }
        | EventKind::NodeLost { .. }
        | EventKind::MemberLagging { .. }
        | EventKind::MemberBack { .. }
        | EventKind::JobRequeued { .. }
        | EventKind::PartitionNoted { .. }
        | EventKind::UsageMeasured(_)
        | EventKind::FailureNoted(_)
        | EventKind::JobFinished { .. }
        | EventKind::Unknown => true,
        EventKind::ActionStarted(action) => {
            matches!(action.actor, Actor::Runner | Actor::User)
                && matches!(action.action, ActionKind::Checkpoint | ActionKind::Restart)
                && action.to.is_none()
        }
        EventKind::ActionFinished { action, .. } | EventKind::ActionWithheld(action) => {
            action.action != ActionKind::Drain
        }
        _ => false,
    };
    is_a_runners
        && entry.is_from_runner()
        && entry.in_term.is_none()
        && entry.event.about.as_ref().is_some_and(|about| about.job_id.belongs_to(uid))
}

/// Anyone with a token may read the journal, and a job's command and output are its owner's.
fn sealed(mut entry: Entry, key: &ClusterKey) -> Entry {
    if let (EventKind::FailureNoted(failure), Some(about)) = (&mut entry.event.what, &entry.event.about) {
        let name = Failure::sealed_for(&about.job_id);
        failure.sealed =
            failure.details.take().map(|it| key.encrypt(&name, json_line(&it))).unwrap_or_default();
    }
    entry
}

/// In the order in which the runner sent them.
enum Queued {
    Entry(Entry),
    Attempt(Vec<Entry>),
}

/// The last ones go out after the runner has left. Those of a user past the quota wait, and none is dropped.
fn forward(
    node: &Node,
    uid: u32,
    queue: Receiver<Queued>,
    line: &Arc<Line>,
    running: &Mutex<RunningAttempt>,
) {
    let mut has_warned = false;
    for queued in queue {
        let entry = match queued {
            Queued::Entry(entry) => sealed(entry, node.bus.key()),
            Queued::Attempt(began) => {
                began.iter().for_each(|entry| crate::lock(running).follow(entry));
                continue;
            }
        };
        if let Some(per_hour) = node.journal_per_hour {
            let mut quota = crate::lock(&node.attached.quota);
            let wait = quota.wait(node.started.elapsed(), uid);
            quota.spend(node.started.elapsed(), uid, json_line(&entry).len(), per_hour);
            drop(quota);
            if !wait.is_zero() && !std::mem::replace(&mut has_warned, true) {
                tracing::warn!(
                    uid,
                    "this user's jobs are past users.journal_per_hour, so their events are delayed"
                );
            }
            std::thread::sleep(wait);
        }
        let confirmed =
            FromAgent::Confirmed(Confirmed { origin: entry.origin.clone(), sequence: entry.sequence });
        let line = Arc::downgrade(line);
        // Held meanwhile, so that no adoption of an attempt is recorded behind its end.
        let mut running = crate::lock(running);
        running.follow(&entry);
        node.outbox.push(&entry, move || {
            if let Some(line) = line.upgrade() {
                line.send(&confirmed);
            }
        });
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use relume_bus::{Bus, Received, Start, Topic};
    use relume_protocol::event::{Event, JobRef, Origin};

    use super::*;
    use crate::Agent;

    fn greet(agent: &Agent, job_id: &JobId) -> (BufReader<UnixStream>, Option<FromAgent>) {
        let mut reader = BufReader::new(agent.connect().unwrap());
        reader.get_mut().write_all(&json_line(&FromRunner::Hello { job_id: job_id.clone() })).unwrap();
        let answer = receive(&mut reader);
        (reader, answer)
    }

    #[test]
    fn a_caller_speaks_only_for_its_own_job() {
        let bus = Bus::in_memory();
        let mut journal = bus.subscribe(Topic::Events, Start::Next).unwrap();
        let agent = Agent::start(bus.clone(), "n1".parse().unwrap(), Duration::from_secs(60), None).unwrap();
        let uid = rustix::process::geteuid().as_raw();
        let (own, other) = (JobId::new(uid, 1 << 20), JobId::new(uid + 1, 1 << 20));
        assert!(matches!(greet(&agent, &other).1, Some(FromAgent::Refused { .. })));

        let (mut reader, welcome) = greet(&agent, &own);
        assert!(matches!(welcome, Some(FromAgent::Welcome { .. })));
        let entry = |writer: &JobId, about: &JobId| {
            let about = Some(JobRef { job: "j".into(), job_id: about.clone(), attempt: 1 });
            let event =
                Event { time: jiff::Timestamp::UNIX_EPOCH, what: EventKind::CheckpointRequested, about };
            Origin::new(writer.as_str(), 1).stamp(event)
        };
        let mut pause = entry(&own, &own);
        pause.event.what = EventKind::Paused { by: "a user".into() };
        let decision = Entry { in_term: Some(1), ..entry(&own, &own) };
        for entry in [
            entry(&other, &other),
            entry(&own, &other),
            entry(&other, &own),
            pause,
            decision,
            entry(&own, &own),
        ] {
            reader.get_mut().write_all(&json_line(&FromRunner::Entry(entry))).unwrap();
        }
        assert!(matches!(receive(&mut reader), Some(FromAgent::Confirmed(_))));
        bus.close();
        let received = [(); 3].map(|()| journal.next(Duration::from_secs(60)));
        let [Received::CaughtUp, Received::Message(message), Received::Closed] = received else { panic!() };
        assert_eq!(message.payload, json_line(&entry(&own, &own)));
    }
}
