//! The threads that call NVML.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use nvml_wrapper::bitmasks::event::EventTypes;
use nvml_wrapper::enum_wrappers::device::{EccCounter, MemoryError, TemperatureSensor};
use nvml_wrapper::enums::device::UsedGpuMemory;
use nvml_wrapper::enums::event::XidError;
use nvml_wrapper::error::NvmlError;
use nvml_wrapper::{Device, Nvml};
use relume_protocol::counters::GpuCounter as G;

use super::Cards;
use super::card::{Card, Reading, User};

/// A driver may be loaded after the agent has started.
const RETRY_AFTER: Duration = Duration::from_secs(30);
const XID_WAIT_MS: u32 = 5000;
const SURVEY_WITHIN: Duration = Duration::from_secs(10);
/// The driver samples each process's use about once a second, and says nothing of an idle one.
const USE_HOLDS: Duration = Duration::from_secs(2);

pub struct Watch {
    pub cards: Weak<Cards>,
    pub period: Duration,
    pub application_xids: Vec<u64>,
}

impl Watch {
    fn is_wanted(&self) -> bool {
        self.cards.strong_count() > 0
    }

    fn retry<T>(&self, what: &str, attempt: impl Fn() -> Result<T, NvmlError>) -> Option<T> {
        for tries in (0..).take_while(|_| self.is_wanted()) {
            match attempt() {
                Ok(value) => return Some(value),
                Err(NvmlError::LibloadingError(_)) => break,
                Err(error) if tries == 0 => {
                    tracing::info!("cannot use {what} ({error}); trying again now and then")
                }
                Err(_) => {}
            }
            std::thread::sleep(RETRY_AFTER);
        }
        None
    }

