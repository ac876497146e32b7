//! The geometry of a timeline's charts, which share one time axis.

use std::collections::BTreeSet;
use std::fmt::Write;
use std::time::Duration;

use jiff::Timestamp;
use relume_analytics::diagnoser::RankUse;
use relume_control::status::words::percent;
use relume_protocol::units::size;

use crate::explanation::{Subject, Timeline};
use crate::tracks::Point;

/// In the units of the template's view boxes.
pub const LEFT: f64 = 92.0;
pub const RIGHT: f64 = 1190.0;
const TOP: f64 = 8.0;
const BOTTOM: f64 = 88.0;
const TICK_SECONDS: [i64; 17] =
    [1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 1800, 3600, 10_800, 21_600, 43_200, 86_400, 604_800];
const MOST_TICKS: i64 = 10;
/// An incident is shown with at least this much of what came before and after.
const MARGIN: Duration = Duration::from_secs(60);
const COLOURS: usize = 8;

pub struct Axis {
    pub from: Timestamp,
    pub to: Timestamp,
}

impl Axis {
    pub fn of(timeline: &Timeline, last: Option<Duration>, now: Timestamp) -> Self {
        let Timeline { explanation, events, points, .. } = timeline;
        let times = || events.iter().map(|event| event.time).chain(points.iter().map(|point| point.time));
        let (first, end) = (times().min().unwrap_or(now), times().max().unwrap_or(now));
        let (from, to) = match (last, explanation.events.first().zip(explanation.events.last())) {
            (Some(last), _) => (end.saturating_sub(last).unwrap_or(first), end),
            (None, Some((cause, outcome))) if explanation.subject == Subject::Incident => {
                let margin = MARGIN.max(outcome.time.duration_since(cause.time).unsigned_abs() / 2);
                let to = if explanation.awaiting.is_empty() {
                    outcome.time.saturating_add(margin).unwrap_or(end)
                } else {
                    end
                };
                (cause.time.saturating_sub(margin).unwrap_or(first).max(first), to.min(end))
            }
            _ => (first, end),
        };
        Self { from: from.min(to.saturating_sub(Duration::from_secs(5)).unwrap_or(from)), to }
    }

    /// A time beyond an end lies on that end.
    pub fn x(&self, time: Timestamp) -> f64 {
        let share =
            time.duration_since(self.from).as_secs_f64() / self.to.duration_since(self.from).as_secs_f64();
        (10.0 * (LEFT + share.clamp(0.0, 1.0) * (RIGHT - LEFT))).round() / 10.0
    }

    pub fn ticks(&self) -> Vec<(f64, String)> {
        let (from, to) = (self.from.as_second() + 1, self.to.as_second());
        let step = TICK_SECONDS
            .into_iter()
            .find(|step| (to - from) / step < MOST_TICKS)
            .unwrap_or((to - from) / MOST_TICKS);
        let format = match step {
            ..60 => "%H:%M:%S",
            60..10_800 => "%H:%M",
            _ => "%b %d %H:%M",
        };
        let times = (from + (-from).rem_euclid(step)..=to)
            .step_by(step as usize)
            .filter_map(|it| Timestamp::from_second(it).ok());
        times
            .map(|time| (self.x(time), time.strftime(format).to_string()))
            .filter(|tick| tick.0 < RIGHT - 25.0)
            .collect()
    }
}

pub struct Curve {
    pub name: String,
    pub colour: usize,
    /// As SVG's `d`.
    pub path: String,
    pub latest: String,
}

pub struct Chart {
    pub title: &'static str,
    pub levels: Vec<(f64, String)>,
    pub curves: Vec<Curve>,
}

type Series<'a> = (String, Box<dyn Fn(&Point) -> Option<f64> + 'a>);

#[derive(Clone, Copy)]
enum Unit {
    Count,
    Cores,
    Share,
    Bytes,
}

impl Unit {
    fn words(self, value: f64) -> String {
        match self {
            Self::Count => format!("{value:.0}"),
            Self::Cores => format!("{value:.2}"),
            Self::Share => percent(value),
            Self::Bytes => size(value as u64),
        }
    }

