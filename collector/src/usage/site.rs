//! Who has used and wasted what, and which nodes have had most faults.

use std::collections::{BTreeMap, HashMap};
use std::sync::Mutex;

use jiff::Timestamp;
use relume_analytics::usage::table::{Grouping, Groups};
use relume_analytics::usage::{Amount, Totals, Use};
use relume_protocol::event::{EventKind, FindingKind as Kind};
use relume_protocol::id::JobId;
use relume_protocol::text::Plain;
use serde::{Deserialize, Serialize};

use super::Loss;
use crate::journal::Journal;
use crate::lock;

const MOST_SETBACKS: u32 = 20_000;
const HOUR_S: f64 = 3600.0;
const GIB: f64 = (1u64 << 30) as f64;
/// A leak or a hang is the job's own.
const OF_NODES: [Kind; 7] = [
    Kind::GpuFault,
    Kind::NodeLagging,
    Kind::ConfigDrift,
    Kind::CpuContention,
    Kind::IoContention,
    Kind::NetworkContention,
    Kind::MemoryPressure,
];
const LOST: &str = "lost";

/// What the journal adds to the sums.
#[derive(Default)]
pub struct Sources {
    /// With the job's name.
    losses: BTreeMap<JobId, (String, Loss)>,
    faults: HashMap<String, BTreeMap<String, u64>>,
    /// Of the jobs that were restarted.
    pub uses: Vec<Use>,
    pub gaps: Vec<String>,
}

impl Sources {
    /// The journal is locked for one question at a time, since the controller waits meanwhile.
    pub(crate) fn read(journal: &Mutex<Journal>, by: Grouping, since: Timestamp) -> rusqlite::Result<Self> {
        let (setbacks, mut sources) = (lock(journal).setbacks(since, MOST_SETBACKS)?, Self::default());
        if setbacks.len() == MOST_SETBACKS as usize {
            sources.gaps.push(format!("Only the last {MOST_SETBACKS} restarts and faults are counted."));
        }
        for (row, entry) in setbacks {
            let (node, fault) = match (&entry.event.what, &entry.event.about) {
                (EventKind::NodeLost { node }, None) => (node, LOST),
                (EventKind::FindingOpened(finding), _) if OF_NODES.contains(&finding.kind) => {
                    (&finding.node, finding.kind.as_str())
                }
                (EventKind::AttemptStarted { .. }, Some(about)) if by != Grouping::Node => {
                    let before = lock(journal).before_restart(&about.job_id, row)?;
                    let loss = Loss::of(before.iter().chain([&entry]).map(|entry| &entry.event));
                    let (_, sum) = sources
                        .losses
                        .entry(about.job_id.clone())
                        .or_insert((about.job.clone(), Loss::default()));
                    sum.seconds += loss.seconds;
                    sum.node_seconds += loss.node_seconds;
                    continue;
                }
                _ => continue,
            };
            *sources.faults.entry(node.to_string()).or_default().entry(fault.into()).or_default() += 1;
        }
        Ok(sources)
    }

    /// In order.
    pub fn restarted(&self) -> Vec<JobId> {
        self.losses.keys().cloned().collect()
    }
}

/// Of a user, a job or a node. A figure that does not apply, or that nothing has measured, is null.
#[derive(Clone, Debug, Default, Serialize, Deserialize, utoipa::ToSchema)]
#[schema(as = Usage)]
pub struct Row {
    pub user: Option<String>,
    pub uid: Option<u32>,
    pub job: Option<String>,
    pub job_id: Option<String>,
    pub node: Option<String>,
    pub cpu_seconds: f64,
    /// Of the CPUs that its jobs were given, or that it has.
    pub idle_core_seconds: Option<f64>,
    pub peak_memory_bytes: Option<u64>,
    /// Memory that was asked for, and the part of it that lay above the job's peak.
    pub asked_byte_seconds: Option<f64>,
    pub unused_byte_seconds: Option<f64>,
    pub gpu_seconds: Option<f64>,
    pub idle_gpu_seconds: Option<f64>,
    /// Work that was done again, and the time until that began.
    pub lost_seconds: Option<f64>,
    /// A node's is all of it. A job's is without idle power.
    pub energy_joules: Option<f64>,
    pub is_energy_estimate: bool,
    /// Of a node's energy: what it would have drawn anyway, and what went to processes that are in no job.
    pub idle_energy_joules: Option<f64>,
    pub other_energy_joules: Option<f64>,
    pub lost_energy_joules: Option<f64>,
    /// How often a node was `lost`, and how many findings of each kind it has had.
    pub faults: BTreeMap<String, u64>,
}

