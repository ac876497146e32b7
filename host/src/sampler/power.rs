//! The node's energy: from its power meter, or else from RAPL, or else from what its operator says that it draws.

use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use relume_protocol::counters::{NodeCounter as N, NodeCounters};
use relume_protocol::power::EnergySource;
use relume_protocol::sample::Sample;

use crate::procfs::number;

/// It names the place of /sys, as in a container that has the host's elsewhere.
const ROOT_VARIABLE: &str = "RELUME_SYSFS";
const METER_EVERY: Duration = Duration::from_secs(1);
const METER_HOLDS: Duration = Duration::from_secs(10);
/// A node whose CPUs are less busy than this, for that long, is idle.
const CALM_SHARE: f64 = 0.05;
const CALM_SECONDS: f64 = 5.0;

/// What the operator says that the node draws, without its GPUs.
#[derive(Clone, Copy, Debug, Default)]
pub struct Rating {
    pub idle_watts: Option<f64>,
    /// With all its CPUs busy.
    pub full_watts: Option<f64>,
}

fn text(path: &Path) -> Option<String> {
    Some(std::fs::read_to_string(path).ok()?.trim().to_owned())
}

fn value(path: &Path) -> Option<u64> {
    number(text(path)?.as_bytes())
}

fn folders(class: PathBuf) -> Vec<PathBuf> {
    let mut folders =
        Vec::from_iter(class.read_dir().into_iter().flatten().flatten().map(|entry| entry.path()));
    folders.sort();
    folders
}

struct Zone {
    counter: PathBuf,
    wraps_at: u64,
    last: u64,
}

impl Zone {
    /// The packages and their memory. `psys` holds those, `core` and `uncore` are parts of a package, and the zones of
    /// `intel-rapl-mmio` repeat the others. Only root may read any.
    fn all(root: &Path) -> Vec<Self> {
        let mut folders = folders(root.join("class/powercap"));
        folders.retain(|folder| {
            folder.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"intel-rapl:"))
        });
        let named = |is_wanted: fn(&str) -> bool| {
            let wanted = folders
                .iter()
                .filter(|folder| text(&folder.join("name")).is_some_and(|name| is_wanted(&name)));
            Vec::from_iter(wanted.filter_map(|folder| Self::open(folder)))
        };
        let parts = named(|name| name.starts_with("package") || name == "dram");
        if parts.is_empty() { named(|name| name == "psys") } else { parts }
    }

    fn open(folder: &Path) -> Option<Self> {
        let counter = folder.join("energy_uj");
        Some(Self { wraps_at: value(&folder.join("max_energy_range_uj"))?, last: value(&counter)?, counter })
    }

    fn rise_to(&mut self, now: u64) -> u64 {
        let before = std::mem::replace(&mut self.last, now);
        now.checked_sub(before).unwrap_or_else(|| self.wraps_at.saturating_sub(before) + now)
    }
}

/// Its latest watts. It is read on a thread of its own, since its firmware may take seconds to answer.
type Meter = Arc<Mutex<Option<(f64, Instant)>>>;

/// ACPI's, which measures the whole node. Other sensors of hwmon measure one part each.
fn start_meter(root: &Path) -> Option<Meter> {
    let places =
        folders(root.join("class/hwmon")).into_iter().flat_map(|folder| [folder.join("device"), folder]);
    let meters = places.filter(|folder| text(&folder.join("name")).as_deref() == Some("power_meter"));
    let file = meters
        .flat_map(|it| ["power1_average", "power1_input"].map(|name| it.join(name)))
        .find(|file| file.exists())?;
    let meter = Meter::default();
    let shared = Arc::downgrade(&meter);
    crate::spawn("power-meter", move || {
        while let Some(meter) = shared.upgrade() {
            // A board without the sensor has the file all the same, and it reads 0.
            let microwatts = value(&file).filter(|&microwatts| microwatts > 0);
            *crate::lock(&meter) = microwatts.map(|microwatts| (microwatts as f64 / 1e6, Instant::now()));
            std::thread::sleep(METER_EVERY);
        }
    });
    Some(meter)
}

pub struct Power {
    zones: Vec<Zone>,
    meter: Option<Meter>,
    rating: Rating,
    microjoules: u64,
    last: Option<(Duration, NodeCounters)>,
    /// The joules and the seconds of the present calm.
    calm: (f64, f64),
    least_watts: Option<f64>,
}

fn busy_share(before: &NodeCounters, now: &NodeCounters) -> Option<f64> {
    let rise = |counter| now.rise(before, counter).map(|micros| micros as f64);
    let busy = rise(N::CpuUserMicros)? + rise(N::CpuSystemMicros)?;
    Some(busy / (busy + rise(N::CpuIdleMicros)? + rise(N::CpuIowaitMicros).unwrap_or(0.0)).max(1.0))
}

impl Power {
    pub fn of_host(rating: Rating) -> Self {
        Self::at(&std::env::var_os(ROOT_VARIABLE).map_or("/sys".into(), PathBuf::from), rating)
    }

    fn at(root: &Path, rating: Rating) -> Self {
        let (zones, meter) = (Zone::all(root), start_meter(root));
        Self { zones, meter, rating, microjoules: 0, last: None, calm: (0.0, 0.0), least_watts: None }
    }

