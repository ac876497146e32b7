//! Shares a node's energy between two samples among its jobs.
//!
//! Idle power stays with the node. What the node draws above that goes by CPU time. A GPU's energy goes to those who
//! use the card, by their busy time, and that of a card without a user is idle.

use relume_protocol::counters::{GpuCounter as G, NodeCounter as N, ProcessCounter as C};
use relume_protocol::power::EnergySource;
use relume_protocol::sample::{Gpu, Sample};

use super::{Amount, Totals};
use crate::diagnoser::Assessment;

/// The node's energy is its idle and other energy, and that of all its jobs.
pub struct Shares {
    pub node: Totals,
    /// In the order of the assessments.
    pub jobs: Vec<Totals>,
    /// What one more busy CPU would add, where the node was busy enough to tell.
    pub watts_per_core: Option<f64>,
}

/// With less, a measured power is mostly noise.
const TELLING_CORES: f64 = 0.2;

/// A card without a counter, or whose driver has been loaded anew, goes by its present power.
fn card_joules(before: &Sample, card: &Gpu, seconds: f64) -> Option<f64> {
    let earlier = before.gpus.iter().find(|it| it.uuid == card.uuid)?;
    let counted = card.counters.rise(&earlier.counters, G::EnergyMillijoules).map(|rise| rise as f64 / 1e3);
    counted.or_else(|| Some(card.counters.get(G::PowerMilliwatts)? as f64 / 1e3 * seconds))
}

/// Gives the energy of all cards, and of those in use.
fn share_cards(
    before: &Sample,
    now: &Sample,
    jobs: &[Assessment],
    seconds: f64,
    shares: &mut Shares,
) -> (f64, f64) {
    let (mut all, mut used) = (0.0, 0.0);
    for (card, joules) in now.gpus.iter().filter_map(|card| Some((card, card_joules(before, card, seconds)?)))
    {
        let users = now
            .processes
            .iter()
            .filter(|it| it.counters.get(C::Gpus).is_some_and(|cards| cards & card.bit() != 0));
        // One that only holds the card counts a little, so that such a card's energy has an owner.
        let users = Vec::from_iter(
            users.map(|it| (&it.identity.job, 1.0 + it.counters.get(C::GpuBusyPercent).unwrap_or(0) as f64)),
        );
        let weights: f64 = users.iter().map(|(_, weight)| weight).sum();
        for (job, weight) in &users {
            match jobs.iter().position(|it| Some(&it.job.id) == job.as_ref()) {
                Some(at) => shares.jobs[at][Amount::GpuJoules] += joules * weight / weights,
                None => shares.node[Amount::OtherJoules] += joules * weight / weights,
            }
        }
        all += joules;
        used += if users.is_empty() { 0.0 } else { joules };
    }
    (all, used)
}

