//! A fleet's counters for Prometheus to scrape: a target at `/NODE` for each node, which is a second further each time.

use std::fmt::Write as _;
use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;

use relume_protocol::counters::ProcessCounter;

use crate::Outcome;
use crate::fleet::{Fleet, SECONDS};

pub fn serve(fleet: &Fleet, address: &str) -> Outcome {
    let mut scrapes = vec![0; fleet.nodes];
    for mut stream in TcpListener::bind(address)?.incoming().flatten() {
        let head: Vec<_> = BufReader::new(&stream)
            .lines()
            .map_while(Result::ok)
            .take_while(|line| !line.is_empty())
            .collect();
        let node = head.first().and_then(|line| line.split([' ', '/']).nth(2)?.parse::<usize>().ok());
        let Some(node) = node.filter(|&node| node < fleet.nodes) else { continue };
        let (sample, mut body) = (fleet.sample(node, scrapes[node] % SECONDS), String::new());
        scrapes[node] += 1;
        for &counter in ProcessCounter::ALL {
            for process in &sample.processes {
                process.counters.get(counter).into_iter().try_for_each(|value| {
                    writeln!(body, "{counter}{{pid=\"{}\"}} {value}", process.identity.pid)
                })?;
            }
        }
        let response = format!(
            "HTTP/1.0 200 OK\r\nContent-Type: text/plain; version=0.0.4\r\nContent-Length: {}\r\n\r\n{body}",
            body.len()
        );
        // A scrape that has timed out is gone.
        let _ = stream.write_all(response.as_bytes());
    }
    Ok(())
}
