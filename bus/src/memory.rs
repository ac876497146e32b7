//! The transport within one process: a bounded queue for each subscriber.

use std::sync::mpsc::{Receiver, RecvTimeoutError, SyncSender, TrySendError, sync_channel};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use crate::{BusError, Polled, Received, Sealed, Topic};

const QUEUE_MESSAGES: usize = 1024;

type Subscribers = Vec<(Topic, SyncSender<Sealed>)>;

#[derive(Default)]
pub struct Memory(Mutex<Subscribers>);

impl Memory {
    pub fn send(&self, topic: Topic, key: &str, bytes: Vec<u8>) -> Result<(), BusError> {
        let sealed = Sealed { key: key.into(), bytes, offset: None };
        let mut result = Ok(());
        for (_, queue) in self.subscribers().iter().filter(|(wanted, _)| *wanted == topic) {
            if let Err(TrySendError::Full(_)) = queue.try_send(sealed.clone()) {
                result = Err(BusError::Full);
            }
        }
        result
    }

    pub fn subscribe(&self, topic: Topic) -> Reader {
        let (sender, queue) = sync_channel(QUEUE_MESSAGES);
        self.subscribers().push((topic, sender));
        Reader { queue, is_new: true }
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
    is_new: bool,
}

impl Reader {
    pub fn poll(&mut self, timeout: Duration) -> Polled {
        if std::mem::take(&mut self.is_new) {
            return Polled::Other(Received::CaughtUp);
        }
        match self.queue.recv_timeout(timeout) {
            Ok(sealed) => Polled::Sealed(sealed),
            Err(RecvTimeoutError::Timeout) => Polled::Other(Received::Idle),
            Err(RecvTimeoutError::Disconnected) => Polled::Other(Received::Closed),
        }
    }
}
