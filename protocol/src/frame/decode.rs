use std::collections::{HashMap, HashSet};
use std::iter::Peekable;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use prost::Message;

use super::{FRAME_BYTES, PART_BYTES, Passage, VERSION, bits, wire};
use crate::counters::{Counters, NodeCounter, ProcessCounter, ProcessCounters};
use crate::id::{JobId, NodeName};
use crate::sample::{self, Gpu, Identity, JobSample, Labels, Phase, Process, Sample};
use crate::text::word_enum;
use crate::units::INTERVALS;

word_enum! {
    /// Why a message was not used. The words are metric labels.
    Skipped {
        Unauthenticated = "unauthenticated",
        Corrupt = "corrupt",
        TooLarge = "too_large",
        NewerVersion = "newer_version",
        Repeated = "repeated",
        OutOfOrder = "out_of_order",
        /// It builds on a frame that this reader has not seen.
        AwaitingFull = "awaiting_full",
        /// A later term or placement has overtaken its writer.
        Superseded = "superseded",
    }
}

/// Few rows are shorter, so that room for a message's rows is seldom made twice.
const USUAL_ROW_BYTES: usize = 20;

/// One message, parsed far enough to tell whose it is.
pub struct Part {
    pub node: NodeName,
    frame: wire::Frame,
    bytes: usize,
}

impl Part {
    pub fn parse(message: &[u8]) -> Result<Self, Skipped> {
        if message.len() > FRAME_BYTES {
            return Err(Skipped::TooLarge);
        }
        let rows = message.len().min(PART_BYTES) / USUAL_ROW_BYTES;
        let mut frame = wire::Frame {
            pid_steps: Vec::with_capacity(rows),
            known: Vec::with_capacity(rows),
            changed: Vec::with_capacity(rows),
            columns: Vec::with_capacity(ProcessCounter::ALL.len()),
            node_values: Vec::with_capacity(NodeCounter::ALL.len()),
            ..Default::default()
        };
        frame.merge(message).map_err(|_| Skipped::Corrupt)?;
        if frame.version > VERSION {
            return Err(Skipped::NewerVersion);
        }
        let sound = frame.version == VERSION
            && frame.part < frame.parts
            && INTERVALS.contains(&Duration::from_micros(frame.interval_micros));
        let (Ok(node), true) = (frame.node.parse(), sound) else { return Err(Skipped::Corrupt) };
        Ok(Self { node, frame, bytes: message.len() })
    }

    pub fn passage(&self) -> Passage {
        match self.frame.replay {
            0 => Passage::Live,
            1 => Passage::Late,
            _ => Passage::Context,
        }
    }

    /// Whether a new reader can begin with it.
    pub fn stands_alone(&self) -> bool {
        self.frame.full && self.frame.part == 0
    }
}

/// How many earlier runs of a node's agent are remembered, to turn their stragglers away.
const RETIRED_RUNS: usize = 8;

/// Rebuilds one node's samples.
#[derive(Default)]
pub struct Decoder {
    /// Run, sequence and part of the last message that was in order.
    position: Option<(u64, u64, u32)>,
    retired_runs: Vec<u64>,
    assembling: Vec<Part>,
    latest: Option<Arc<Sample>>,
}

impl Decoder {
    /// Takes a message, and gives the sample if it was its frame's last part.
    pub fn push(&mut self, part: Part) -> Result<Option<Arc<Sample>>, Skipped> {
        self.advance(&part.frame)?;
        let frame = &part.frame;
        if frame.part == 0 {
            self.assembling.clear();
        }
        let continues = self.assembling.len() == frame.part as usize
            && self.assembling.first().is_none_or(|first| is_same_frame(&first.frame, frame));
        let base = self.latest.as_deref().filter(|latest| {
            latest.agent_run == frame.agent_run && latest.sequence.checked_add(1) == Some(frame.sequence)
        });
        if !continues || (!frame.full && base.is_none()) {
            return Err(Skipped::AwaitingFull);
        }
        if self.assembling.iter().map(|held| held.bytes).sum::<usize>() + part.bytes > FRAME_BYTES {
            self.assembling.clear();
            return Err(Skipped::TooLarge);
        }
        let before = base.map_or(&[][..], |base| &base.processes);
        let is_last = frame.part + 1 == frame.parts;
        self.assembling.push(part);
        if !is_last {
            return Ok(None);
        }
        let sample = assemble(std::mem::take(&mut self.assembling), before).ok_or(Skipped::Corrupt)?;
        self.latest = Some(Arc::new(sample));
        Ok(self.latest.clone())
    }

    fn advance(&mut self, frame: &wire::Frame) -> Result<(), Skipped> {
        if self.retired_runs.contains(&frame.agent_run) {
            return Err(Skipped::OutOfOrder);
        }
        let position = (frame.agent_run, frame.sequence, frame.part);
        match self.position {
            Some((run, ..)) if run != frame.agent_run => {
                self.retired_runs.insert(0, run);
                self.retired_runs.truncate(RETIRED_RUNS);
            }
            Some(last) if position == last => return Err(Skipped::Repeated),
            Some(last) if position < last => return Err(Skipped::OutOfOrder),
            _ => {}
        }
        self.position = Some(position);
        Ok(())
    }
}