/// `None` where nothing measures any power.
pub fn share(before: &Sample, now: &Sample, jobs: &[Assessment]) -> Option<Shares> {
    let rise = |counter| now.counters.rise(&before.counters, counter).map(|micros| micros as f64 / 1e6);
    let host = rise(N::EnergyMicrojoules).zip(now.counters.get(N::EnergySource).and_then(EnergySource::of));
    if host.is_none() && now.gpus.is_empty() {
        return None;
    }
    let seconds = (now.monotonic - before.monotonic).as_secs_f64();
    let mut shares =
        Shares { node: Totals::default(), jobs: vec![Totals::default(); jobs.len()], watts_per_core: None };
    let (of_cards, of_used_cards) = share_cards(before, now, jobs, seconds, &mut shares);
    // A meter has the cards in it, and so has the idle power that goes with it.
    let is_whole = host.is_some_and(|(_, source)| source == EnergySource::Meter);
    shares.node[Amount::GpuJoules] = if is_whole { of_used_cards } else { of_cards };
    shares.node[Amount::IdleJoules] = shares.node[Amount::GpuJoules] - of_used_cards;
    let Some((joules, source)) = host else { return (of_cards > 0.0).then_some(shares) };

    let joules = if is_whole { (joules - of_used_cards).max(0.0) } else { joules };
    let idle = (now.counters.get(N::IdleMilliwatts).unwrap_or(0) as f64 / 1e3 * seconds).min(joules);
    let of_jobs_s: f64 = jobs.iter().map(|job| job.cpu_cores * seconds).sum();
    let busy_s =
        (rise(N::CpuUserMicros).unwrap_or(0.0) + rise(N::CpuSystemMicros).unwrap_or(0.0)).max(of_jobs_s);
    let per_core_second = if busy_s > 0.0 { (joules - idle) / busy_s } else { 0.0 };
    let column = match source {
        EnergySource::Rapl => Amount::RaplJoules,
        EnergySource::Meter => Amount::MeterJoules,
        EnergySource::Estimate => Amount::EstimatedJoules,
    };
    for (totals, job) in shares.jobs.iter_mut().zip(jobs) {
        totals[column] = per_core_second * job.cpu_cores * seconds;
    }
    shares.node[column] = joules;
    shares.node[Amount::IdleJoules] += idle;
    shares.node[Amount::OtherJoules] += joules - idle - per_core_second * of_jobs_s;
    let is_telling = busy_s >= TELLING_CORES * seconds || (source == EnergySource::Estimate && busy_s > 0.0);
    shares.watts_per_core = is_telling.then_some(per_core_second);
    Some(shares)
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use relume_protocol::id::JobId;
    use relume_protocol::sample::{Identity, JobSample, Process};

    use super::*;

    /// In each second the host takes 500 J, of which 100 are idle, four CPUs are busy, and two cards take 200 and 30 J.
    fn sample(second: u64, source: Option<EnergySource>) -> Sample {
        let mut sample = Sample::empty("n".parse().unwrap(), 1, Duration::from_secs(1));
        sample.monotonic = Duration::from_secs(second);
        sample.counters =
            [(N::CpuUserMicros, 4_000_000 * second), (N::IdleMilliwatts, 100_000)].into_iter().collect();
        sample.counters.set(N::EnergyMicrojoules, source.map(|_| 500_000_000 * second));
        sample.counters.set(N::EnergySource, source.map(|source| source as u64));
        for (index, counter) in
            [(G::EnergyMillijoules, 200_000 * second), (G::PowerMilliwatts, 30_000)].into_iter().enumerate()
        {
            let counters = [(G::Index, index as u64), counter].into_iter().collect();
            sample.gpus.push(Gpu { uuid: index.to_string(), name: String::new(), counters });
        }
        let identity = Identity { job: Some(JobId::new(1, 2 << 16)), ..Identity::default() }.into();
        sample.processes.push(Process {
            identity,
            state: b'R',
            counters: [(C::Gpus, 1)].into_iter().collect(),
        });
        sample
    }

    #[test]
    fn jobs_idle_power_and_other_processes_add_up_to_the_nodes_energy() {
        let job = |number: u32, cpu_cores| Assessment {
            cpu_cores,
            ..Assessment::of(JobSample::starting(JobId::new(1, u64::from(number) << 16), "j".into(), 1))
        };
        for (source, expected) in [
            (Some(EnergySource::Rapl), [730.0, 130.0, 100.0, 200.0, 300.0]),
            (Some(EnergySource::Meter), [500.0, 100.0, 50.0, 100.0, 250.0]),
            (None, [230.0, 30.0, 0.0, 0.0, 200.0]),
        ] {
            let Shares { node, jobs, .. } =
                share(&sample(1, source), &sample(2, source), &[job(1, 2.0), job(2, 1.0)]).unwrap();
            let joules = |totals: &Totals| totals.joules().unwrap_or(0.0);
            assert_eq!(
                [
                    joules(&node),
                    node[Amount::IdleJoules],
                    node[Amount::OtherJoules],
                    joules(&jobs[0]),
                    joules(&jobs[1])
                ],
                expected
            );
        }
        let bare = |second| Sample { gpus: Vec::new(), ..sample(second, None) };
        assert!(share(&bare(1), &bare(2), &[]).is_none());
    }
}