    /// A round number that is no less, and high enough to keep noise small.
    fn top(self, most: f64) -> f64 {
        let (least, base) = match self {
            Self::Count => (2.0, 10.0f64),
            Self::Cores | Self::Share => (0.1, 10.0),
            Self::Bytes => (1024.0 * 1024.0, 2.0),
        };
        let most = most.max(least);
        let power = base.powf(most.log(base).floor());
        let finest = if base == 2.0 { 1.25 } else { 1.2 };
        [1.0, finest, 1.5, 2.0, 3.0, 4.0, 6.0, 8.0, 10.0]
            .into_iter()
            .map(|it| it * power)
            .find(|&top| top >= most)
            .unwrap_or(most)
    }
}

/// `None` if it has no value to show.
fn chart(
    title: &'static str,
    unit: Unit,
    series: Vec<Series>,
    points: &[&Point],
    axis: &Axis,
) -> Option<Chart> {
    let top = unit.top(
        series
            .iter()
            .flat_map(|(_, value)| points.iter().filter_map(|point| value(point)))
            .reduce(f64::max)?,
    );
    let y = |value: f64| BOTTOM - value / top * (BOTTOM - TOP);
    let curve = |(index, (name, value)): (usize, &Series)| {
        let (mut path, mut before, mut latest) = (String::new(), None::<Timestamp>, None);
        for point in points {
            // What was not seen is a gap in the line.
            let is_joined = before.is_some_and(|time| {
                point.time.duration_since(time).as_secs_f32() <= 2.0 * point.seconds + 1.0
            });
            before = value(point).map(|value| {
                let _ = write!(
                    path,
                    "{}{} {:.1}",
                    if is_joined { 'L' } else { 'M' },
                    axis.x(point.time),
                    y(value)
                );
                latest = Some(value);
                point.time
            });
        }
        Some(Curve { name: name.clone(), colour: index % COLOURS, path, latest: unit.words(latest?) })
    };
    let levels = [0.0, top / 2.0, top].map(|value| (y(value), unit.words(value))).into();
    Some(Chart { title, levels, curves: series.iter().enumerate().filter_map(curve).collect() })
}

pub fn of(timeline: &Timeline, axis: &Axis) -> Vec<Chart> {
    let points: Vec<_> =
        timeline.points.iter().filter(|point| (axis.from..=axis.to).contains(&point.time)).collect();
    let ranks: BTreeSet<u32> = points.iter().flat_map(|point| &point.ranks).map(|it| it.rank).collect();
    let whole = |value: fn(&Point) -> Option<f64>| -> Vec<Series> { vec![(String::new(), Box::new(value))] };
    let by_rank = |value: fn(&RankUse) -> Option<f64>| -> Vec<Series> {
        let of = |&rank: &u32| -> Series {
            (
                format!("rank {rank}"),
                Box::new(move |point| value(point.ranks.iter().find(|it| it.rank == rank)?)),
            )
        };
        ranks.iter().map(of).collect()
    };
    let (cpu, memory) =
        (whole(|it| it.cpu.map(f64::from)), whole(|it| it.memory_bytes.map(|bytes| bytes as f64)));
    let mut charts = vec![("Step", Unit::Count, whole(|it| it.step.map(|step| step as f64)))];
    charts.extend(match timeline.explanation.job {
        None => vec![("CPU in use", Unit::Share, cpu), ("Memory available", Unit::Bytes, memory)],
        Some(_) if ranks.len() < 2 => vec![
            ("CPU, in cores", Unit::Cores, cpu),
            ("Waiting for a CPU", Unit::Share, whole(|it| it.wait_share.map(f64::from))),
            ("Memory", Unit::Bytes, memory),
        ],
        Some(_) => {
            let mut all = by_rank(|it| it.memory_bytes.map(|bytes| bytes as f64));
            all.extend(memory.into_iter().map(|(_, value)| ("whole job".into(), value)));
            vec![
                ("CPU, in cores", Unit::Cores, by_rank(|it| Some(it.cpu_cores.into()))),
                ("Waiting for a CPU, in cores", Unit::Cores, by_rank(|it| it.wait_cores.map(f64::from))),
                ("Memory", Unit::Bytes, all),
            ]
        }
    });
    charts.push(("Storage, in a second", Unit::Bytes, whole(|it| it.io_bytes_per_second.map(f64::from))));
    charts.into_iter().filter_map(|(title, unit, series)| chart(title, unit, series, &points, axis)).collect()
}