    /// Since the last sample.
    fn joules(&mut self, seconds: f64, busy_share: Option<f64>) -> Option<(f64, EnergySource)> {
        let read: Option<Vec<_>> = self.zones.iter().map(|zone| value(&zone.counter)).collect();
        let rises =
            self.zones.iter_mut().zip(read.into_iter().flatten()).map(|(zone, now)| zone.rise_to(now));
        let of_rapl = rises.reduce(u64::saturating_add).map(|rise| (rise as f64 / 1e6, EnergySource::Rapl));
        let reading = self
            .meter
            .as_ref()
            .and_then(|meter| *crate::lock(meter))
            .filter(|(_, at)| at.elapsed() < METER_HOLDS);
        let estimate = || {
            let (idle, full) = (self.rating.idle_watts?, self.rating.full_watts?);
            Some(((idle + (full - idle) * busy_share?) * seconds, EnergySource::Estimate))
        };
        reading.map(|(watts, _)| (watts * seconds, EnergySource::Meter)).or(of_rapl).or_else(estimate)
    }

    pub fn describe(&mut self, sample: &mut Sample) {
        let before = self.last.replace((sample.monotonic, sample.counters));
        let (since, before) = before.unwrap_or((sample.monotonic, sample.counters));
        let (seconds, busy_share) =
            ((sample.monotonic - since).as_secs_f64(), busy_share(&before, &sample.counters));
        let Some((joules, source)) = self.joules(seconds, busy_share) else { return };
        self.microjoules = self.microjoules.wrapping_add((joules * 1e6).round() as u64);

        let is_calm = seconds > 0.0 && busy_share.is_some_and(|share| share < CALM_SHARE);
        self.calm = if is_calm { (self.calm.0 + joules, self.calm.1 + seconds) } else { (0.0, 0.0) };
        if self.calm.1 >= CALM_SECONDS {
            let (joules, seconds) = std::mem::take(&mut self.calm);
            self.least_watts = Some(self.least_watts.unwrap_or(f64::MAX).min(joules / seconds));
        }
        let idle_watts = self.rating.idle_watts.or(self.least_watts);
        sample.counters.set(N::EnergyMicrojoules, Some(self.microjoules));
        sample.counters.set(N::EnergySource, Some(source as u64));
        sample.counters.set(N::IdleMilliwatts, idle_watts.map(|watts| (watts * 1e3) as u64));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn write(root: &Path, path: &str, value: impl ToString) {
        let path = root.join("class").join(path);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(path, value.to_string() + "\n").unwrap();
    }

    /// The node's joules, their source and its idle watts, at that second. Its CPUs have been half busy if `is_busy`.
    fn read(power: &mut Power, second: u64, is_busy: bool) -> Option<(f64, EnergySource, Option<u64>)> {
        let mut sample = Sample::empty("n".parse().unwrap(), 1, Duration::from_secs(1));
        sample.monotonic = Duration::from_secs(second);
        let busy = if is_busy { second } else { 0 };
        sample.counters = [(N::CpuUserMicros, busy), (N::CpuSystemMicros, 0), (N::CpuIdleMicros, second)]
            .into_iter()
            .collect();
        power.describe(&mut sample);
        let get = |counter| sample.counters.get(counter);
        Some((
            get(N::EnergyMicrojoules)? as f64 / 1e6,
            EnergySource::of(get(N::EnergySource)?)?,
            get(N::IdleMilliwatts).map(|it| it / 1000),
        ))
    }

    #[test]
    fn rapl_counts_each_joule_once_also_when_it_wraps_and_teaches_the_idle_power() {
        let root = tempfile::tempdir().unwrap();
        let zones = [
            ("intel-rapl:0", "package-0"),
            ("intel-rapl:0:0", "core"),
            ("intel-rapl:0:1", "dram"),
            ("intel-rapl:1", "psys"),
            ("intel-rapl-mmio:0", "package-0"),
        ];
        let set = |joules: u64| {
            for (zone, name) in zones {
                write(root.path(), &format!("powercap/{zone}/name"), name);
                write(root.path(), &format!("powercap/{zone}/max_energy_range_uj"), 100_000_000);
                write(root.path(), &format!("powercap/{zone}/energy_uj"), joules % 100 * 1_000_000);
            }
        };
        set(90);
        let mut power = Power::at(root.path(), Rating::default());
        assert_eq!(read(&mut power, 0, false), Some((0.0, EnergySource::Rapl, None)));
        set(120);
        assert_eq!(read(&mut power, 6, false), Some((60.0, EnergySource::Rapl, Some(10))));
        set(210);
        assert_eq!(read(&mut power, 12, true), Some((240.0, EnergySource::Rapl, Some(10))));
    }

    #[test]
    fn a_meter_goes_before_a_rating_and_without_either_there_is_no_figure() {
        let root = tempfile::tempdir().unwrap();
        write(root.path(), "hwmon/hwmon0/name", "amdgpu");
        write(root.path(), "hwmon/hwmon0/power1_average", 9_000_000);
        assert_eq!(read(&mut Power::at(root.path(), Rating::default()), 0, true), None);

        let rating = Rating { idle_watts: Some(100.0), full_watts: Some(300.0) };
        let mut power = Power::at(root.path(), rating);
        read(&mut power, 0, true);
        assert_eq!(read(&mut power, 2, true), Some((400.0, EnergySource::Estimate, Some(100))));

        write(root.path(), "hwmon/hwmon1/device/name", "power_meter");
        write(root.path(), "hwmon/hwmon1/device/power1_average", 450_000_000);
        let mut power = Power::at(root.path(), rating);
        while read(&mut power, 0, true).unwrap().1 != EnergySource::Meter {
            std::thread::yield_now();
        }
        assert_eq!(read(&mut power, 2, true), Some((900.0, EnergySource::Meter, Some(100))));
    }
}