    pub fn start(self) {
        let open = || Nvml::init().and_then(|nvml| Ok((nvml.device_count()?, nvml)));
        let Some((count, nvml)) = self.retry("NVML", open) else { return };
        // Shutting it down beneath a stuck call would not be safe.
        let (watch, nvml): (_, &'static Nvml) = (Arc::new(self), Box::leak(Box::new(nvml)));
        for index in 0..count {
            let watch = watch.clone();
            crate::spawn("gpu-card", move || watch.follow(nvml, index));
        }
    }

    fn follow(self: Arc<Self>, nvml: &'static Nvml, index: u32) -> Option<()> {
        let open = || nvml.device_by_index(index).and_then(|device| Ok((device.uuid()?, Arc::new(device))));
        if matches!(open(), Err(NvmlError::GpuLost)) {
            // It gives no uuid any more, and comes back only with a reset, for which the agent must be stopped.
            crate::lock(&*self.cards.upgrade()?).push(Arc::new(Mutex::new(Card::lost(index))));
            return None;
        }
        let (uuid, device) = self.retry(&format!("GPU {index}"), open)?;
        let card = Arc::new(Mutex::new(Card::new(index, uuid, device.name().unwrap_or_default())));
        crate::lock(&*self.cards.upgrade()?).push(card.clone());
        let listener = (self.clone(), device.clone(), card.clone());
        crate::spawn("gpu-xids", move || listener.0.listen(&listener.1, &listener.2));
        let mut usage = Usage::default();
        while self.is_wanted() {
            let reading = read(&device, &mut usage);
            crate::lock(&card).take_reading(Instant::now(), reading);
            std::thread::sleep(self.period);
        }
        Some(())
    }

    fn listen(&self, device: &Device<'static>, card: &Mutex<Card>) -> Option<()> {
        let set = device
            .register_events(EventTypes::CRITICAL_XID_ERROR, device.nvml().create_event_set().ok()?)
            .ok()?;
        crate::lock(card).listens();
        while self.is_wanted() {
            match set.wait(XID_WAIT_MS).map(|event| event.event_data) {
                Ok(Some(XidError::Value(xid))) => {
                    crate::lock(card).take_xid(Instant::now(), xid, self.application_xids.contains(&xid))
                }
                Ok(_) | Err(NvmlError::Timeout) => {}
                Err(_) => std::thread::sleep(self.period),
            }
        }
        Some(())
    }
}

/// Each process's latest share of the card's time.
#[derive(Default)]
struct Usage {
    /// The driver's stamp of its latest sample.
    seen: u64,
    percents: HashMap<u32, (u32, Instant)>,
}

impl Usage {
    /// False if the card does not say, as under MIG.
    fn renew(&mut self, device: &Device) -> bool {
        let mut samples = match device.process_utilization_stats(self.seen) {
            Ok(samples) => samples,
            Err(NvmlError::NotFound) => Vec::new(),
            Err(_) => return false,
        };
        samples.sort_by_key(|sample| sample.timestamp);
        self.seen = samples.last().map_or(self.seen, |sample| sample.timestamp.max(self.seen));
        self.percents.retain(|_, (_, at)| at.elapsed() < USE_HOLDS);
        self.percents.extend(samples.iter().map(|sample| (sample.pid, (sample.sm_util, Instant::now()))));
        true
    }
}

fn read(device: &Device, usage: &mut Usage) -> Reading {
    let temperature = device.temperature(TemperatureSensor::Gpu);
    let is_lost = matches!(temperature, Err(NvmlError::GpuLost));
    let memory = device.memory_info().ok();
    let errors = |kind| device.total_ecc_errors(kind, EccCounter::Volatile).ok();
    let processes = device.running_compute_processes().ok();
    let values = [
        (G::Lost, Some(is_lost.into())),
        (G::BusyPercent, device.utilization_rates().ok().map(|rates| rates.gpu.into())),
        (G::MemoryUsedBytes, memory.as_ref().map(|memory| memory.used)),
        (G::MemoryTotalBytes, memory.as_ref().map(|memory| memory.total)),
        (G::TemperatureCelsius, temperature.ok().map(u64::from)),
        (G::PowerMilliwatts, device.power_usage().ok().map(u64::from)),
        (G::EnergyMillijoules, device.total_energy_consumption().ok()),
        (G::ThrottleReasons, device.current_throttle_reasons().ok().map(|reasons| reasons.bits())),
        (G::EccCorrected, errors(MemoryError::Corrected)),
        (G::EccUncorrected, errors(MemoryError::Uncorrected)),
        (G::Processes, processes.as_ref().map(|processes| processes.len() as u64)),
    ];
    let processes = processes.unwrap_or_default();
    let knows_use = !processes.is_empty() && usage.renew(device);
    let users = processes.into_iter().map(|process| User {
        pid: process.pid,
        memory_bytes: if let UsedGpuMemory::Used(bytes) = process.used_gpu_memory {
            Some(bytes)
        } else {
            None
        },
        busy_percent: knows_use.then(|| usage.percents.get(&process.pid).map_or(0, |it| it.0.into())),
    });
    Reading {
        counters: values.into_iter().filter_map(|(counter, value)| Some((counter, value?))).collect(),
        users: users.collect(),
    }
}

/// Why NVML is there and of no use.
#[derive(Debug, thiserror::Error)]
pub enum SurveyError {
    #[error("NVML fails ({0}); see whether `nvidia-smi` does too")]
    Fails(#[from] NvmlError),
    #[error("NVML does not answer; a card may be stuck")]
    Stuck,
}

/// The name of each card.
pub fn survey() -> Result<Vec<String>, SurveyError> {
    let (answer, answered) = std::sync::mpsc::channel();
    let names =
        |nvml: Nvml| (0..nvml.device_count()?).map(|index| nvml.device_by_index(index)?.name()).collect();
    crate::spawn("gpu", move || drop(answer.send(Nvml::init().and_then(names))));
    match answered.recv_timeout(SURVEY_WITHIN) {
        Ok(Err(NvmlError::LibloadingError(_))) => Ok(Vec::new()),
        Ok(result) => Ok(result?),
        Err(_) => Err(SurveyError::Stuck),
    }
}
