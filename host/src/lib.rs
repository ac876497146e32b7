//! Reading and signalling a Linux host: /proc, cgroups, process trees and GPUs.

pub mod confinement;
pub mod disk;
pub mod environ;
pub mod orphans;
pub mod process;
pub mod process_tree;
pub mod procfs;
pub mod roles;
pub mod sampler;
#[doc(hidden)]
pub mod testing;
pub mod usage;

use std::sync::{Mutex, MutexGuard, PoisonError};

use relume_protocol::id::{NodeName, is_name_char};

/// This host's name, as a node's.
pub fn host_name() -> NodeName {
    let name = rustix::system::uname().nodename().to_string_lossy().replace(|c| !is_name_char(c), "-");
    name.parse().or_else(|_| "localhost".parse()).expect("the fallback is a valid name")
}

/// glibc would give each of an agent's mostly idle threads a heap of its own.
pub fn share_one_heap() {
    #[cfg(target_env = "gnu")]
    // SAFETY: it sets a parameter of the allocator, and may be called at any time.
    unsafe {
        libc::mallopt(libc::M_ARENA_MAX, 1);
    }
}

/// For a process that frees and takes large blocks in turn. glibc would hand each back, and have its pages cleared anew.
pub fn keep_freed_memory() {
    #[cfg(target_env = "gnu")]
    // SAFETY: they set parameters of the allocator, and may be called at any time.
    unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, 32 << 20);
        libc::mallopt(libc::M_TRIM_THRESHOLD, 256 << 20);
        libc::mallopt(libc::M_TOP_PAD, 64 << 20);
    }
}

/// Starts a named thread.
pub fn spawn<T: Send + 'static>(
    name: &str,
    work: impl FnOnce() -> T + Send + 'static,
) -> std::thread::JoinHandle<T> {
    std::thread::Builder::new().name(name.to_owned()).spawn(work).expect("the system has room for a thread")
}

/// A panic on one thread must not take the job's runner down with it.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
