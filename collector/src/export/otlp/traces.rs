//! An incident as a trace: a root for the whole, a span for each action, and one below that for each of its steps.
//!
//! Ids follow from those in the journal, so any collector makes the same trace.

use std::time::SystemTime;

use jiff::Timestamp;
use opentelemetry::trace::{SpanContext, SpanKind, Status};
use opentelemetry::{KeyValue, SpanId, TraceFlags, TraceId};
use opentelemetry_sdk::trace::SpanData;
use relume_protocol::event::{Action, Event, EventKind, Outcome, ResumeVerdict, words};
use relume_protocol::id::stable_hash;

use super::{number, scope, text};
use crate::explanation::Incident;

fn id(of: &str) -> u64 {
    stable_hash(of.as_bytes())
}

fn system_time(time: Timestamp) -> SystemTime {
    time.try_into().unwrap_or(SystemTime::UNIX_EPOCH)
}

/// The step that this event completes.
fn step(what: &EventKind) -> Option<&'static str> {
    Some(match what {
        EventKind::CheckpointCompleted { .. } => "checkpoint",
        EventKind::CheckpointStored { .. } => "store",
        EventKind::AttemptEnded { .. } => "stop",
        EventKind::AttemptStarted { .. } => "start",
        EventKind::ProgressResumed { .. }
        | EventKind::ResumeChecked { verdict: ResumeVerdict::Resumed, .. } => "resume",
        _ => return None,
    })
}

fn attributes(event: &Event) -> Vec<KeyValue> {
    let mut attributes = vec![text("relume.detail", words::sentence(event, None))];
    attributes.extend(event.what.id().map(|id| text("relume.id", id)));
    attributes.extend(event.what.node().map(|node| text("host.name", node)));
    if let Some(about) = &event.about {
        attributes.extend([
            text("relume.job.id", &about.job_id),
            text("relume.job.name", &about.job),
            number("relume.attempt", about.attempt),
        ]);
    }
    attributes
}

pub fn of(incident: &Incident) -> Vec<SpanData> {
    let events = &incident.events;
    let Some(cause) = events.iter().find(|event| event.what.id().is_some()) else { return Vec::new() };
    let trace_id =
        TraceId::from(u128::from(id(&incident.id)) << 64 | u128::from(id(&format!("trace {}", incident.id))));
    // Two hosts' clocks may have stamped the two ends.
    let span = |name: String, key: &str, parent_span_id, event: &Event, [from, to]: [Timestamp; 2]| {
        let span_id = id(&format!("{} {key}", incident.id)).into();
        SpanData {
            span_context: SpanContext::new(trace_id, span_id, TraceFlags::SAMPLED, false, Default::default()),
            parent_span_id,
            parent_span_is_remote: false,
            span_kind: SpanKind::Internal,
            name: name.into(),
            start_time: system_time(from),
            end_time: system_time(to.max(from)),
            attributes: attributes(event),
            dropped_attributes_count: 0,
            events: Default::default(),
            links: Default::default(),
            status: Status::Unset,
            instrumentation_scope: scope(),
        }
    };
    let kind = match &cause.what {
        EventKind::FindingOpened(finding) => finding.kind.as_str(),
        EventKind::AlertReceived(_) => "alert",
        other => other.action().map_or("unknown", |action| action.reason.as_str()),
    };
    let end = events.iter().map(|event| event.time).max().unwrap_or(cause.time);
    let mut spans =
        vec![span(format!("incident {kind}"), "root", SpanId::INVALID, cause, [events[0].time, end])];
    let root = spans[0].span_context.span_id();

    for (index, event) in events.iter().enumerate() {
        let (EventKind::ActionStarted(action) | EventKind::ActionWithheld(action)) = &event.what else {
            continue;
        };
        if let EventKind::ActionWithheld(Action { action: kind, id, reason, .. }) = &event.what {
            spans.push(span(
                format!("{kind} withheld"),
                &format!("{id} {reason}"),
                root,
                event,
                [event.time; 2],
            ));
            continue;
        }
        let later = events[index + 1..]
            .iter()
            .filter(|it| it.about.as_ref().map(|it| &it.job_id) == event.about.as_ref().map(|it| &it.job_id));
        let course: Vec<_> = later.take_while(|it| !matches!(it.what, EventKind::ActionStarted(_))).collect();
        let mut whole = span(action.action.to_string(), action.id.as_str(), root, event, [event.time; 2]);
        let (mut since, mut last) = (event.time, "");
        for (count, it) in course.into_iter().enumerate() {
            if let Some(name) = step(&it.what)
                && last != "resume"
            {
                // A new attempt's first checkpoint is its first progress too.
                let name = if last == "start" && name == "checkpoint" { "resume" } else { name };
                last = name;
                spans.push(span(
                    name.into(),
                    &format!("{} {count}", action.id),
                    whole.span_context.span_id(),
                    it,
                    [since, it.time],
                ));
                since = it.time;
            } else if let EventKind::ActionFinished { action, outcome } = &it.what {
                whole.attributes.push(text("relume.outcome", outcome));
                whole.status = match outcome {
                    Outcome::Failed => {
                        Status::error(relume_protocol::text::Plain(&action.detail).to_string())
                    }
                    _ => Status::Unset,
                };
            } else {
                continue;
            }
            whole.end_time = whole.end_time.max(system_time(it.time));
        }
        spans.push(whole);
    }
    spans
}

#[cfg(test)]
mod tests {
    use super::*;
    use relume_control::testing::leak;

    #[test]
    fn a_leak_is_one_trace_from_the_finding_to_resumed_progress() {
        let spans = of(&Incident::of("f-1", leak().iter().map(|entry| &entry.event)));
        let told = |span: &SpanData| {
            let parent = spans.iter().find(|it| it.span_context.span_id() == span.parent_span_id);
            let [from, to] =
                [span.start_time, span.end_time].map(|it| Timestamp::try_from(it).unwrap().as_second());
            format!("{}/{} {from}-{to}", parent.map_or("", |it| &it.name), span.name)
        };
        let expected = [
            "/incident memory_leak 20-38",
            "restart/checkpoint 30-32",
            "restart/stop 32-33",
            "restart/start 33-35",
            "restart/resume 35-38",
            "incident memory_leak/restart 30-38",
        ];
        assert_eq!(spans.iter().map(told).collect::<Vec<_>>(), expected);
        assert!(spans.iter().all(|span| span.span_context.trace_id() == spans[0].span_context.trace_id()));
    }
}
