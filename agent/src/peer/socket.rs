//! Heartbeats over UDP. Each is JSON, sealed with the cluster key for the node that it is meant for.

use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs, UdpSocket};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use relume_bus::ClusterKey;
use relume_protocol::event::json_line;
use relume_protocol::health::{Peer, Reach};
use relume_protocol::id::NodeName;
use serde::{Deserialize, Serialize};

use super::Watch;

const PURPOSE: &str = "peer";
const USUAL_PORT: u16 = 9471;

#[derive(Serialize, Deserialize)]
struct Heartbeat {
    from: NodeName,
    is_answer: bool,
    /// Those of the agent that asked.
    agent_run: u64,
    round: u64,
}

/// Returns the socket, and the address at which peers find it. That is the `given` one, or else that of the
/// interface which leads to the `brokers`.
pub fn bind(given: Option<&str>, brokers: &str) -> io::Result<(UdpSocket, SocketAddr)> {
    // Connecting a UDP socket chooses a route and sends nothing.
    let toward = |broker: SocketAddr| {
        let any = if broker.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
        let probe = UdpSocket::bind(SocketAddr::new(any, 0)).ok()?;
        probe.connect(broker).and_then(|()| probe.local_addr()).ok()
    };
    let own_ip = || {
        let mut addresses = brokers.split(',').filter_map(|broker| broker.to_socket_addrs().ok()).flatten();
        addresses
            .find_map(toward)
            .map(|own| own.ip())
            .ok_or_else(|| io::Error::other("no route leads to a broker"))
    };
    let socket = match given {
        Some(address) => UdpSocket::bind(address)?,
        None => own_ip()
            .and_then(|ip| UdpSocket::bind(&[USUAL_PORT, 0].map(|port| SocketAddr::new(ip, port))[..]))?,
    };
    let bound = socket.local_addr()?;
    let address = if bound.ip().is_unspecified() { SocketAddr::new(own_ip()?, bound.port()) } else { bound };
    Ok((socket, address))
}

pub struct Peers {
    socket: UdpSocket,
    pub address: SocketAddr,
    node: NodeName,
    agent_run: u64,
    key: ClusterKey,
    watch: Mutex<Watch>,
}

impl Peers {
    pub fn start(
        (socket, address): (UdpSocket, SocketAddr),
        node: NodeName,
        agent_run: u64,
        key: ClusterKey,
    ) -> Arc<Self> {
        let peers = Arc::new(Self { socket, address, node, agent_run, key, watch: Mutex::default() });
        let listening = peers.clone();
        crate::spawn("peers", move || listening.listen());
        peers
    }

    pub fn assign(&self, peers: Vec<Peer>) {
        crate::lock(&self.watch).assign(peers);
    }

    /// Asks each neighbour, and gives the views so far.
    pub fn tick(&self, now: Duration) -> Vec<(Peer, Reach)> {
        let mut watch = crate::lock(&self.watch);
        for ping in watch.tick(now) {
            let ask = Heartbeat {
                from: self.node.clone(),
                is_answer: false,
                agent_run: self.agent_run,
                round: ping.round,
            };
            self.send(&ask, &ping.node, ping.address);
        }
        watch.views()
    }

    /// One that cannot be sent is one that is not answered.
    fn send(&self, heartbeat: &Heartbeat, to: &NodeName, address: SocketAddr) {
        let sealed = self.key.seal(PURPOSE, to.as_str().as_bytes(), &json_line(heartbeat));
        let _ = rustix::net::sendto(&self.socket, &sealed, rustix::net::SendFlags::DONTWAIT, &address);
    }

    fn listen(&self) {
        let mut buffer = [0; 512];
        loop {
            let Ok((length, sender)) = self.socket.recv_from(&mut buffer) else { continue };
            let opened = self.key.open(PURPOSE, self.node.as_str().as_bytes(), buffer[..length].to_vec());
            match opened.and_then(|payload| serde_json::from_slice(&payload).ok()) {
                Some(Heartbeat { from, is_answer: false, agent_run, round }) => {
                    self.send(
                        &Heartbeat { from: self.node.clone(), is_answer: true, agent_run, round },
                        &from,
                        sender,
                    );
                }
                Some(Heartbeat { from, agent_run, round, .. }) if agent_run == self.agent_run => {
                    crate::lock(&self.watch).answered(&from, round);
                }
                _ => {}
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use relume_host::testing::wait_for;

    #[test]
    fn only_the_named_node_with_the_cluster_key_answers() {
        let start = |name: &str, key: &ClusterKey| {
            Peers::start(bind(Some("127.0.0.1:0"), "").unwrap(), name.parse().unwrap(), 1, key.clone())
        };
        let key = ClusterKey::generate();
        let (watcher, friend, stranger) =
            (start("w", &key), start("a", &key), start("b", &ClusterKey::generate()));
        let peer = |name: &str, at: &Peers| Peer { node: name.parse().unwrap(), address: Some(at.address) };
        watcher.assign(vec![peer("a", &friend), peer("b", &stranger), peer("c", &friend)]);
        let mut now = Duration::ZERO;
        wait_for(|| {
            now += Duration::from_secs(1);
            let views: Vec<_> = watcher.tick(now).into_iter().map(|(_, reach)| reach).collect();
            (views == [Reach::Answers, Reach::Unreached, Reach::Unreached]).then_some(())
        });
    }
}
