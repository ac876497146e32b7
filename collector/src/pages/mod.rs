//! The pages, and the same as one file. They are rendered whole, with charts as SVG, and the templates escape all text.
//! A short script keeps them up to date, and sends what their buttons ask to the API.

mod chart;
mod cluster;
mod lanes;
#[cfg(test)]
mod tests;

use std::fmt::Display;

use askama::Template;
use jiff::Timestamp;
use relume_analytics::usage::table::Grouping;
use relume_protocol::event::{Event, EventKind, Outcome, ResumeVerdict, words};
use relume_protocol::text::Plain;
use relume_protocol::units::parse_duration;
use serde::Deserialize;

use crate::explanation::{Explanation, Subject, Timeline};
use crate::usage::site::SiteUsage;
use chart::{Axis, Chart};
pub(crate) use cluster::{Listing, cluster};
use lanes::Lanes;

pub(crate) const STYLE: &str = include_str!("../../templates/style.css");
pub(crate) const SCRIPT: &str = include_str!("../../templates/live.js");
const RANGES: [&str; 4] = ["5m", "1h", "1d", "7d"];

fn plain(text: impl Display) -> String {
    Plain(text).to_string()
}

/// An event, as a line of a list.
struct Line {
    time: String,
    subject: String,
    /// The ids that its subject and its text lead to.
    subject_id: Option<String>,
    id: Option<String>,
    text: String,
    tone: &'static str,
}

fn tone(what: &EventKind) -> &'static str {
    match what {
        EventKind::ActionFinished { outcome: Outcome::Failed, .. }
        | EventKind::ResumeChecked { verdict: ResumeVerdict::Ignored, .. }
        | EventKind::JobFinished { outcome: Outcome::Failed, .. }
        | EventKind::NodeLost { .. } => "bad",
        EventKind::FindingOpened(_)
        | EventKind::AlertReceived(_)
        | EventKind::CheckpointRejected { .. }
        | EventKind::CheckpointFailed { .. } => "warn",
        EventKind::ActionFinished { outcome: Outcome::Succeeded, .. }
        | EventKind::ResumeChecked { verdict: ResumeVerdict::Resumed, .. } => "good",
        EventKind::ActionStarted(_) => "act",
        _ => "calm",
    }
}

impl From<&Event> for Line {
    fn from(event: &Event) -> Self {
        let job = event.about.as_ref().map(|about| about.job_id.to_string());
        Self {
            time: event.time.strftime("%b %d %H:%M:%S").to_string(),
            subject: plain(words::subject(event)),
            subject_id: job.or(event.what.node().map(ToString::to_string)),
            id: event.what.id().map(String::from),
            text: plain(words::sentence(event, None)),
            tone: tone(&event.what),
        }
    }
}

/// An action that awaits an operator.
struct Request {
    id: String,
    text: String,
}

fn requests<'a>(awaiting: impl IntoIterator<Item = &'a Event>) -> Vec<Request> {
    let request = |event: &Event| {
        let action = event.what.action()?;
        let why = action.detail.rsplit_once(", but it awaits").map_or(&*action.detail, |it| it.0);
        let to = action.to.as_ref().map_or_else(String::new, |to| format!(" to {to}"));
        let text =
            plain(format_args!("A {} of {}{to}: {why}", words::noun(action.action), words::subject(event)));
        Some(Request { id: action.id.to_string(), text })
    };
    awaiting.into_iter().filter_map(request).collect()
}

#[derive(Default, Deserialize)]
pub(crate) struct Range {
    last: Option<String>,
}

#[derive(Template)]
#[template(path = "explanation.html")]
struct ExplanationPage<'a> {
    is_file: bool,
    is_finding: bool,
    explanation: &'a Explanation,
    last: &'a str,
    requests: Vec<Request>,
    axis: Axis,
    lanes: Lanes,
    charts: Vec<Chart>,
    lines: Vec<Line>,
}

fn render(timeline: &Timeline, range: &Range, now: Timestamp, is_file: bool) -> askama::Result<String> {
    let last = range.last.as_deref().unwrap_or("");
    let (explanation, axis) = (&timeline.explanation, Axis::of(timeline, parse_duration(last).ok(), now));
    let page = ExplanationPage {
        is_file,
        is_finding: explanation.events.iter().any(
            |event| matches!(&event.what, EventKind::FindingOpened(it) if it.id.as_str() == explanation.id),
        ),
        explanation,
        last,
        requests: requests(&explanation.awaiting),
        lanes: Lanes::of(&timeline.events, &timeline.points, &axis, explanation.job.is_some()),
        charts: chart::of(timeline, &axis),
        lines: explanation.events.iter().map(Line::from).collect(),
        axis,
    };
    page.render()
}

pub(crate) fn explanation(timeline: &Timeline, range: &Range, now: Timestamp) -> askama::Result<String> {
    render(timeline, range, now, false)
}

/// One HTML file, with no script and no reference to anything outside it.
pub fn file(timeline: &Timeline, now: Timestamp) -> askama::Result<String> {
    render(timeline, &Range::default(), now, true)
}

#[derive(Template)]
#[template(path = "refusal.html")]
struct Refusal<'a> {
    is_file: bool,
    cause: &'a str,
    needs_token: bool,
}

pub(crate) fn refusal(cause: &str, needs_token: bool) -> askama::Result<String> {
    Refusal { is_file: false, cause, needs_token }.render()
}

#[derive(Template)]
#[template(path = "usage.html")]
struct UsagePage<'a> {
    is_file: bool,
    usage: &'a SiteUsage,
    since: &'a str,
    titles: Vec<&'static str>,
    /// Each with the id that its first cell leads to.
    rows: Vec<(Option<&'a String>, Vec<String>)>,
}

impl UsagePage<'_> {
    fn is_chosen(&self, span: &str) -> bool {
        self.since == span
    }
}

pub(crate) fn usage(usage: &SiteUsage, since: &str) -> askama::Result<String> {
    let (titles, cells) = usage.table();
    let rows = usage.rows.iter().map(|row| row.job_id.as_ref().or(row.node.as_ref())).zip(cells).collect();
    UsagePage { is_file: false, usage, since, titles, rows }.render()
}
