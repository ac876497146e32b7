use prost::Message;

use super::{FULL_EVERY, PART_BYTES, VERSION, bits, wire};
use crate::counters::{Counters, ProcessCounter};
use crate::sample::{self, Gpu, Identity, JobSample, Process, Sample};
use crate::units::micros;

/// Turns one agent run's samples into messages.
#[derive(Default)]
pub struct Encoder {
    /// What readers hold, if they hold anything.
    sent: Option<Vec<Process>>,
}

impl Encoder {
    /// The parts of the sample's frame, in the order in which they must be sent.
    pub fn encode(&mut self, sample: Sample) -> Vec<Vec<u8>> {
        if sample.sequence.is_multiple_of(FULL_EVERY) {
            self.sent = None;
        }
        let before = self.sent.take();
        let full = before.is_none();
        let before = before.unwrap_or_default();

        let mut parts = Parts::default();
        (parts.open.node_known, parts.open.node_values) = packed(&sample.counters);
        for gpu in sample.gpus.iter().map(gpu) {
            parts.reserve(gpu.encoded_len() + FIELD_OVERHEAD).gpus.push(gpu);
        }
        for job in sample.jobs.iter().map(job) {
            parts.reserve(job.encoded_len() + FIELD_OVERHEAD).jobs.push(job);
        }
        for process in sample::gone(&before, &sample.processes) {
            parts.reserve(FIELD_OVERHEAD).gone.push(process.identity.pid);
        }
        for (old, new) in sample::changed(&before, &sample.processes) {
            parts.add_row(old, new);
        }

        parts.closed.push(parts.open);
        let count = parts.closed.len() as u32;
        let with_header = |(part, body)| wire::Frame {
            version: VERSION,
            node: sample.node.to_string(),
            agent_run: sample.agent_run,
            sequence: sample.sequence,
            part,
            parts: count,
            full,
            unix_micros: sample.time.as_microsecond(),
            monotonic_micros: micros(sample.monotonic),
            interval_micros: micros(sample.interval),
            ..body
        };
        let messages = (0..).zip(parts.closed).map(|part| with_header(part).encode_to_vec()).collect();
        self.sent = Some(sample.processes);
        messages
    }

    /// Makes the next frame a full one, because the last did not reach the bus.
    pub fn start_over(&mut self) {
        self.sent = None;
    }
}

/// At most this many bytes go to a field's tag and length, or to one pid or mask.
const FIELD_OVERHEAD: usize = 5;

#[derive(Default)]
struct Parts {
    closed: Vec<wire::Frame>,
    open: wire::Frame,
    open_bytes: usize,
    last_pid: u32,
}

impl Parts {
    /// The part that has room for `bytes` more.
    fn reserve(&mut self, bytes: usize) -> &mut wire::Frame {
        if self.open_bytes + bytes > PART_BYTES {
            self.closed.push(std::mem::take(&mut self.open));
            self.open_bytes = 0;
            self.last_pid = 0;
        }
        self.open_bytes += bytes;
        &mut self.open
    }

    fn add_row(&mut self, old: Option<&Process>, new: &Process) {
        let is_news = |at: &usize| old.is_none_or(|old| old.counters.at(*at) != new.counters.at(*at));
        let changed = bits(new.counters.known()).filter(is_news).fold(0, |mask, at| mask | 1 << at);
        let values = || bits(changed).filter_map(|at| Some((at, new.counters.at(at)?)));
        let described = old.is_none_or(|old| old.identity != new.identity).then(|| identity(&new.identity));
        let value_bytes: usize = values().map(|(_, value)| prost::encoding::encoded_len_varint(value)).sum();
        self.reserve(value_bytes + described.as_ref().map_or(0, Message::encoded_len) + 4 * FIELD_OVERHEAD);

        let part = &mut self.open;
        part.identities.extend(described);
        part.pid_steps.push(new.identity.pid - self.last_pid);
        self.last_pid = new.identity.pid;
        part.states.push(new.state);
        part.known.push(new.counters.known());
        part.columns.resize_with(ProcessCounter::ALL.len(), Default::default);
        values().for_each(|(at, value)| prost::encoding::encode_varint(value, &mut part.columns[at].varints));
        part.changed.push(changed);
    }
}

fn identity(identity: &Identity) -> wire::Identity {
    wire::Identity {
        pid: identity.pid,
        start_ticks: identity.start_ticks,
        parent: identity.parent,
        name: identity.name.clone(),
        job_id: identity.job.as_ref().map(ToString::to_string),
        rank: identity.rank,
        slurm_job: identity.labels.slurm_job,
        container: identity.labels.container.clone(),
        pod: identity.labels.pod.clone(),
    }
}

/// The mask of the known counters, and their values in order.
fn packed<C: Copy + Into<usize>, const N: usize>(counters: &Counters<C, N>) -> (u64, Vec<u64>) {
    (counters.known(), bits(counters.known()).filter_map(|at| counters.at(at)).collect())
}

fn gpu(gpu: &Gpu) -> wire::Gpu {
    let (known, values) = packed(&gpu.counters);
    wire::Gpu { uuid: gpu.uuid.clone(), name: gpu.name.clone(), known, values }
}

fn job(job: &JobSample) -> wire::Job {
    wire::Job {
        id: job.id.to_string(),
        name: job.name.clone(),
        attempt: job.attempt,
        phase: job.phase.to_string(),
        step: job.step,
        total: job.total,
        advances: job.advances,
        output_only: job.output_only,
        quiet_micros: micros(job.quiet),
        quiet_limit_micros: job.quiet_limit.map(micros),
        memory_limit_bytes: job.memory_limit_bytes,
        save_micros: job.save_time.map(micros),
    }
}
