//! A submission: whether it may be made, and the entries that it becomes.

use std::collections::HashMap;

use relume_protocol::event::{
    Demands, Dependency, EventKind, Gang, JobRef, Needs, Priority, Replicas, Submitted, Sweep, json_line,
};
use relume_protocol::id::{JobId, stable_hash};
use relume_protocol::indices::Indices;
use relume_protocol::job_file::MAX_NAME_BYTES;
use relume_protocol::submission::{self, NewJob, PAGE_SEPARATOR, ROWS_IN_PAGE, Sealed, page_name};
use serde::{Deserialize, Serialize};

use super::{Admission, Caller, Events, Refusal, Refused};

/// Submissions that have not finished. A sweep is one.
const MAX_JOBS: usize = 100_000;
pub const MAX_ROWS: usize = 20_000;
pub const MAX_DEPENDENCIES: usize = 1000;
/// Of one entry. Kafka takes a million by default.
const MAX_ENTRY_BYTES: usize = 900_000;

/// The body of `POST /api/v1/submissions`.
#[derive(Clone, Debug, Serialize, Deserialize, utoipa::ToSchema)]
#[serde(deny_unknown_fields)]
pub struct NewSubmission {
    pub job: NewJob,
    #[serde(default)]
    pub gang: Gang,
    #[serde(default)]
    pub needs: Needs,
    /// The ids or names of the jobs, sweeps and tasks that must succeed first.
    #[serde(default)]
    pub after: Vec<String>,
    pub sweep: Option<NewSweep>,
    pub replicas: Option<Replicas>,
    /// What tells the job from others of its name and folder, such as a hash of its command.
    pub variant: Option<String>,
    /// A random text. A request that repeats it is answered with the job that the first has made.
    pub request_id: Option<String>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, utoipa::ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct NewSweep {
    /// With `rows`, they count from 1, and this is left out.
    pub tasks: Indices,
    pub columns: Vec<String>,
    pub rows: Vec<Vec<String>>,
    /// With its placeholders. A task has succeeded before only if that was under the same command.
    pub command: Vec<String>,
    /// The job uses `{task}`, so a row that has moved is another task.
    pub uses_index: bool,
    pub max_running: Option<u32>,
    pub max_failures: Option<u32>,
    /// Run also the tasks that have succeeded before.
    pub rerun: bool,
}

impl NewSubmission {
    pub fn of(job: NewJob, gang: Gang) -> Self {
        Self {
            job,
            gang,
            needs: Needs::default(),
            after: Vec::new(),
            sweep: None,
            replicas: None,
            variant: None,
            request_id: None,
        }
    }

    fn fault(&self) -> Option<String> {
        let Self { job, gang, sweep, replicas, .. } = self;
        let has_folder = job.submission.path.parent().is_some_and(|folder| folder.is_absolute());
        let row_bytes = sweep.as_ref().map_or(0, |sweep| json_line(&sweep.rows).len());
        Some(if json_line(&job.submission).len() + row_bytes > submission::MAX_BYTES {
            let rows = if row_bytes > 0 { ", the rows" } else { "" };
            format!("the job file{rows} and the environment together are larger than the limit of 512 KiB")
        } else if !has_folder || job.slots == 0 || !(1..=MAX_NAME_BYTES).contains(&job.name.len()) {
            format!("a job needs an absolute path, a slot, and a name of 1 to {MAX_NAME_BYTES} bytes")
        } else if gang.nodes > Gang::MAX_NODES || !(1..=gang.nodes).contains(&gang.min_nodes) {
            format!(
                "a submitted job has 1 to {} nodes, and `min_nodes` is no more than those",
                Gang::MAX_NODES
            )
        } else if self.needs.cpus.is_some_and(|cpus| cpus != job.slots) {
            "a job's CPUs are its slots, and these two differ".into()
        } else if replicas.is_some() && (sweep.is_some() || gang.nodes > 1) {
            "only a single job of one node can have replicas".into()
        } else if matches!(replicas, Some(Replicas::Count(count)) if !(2..=Replicas::MOST).contains(count)) {
            format!("a replicated job has 2 to {} copies", Replicas::MOST)
        } else {
            return sweep.as_ref()?.fault();
        })
    }
}

impl NewSweep {
    fn fault(&self) -> Option<String> {
        Some(if self.tasks.is_empty() == self.rows.is_empty() {
            "a sweep has either tasks or rows".into()
        } else if self.rows.len() > MAX_ROWS || self.rows.iter().any(|row| row.len() != self.columns.len()) {
            format!("a sweep has at most {MAX_ROWS} rows, each with a value for every column")
        } else if [self.max_running, self.max_failures].contains(&Some(0)) {
            "a sweep's limits are above zero".into()
        } else {
            return None;
        })
    }

