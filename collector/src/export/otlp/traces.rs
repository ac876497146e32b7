//! An incident as a trace: a root for the whole, a span for each action, and one below that for each of its steps.
//!
//! Ids follow from those in the journal, so any collector makes the same trace.

use jiff::Timestamp;
use opentelemetry_proto::tonic::common::v1::KeyValue;
use opentelemetry_proto::tonic::trace::v1::{Span, Status, span, status};
use relume_protocol::event::{Action, Event, EventKind, Outcome, words};
use relume_protocol::id::stable_hash;

use super::{nanos, number, text};
use crate::explanation::Incident;

fn id(of: &str) -> Vec<u8> {
    stable_hash(of.as_bytes()).to_be_bytes().into()
}

/// The step that this event completes.
fn step(what: &EventKind) -> Option<&'static str> {
    Some(match what {
        EventKind::CheckpointCompleted { .. } => "checkpoint",
        EventKind::CheckpointStored { .. } => "store",
        EventKind::AttemptEnded { .. } => "stop",
        EventKind::AttemptStarted { .. } => "start",
        EventKind::ProgressResumed { .. } => "resume",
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

pub fn of(incident: &Incident) -> Vec<Span> {
    let events = &incident.events;
    let Some(cause) = events.iter().find(|event| event.what.id().is_some()) else { return Vec::new() };
    let trace_id = [id(&incident.id), id(&format!("trace {}", incident.id))].concat();
    // Two hosts' clocks may have stamped the two ends.
    let span = |name: String, key: &str, parent: &[u8], event: &Event, [from, to]: [Timestamp; 2]| Span {
        trace_id: trace_id.clone(),
        span_id: id(&format!("{} {key}", incident.id)),
        parent_span_id: parent.into(),
        name,
        kind: span::SpanKind::Internal.into(),
        start_time_unix_nano: nanos(from),
        end_time_unix_nano: nanos(to.max(from)),
        attributes: attributes(event),
        ..Span::default()
    };
    let kind = match &cause.what {
        EventKind::FindingOpened(finding) => finding.kind.as_str(),
        EventKind::AlertReceived(_) => "alert",
        other => other.action().map_or("unknown", |action| action.reason.as_str()),
    };
    let end = events.iter().map(|event| event.time).max().unwrap_or(cause.time);
    let mut spans = vec![span(format!("incident {kind}"), "root", &[], cause, [events[0].time, end])];
    let root = spans[0].span_id.clone();

    for (index, event) in events.iter().enumerate() {
        let (EventKind::ActionStarted(action) | EventKind::ActionWithheld(action)) = &event.what else {
            continue;
        };
        if let EventKind::ActionWithheld(Action { action: kind, id, reason, .. }) = &event.what {
            spans.push(span(
                format!("{kind} withheld"),
                &format!("{id} {reason}"),
                &root,
                event,
                [event.time; 2],
            ));
            continue;
        }
        let later = events[index + 1..]
            .iter()
            .filter(|it| it.about.as_ref().map(|it| &it.job_id) == event.about.as_ref().map(|it| &it.job_id));
        let course: Vec<_> = later.take_while(|it| !matches!(it.what, EventKind::ActionStarted(_))).collect();
        let mut whole = span(action.action.to_string(), action.id.as_str(), &root, event, [event.time; 2]);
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
                    &whole.span_id,
                    it,
                    [since, it.time],
                ));
                since = it.time;
            } else if let EventKind::ActionFinished { action, outcome } = &it.what {
                whole.attributes.push(text("relume.outcome", outcome));
                let failure = Status {
                    message: relume_protocol::text::Plain(&action.detail).to_string(),
                    code: status::StatusCode::Error.into(),
                };
                whole.status = (*outcome == Outcome::Failed).then_some(failure);
            } else {
                continue;
            }
            whole.end_time_unix_nano = whole.end_time_unix_nano.max(nanos(it.time));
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
        let told = |span: &Span| {
            let parent = spans.iter().find(|it| it.span_id == span.parent_span_id).map_or("", |it| &it.name);
            format!(
                "{parent}/{} {}-{}",
                span.name,
                span.start_time_unix_nano / 1_000_000_000,
                span.end_time_unix_nano / 1_000_000_000
            )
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
        assert!(spans.iter().all(|span| span.trace_id.len() == 16 && span.trace_id == spans[0].trace_id));
    }
}
