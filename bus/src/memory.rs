//! The transport within one process: a bounded queue for each subscriber.

use std::sync::mpsc::{Receiver, RecvTimeoutError, SyncSender, TrySendError, sync_channel};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use crate::{Fate, Polled, Received, Sealed, Start, Topic};

const QUEUE_MESSAGES: usize = 1024;

type Subscribers = Vec<(Topic, SyncSender<Sealed>)>;

#[derive(Default)]
pub struct Memory(Mutex<Subscribers>);

impl Memory {
    pub fn send(&self, topic: Topic, key: &str, bytes: Vec<u8>) -> Fate {
        let sealed = Sealed { key: key.into(), bytes, place: None };
        let mut result = Fate::Delivered;
        for (_, queue) in self.subscribers().iter().filter(|(wanted, _)| *wanted == topic) {
            if let Err(TrySendError::Full(_)) = queue.try_send(sealed.clone()) {
                result = Fate::Failed("its reader has fallen behind".into());
            }
        }
        result
    }

    pub fn subscribe(&self, topic: Topic, start: Start) -> Reader {
        let (sender, queue) = sync_channel(QUEUE_MESSAGES);
        self.subscribers().push((topic, sender));
        Reader {
            queue,
            first: Some(if start == Start::Leadership { Received::Granted } else { Received::CaughtUp }),
        }
    }

    pub fn close(&self) {
        self.subscribers().clear();
    }

    fn subscribers(&self) -> MutexGuard<'_, Subscribers> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

pub struct Reader {
    queue: Receiver<Sealed>,
    first: Option<Received>,
}

impl Reader {
    pub fn poll(&mut self, timeout: Duration) -> Polled {
        if let Some(first) = self.first.take() {
            return Polled::Other(first);
        }
        match self.queue.recv_timeout(timeout) {
            Ok(sealed) => Polled::Sealed(sealed),
            Err(RecvTimeoutError::Timeout) => Polled::Other(Received::Idle),
            Err(RecvTimeoutError::Disconnected) => Polled::Other(Received::Closed),
        }
    }
}
