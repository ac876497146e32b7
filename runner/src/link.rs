//! A runner's connection to its agent. Nothing here ever holds the runner up, and losing the agent costs the job
//! nothing: events wait until an agent is back, and are sent until one confirms them.

use std::io::{self, BufReader, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use relume_protocol::command::{Confirmed, FromAgent, FromRunner};
use relume_protocol::event::{Entry, json_line};
use relume_protocol::facts::JobFacts;
use relume_protocol::id::{JobId, NodeName};
use relume_protocol::sample::JobSample;

use crate::running_attempt::RunningAttempt;
use crate::socket::{Address, receive};

const PATIENCE: Duration = Duration::from_secs(3);
const RECONNECT_AFTER: Duration = Duration::from_secs(1);

/// A connection that an agent has welcomed.
pub struct Connection {
    pub node: NodeName,
    pub interval: Duration,
    reader: BufReader<UnixStream>,
    /// Where to connect again.
    pub(crate) address: Option<Address>,
}

impl Connection {
    pub fn to(address: &Address, job_id: &JobId) -> io::Result<Self> {
        Ok(Self { address: Some(address.clone()), ..Self::over(address.connect()?, job_id)? })
    }

    pub fn over(mut stream: UnixStream, job_id: &JobId) -> io::Result<Self> {
        stream.set_read_timeout(Some(PATIENCE))?;
        stream.set_write_timeout(Some(PATIENCE))?;
        stream.write_all(&json_line(&FromRunner::Hello { job_id: job_id.clone() }))?;
        let mut reader = BufReader::new(stream);
        match receive(&mut reader) {
            Some(FromAgent::Welcome { node, interval }) => {
                reader.get_ref().set_read_timeout(None)?;
                Ok(Self { node, interval, reader, address: None })
            }
            Some(FromAgent::Refused { cause }) => Err(io::Error::other(cause)),
            _ => Err(io::Error::other("the agent does not answer")),
        }
    }
}

enum Work {
    /// There is a new status in the slot.
    Status,
    Tasks(Vec<u32>),
    Entry(Box<Entry>),
    Confirmed(Confirmed),
    /// The agent has closed the connection with this number. A runner that has no more to say would not notice.
    Closed(u64),
}

pub struct Link {
    work: Sender<Work>,
    /// Only the latest status matters, so statuses do not queue.
    status: Arc<Mutex<Option<(JobSample, JobFacts)>>>,
}

impl Link {
    pub fn start(
        connection: Connection,
        job_id: JobId,
        tell: impl Fn(FromAgent) + Clone + Send + 'static,
    ) -> Self {
        let (work, inbox) = channel();
        let link = Self { work: work.clone(), status: Arc::default() };
        let writer = Writer {
            job_id,
            work,
            status: link.status.clone(),
            unconfirmed: Vec::new(),
            attempt: RunningAttempt::default(),
            tasks: Vec::new(),
            connections: 0,
        };
        crate::spawn("link", move || writer.run(connection, &inbox, tell));
        link
    }

    pub fn send_status(&self, status: JobSample, facts: JobFacts) {
        if crate::lock(&self.status).replace((status, facts)).is_none() {
            let _ = self.work.send(Work::Status);
        }
    }

    pub fn send_tasks(&self, pids: Vec<u32>) {
        let _ = self.work.send(Work::Tasks(pids));
    }

    pub fn send_entry(&self, entry: Entry) {
        let _ = self.work.send(Work::Entry(Box::new(entry)));
    }
}

struct Writer {
    job_id: JobId,
    work: Sender<Work>,
    status: Arc<Mutex<Option<(JobSample, JobFacts)>>>,
    unconfirmed: Vec<Entry>,
    attempt: RunningAttempt,
    tasks: Vec<u32>,
    connections: u64,
}

impl Writer {
    fn run(
        mut self,
        first: Connection,
        inbox: &Receiver<Work>,
        tell: impl Fn(FromAgent) + Clone + Send + 'static,
    ) {
        let address = first.address.clone();
        let mut next = Some(first);
        loop {
            if let Some(connection) = next {
                let error = self.converse(connection, inbox, tell.clone());
                tracing::warn!(
                    "lost the agent ({error}); the job runs on, and is diagnosed again when it is back"
                );
            }
            let retry_at = Instant::now() + RECONNECT_AFTER;
            while let Ok(work) = inbox.recv_timeout(retry_at.saturating_duration_since(Instant::now())) {
                self.take(work);
            }
            next = address.as_ref().and_then(|address| Connection::to(address, &self.job_id).ok());
        }
    }

    /// Returns why the connection ended.
    fn converse(
        &mut self,
        connection: Connection,
        inbox: &Receiver<Work>,
        tell: impl Fn(FromAgent) + Send + 'static,
    ) -> io::Error {
        let Connection { mut reader, .. } = connection;
        let mut stream = match reader.get_ref().try_clone() {
            Ok(stream) => stream,
            Err(error) => return error,
        };
        self.connections += 1;
        let (work, number) = (self.work.clone(), self.connections);
        crate::spawn("link-reader", move || {
            while let Some(message) = receive(&mut reader) {
                if let FromAgent::Confirmed(confirmed) = &message {
                    let _ = work.send(Work::Confirmed(confirmed.clone()));
                }
                tell(message);
            }
            let _ = work.send(Work::Closed(number));
        });

        let mut outgoing: Vec<_> = self.unconfirmed.iter().cloned().map(FromRunner::Entry).collect();
        outgoing.extend(self.attempt.start().map(|_| FromRunner::Attempt(self.attempt.0.clone())));
        outgoing.extend((!self.tasks.is_empty()).then(|| FromRunner::Tasks(self.tasks.clone())));
        loop {
            if let Err(error) =
                outgoing.drain(..).try_for_each(|message| stream.write_all(&json_line(&message)))
            {
                let _ = stream.shutdown(Shutdown::Both);
                return error;
            }
            match inbox.recv() {
                Ok(Work::Closed(closed)) if closed == number => return io::ErrorKind::UnexpectedEof.into(),
                work => outgoing.extend(work.map(|work| self.take(work)).unwrap_or_default()),
            }
        }
    }

    /// Returns what is to be sent, if there is a connection.
    fn take(&mut self, work: Work) -> Vec<FromRunner> {
        match work {
            Work::Closed(_) => Vec::new(),
            Work::Status => match crate::lock(&self.status).take() {
                Some((status, facts)) => vec![FromRunner::Facts(facts), FromRunner::Status(status)],
                None => Vec::new(),
            },
            Work::Tasks(pids) => {
                self.tasks.clone_from(&pids);
                vec![FromRunner::Tasks(pids)]
            }
            Work::Entry(entry) => {
                self.attempt.follow(&entry);
                self.unconfirmed.push((*entry).clone());
                vec![FromRunner::Entry(*entry)]
            }
            Work::Confirmed(confirmed) => {
                self.unconfirmed.retain(|entry| !confirmed.covers(entry));
                Vec::new()
            }
        }
    }
}
