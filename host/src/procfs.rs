//! Access to a /proc tree, and the parsing of its files. Everything is bytes, because names need not be UTF-8.

use std::fs::File;
use std::io::Read;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirEntryExt, MetadataExt};
use std::path::{Path, PathBuf};

use procfs_core::FromRead;
use procfs_core::process::Status;
use rustix::fs::{Mode, OFlags};

/// A /proc tree. The root is a parameter so that a test can write just the files it needs.
pub struct Proc {
    root: PathBuf,
    /// The same, open.
    folder: Option<OwnedFd>,
    is_ours: bool,
    buffer: Vec<u8>,
    micros_per_tick: u64,
}

impl Proc {
    pub fn host() -> Self {
        Self::at(Path::new("/proc"))
    }

    pub fn at(root: &Path) -> Self {
        let own_pid =
            std::fs::read_link(root.join("self")).ok().and_then(|pid| number(pid.as_os_str().as_bytes()));
        Self {
            root: root.to_owned(),
            folder: File::open(root).ok().map(Into::into),
            is_ours: own_pid == Some(std::process::id().into()),
            buffer: vec![0; 8192],
            micros_per_tick: 1_000_000 / rustix::param::clock_ticks_per_second(),
        }
    }

    pub fn root(&self) -> &Path {
        &self.root
    }

    /// A file's bytes, in a buffer that the next read reuses. `None` if the file is gone or not ours to read.
    pub fn read(&mut self, path: &str) -> Option<&[u8]> {
        let mut file =
            File::from(rustix::fs::openat(self.folder.as_ref()?, path, OFlags::CLOEXEC, Mode::empty()).ok()?);
        // The kernel gives a process's own files in one piece, and tables such as those below `net` a page at a time.
        let is_one_piece = path.starts_with(|c: char| c.is_ascii_digit()) && !path.contains("/net/");
        let mut length = 0;
        loop {
            if length == self.buffer.len() {
                self.buffer.resize(2 * length, 0);
            }
            match file.read(&mut self.buffer[length..]).ok()? {
                0 => return Some(&self.buffer[..length]),
                more if is_one_piece && length + more < self.buffer.len() => {
                    return Some(&self.buffer[..length + more]);
                }
                more => length += more,
            }
        }
    }

    /// For a file that is read seldom. The sampler picks its few fields out of the bytes instead.
    pub fn parse<T: FromRead>(&mut self, path: &str) -> Option<T> {
        T::from_read(String::from_utf8_lossy(self.read(path)?).as_bytes()).ok()
    }

    pub fn status(&mut self, pid: u32) -> Option<Status> {
        self.parse(&format!("{pid}/status"))
    }

    /// The entries of a folder whose names are numbers, rising.
    pub fn numbered(&self, folder: &str) -> Vec<u32> {
        let mut numbers: Vec<u32> = self.numbered_inodes(folder).map(|(number, _)| number).collect();
        numbers.sort_unstable();
        numbers.dedup();
        numbers
    }

    /// The same with their inodes. A process that takes over a pid gets a new one.
    pub fn numbered_inodes(&self, folder: &str) -> impl Iterator<Item = (u32, u64)> + use<> {
        let entries = std::fs::read_dir(self.root.join(folder)).into_iter().flatten().flatten();
        entries
            .filter_map(|entry| Some((number(entry.file_name().as_bytes())?.try_into().ok()?, entry.ino())))
    }

    pub fn stat(&mut self, pid: u32) -> Option<Stat> {
        Stat::parse(self.read(&format!("{pid}/stat"))?)
    }

    /// Its effective uid.
    pub fn owner(&self, pid: u32) -> Option<u32> {
        Some(self.root.join(pid.to_string()).metadata().ok()?.uid())
    }

    pub fn ticks_to_micros(&self, ticks: u64) -> u64 {
        ticks.saturating_mul(self.micros_per_tick)
    }

