//! Which commands an agent obeys. The bus has checked their seal already.

use std::collections::VecDeque;
use std::time::Duration;

use relume_protocol::command::ToAgent;
use relume_protocol::health::Refusal;

/// Far more than a node gets before any of them has expired. Runners drop older repeats of mere news.
const REMEMBERED: usize = 4096;

pub struct Gate {
    agent_run: u64,
    seen: VecDeque<blake3::Hash>,
}

impl Gate {
    pub fn new(agent_run: u64) -> Self {
        Self { agent_run, seen: VecDeque::new() }
    }

    /// `now` is on this run's monotonic clock. What the controller itself repeats has a new expiry each time.
    pub fn admit(&mut self, now: Duration, payload: &[u8]) -> Result<ToAgent, Refusal> {
        let message: ToAgent = serde_json::from_slice(payload).map_err(|_| Refusal::Corrupt)?;
        let hash = blake3::hash(payload);
        if self.seen.contains(&hash) {
            return Err(Refusal::Replayed);
        } else if !message.is_current(self.agent_run, now) {
            return Err(Refusal::Expired);
        }
        self.seen.truncate(REMEMBERED - 1);
        self.seen.push_front(hash);
        Ok(message)
    }
}

#[cfg(test)]
mod tests {
    use relume_protocol::command::{Command, Expiry};
    use relume_protocol::event::json_line;

    use super::*;

    #[test]
    fn an_order_holds_once_for_this_run_of_the_agent_and_until_it_expires() {
        let entry = r#"{"time": "2026-01-01T00:00:00Z", "origin": "c/1", "sequence": 1, "event": "action_started",
            "id": "a", "action": "restart", "node": "n", "actor": "controller", "reason": "hang", "detail": ""}"#;
        let order = |expires| json_line(&Command { entry: serde_json::from_str(entry).unwrap(), expires });
        let second = Duration::from_secs(1);
        let timely = order(Some(Expiry { agent_run: 7, monotonic: 2 * second }));
        let mut gate = Gate::new(7);
        assert_eq!(gate.admit(second, &order(None)), Err(Refusal::Expired));
        assert_eq!(gate.admit(3 * second, &timely), Err(Refusal::Expired));
        assert_eq!(Gate::new(8).admit(second, &timely), Err(Refusal::Expired));
        assert_eq!(gate.admit(second, b"{}"), Err(Refusal::Corrupt));
        assert!(gate.admit(second, &timely).is_ok());
        assert_eq!(gate.admit(second, &timely), Err(Refusal::Replayed));
    }
}
