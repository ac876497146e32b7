//! All that touches a host: the sampler, the agent that ships its frames and watches its peers, and the runner of
//! one job.

pub mod applications;
pub mod checkpoint;
pub mod criu;
mod custody;
pub mod daemon;
pub mod peer;
pub mod process;
pub mod progress;
pub mod resume;
pub mod runner;
pub mod sampler;
pub mod slurm;
pub mod socket;
pub mod spool;
#[cfg(test)]
mod testing;
mod wake;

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

/// Starts a named thread.
fn spawn<T: Send + 'static>(
    name: &str,
    work: impl FnOnce() -> T + Send + 'static,
) -> std::thread::JoinHandle<T> {
    std::thread::Builder::new().name(name.to_owned()).spawn(work).expect("the system has room for a thread")
}

/// A panic on one thread must not take the job's runner down with it.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
