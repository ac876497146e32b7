//! Network traffic by process, which /proc does not count. It is summed from the sockets of the jobs' network
//! namespaces, and so misses a connection that begins and ends between two samples, and RDMA.

use std::collections::HashMap;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::time::Duration;

use super::node::link_bytes;
use super::sock_diag::{Diag, Socket};
use crate::procfs::{Proc, number};

/// Less than this in a second is no traffic to speak of.
const QUIET_BYTES: f64 = 20e3;
/// While the jobs' sockets are quiet, they are listed only in one sweep of this many.
const QUIET_SWEEPS: u32 = 8;
/// The most descriptors that one sweep looks at, to learn whose a socket is.
const MOST_DESCRIPTORS: usize = 4096;

/// What one process's sockets did since they were last listed.
#[derive(Clone, Copy, Default)]
pub struct Traffic {
    pub sent_bytes: u64,
    pub received_bytes: u64,
    pub queued_bytes: u64,
    /// Those bytes, and the round trip, of its busiest socket.
    pub busiest: (u64, Option<u64>),
}

#[derive(Default)]
struct Known {
    socket: Socket,
    owner: Option<u32>,
    /// Sweeps in which it was busy and had no owner.
    searches: u32,
}

pub struct Namespace {
    diag: Option<Diag>,
    /// `None` until they are first listed. What they had carried by then is not news.
    known: Option<HashMap<u32, Known>>,
    pub link_bytes: Option<u64>,
    quiet_sweeps: u32,
}

/// Names the network namespace of a process, or of `self`.
pub fn namespace_of(proc: &Proc, process: &str) -> Option<PathBuf> {
    std::fs::read_link(proc.root().join(process).join("ns/net")).ok()
}

impl Namespace {
    pub fn of(proc: &Proc, pid: u32) -> Self {
        let is_ours = namespace_of(proc, &pid.to_string()) == namespace_of(proc, "self");
        let diag = Diag::open((!is_ours).then(|| proc.root().join(format!("{pid}/ns/net"))).as_deref());
        Self { diag, known: None, link_bytes: None, quiet_sweeps: 0 }
    }

    pub fn is_visible(&self) -> bool {
        self.diag.is_some()
    }

    /// Whether a job has lately had traffic here.
    pub fn is_in_use(&self) -> bool {
        self.known.is_some() && self.quiet_sweeps < QUIET_SWEEPS
    }

    /// Traffic by pid, if the sockets were listed. `members` are the jobs' processes here, and `others` have run.
    pub fn read(
        &mut self,
        proc: &mut Proc,
        members: &[u32],
        others: &[u32],
        interval: Duration,
    ) -> Option<HashMap<u32, Traffic>> {
        let notable = (QUIET_BYTES * interval.as_secs_f64()) as u64;
        let now = members.iter().find_map(|pid| link_bytes(proc.read(&format!("{pid}/net/dev"))?));
        let before = std::mem::replace(&mut self.link_bytes, now);
        let is_link_busy = now.zip(before).is_some_and(|(now, before)| now.saturating_sub(before) > notable);
        self.quiet_sweeps =
            if self.known.is_some() { self.quiet_sweeps.saturating_add(1) } else { QUIET_SWEEPS };
        if !(self.is_in_use() || is_link_busy && self.quiet_sweeps.is_multiple_of(QUIET_SWEEPS)) {
            return None;
        }
        let traffic = self.list(proc, members.iter().rev().chain(others.iter().rev()).copied())?;
        let used = members.iter().filter_map(|pid| traffic.get(pid));
        if used.map(|it| it.sent_bytes + it.received_bytes + it.queued_bytes).sum::<u64>() > notable {
            self.quiet_sweeps = 0;
        }
        Some(traffic)
    }

    fn list(&mut self, proc: &Proc, candidates: impl Iterator<Item = u32>) -> Option<HashMap<u32, Traffic>> {
        let sockets = self.diag.as_ref()?.sockets()?;
        let mut earlier = self.known.take();
        let (mut known, mut busy, mut is_search_due) = (HashMap::new(), Vec::new(), false);
        for socket in sockets {
            let mut it = match &mut earlier {
                Some(earlier) => earlier.remove(&socket.inode).unwrap_or_default(),
                None => Known { socket, ..Known::default() },
            };
            let sent = socket.sent_bytes.saturating_sub(it.socket.sent_bytes);
            let received = socket.received_bytes.saturating_sub(it.socket.received_bytes);
            if sent + received + socket.queued_bytes > 0 {
                it.owner.take_if(|pid| !proc.root().join(pid.to_string()).exists());
                // The kernel's own sockets, such as NFS's, never have an owner, so the searches grow rarer.
                it.searches += u32::from(it.owner.is_none());
                is_search_due |= it.owner.is_none() && it.searches.is_power_of_two();
                busy.push((socket, sent, received));
            }
            known.insert(socket.inode, Known { socket, ..it });
        }
        if is_search_due {
            for (pid, inode) in held_sockets(proc, candidates) {
                known.entry(inode).and_modify(|it| it.owner = it.owner.or(Some(pid)));
            }
        }
        let mut by_pid = HashMap::<u32, Traffic>::new();
        for (socket, sent, received) in busy {
            let Some(owner) = known[&socket.inode].owner else { continue };
            let traffic = by_pid.entry(owner).or_default();
            traffic.sent_bytes += sent;
            traffic.received_bytes += received;
            traffic.queued_bytes += socket.queued_bytes;
            traffic.busiest = traffic.busiest.max((sent + received, socket.round_trip_micros));
        }
        self.known = Some(known);
        Some(by_pid)
    }
}

/// Each pid with the inodes of its sockets.
fn held_sockets(proc: &Proc, pids: impl Iterator<Item = u32>) -> impl Iterator<Item = (u32, u32)> {
    let descriptors =
        pids.flat_map(|pid| proc.numbered_inodes(&format!("{pid}/fd")).map(move |(fd, _)| (pid, fd)));
    descriptors.take(MOST_DESCRIPTORS).filter_map(|(pid, fd)| {
        let target = std::fs::read_link(proc.root().join(format!("{pid}/fd/{fd}"))).ok()?;
        let inode = target.as_os_str().as_bytes().strip_prefix(b"socket:[")?.strip_suffix(b"]")?;
        Some((pid, number(inode)?.try_into().ok()?))
    })
}