    /// With no task skipped.
    pub fn sweep(&self) -> Sweep {
        let command_hash = stable_hash(&json_line(&self.command));
        // Rows with the same values are repeats of an experiment, and each is a task.
        let mut repeats = HashMap::<_, u32>::new();
        let hash = |(task, row): (u32, &Vec<String>)| {
            let mut cells: Vec<_> = self.columns.iter().zip(row).collect();
            cells.sort();
            let values = stable_hash(&json_line(&cells));
            let repeat = repeats.entry(values).and_modify(|count| *count += 1).or_default();
            let hash = stable_hash(&json_line(&(
                if self.uses_index { task } else { *repeat },
                values,
                command_hash,
            )));
            format!("{:01$x}", hash >> (64 - 4 * Sweep::ROW_DIGITS), Sweep::ROW_DIGITS)
        };
        Sweep {
            tasks: if self.rows.is_empty() {
                self.tasks.clone()
            } else {
                (1..=self.rows.len() as u32).collect()
            },
            skipped: Indices::default(),
            max_running: self.max_running,
            max_failures: self.max_failures,
            command_hash: (command_hash >> 32) as u32 ^ command_hash as u32,
            row_hashes: (1..).zip(&self.rows).map(hash).collect(),
        }
    }
}

impl Admission<'_> {
    pub(super) fn submit(
        &self,
        caller: &Caller,
        new: NewSubmission,
        after: Vec<Dependency>,
        random: u64,
    ) -> Result<Events, Refused> {
        let uid = new.job.uid.or(caller.uid).unwrap_or(new.job.caller_uid);
        let job_id = JobId::new(
            uid,
            new.request_id
                .as_ref()
                .map_or(random, |id| stable_hash(format!("{id} of {uid} on this site").as_bytes())),
        );
        let variant = new.variant.as_ref().map_or_else(String::new, |variant| format!("\0{variant}"));
        let place = format!("{:?} {}{variant}", new.job.submission.path.parent(), new.job.name);
        let mut home = format!("{uid}-{:016x}", stable_hash(place.as_bytes()));
        let cluster = &self.controller.cluster;
        // A bare command that keeps no checkpoints may run beside itself, as it would from a shell.
        if new.variant.is_some()
            && new.sweep.is_none()
            && !new.job.allows.resume
            && cluster.job_in(&home).is_some()
        {
            home = format!("{home}-{job_id}");
        }
        self.check(caller, &new, uid, (&job_id, &home))?;
        let NewSubmission { job, gang, needs, sweep, replicas, .. } = new;
        let admitted = Submitted {
            uid,
            slots: job.slots,
            allows: job.allows,
            home,
            terms: job.terms,
            sealed: String::new(),
        };
        let skip = |new: &NewSweep| {
            let sweep = new.sweep();
            Sweep {
                skipped: if new.rerun {
                    Indices::default()
                } else {
                    cluster.swept.among(&admitted.home, &sweep)
                },
                ..sweep
            }
        };
        let demands = Demands { needs, after, sweep: sweep.as_ref().map(skip), replicas };
        if json_line(&demands).len() > MAX_ENTRY_BYTES {
            return Err((
                Refusal::Invalid,
                "the sweep's indices are too scattered; use a range without gaps".into(),
            ));
        }
        let columns = sweep.as_ref().map(|sweep| sweep.columns.clone());
        let sealed =
            Sealed { submission: job.submission, admitted: Some((admitted.clone(), gang)), needs, columns };
        let mut pieces = vec![(self.encrypt)(job_id.as_str(), json_line(&sealed))];
        let pages = sweep.iter().flat_map(|sweep| sweep.rows.chunks(ROWS_IN_PAGE)).enumerate();
        pieces.extend(pages.map(|(page, rows)| (self.encrypt)(&page_name(&job_id, page), json_line(&rows))));
        if pieces.len() == 1 && (sweep.is_some() || replicas.is_some()) {
            pieces.push(String::new());
        }
        let events = [
            (gang.nodes > 1).then_some(EventKind::NodesRequested(gang)),
            (demands != Demands::default()).then_some(EventKind::DemandsNoted(demands)),
            Some(EventKind::JobSubmitted(Submitted {
                sealed: pieces.join(&PAGE_SEPARATOR.to_string()),
                ..admitted
            })),
        ];
        let about = Some(JobRef { job: job.name, job_id, attempt: 1 });
        Ok(events.into_iter().flatten().map(|what| (what, about.clone())).collect())
    }

    fn check(
        &self,
        caller: &Caller,
        new: &NewSubmission,
        uid: u32,
        (job_id, home): (&JobId, &str),
    ) -> Result<(), Refused> {
        let (cluster, max_jobs) = (&self.controller.cluster, self.controller.rules.users.max_jobs);
        Err(if !caller.is_operator && Some(uid) != caller.uid {
            (Refusal::Forbidden, "only an operator may submit a job as another user".into())
        } else if !caller.is_operator && new.job.terms.priority == Priority::High {
            (Refusal::Forbidden, "high priority takes an operator's token".into())
        } else if uid == 0 && !self.allow_root_jobs {
            (
                Refusal::Forbidden,
                "this site runs no job as root; submit it with --user, or set allow_root_jobs".into(),
            )
        } else if let Some(fault) = new.fault() {
            (Refusal::Invalid, fault)
        } else if new.request_id.is_some() && cluster.jobs.contains_key(job_id) {
            return Ok(());
        } else if let Some(twin) = cluster.job_in(home) {
            (
                Refusal::Conflict,
                format!(
                    "this job is there already as {twin}; cancel that, or give this one its own name and checkpoints"
                ),
            )
        } else if !caller.is_operator && cluster.unfinished_submissions_of(uid) >= max_jobs {
            (Refusal::Unavailable, format!("user {uid} has the limit of {max_jobs} unfinished jobs"))
        } else if cluster.unfinished_submissions() >= MAX_JOBS {
            (Refusal::Unavailable, format!("the site has its limit of {MAX_JOBS} unfinished jobs"))
        } else {
            return Ok(());
        })
    }
}
