//! What this collector has of its own nodes: their latest processes, what they have used, and their history. It is one
//! part of each answer that [`crate::http`] gathers from all collectors.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::{Arc, LazyLock, Mutex};
use std::time::{Duration, Instant};

use jiff::{SignedDuration, Timestamp};
use relume_analytics::diagnoser::Diagnoser;
use relume_analytics::history;
use relume_analytics::model::Model;
use relume_analytics::processes::{self, Listing, Rated};
use relume_analytics::usage::table::{Grouping, Groups};
use relume_analytics::usage::{self, Meter, Use};
use relume_control::health::{Load, Summary};
use relume_protocol::command::Expiry;
use relume_protocol::id::{JobId, NodeName};
use relume_protocol::sample::Sample;
use serde::{Deserialize, Serialize};

use crate::history::{Ledger, is_among};
use crate::lock;
use crate::tracks::{Point, Tracks};

/// A chart of a long time has one segment's samples from each of so many parts of it.
const CHART_PARTS: i32 = 40;
/// An open page asks again every 2 s.
const USE_KEPT_FOR: Duration = Duration::from_secs(10);
const CHART_KEPT_FOR: Duration = Duration::from_secs(600);
const ANSWERS_KEPT: usize = 256;
/// A node's latest sample stands for the present for ten intervals and this long.
const FRESH_FOR: Duration = Duration::from_secs(5);

#[derive(Serialize, Deserialize)]
pub struct Stay {
    pub node: NodeName,
    pub from: Timestamp,
    pub to: Timestamp,
}

#[derive(Serialize, Deserialize)]
pub enum Question {
    Processes(processes::Wanted),
    Groups {
        by: Grouping,
        since: Timestamp,
    },
    /// The jobs are in order. An answer is used again for a while, unless the jobs have changed `as_of` a later time.
    OfJobs {
        jobs: Vec<JobId>,
        since: Timestamp,
        as_of: Timestamp,
    },
    /// Of the job, or else of the node.
    Chart {
        job: Option<JobId>,
        stays: Vec<Stay>,
    },
}

/// A question is answered in its own fields.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Answer {
    pub processes: Vec<processes::Row>,
    /// How many fit the filters, and on how many nodes they were looked for.
    pub process_count: u64,
    pub nodes: usize,
    pub groups: Groups,
    pub uses: Vec<Use>,
    pub points: Vec<Point>,
    /// What it lacks, in sentences.
    pub gaps: Vec<String>,
}

impl Answer {
    pub fn merge(&mut self, other: Self) {
        self.processes.extend(other.processes);
        self.process_count += other.process_count;
        self.nodes += other.nodes;
        self.groups.merge(other.groups);
        self.uses.extend(other.uses);
        self.points.extend(other.points);
        self.gaps.extend(other.gaps);
    }
}

#[derive(Default)]
pub struct Node {
    /// Only where there is someone to ask for it.
    pub latest: Option<(Rated, Instant)>,
    /// Since history was last written.
    pub meter: Meter,
}

pub struct Observed {
    /// For each thread that diagnoses.
    pub nodes: Vec<Mutex<HashMap<NodeName, Node>>>,
    history: Option<PathBuf>,
    pub ledger: Option<Ledger>,
    answers: Mutex<HashMap<String, (Instant, Answer)>>,
}

impl Observed {
    pub fn new(threads: usize, history: Option<&Path>) -> Self {
        Self {
            nodes: (0..threads).map(|_| Mutex::default()).collect(),
            history: history.map(Path::to_owned),
            ledger: history.map(Ledger::open),
            answers: Mutex::default(),
        }
    }

    pub fn answer(&self, question: &Question) -> Answer {
        match question {
            Question::Processes(wanted) => self.processes(wanted),
            Question::Groups { by, since } => {
                let (mut groups, gaps) =
                    self.ledger.as_ref().map(|it| it.groups(*since, *by)).unwrap_or_default();
                self.unwritten(|_| true).iter().for_each(|row| groups.add(*by, row));
                Answer { groups, gaps, ..Answer::default() }
            }
            Question::OfJobs { jobs, since, .. } => self.remembering(question, USE_KEPT_FOR, || {
                let (written, gaps) =
                    self.ledger.as_ref().map(|it| it.of_jobs(jobs, *since)).unwrap_or_default();
                let unwritten = self.unwritten(|row| {
                    row.attempt.as_ref().is_some_and(|it| is_among(it.job_id.as_str(), jobs))
                });
                Answer {
                    uses: usage::merge([written, unwritten].concat(), i64::MAX),
                    gaps,
                    ..Answer::default()
                }
            }),
            Question::Chart { job, stays } => self.remembering(question, CHART_KEPT_FOR, || {
                let points =
                    self.history.as_ref().map_or(Ok(Vec::new()), |folder| chart(folder, job.as_ref(), stays));
                let gaps = Vec::from_iter(points.as_ref().err().map(ToString::to_string));
                Answer { points: points.unwrap_or_default(), gaps, ..Answer::default() }
            }),
        }
    }

