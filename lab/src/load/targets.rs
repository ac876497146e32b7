//! What a rank of the synthetic job uses in each step.

use std::str::FromStr;

use relume_protocol::id::stable_hash;
use relume_protocol::units::parse_size;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Targets {
    /// The share of a step for which it computes.
    pub cpu: f64,
    pub memory_bytes: u64,
    pub disk_bytes_per_second: u64,
    pub network_bytes_per_second: u64,
}

/// Written as `steps=100,cpu=0.9,memory=1GiB,disk=20MiB,network=5MiB`. What it leaves out is as for the whole job.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Phase {
    steps: u64,
    cpu: Option<f64>,
    memory: Option<u64>,
    disk: Option<u64>,
    network: Option<u64>,
}

#[derive(Debug, thiserror::Error)]
pub enum PhaseError {
    #[error("{0:?} is not KEY=VALUE")]
    NoValue(String),
    #[error("{0:?} is not one of steps, cpu, memory, disk, network")]
    Key(String),
    #[error("{0:?} is no count of steps")]
    Steps(String),
    #[error("a phase needs steps=N, with N above 0")]
    NoSteps,
    #[error("cpu is a share from 0 to 1")]
    Share,
    #[error("{0}")]
    Size(String),
}

impl FromStr for Phase {
    type Err = PhaseError;

    fn from_str(text: &str) -> Result<Self, PhaseError> {
        let mut phase = Self::default();
        for setting in text.split(',').map(str::trim).filter(|setting| !setting.is_empty()) {
            let (key, value) = setting.split_once('=').ok_or_else(|| PhaseError::NoValue(setting.into()))?;
            let value = value.trim();
            let size = || parse_size(value).map_err(PhaseError::Size);
            match key.trim().to_lowercase().as_str() {
                "steps" => {
                    phase.steps = value.parse::<u32>().map_err(|_| PhaseError::Steps(value.into()))?.into()
                }
                "cpu" => {
                    let share = value.parse().ok().filter(|share| (0.0..=1.0).contains(share));
                    phase.cpu = Some(share.ok_or(PhaseError::Share)?);
                }
                "memory" => phase.memory = Some(size()?),
                "disk" => phase.disk = Some(size()?),
                "network" => phase.network = Some(size()?),
                _ => return Err(PhaseError::Key(key.into())),
            }
        }
        if phase.steps == 0 { Err(PhaseError::NoSteps) } else { Ok(phase) }
    }
}

#[derive(Clone, Debug)]
pub struct Schedule {
    pub usual: Targets,
    /// They repeat.
    pub phases: Vec<Phase>,
    /// Each step's CPU, disk and network vary by up to this share.
    pub jitter: f64,
    pub seed: u64,
}

impl Schedule {
    /// It depends on nothing but its arguments, so a resumed job carries on as it would have.
    pub fn at(&self, step: u64, rank: u16) -> Targets {
        let mut offset = step.checked_rem(self.phases.iter().map(|phase| phase.steps).sum()).unwrap_or(0);
        let phase = self
            .phases
            .iter()
            .find(|phase| offset.checked_sub(phase.steps).map(|rest| offset = rest).is_none());
        let Phase { cpu, memory, disk, network, .. } = phase.cloned().unwrap_or_default();
        let mut random =
            fastrand::Rng::with_seed(stable_hash(format!("{} {step} {rank}", self.seed).as_bytes()));
        let mut vary = |value: f64| value * (1.0 + self.jitter * (2.0 * random.f64() - 1.0));
        Targets {
            cpu: vary(cpu.unwrap_or(self.usual.cpu)),
            memory_bytes: memory.unwrap_or(self.usual.memory_bytes),
            disk_bytes_per_second: vary(disk.unwrap_or(self.usual.disk_bytes_per_second) as f64) as u64,
            network_bytes_per_second: vary(network.unwrap_or(self.usual.network_bytes_per_second) as f64)
                as u64,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn schedule(jitter: f64, seed: u64) -> Schedule {
        let usual =
            Targets { cpu: 0.5, memory_bytes: 1, disk_bytes_per_second: 0, network_bytes_per_second: 0 };
        let phases = ["steps=2", "Steps = 1, cpu=0.1, memory=1KiB,"].map(|text| text.parse().unwrap()).into();
        Schedule { usual, phases, jitter, seed }
    }

    #[test]
    fn phases_repeat_and_fall_back_on_the_jobs_targets() {
        let steps: Vec<_> =
            (0..6).map(|step| schedule(0.0, 1).at(step, 0)).map(|it| (it.cpu, it.memory_bytes)).collect();
        assert_eq!(steps, [(0.5, 1), (0.5, 1), (0.1, 1024)].repeat(2));
    }

    #[test]
    fn jitter_follows_the_seed_and_stays_within_its_share() {
        let shares = |seed| (0..100).map(|step| schedule(0.2, seed).at(3 * step, 0).cpu).collect::<Vec<_>>();
        assert_eq!(shares(1), shares(1));
        assert_ne!(shares(1), shares(2));
        assert!(shares(1).iter().all(|share| (0.4..=0.6).contains(share)));
    }

    #[test]
    fn a_wrong_phase_is_refused() {
        for text in ["cpu=1", "steps=0", "steps=1,cpu=2", "steps=1,gpu=1", "steps"] {
            assert!(text.parse::<Phase>().is_err(), "{text}");
        }
    }
}
