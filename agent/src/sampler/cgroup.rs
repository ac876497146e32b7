//! The memory limit that this process's cgroup puts on it, and so on its children.

use std::path::Path;

use super::procfs::{Proc, kib_to_bytes, number, numbers};

pub const MOUNT: &str = "/sys/fs/cgroup";

/// The tightest limit of the cgroup and its ancestors, or the machine's memory if that is less.
pub fn memory_limit(proc: &mut Proc, mount: &Path) -> Option<u64> {
    let memberships = String::from_utf8_lossy(proc.read("self/cgroup").unwrap_or_default()).into_owned();
    let machine = kib_to_bytes(numbers(proc.read("meminfo").unwrap_or_default(), ["MemTotal:"])[0]);
    let limits = memberships.lines().filter_map(|line| {
        let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
        let (tree, file) = match controllers {
            "" => (mount.to_owned(), "memory.max"),
            _ if controllers.split(',').any(|name| name == "memory") => {
                (mount.join("memory"), "memory.limit_in_bytes")
            }
            _ => return None,
        };
        // No limit reads `max` in v2, and is a huge number in v1.
        let limit = |group: &Path| number(std::fs::read(tree.join(group).join(file)).ok()?.trim_ascii());
        Path::new(path.trim_start_matches('/')).ancestors().filter_map(limit).min()
    });
    limits.chain(machine).min()
}