    fn remembering(&self, question: &Question, kept_for: Duration, find: impl FnOnce() -> Answer) -> Answer {
        let key = serde_json::to_string(question).unwrap_or_default();
        let mut answers = lock(&self.answers);
        answers.retain(|_, (until, _)| Instant::now() < *until);
        if let Some((_, answer)) = answers.get(&key) {
            return answer.clone();
        }
        let has_room = answers.len() < ANSWERS_KEPT;
        drop(answers);
        let answer = find();
        lock(&self.answers).extend(has_room.then(|| (key, (Instant::now() + kept_for, answer.clone()))));
        answer
    }

    fn unwritten(&self, is_wanted: impl Fn(&Use) -> bool) -> Vec<Use> {
        let of_thread = |nodes: &Mutex<HashMap<NodeName, Node>>| {
            Vec::from_iter(
                lock(nodes).iter().flat_map(|(name, node)| node.meter.rows(name)).filter(&is_wanted),
            )
        };
        self.nodes.iter().flat_map(of_thread).collect()
    }

    pub fn processes(&self, wanted: &processes::Wanted) -> Answer {
        let (mut listing, mut answer) = (Listing::new(wanted), Answer::default());
        let mut add = |rated: &Rated| {
            answer.nodes += usize::from(wanted.node.as_ref().is_none_or(|node| *node == rated.sample.node));
            listing.add(rated);
        };
        let mut gaps = Vec::new();
        match (wanted.at, &self.history) {
            (Some(time), Some(folder)) => {
                let mut each = |samples: &[Arc<Sample>]| {
                    let at = samples.partition_point(|sample| sample.time < time).clamp(1, samples.len() - 1);
                    add(&Rated::new(&samples[at - 1], samples[at].clone()));
                };
                gaps.extend(
                    history::stretches_at(folder, time, wanted.node.as_ref(), &mut each)
                        .err()
                        .map(|it| it.to_string()),
                );
            }
            (Some(_), None) => {}
            (None, _) => {
                for nodes in &self.nodes {
                    // The samples are shared, and their rates small, so ingest does not wait for the listing.
                    let is_fresh = |(rated, at): &(Rated, Instant)| {
                        at.elapsed() < FRESH_FOR + 10 * rated.sample.interval
                    };
                    let latest = Vec::from_iter(
                        lock(nodes).values().filter_map(|it| it.latest.clone()).filter(is_fresh),
                    );
                    latest.iter().for_each(|(rated, _)| add(rated));
                }
            }
        }
        Answer { process_count: listing.processes, processes: listing.rows(), gaps, ..answer }
    }
}

/// The points of one node's samples in a row.
fn points(samples: &[Arc<Sample>], job: Option<&JobId>) -> Vec<Point> {
    static MODEL: LazyLock<Arc<Model>> = LazyLock::new(|| Arc::new(Model::shipped()));
    let (mut diagnoser, mut tracks) = (Diagnoser::new(MODEL.clone()), Tracks::default());
    diagnoser.step(samples[0].clone());
    for (before, sample) in samples.iter().zip(&samples[1..]) {
        let made = Expiry { agent_run: sample.agent_run, monotonic: sample.monotonic };
        tracks.push(&Summary {
            time: Some(sample.time),
            load: Load::of(Some(before), sample, None),
            jobs: job.map(|_| diagnoser.step(sample.clone()).jobs).unwrap_or_default(),
            ..Summary::idle(sample.node.clone(), made, sample.interval)
        });
    }
    let track = job.map_or_else(|| tracks.nodes.remove(&samples[0].node), |job| tracks.jobs.remove(job));
    track.map(|track| track.points).unwrap_or_default()
}

fn chart(folder: &Path, job: Option<&JobId>, stays: &[Stay]) -> Result<Vec<Point>, history::HistoryError> {
    let Some((first, last)) = history::span(folder)? else { return Ok(Vec::new()) };
    let spans = Vec::from_iter(
        stays
            .iter()
            .map(|stay| (&stay.node, stay.from.max(first), stay.to.min(last)))
            .filter(|it| it.1 < it.2),
    );
    let whole: SignedDuration = spans.iter().map(|(_, from, to)| to.duration_since(*from)).sum();
    let (stride, mut all) = ((whole / CHART_PARTS).max(SignedDuration::from_secs(1)), Vec::<Point>::new());
    for (node, mut time, to) in spans {
        while time < to {
            let (mut found, mut next) = (Vec::new(), time + stride);
            history::stretches_at(folder, time, Some(node), &mut |samples| {
                found = points(samples, job);
                next = next.max(samples[samples.len() - 1].time + samples[0].interval.mul_f64(1.5));
            })?;
            found.retain(|point| point.time <= to && all.last().is_none_or(|last| last.time < point.time));
            match found.iter().cloned().reduce(|earlier, later| earlier.merged(&later)) {
                Some(mean) if stride.as_secs_f32() > 2.0 * mean.seconds => {
                    all.push(Point { seconds: stride.as_secs_f32(), ..mean })
                }
                _ => all.extend(found),
            }
            time = next;
        }
    }
    Ok(all)
}