impl Row {
    fn of(by: Grouping, totals: &Totals) -> Self {
        let if_any = |whole: Amount, value: f64| (totals[whole] > 0.0).then_some(value);
        let of_node = |amount| totals.joules().filter(|_| by == Grouping::Node).map(|_| totals[amount]);
        Self {
            cpu_seconds: totals[Amount::CpuSeconds],
            idle_core_seconds: if_any(Amount::HeldCoreSeconds, totals[Amount::IdleCoreSeconds]),
            peak_memory_bytes: Some(totals.peak_memory_bytes).filter(|&bytes| bytes > 0),
            asked_byte_seconds: if_any(Amount::AskedByteSeconds, totals[Amount::AskedByteSeconds]),
            unused_byte_seconds: if_any(Amount::AskedByteSeconds, totals[Amount::UnusedByteSeconds]),
            gpu_seconds: if_any(Amount::HeldGpuSeconds, totals[Amount::BusyGpuSeconds]),
            idle_gpu_seconds: if_any(
                Amount::HeldGpuSeconds,
                totals[Amount::HeldGpuSeconds] - totals[Amount::BusyGpuSeconds],
            ),
            lost_seconds: (by != Grouping::Node).then_some(0.0),
            energy_joules: totals.joules(),
            is_energy_estimate: totals[Amount::EstimatedJoules] > 0.0,
            idle_energy_joules: of_node(Amount::IdleJoules),
            other_energy_joules: of_node(Amount::OtherJoules),
            ..Self::default()
        }
    }

    /// The higher, the nearer the top.
    fn rank(&self) -> (u64, u64, f64, f64) {
        let faults = (self.faults.get(LOST).copied().unwrap_or(0), self.faults.values().sum());
        (faults.0, faults.1, self.idle_core_seconds.unwrap_or(0.0), self.cpu_seconds)
    }
}

pub enum Cell {
    Text(String),
    Number(Option<f64>),
}

impl Cell {
    /// For people.
    pub fn words(&self) -> String {
        match *self {
            Self::Text(ref text) if !text.is_empty() => Plain(text).to_string(),
            Self::Number(Some(value)) if value >= 100.0 || value == 0.0 => format!("{value:.0}"),
            // Three digits that count.
            Self::Number(Some(value)) => {
                format!("{value:.*}", (2.0 - value.abs().log10().floor()).min(6.0) as usize)
            }
            _ => "-".into(),
        }
    }
}

/// Its name in a CSV file, its title, and its cell.
pub type Column = (&'static str, &'static str, fn(&Row) -> Cell);

fn text(text: &Option<String>) -> Cell {
    Cell::Text(text.clone().unwrap_or_default())
}

fn per(value: Option<f64>, unit: f64) -> Cell {
    Cell::Number(value.map(|value| value / unit))
}

const USER: Column = ("user", "User", |row| text(&row.user));
const CPU: [Column; 2] = [
    ("cpu_hours", "CPU hours", |row| per(Some(row.cpu_seconds), HOUR_S)),
    ("idle_core_hours", "Idle core hours", |row| per(row.idle_core_seconds, HOUR_S)),
];
const GPU: [Column; 2] = [
    ("gpu_hours", "GPU hours", |row| per(row.gpu_seconds, HOUR_S)),
    ("idle_gpu_hours", "Idle GPU hours", |row| per(row.idle_gpu_seconds, HOUR_S)),
];
const WASTE: [Column; 3] = [
    ("asked_gib_hours", "GiB hours asked", |row| per(row.asked_byte_seconds, GIB * HOUR_S)),
    ("unused_gib_hours", "Unused", |row| per(row.unused_byte_seconds, GIB * HOUR_S)),
    ("lost_hours", "Lost hours", |row| per(row.lost_seconds, HOUR_S)),
];
const KWH: f64 = 1e3 * HOUR_S;
const ENERGY: Column = ("energy_kwh", "kWh", |row| per(row.energy_joules, KWH));
const LOST_ENERGY: Column = ("lost_energy_kwh", "Lost kWh", |row| per(row.lost_energy_joules, KWH));
const BASIS: Column = ("energy_is", "Energy is", |row| {
    text(&row.energy_joules.map(|_| if row.is_energy_estimate { "estimated" } else { "measured" }.into()))
});
const JOB: [Column; 2] = [("job", "Job", |row| text(&row.job)), ("job_id", "Id", |row| text(&row.job_id))];
const NODE: [Column; 2] = [
    ("node", "Node", |row| text(&row.node)),
    ("faults", "Faults", |row| {
        Cell::Text(
            Vec::from_iter(row.faults.iter().map(|(kind, count)| format!("{count} {kind}"))).join(", "),
        )
    }),
];
const IDLE_ENERGY: Column = ("idle_energy_kwh", "Idle kWh", |row| per(row.idle_energy_joules, KWH));

