//! Which job a name stands for, when several may have it.

use jiff::Timestamp;
use relume_protocol::id::JobId;

use super::JobStatus;
use super::words::or_dash;
use crate::cluster::Job;

const LISTED: usize = 20;

/// What tells a job from others of its name.
pub struct Namesake<'a> {
    id: &'a JobId,
    since: Option<Timestamp>,
    state: &'a str,
    has_finished: bool,
}

impl<'a> From<&'a Job> for Namesake<'a> {
    fn from(job: &'a Job) -> Self {
        let state = job.outcome().map_or("unfinished", |it| it.as_str());
        Self { id: &job.about.job_id, since: job.known_since, state, has_finished: job.outcome().is_some() }
    }
}

impl<'a> From<&'a JobStatus> for Namesake<'a> {
    fn from(job: &'a JobStatus) -> Self {
        Self { id: &job.job_id, since: job.known_since, state: &job.state, has_finished: job.finished }
    }
}

/// It lists the jobs, the latest first.
#[derive(Debug)]
pub struct Ambiguous(pub String);

/// The job that a name stands for, and the finished ones that have it too.
pub type Chosen = (JobId, Vec<JobId>);

/// Of the jobs that are called `name`, the only one, or the only one that has not finished.
pub fn choose<'a>(
    name: &str,
    jobs: impl IntoIterator<Item: Into<Namesake<'a>>>,
) -> Result<Option<Chosen>, Ambiguous> {
    let mut jobs: Vec<Namesake> = jobs.into_iter().map(Into::into).collect();
    jobs.sort_by_key(|job| (job.has_finished, std::cmp::Reverse(job.since)));
    match &jobs[..] {
        [] => Ok(None),
        [first, others @ ..]
            if others.first().is_none_or(|second| second.has_finished && !first.has_finished) =>
        {
            Ok(Some((first.id.clone(), others.iter().map(|it| it.id.clone()).collect())))
        }
        _ => {
            let line = |Namesake { id, since, state, .. }: &Namesake| {
                format!(
                    "\n  {id}  {}  {state}",
                    or_dash(*since, |time| time.strftime("%Y-%m-%d %H:%M:%S UTC").to_string())
                )
            };
            let lines: String = jobs.iter().take(LISTED).map(line).collect();
            Err(Ambiguous(format!("{} jobs are called {name:?}; give an id:{lines}", jobs.len())))
        }
    }
}
