//! How a node is set up, as far as that should match its peers.

use std::collections::BTreeSet;
use std::os::fd::AsRawFd;
use std::path::Path;

use relume_protocol::counters::NodeCounter;
use relume_protocol::health::{Fact, Facts};
use rustix::net::{AddressFamily, SocketType};

use crate::procfs::{Proc, lines, words};

pub const SYS: &str = "/sys";
/// Interfaces that come and go with containers and tunnels.
const PASSING: [&str; 7] = ["lo", "docker", "br-", "virbr", "cni", "cali", "tun"];

/// What cannot be read is left out.
pub fn read(proc: &mut Proc, sys: &Path) -> Facts {
    let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).trim().to_owned();
    let setting = |path: &str| std::fs::read(sys.join(path)).ok().map(|bytes| text(&bytes));
    // The choice stands in brackets among the others: `always [madvise] never`.
    let chosen = |all: String| Some(all.split_once('[')?.1.split_once(']')?.0.to_owned());
    let node = super::node::read(proc);
    let facts = [
        (Fact::Kernel, proc.read("sys/kernel/osrelease").map(text)),
        (Fact::Governor, setting("devices/system/cpu/cpu0/cpufreq/scaling_governor")),
        (Fact::HugePages, setting("kernel/mm/transparent_hugepage/enabled").and_then(chosen)),
        (Fact::Cpus, node.get(NodeCounter::Cpus).map(|cpus| cpus.to_string())),
        (Fact::Memory, node.get(NodeCounter::MemoryTotalBytes).map(|bytes| bytes.to_string())),
        (Fact::Mtu, mtus(proc)),
    ];
    facts.into_iter().filter_map(|(fact, value)| Some((fact, value?))).collect()
}

/// Of the interfaces that have a route. Their names differ between nodes, so only the distinct values are kept.
fn mtus(proc: &mut Proc) -> Option<String> {
    let routes = proc.read("net/route").unwrap_or_default().to_vec();
    let v4 = lines(&routes).skip(1).filter_map(|line| words(line).next());
    let v6 = lines(proc.read("net/ipv6_route").unwrap_or_default()).filter_map(|line| words(line).last());
    let lasting = |name: &&[u8]| !PASSING.iter().any(|prefix| name.starts_with(prefix.as_bytes()));
    let names: BTreeSet<_> = Some(v4.filter(lasting).collect::<BTreeSet<_>>())
        .filter(|names| !names.is_empty())
        .unwrap_or_else(|| v6.filter(lasting).collect());
    let mtus: BTreeSet<_> = names.into_iter().filter_map(mtu).collect();
    (!mtus.is_empty()).then(|| mtus.iter().map(i32::to_string).collect::<Vec<_>>().join(" and "))
}

/// /sys would show the interfaces of whichever namespace mounted it.
fn mtu(name: &[u8]) -> Option<i32> {
    let socket = rustix::net::socket_with(
        AddressFamily::UNIX,
        SocketType::DGRAM,
        rustix::net::SocketFlags::CLOEXEC,
        None,
    )
    .ok()?;
    // SAFETY: zeros are a valid `ifreq` whose name stays terminated, and on success the kernel has set this field.
    unsafe {
        let mut request: libc::ifreq = std::mem::zeroed();
        request
            .ifr_name
            .iter_mut()
            .zip(name.iter().take(libc::IFNAMSIZ - 1))
            .for_each(|(to, &from)| *to = from as _);
        (libc::ioctl(socket.as_raw_fd(), libc::SIOCGIFMTU as _, &raw mut request) == 0)
            .then_some(request.ifr_ifru.ifru_mtu)
    }
}