#[derive(Serialize, Deserialize, utoipa::ToSchema)]
pub struct SiteUsage {
    #[schema(value_type = String)]
    pub by: Grouping,
    pub since: Timestamp,
    /// Users and jobs by their idle cores, and nodes by their faults.
    pub rows: Vec<Row>,
    /// Before the limit.
    pub count: usize,
    /// What the answer lacks, in sentences.
    pub gaps: Vec<String>,
}

impl SiteUsage {
    pub(crate) fn new(
        (by, since, limit): (Grouping, Timestamp, Option<usize>),
        Groups { totals, mut names }: Groups,
        Sources { losses, faults, uses, gaps }: Sources,
        user_name: impl Fn(u32) -> String,
    ) -> Self {
        let mut rows: HashMap<_, _> =
            totals.into_iter().map(|(key, totals)| (key, Row::of(by, &totals))).collect();
        let mut used = Groups::default();
        uses.iter().for_each(|row| used.add(Grouping::Job, row));
        let empty = || Row::of(by, &Totals::default());
        for (job, (name, loss)) in losses {
            let key = if by == Grouping::User {
                job.owner().unwrap_or_default().to_string()
            } else {
                job.to_string()
            };
            let row = rows.entry(key).or_insert_with(empty);
            *row.lost_seconds.get_or_insert(0.0) += loss.seconds;
            if let Some(joules) = used.totals.get(job.as_str()).and_then(|used| loss.joules(used)) {
                *row.lost_energy_joules.get_or_insert(0.0) += joules;
            }
            names.insert(job.to_string(), name);
        }
        for (node, faults) in faults.into_iter().filter(|_| by == Grouping::Node) {
            rows.entry(node).or_insert_with(empty).faults = faults;
        }
        let (count, mut rows) =
            (rows.len(), Vec::from_iter(rows.into_iter().map(|(key, row)| (row.rank(), key, Box::new(row)))));
        rows.sort_unstable_by(|a, b| {
            b.0.partial_cmp(&a.0).unwrap_or(std::cmp::Ordering::Equal).then_with(|| a.1.cmp(&b.1))
        });
        let name = |(_, key, row): (_, String, Box<Row>)| {
            let (uid, row) = match by {
                Grouping::User => (key.parse().ok(), *row),
                Grouping::Job => (
                    key.parse().ok().and_then(|id: JobId| id.owner()),
                    Row { job: names.remove(&key), job_id: Some(key), ..*row },
                ),
                Grouping::Node => (None, Row { node: Some(key), ..*row }),
            };
            Row { uid, user: uid.map(&user_name), ..row }
        };
        Self {
            by,
            since,
            rows: rows.into_iter().take(limit.unwrap_or(usize::MAX)).map(name).collect(),
            count,
            gaps,
        }
    }

    pub fn columns(&self) -> Vec<Column> {
        match self.by {
            Grouping::User => [&[USER][..], &CPU, &WASTE, &GPU, &[ENERGY, LOST_ENERGY, BASIS]].concat(),
            Grouping::Job => [&JOB[..], &[USER], &CPU, &WASTE, &GPU, &[ENERGY, LOST_ENERGY, BASIS]].concat(),
            Grouping::Node => [&NODE[..], &CPU, &GPU, &[ENERGY, IDLE_ENERGY, BASIS]].concat(),
        }
    }

    /// For people: the titles and the cells of the columns that are not empty.
    pub fn table(&self) -> (Vec<&'static str>, Vec<Vec<String>>) {
        let mut columns = self.columns();
        columns.retain(|(name, _, cell)| {
            *name == "faults" || self.rows.iter().any(|row| cell(row).words() != "-")
        });
        let cells = |row| columns.iter().map(|(_, _, cell)| cell(row).words()).collect();
        (columns.iter().map(|column| column.1).collect(), self.rows.iter().map(cells).collect())
    }
}
