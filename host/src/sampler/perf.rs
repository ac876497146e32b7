//! A software perf event: a timer that runs while a thread does, and notes where in its own code the thread is. It needs
//! no hardware counter, sends no signal, and ends with its descriptor.

use std::io;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

/// The first version of `struct perf_event_attr`, which every kernel takes.
#[repr(C)]
#[derive(Default)]
struct Attributes {
    kind: u32,
    size: u32,
    config: u64,
    period_nanos: u64,
    sample_type: u64,
    read_format: u64,
    flags: u64,
    rest: [u64; 2],
}

const SOFTWARE: u32 = 1;
const CPU_CLOCK: u64 = 0;
const SAMPLE_IP: u64 = 1;
const DISABLED: u64 = 1;
const INHERIT: u64 = 1 << 1;
/// With `perf_event_paranoid` at 2, the kernel's default, a user may ask for no more.
const USER_ONLY: u64 = 1 << 5 | 1 << 6;
const FD_CLOEXEC: libc::c_ulong = 8;
const ENABLE: libc::Ioctl = 0x2400;
const DISABLE: libc::Ioctl = 0x2401;
const RECORD_SAMPLE: u32 = 9;
/// Where `data_head` and `data_tail` are in the first page, in words.
const HEAD: usize = 128;
const TAIL: usize = 129;

pub struct Timer(OwnedFd);

impl Timer {
    /// It is off at first. Thread 0 is the caller.
    pub fn open(thread: u32, period: Duration, covers_new_children: bool) -> io::Result<Self> {
        let attributes = Attributes {
            kind: SOFTWARE,
            size: size_of::<Attributes>() as u32,
            config: CPU_CLOCK,
            period_nanos: period.as_nanos() as u64,
            sample_type: SAMPLE_IP,
            flags: DISABLED | USER_ONLY | if covers_new_children { INHERIT } else { 0 },
            ..Attributes::default()
        };
        // SAFETY: the kernel reads `size` bytes of the attributes, and a result of 0 or more is a new descriptor.
        unsafe {
            match libc::syscall(libc::SYS_perf_event_open, &raw const attributes, thread, -1, -1, FD_CLOEXEC)
            {
                ..0 => Err(io::Error::last_os_error()),
                fd => Ok(Self(OwnedFd::from_raw_fd(fd as i32))),
            }
        }
    }

    /// How long the thread has run while the timer was on, in the kernel too.
    pub fn run_time(&self) -> Option<Duration> {
        let mut nanos = [0; 8];
        rustix::io::read(&self.0, &mut nanos).ok().map(|_| Duration::from_nanos(u64::from_ne_bytes(nanos)))
    }

    pub fn set(&self, is_on: bool) {
        // SAFETY: neither request takes a pointer. They fail only for what is not a perf event.
        unsafe { libc::ioctl(self.0.as_raw_fd(), if is_on { ENABLE } else { DISABLE }, 0) };
    }
}

/// A timer with a page for its samples.
pub struct Probe {
    pub timer: Timer,
    /// A page of control fields, and the ring.
    pages: *mut libc::c_void,
}

// SAFETY: the mapping belongs to the probe alone, and to no thread.
unsafe impl Send for Probe {}

impl Probe {
    pub fn open(thread: u32, period: Duration) -> io::Result<Self> {
        let timer = Timer::open(thread, period, false)?;
        let (length, access) = (2 * rustix::param::page_size(), libc::PROT_READ | libc::PROT_WRITE);
        // SAFETY: the kernel chooses the address, so nothing is replaced.
        match unsafe {
            libc::mmap(std::ptr::null_mut(), length, access, libc::MAP_SHARED, timer.0.as_raw_fd(), 0)
        } {
            libc::MAP_FAILED => Err(io::Error::last_os_error()),
            pages => Ok(Self { timer, pages }),
        }
    }

    /// The addresses that were sampled since the last call. What did not fit in the ring is lost.
    pub fn take(&mut self) -> Vec<u64> {
        let page_words = rustix::param::page_size() / 8;
        // SAFETY: both pages stay mapped while `self` lives, and the kernel's writes meet only atomic reads.
        let words = unsafe { std::slice::from_raw_parts(self.pages.cast::<AtomicU64>(), 2 * page_words) };
        let ring = |byte: u64| words[page_words + byte as usize / 8 % page_words].load(Ordering::Relaxed);
        let (head, mut tail) = (words[HEAD].load(Ordering::Acquire), words[TAIL].load(Ordering::Relaxed));
        let mut addresses = Vec::new();
        while tail < head {
            let [a, b, c, d, _, _, size @ ..] = ring(tail).to_ne_bytes();
            if u32::from_ne_bytes([a, b, c, d]) == RECORD_SAMPLE {
                addresses.push(ring(tail + 8));
            }
            tail += u64::from(u16::from_ne_bytes(size).max(8));
        }
        words[TAIL].store(head, Ordering::Release);
        addresses
    }
}

impl Drop for Probe {
    fn drop(&mut self) {
        // SAFETY: this is the mapping that `open` made, and nothing borrows from it any more.
        unsafe { libc::munmap(self.pages, 2 * rustix::param::page_size()) };
    }
}
