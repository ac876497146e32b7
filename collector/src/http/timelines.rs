//! A timeline with all that this collector does not have at hand: what its job has used, and the points of the past.

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use relume_control::admission::{Caller, Refused};
use relume_protocol::event::{EventKind, Failure};
use relume_protocol::id::JobId;

use super::gather::gather;
use super::reads::refusal;
use super::{Api, blocking};
use crate::explanation::{Explanation, Records, Subject, Timeline};
use crate::lock;
use crate::observed::{Question, Stay};

/// Of a node's chart, before this collector's start.
const NODES_PAST: Duration = Duration::from_secs(86_400);

/// Where the job ran before `until`.
fn stays(timeline: &Timeline, until: Timestamp) -> Vec<Stay> {
    let mut stays = Vec::<Stay>::new();
    for event in timeline.events.iter().filter(|event| event.time < until) {
        let (begins, ends) = match &event.what {
            EventKind::AttemptStarted { node, nodes, .. } => (Some(nodes.first().unwrap_or(node)), true),
            what => (None, matches!(what, EventKind::AttemptEnded { .. } | EventKind::JobFinished { .. })),
        };
        if let Some(last) = stays.last_mut().filter(|_| ends) {
            last.to = last.to.min(event.time);
        }
        stays.extend(begins.map(|node| Stay { node: node.clone(), from: event.time, to: until }));
    }
    stays
}

impl Api {
    /// With the points that are in memory.
    fn timeline_at_hand(&self, id: &str, caller: Option<Caller>) -> Result<(Records, Timeline), Refused> {
        let key = self.shared.bus.key().clone();
        let unseal = move |job: &JobId, sealed: &str| {
            caller
                .as_ref()
                .filter(|caller| caller.is_operator || caller.uid.is_some_and(|uid| job.belongs_to(uid)))?;
            serde_json::from_slice(&key.decrypt(&Failure::sealed_for(job), sealed)?).ok()
        };
        let (journal, status) = (self.shared.journal.clone(), self.shared.status());
        let records = Records { journal, status, now: Timestamp::now(), unseal: Box::new(unseal) };
        let mut timeline = records.timeline(id).map_err(refusal)?;
        if let Some(tracks) = self.shared.tracks.as_ref().map(lock) {
            let track = match &timeline.explanation {
                Explanation { job: Some(job), .. } => tracks.jobs.get(&job.job_id),
                Explanation { node, .. } => node.as_ref().and_then(|node| tracks.nodes.get(node)),
            };
            timeline.points = track.map(|track| track.points.clone()).unwrap_or_default();
        }
        Ok((records, timeline))
    }

    /// `None` if memory has all.
    fn past_of(&self, timeline: &Timeline) -> Option<Question> {
        let (job, started_at) = (timeline.explanation.job.as_ref(), self.shared.started_at);
        let stays = match job {
            Some(job) if job.finished && timeline.points.is_empty() => {
                stays(timeline, timeline.events.last()?.time)
            }
            Some(_) => stays(timeline, started_at),
            None => vec![Stay {
                node: timeline.explanation.node.clone()?,
                from: started_at - NODES_PAST,
                to: started_at,
            }],
        };
        (!stays.is_empty()).then(|| Question::Chart { job: job.map(|job| job.job_id.clone()), stays })
    }
}

pub async fn timeline(
    api: &Arc<Api>,
    id: String,
    caller: Option<Caller>,
    wants_points: bool,
) -> Result<Timeline, Refused> {
    let (records, mut timeline) = blocking(api.clone(), move |api| api.timeline_at_hand(&id, caller)).await?;
    let mut gaps = Vec::new();
    if let Some(question) = api.past_of(&timeline).filter(|_| wants_points) {
        let mut past = gather(api, question).await;
        past.points.retain(|point| timeline.points.first().is_none_or(|first| point.time < first.time));
        past.points.sort_by_key(|point| point.time);
        timeline.points.splice(..0, past.points);
        gaps = past.gaps;
    }
    let job = timeline.explanation.job.as_ref().filter(|_| timeline.explanation.subject == Subject::Job);
    if let Some((job, (since, as_of))) = job.zip(timeline.span()) {
        let found = gather(api, Question::OfJobs { jobs: vec![job.job_id.clone()], since, as_of }).await;
        gaps.extend(found.gaps);
        let add = move |_: &Api| records.add_usage(&mut timeline, &found.uses).map(|()| timeline);
        timeline = blocking(api.clone(), add).await.map_err(refusal)?;
    }
    gaps.dedup();
    gaps.into_iter().for_each(|gap| timeline.explanation.say("Missing", gap));
    Ok(timeline)
}
