use std::collections::HashSet;
use std::io::Write;
use std::time::Duration;

use jiff::Timestamp;
use relume_collector::EventPage;
use relume_protocol::event::{Entry, Event, json_line, words};
use relume_protocol::id::{JobId, NodeName};
use relume_protocol::units::parse_duration;
use serde::Deserialize;
use serde_json::Value;

use crate::client::Client;
use crate::daemon::Wrong;
use crate::source::{Reach, Source};
use crate::{local_jobs, narrate};

const FOLLOW_EVERY: Duration = Duration::from_millis(250);

/// Print the journal: a collector's, or that of this user's local jobs
#[derive(clap::Args)]
#[command(after_help = "Example:\n  relume events --since now --follow --config /etc/relume/relume.toml")]
pub struct Args {
    #[command(flatten)]
    source: Source,
    /// Print one JSON object for each line
    #[arg(long)]
    json: bool,
    /// Keep printing new events
    #[arg(long)]
    follow: bool,
    /// Only events from this time on: `now`, a duration before now such as 2h, or 2026-01-31T12:00:00Z
    #[arg(long, value_name = "TIME", value_parser = parse_since)]
    since: Option<Since>,
    /// Only events before this time, written in the same way
    #[arg(long, value_name = "TIME", value_parser = parse_time, conflicts_with = "follow")]
    until: Option<Timestamp>,
    /// Only events that name this node
    #[arg(long)]
    node: Option<NodeName>,
    /// Only those of the job with this id, or of the jobs with this name
    #[arg(long)]
    job: Option<String>,
}

#[derive(Clone, Copy, PartialEq)]
enum Since {
    /// The journal's end, whatever the clocks say.
    Now,
    Time(Timestamp),
}

fn parse_since(text: &str) -> Result<Since, String> {
    if text.trim().eq_ignore_ascii_case("now") { Ok(Since::Now) } else { parse_time(text).map(Since::Time) }
}

/// A time without an offset is in UTC, as the journal is printed.
pub fn parse_time(text: &str) -> Result<Timestamp, String> {
    let text = text.trim().trim_end_matches(" UTC");
    let in_utc = || jiff::tz::Offset::UTC.to_timestamp(text.parse().ok()?).ok();
    let ago = || Some(Timestamp::now() - parse_duration(text).ok()?);
    let now = || text.eq_ignore_ascii_case("now").then(Timestamp::now);
    text.parse().ok().or_else(in_utc).or_else(ago).or_else(now).ok_or_else(|| {
        format!("{text:?} is not a time: write a duration before now such as 2h, or a date such as 2026-01-31 12:00 (in UTC) or 2026-01-31T12:00+01:00")
    })
}

impl Args {
    fn wants(&self, event: &Event) -> bool {
        let is_its = |wanted: &String| {
            event.about.as_ref().is_some_and(|it| it.job == *wanted || it.job_id.as_str() == wanted)
        };
        !matches!(self.since, Some(Since::Time(since)) if event.time < since)
            && self.until.is_none_or(|until| event.time < until)
            && self.node.as_ref().is_none_or(|node| event.what.node() == Some(node))
            && self.job.as_ref().is_none_or(is_its)
    }

    /// The part of that which a collector's indexes can do.
    fn query(&self) -> String {
        let since =
            if let Some(Since::Time(time)) = self.since { Some(format!("&since={time}")) } else { None };
        let job = self.job.as_ref().and_then(|job| job.parse::<JobId>().ok()).filter(|id| id.is_drawn());
        let parts = [
            since,
            self.node.as_ref().map(|node| format!("&node={node}")),
            job.map(|id| format!("&job_id={id}")),
        ];
        parts.into_iter().flatten().collect()
    }
}

pub fn run(args: &Args, out: &mut impl Write) -> anyhow::Result<()> {
    if let (Some(Since::Time(since)), Some(until)) = (args.since, args.until) {
        anyhow::ensure!(since < until, Wrong(format!("--since is {since:.0}, which is not before --until")));
    }
    let Reach { client, is_named } = args.source.reach()?;
    let mut local = LocalEvents { printed: HashSet::new(), is_wanted: !is_named };
    local.print_new(args, args.since == Some(Since::Now), out)?;
    if let Some(client) = client {
        return of_site(args, &client, &mut local, out);
    }
    if !args.follow {
        return Ok(());
    }
    loop {
        std::thread::sleep(4 * FOLLOW_EVERY);
        local.print_new(args, false, out)?;
    }
}

pub fn print(event: &Event, json: bool, out: &mut impl Write) -> std::io::Result<()> {
    if json { out.write_all(&json_line(event)) } else { writeln!(out, "{}", words::journal_line(event)) }
}

fn of_site(
    args: &Args,
    client: &Client,
    local: &mut LocalEvents,
    out: &mut impl Write,
) -> anyhow::Result<()> {
    // No event is that late, so the page is empty and leads to the journal's end.
    match args.since {
        Some(Since::Now) => {}
        Some(Since::Time(time)) => client.note_trimming(Some(time))?,
        None => client.note_trimming(None)?,
    }
    let end = || client.get::<EventPage>("events?since=9999-01-01T00:00:00Z").map(|page| page.next);
    let page_after = |after| client.get::<EventPage>(&format!("events?after={after}{}", args.query()));
    let mut page = page_after(if args.since == Some(Since::Now) { end()? } else { 0 })?;
    let mut is_lost = false;
    while args.follow || !page.events.is_empty() {
        if page.events.is_empty() {
            std::thread::sleep(FOLLOW_EVERY);
            local.print_new(args, false, out)?;
        }
        for mut event in page.events.drain(..) {
            if local.has_printed(&event) {
                continue;
            }
            // As it was written, so that what a newer collector adds is not lost, less the journal's own numbering.
            if let Value::Object(fields) = &mut event {
                fields.retain(|name, _| !Entry::FIELDS.contains(&name.as_str()));
            }
            match Event::deserialize(&event) {
                Ok(event) if !args.wants(&event) => {}
                Ok(event) if !args.json => print(&event, false, out)?,
                _ => out.write_all(&json_line(&event))?,
            }
        }
        match page_after(page.next) {
            Ok(next) => (page, is_lost) = (next, false),
            Err(error) if !args.follow => return Err(error),
            Err(error) if !std::mem::replace(&mut is_lost, true) => {
                narrate::say(format_args!("{error}; waiting for it"))
            }
            Err(_) => {}
        }
    }
    Ok(())
}

/// The entries of this user's local jobs. Their `relume up` has those of the jobs that are attached to it too.
struct LocalEvents {
    printed: HashSet<(String, u64)>,
    is_wanted: bool,
}

impl LocalEvents {
    /// Entries that are `past` count as printed.
    fn print_new(&mut self, args: &Args, are_past: bool, out: &mut impl Write) -> std::io::Result<()> {
        let jobs = if self.is_wanted { local_jobs::all() } else { Vec::new() };
        for entry in jobs.into_iter().flat_map(|job| job.entries) {
            if self.printed.insert((entry.origin, entry.sequence)) && !are_past && args.wants(&entry.event) {
                print(&entry.event, args.json, out)?;
            }
        }
        Ok(())
    }

    /// From here on it counts as printed.
    fn has_printed(&mut self, entry: &Value) -> bool {
        let key = entry["origin"].as_str().map(String::from).zip(entry["sequence"].as_u64());
        self.is_wanted && key.is_some_and(|key| !self.printed.insert(key))
    }
}
