//! The kernel's list of the TCP and UDP sockets of a network namespace, as sock_diag(7) gives it to any user.

use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;

use rustix::net::{AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, netlink};
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};

const SOCK_DIAG_BY_FAMILY: u16 = 20;
const INET_DIAG_INFO: u16 = 2;
const HEADER_BYTES: usize = 16;
/// `struct inet_diag_msg`, which attributes follow.
const MESSAGE_BYTES: usize = 72;
/// Established, and closed from one side with data still on its way.
const TCP_STATES: u32 = 1 << 1 | 1 << 4 | 1 << 5 | 1 << 8;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Socket {
    pub inode: u32,
    pub queued_bytes: u64,
    /// TCP only, like the rest.
    pub sent_bytes: u64,
    pub received_bytes: u64,
    pub round_trip_micros: Option<u64>,
}

pub struct Diag(OwnedFd);

impl Diag {
    /// `namespace` is the `ns/net` of a process in another than ours, which takes root.
    pub fn open(namespace: Option<&Path>) -> Option<Self> {
        let open = || {
            let flags = SocketFlags::CLOEXEC;
            rustix::net::socket_with(
                AddressFamily::NETLINK,
                SocketType::DGRAM,
                flags,
                Some(netlink::SOCK_DIAG),
            )
            .ok()
        };
        let Some(namespace) = namespace else { return open().map(Self) };
        let namespace = std::fs::File::open(namespace).ok()?;
        // A socket stays in the namespace of the thread that made it.
        let enter = || move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::Network)).ok();
        std::thread::scope(|scope| scope.spawn(|| enter().and_then(|()| open())).join().ok()?).map(Self)
    }

    /// `None` if the kernel lists no TCP sockets. IPv6 and UDP may each be left out of it.
    pub fn sockets(&self) -> Option<Vec<Socket>> {
        let mut sockets = Vec::new();
        self.dump(libc::AF_INET, libc::IPPROTO_TCP, TCP_STATES, &mut sockets)?;
        self.dump(libc::AF_INET6, libc::IPPROTO_TCP, TCP_STATES, &mut sockets);
        for family in [libc::AF_INET, libc::AF_INET6] {
            self.dump(family, libc::IPPROTO_UDP, u32::MAX, &mut sockets);
        }
        Some(sockets)
    }

    fn dump(&self, family: i32, protocol: i32, states: u32, sockets: &mut Vec<Socket>) -> Option<()> {
        // A netlink header, and `struct inet_diag_req_v2`.
        let mut request = [0; HEADER_BYTES + 56];
        request[..4].copy_from_slice(&(HEADER_BYTES as u32 + 56).to_ne_bytes());
        request[4..6].copy_from_slice(&SOCK_DIAG_BY_FAMILY.to_ne_bytes());
        request[6..8].copy_from_slice(&((libc::NLM_F_REQUEST | libc::NLM_F_DUMP) as u16).to_ne_bytes());
        request[16..19].copy_from_slice(&[family as u8, protocol as u8, 1 << (INET_DIAG_INFO - 1)]);
        request[20..24].copy_from_slice(&states.to_ne_bytes());
        rustix::net::send(&self.0, &request, SendFlags::empty()).ok()?;
        let mut buffer = [0; 32 << 10];
        loop {
            // The kernel makes each part of its answer within the call that asks for it.
            let (length, _) = rustix::net::recv(&self.0, &mut buffer, RecvFlags::DONTWAIT).ok()?;
            let mut rest = &buffer[..length];
            while let Some(length) = u32_at(rest, 0) {
                let body = rest.get(HEADER_BYTES..length as usize)?;
                if u16_at(rest, 4)? != SOCK_DIAG_BY_FAMILY {
                    // Both the end and a refusal carry an error number.
                    return (u32_at(body, 0)? == 0).then_some(());
                }
                sockets.extend(socket(body));
                rest = rest.get(length.next_multiple_of(4) as usize..).unwrap_or_default();
            }
        }
    }
}

fn u16_at(bytes: &[u8], at: usize) -> Option<u16> {
    Some(u16::from_ne_bytes(*bytes.get(at..)?.first_chunk()?))
}

fn u32_at(bytes: &[u8], at: usize) -> Option<u32> {
    Some(u32::from_ne_bytes(*bytes.get(at..)?.first_chunk()?))
}

fn u64_at(bytes: &[u8], at: usize) -> Option<u64> {
    Some(u64::from_ne_bytes(*bytes.get(at..)?.first_chunk()?))
}

fn socket(message: &[u8]) -> Option<Socket> {
    let inode = u32_at(message, 68).filter(|&inode| inode != 0)?;
    let mut socket = Socket { inode, queued_bytes: u32_at(message, 60)?.into(), ..Socket::default() };
    let mut attributes = message.get(MESSAGE_BYTES..)?;
    while let Some((length, kind)) = u16_at(attributes, 0).zip(u16_at(attributes, 2)) {
        let value = attributes.get(4..length.into())?;
        if kind == INET_DIAG_INFO {
            // `struct tcp_info`: bytes_acked and bytes_received; rtt, which only a sender measures, and rcv_rtt.
            (socket.sent_bytes, socket.received_bytes) = (u64_at(value, 120)?, u64_at(value, 128)?);
            let at = if socket.sent_bytes > socket.received_bytes / 8 { 68 } else { 92 };
            socket.round_trip_micros = u32_at(value, at).filter(|&micros| micros > 0).map(u64::from);
        }
        attributes = attributes.get(usize::from(length).next_multiple_of(4)..).unwrap_or_default();
    }
    Some(socket)
}