    /// A process's CPU time in nanoseconds, from its CPU clock: one cheap call, and finer than `stat`'s ticks.
    /// `None` if this tree's pids are not those of our own namespace.
    pub fn cpu_clock(&self, pid: u32) -> Option<u64> {
        // What clock_getcpuclockid(3) computes, without the call that it spends on checking the pid.
        const CPUCLOCK_SCHED: i32 = 2;
        let clock = !(pid as i32) << 3 | CPUCLOCK_SCHED;
        let mut time = std::mem::MaybeUninit::<libc::timespec>::uninit();
        // SAFETY: `time` is valid for the write, and is read only if the call has filled it.
        let time = unsafe {
            (self.is_ours && libc::clock_gettime(clock, time.as_mut_ptr()) == 0).then(|| time.assume_init())
        }?;
        Some(time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64)
    }
}

pub fn number(digits: &[u8]) -> Option<u64> {
    str::from_utf8(digits).ok()?.parse().ok()
}

pub fn words(line: &[u8]) -> impl Iterator<Item = &[u8]> {
    line.split(u8::is_ascii_whitespace).filter(|word| !word.is_empty())
}

pub fn lines(text: &[u8]) -> impl Iterator<Item = &[u8]> {
    text.split(|&byte| byte == b'\n')
}

/// For each key, the first word after it, on the line that begins with it.
pub fn fields<'a, const N: usize>(text: &'a [u8], keys: [&str; N]) -> [Option<&'a [u8]>; N] {
    let mut found = [None; N];
    for line in lines(text) {
        for (key, slot) in keys.iter().zip(&mut found) {
            if let Some(rest) = line.strip_prefix(key.as_bytes()) {
                *slot = words(rest).next();
            }
        }
    }
    found
}

pub fn numbers<const N: usize>(text: &[u8], keys: [&str; N]) -> [Option<u64>; N] {
    fields(text, keys).map(|word| number(word?))
}

pub fn kib_to_bytes(kib: Option<u64>) -> Option<u64> {
    kib?.checked_mul(1024)
}

/// `/proc/PID/stat`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Stat {
    pub name: String,
    /// `Z` only if the whole process has ended.
    pub state: u8,
    /// The main thread has exited, and others live on.
    pub leaderless: bool,
    pub parent: u32,
    pub group: u32,
    pub minor_faults: u64,
    pub major_faults: u64,
    pub cpu_ticks: u64,
    pub child_cpu_ticks: u64,
    /// The part of `cpu_ticks` that was spent in the kernel.
    pub system_ticks: u64,
    pub threads: u64,
    pub start_ticks: u64,
    pub last_cpu: Option<u64>,
}

impl Stat {
    pub fn parse(text: &[u8]) -> Option<Self> {
        // The name may hold anything, brackets and newlines too.
        let open = text.iter().position(|&byte| byte == b'(')?;
        let close = text.iter().rposition(|&byte| byte == b')')?;
        let after_name: Vec<&[u8]> = words(&text[close + 1..]).take(37).collect();
        // Numbered as in proc_pid_stat(5).
        let field = |index: usize| number(after_name.get(index - 3)?);
        let (state, threads) = (after_name.first()?[0], field(20)?);
        let leaderless = state == b'Z' && threads > 1;
        Some(Self {
            name: String::from_utf8_lossy(text.get(open + 1..close)?).into_owned(),
            state: if leaderless { b'S' } else { state },
            leaderless,
            parent: field(4)?.try_into().ok()?,
            group: field(5).and_then(|group| group.try_into().ok()).unwrap_or(0),
            minor_faults: field(10)?,
            major_faults: field(12)?,
            cpu_ticks: field(14)?.checked_add(field(15)?)?,
            system_ticks: field(15)?,
            child_cpu_ticks: field(16)?.checked_add(field(17)?)?,
            threads,
            start_ticks: field(22)?,
            last_cpu: field(39),
        })
    }
}