fn is_same_frame(a: &wire::Frame, b: &wire::Frame) -> bool {
    (a.agent_run, a.sequence, a.parts, a.full) == (b.agent_run, b.sequence, b.parts, b.full)
}

/// `None` if the parts contradict themselves or `before`. A full frame takes only identities from that, to share them.
fn assemble(parts: Vec<Part>, before: &[Process]) -> Option<Sample> {
    let Part { node, frame: head, .. } = parts.first()?;
    let mut sample = Sample {
        sequence: head.sequence,
        time: Timestamp::from_microsecond(head.unix_micros).ok()?,
        monotonic: Duration::from_micros(head.monotonic_micros),
        counters: unpacked(head.node_known, &head.node_values)?,
        ..Sample::empty(node.clone(), head.agent_run, Duration::from_micros(head.interval_micros))
    };
    let gone: HashSet<u32> = parts.iter().flat_map(|part| part.frame.gone.iter().copied()).collect();
    let (before, lookalikes) = if head.full { (&[][..], before) } else { (before, &[][..]) };
    let mut survivors =
        before.iter().filter(|process| gone.is_empty() || !gone.contains(&process.identity.pid)).peekable();
    let rows: usize = parts.iter().map(|part| part.frame.pid_steps.len()).sum();
    sample.processes.reserve_exact(rows.max(before.len()));
    for Part { frame, .. } in parts {
        read_rows(&frame, &mut survivors, lookalikes, &mut sample.processes)?;
        for wire::Gpu { uuid, name, known, values } in frame.gpus {
            sample.gpus.push(Gpu { uuid, name, counters: unpacked(known, &values)? });
        }
        for job in frame.jobs {
            sample.jobs.push(job_sample(job)?);
        }
    }
    sample.processes.extend(survivors.cloned());
    Some(sample)
}

fn unpacked<C: Copy + Into<usize>, const N: usize>(known: u64, values: &[u64]) -> Option<Counters<C, N>> {
    let mut counters = Counters::default();
    for (at, &value) in bits(known).zip(values) {
        counters.set_at(at, Some(value));
    }
    (known.count_ones() as usize == values.len()).then_some(counters)
}

/// Merges the frame's rows with the survivors that come before them.
fn read_rows<'a>(
    frame: &wire::Frame,
    survivors: &mut Peekable<impl Iterator<Item = &'a Process>>,
    lookalikes: &[Process],
    rows: &mut Vec<Process>,
) -> Option<()> {
    let described: HashMap<u32, &wire::Identity> = frame.identities.iter().map(|id| (id.pid, id)).collect();
    let mut columns: Vec<_> = frame.columns.iter().map(|column| &column.varints[..]).collect();
    let mut pid = 0u32;
    for (row, &step) in frame.pid_steps.iter().enumerate() {
        pid = pid.checked_add(step)?;
        if rows.last().is_some_and(|last| last.identity.pid >= pid) {
            return None;
        }
        rows.extend(std::iter::from_fn(|| survivors.next_if(|it| it.identity.pid < pid)).cloned());
        let old = survivors.next_if(|it| it.identity.pid == pid);
        let (known, changed) = (*frame.known.get(row)?, *frame.changed.get(row)?);
        let identity = match described.get(&pid) {
            Some(described) => {
                let identity = identity(described, rows.last().and_then(|last| last.identity.job.as_ref()))?;
                let same = sample::find(lookalikes, pid).filter(|it| *it.identity == identity);
                same.map_or_else(|| Arc::new(identity), |it| it.identity.clone())
            }
            None => old?.identity.clone(),
        };
        rows.push(Process { identity, state: *frame.states.get(row)?, counters: ProcessCounters::default() });
        // In place, since the counters are too large to be copied twice.
        let counters = &mut rows.last_mut()?.counters;
        if let Some(old) = old {
            *counters = old.counters;
        }
        for at in bits(counters.known() & !known) {
            counters.set_at(at, None);
        }
        for at in bits(changed) {
            counters.set_at(at, Some(prost::encoding::decode_varint(columns.get_mut(at)?).ok()?));
        }
    }
    columns.iter().all(|column| column.is_empty()).then_some(())
}

fn identity(identity: &wire::Identity, likely_job: Option<&JobId>) -> Option<Identity> {
    Some(Identity {
        pid: identity.pid,
        start_ticks: identity.start_ticks,
        parent: identity.parent,
        name: identity.name.clone(),
        job: identity.job_id.as_deref().map(|id| JobId::parse_beside(id, likely_job)).transpose().ok()?,
        rank: identity.rank,
        labels: Labels {
            slurm_job: identity.slurm_job,
            container: identity.container.clone(),
            pod: identity.pod.clone(),
        },
    })
}

fn job_sample(job: wire::Job) -> Option<JobSample> {
    Some(JobSample {
        id: job.id.try_into().ok()?,
        name: job.name,
        attempt: job.attempt,
        phase: job.phase.parse().unwrap_or(Phase::Unknown),
        step: job.step,
        total: job.total,
        advances: job.advances,
        output_only: job.output_only,
        quiet: Duration::from_micros(job.quiet_micros),
        quiet_limit: job.quiet_limit_micros.map(Duration::from_micros),
        memory_limit_bytes: job.memory_limit_bytes,
        save_time: job.save_micros.map(Duration::from_micros),
    })
}
