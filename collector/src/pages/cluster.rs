//! The cluster at a glance. Its size does not grow with the site's: lists have pages, and the map groups nodes.

use std::collections::HashSet;

use askama::Template;
use jiff::Timestamp;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use relume_control::status::words::{ago, core_hours, or_dash};
use relume_control::status::{JobStatus, NodeStatus, Status};
use relume_protocol::event::{Event, EventKind, words};
use relume_protocol::id::NodeName;
use serde::Deserialize;

use super::{Line, Request, STYLE, plain, requests};

const ROWS: usize = 20;
const RECENT: usize = 8;
const CELLS: usize = 512;

/// What is searched for, and how many pages of each list are skipped.
#[derive(Clone, Default, Deserialize)]
#[serde(default)]
pub struct Listing {
    q: String,
    findings: usize,
    jobs: usize,
    nodes: usize,
}

struct List<T> {
    rows: Vec<T>,
    first: usize,
    total: usize,
    earlier: Option<String>,
    later: Option<String>,
}

impl Listing {
    fn link(&self) -> String {
        let Self { q, findings, jobs, nodes } = self;
        format!(
            "/?q={}&findings={findings}&jobs={jobs}&nodes={nodes}",
            utf8_percent_encode(q, NON_ALPHANUMERIC)
        )
    }

    fn list<T, R>(&self, items: Vec<T>, field: fn(&mut Self) -> &mut usize, row: impl Fn(T) -> R) -> List<R> {
        let (total, mut listing) = (items.len(), self.clone());
        let last = total.saturating_sub(1) / ROWS;
        let page = last.min(*field(&mut listing));
        let mut link = |page| {
            *field(&mut listing) = page;
            listing.link()
        };
        let (earlier, later) = (page.checked_sub(1).map(&mut link), (page < last).then(|| link(page + 1)));
        List {
            rows: items.into_iter().skip(page * ROWS).take(ROWS).map(row).collect(),
            first: page * ROWS + 1,
            total,
            earlier,
            later,
        }
    }
}

struct FindingRow {
    id: String,
    kind: &'static str,
    line: Line,
    node: String,
    culprit: String,
    evidence: String,
    age: String,
}

/// One node or a few neighbours by name, which look as the worst of them does.
struct Cell {
    node: String,
    tone: &'static str,
    title: String,
}

#[derive(Template)]
#[template(path = "cluster.html")]
struct Page<'a> {
    is_file: bool,
    status: &'a Status,
    now: Timestamp,
    search: &'a str,
    tiles: [(&'static str, String, &'static str); 5],
    requests: Vec<Request>,
    findings: List<FindingRow>,
    recent: Vec<Line>,
    jobs: List<(&'a JobStatus, &'static str)>,
    nodes: List<(&'a NodeStatus, &'static str)>,
    cells: Vec<Cell>,
}

/// The lower, the worse.
fn gravity(node: &NodeStatus, troubled: &HashSet<&NodeName>) -> (u8, &'static str) {
    match node.load.cpu_busy_share {
        _ if node.standing.lost || node.standing.twin || !node.live => (0, "bad"),
        _ if troubled.contains(&node.node) => (1, "warn"),
        _ if node.standing.drained => (2, "calm"),
        Some(0.25..) => (3, "good"),
        _ => (3, "good idle"),
    }
}

pub fn cluster(
    status: &Status,
    recent: &[Event],
    listing: &Listing,
    now: Timestamp,
) -> askama::Result<String> {
    let wanted = listing.q.trim().to_lowercase();
    let is_wanted =
        |texts: &[&str]| wanted.is_empty() || texts.iter().any(|text| text.to_lowercase().contains(&wanted));
    let is_event_wanted = |event: &&Event| {
        is_wanted(&[
            words::subject(event),
            event.what.node().map_or("", NodeName::as_str),
            event.what.id().unwrap_or(""),
        ])
    };
    let troubled_nodes: HashSet<_> = status.findings.iter().filter_map(|event| event.what.node()).collect();
    let troubled_jobs = status.troubled_jobs();
    let mut findings: Vec<_> = status.findings.iter().filter(is_event_wanted).collect();
    findings.sort_by_key(|event| std::cmp::Reverse(event.time));
    let findings = findings.into_iter().filter_map(|event| {
        if let EventKind::FindingOpened(it) = &event.what { Some((event, it)) } else { None }
    });
    let findings = listing.list(
        findings.collect(),
        |it| &mut it.findings,
        |(event, finding)| FindingRow {
            id: finding.id.to_string(),
            kind: words::kind(finding.kind),
            line: event.into(),
            node: finding.node.to_string(),
            culprit: or_dash(finding.culprit.as_ref(), plain),
            evidence: plain(&finding.evidence),
            age: ago(event.time, now),
        },
    );

    let mut jobs = status.jobs_by_urgency();
    jobs.retain(|job| {
        is_wanted(&[&job.job, job.job_id.as_str(), &job.place(), &job.state])
            || job.nodes.iter().any(|node| is_wanted(&[node.as_str()]))
    });
    let tone = |job: &JobStatus| match job.state.as_str() {
        "failed" | "lost" => "bad",
        _ if job.finished => "calm",
        _ if troubled_jobs.contains(&job.job_id) || job.is_troubled() => "warn",
        "running" | "saving" | "watched" => "good",
        _ => "act",
    };

    let mut nodes: Vec<_> =
        status.nodes.iter().filter(|node| is_wanted(&[node.node.as_str(), &node.state()])).collect();
    let cell = |group: &[&NodeStatus]| {
        let worst = group.iter().min_by_key(|node| gravity(node, &troubled_nodes))?;
        let others = if group.len() > 1 {
            format!(", the worst of {} to {}", group[0].node, group.last()?.node)
        } else {
            String::new()
        };
        Some(Cell {
            node: worst.node.to_string(),
            tone: gravity(worst, &troubled_nodes).1,
            title: format!("{}: {}{others}", worst.node, worst.state()),
        })
    };
    let cells = nodes.chunks(nodes.len().div_ceil(CELLS).max(1)).filter_map(cell).collect();
    nodes.sort_by_key(|node| gravity(node, &troubled_nodes).0);

    let (up, running) = (
        status.nodes.iter().filter(|node| node.live).count(),
        status.runnable().filter(|job| job.cpu_cores.is_some()).count(),
    );
    let unless_none = |count: usize, tone| if count == 0 { "" } else { tone };
    let page = Page {
        is_file: false,
        status,
        now,
        search: &listing.q,
        tiles: [
            (
                "Nodes up",
                format!("{up} of {}", status.nodes.len()),
                unless_none(status.nodes.len() - up, "bad"),
            ),
            ("Jobs running", running.to_string(), ""),
            ("Open findings", status.findings.len().to_string(), unless_none(status.findings.len(), "warn")),
            (
                "Awaiting approval",
                status.approvals.len().to_string(),
                unless_none(status.approvals.len(), "act"),
            ),
            ("Core-hours at risk", core_hours(status.at_risk_core_seconds()), ""),
        ],
        requests: requests(status.approvals.iter().filter(is_event_wanted).take(ROWS)),
        findings,
        recent: recent.iter().filter(is_event_wanted).take(RECENT).map(Line::from).collect(),
        jobs: listing.list(jobs, |it| &mut it.jobs, |job| (job, tone(job))),
        nodes: listing.list(nodes, |it| &mut it.nodes, |node| (node, gravity(node, &troubled_nodes).1)),
        cells,
    };
    page.render()
}
