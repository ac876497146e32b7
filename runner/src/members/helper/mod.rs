//! The helper of one node. Its main thread follows the job's processes and obeys the runner. Other threads take
//! connections, beat, serve commands and work with the node's disk, so that none of these holds up another.

mod door;
mod pace;

use std::io;
use std::net::TcpListener;
use std::path::PathBuf;
use std::sync::mpsc::{self, channel};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use relume_host::process_tree::ProcessTree;
use relume_protocol::command::FromAgent;
use relume_protocol::facts::JobFacts;
use relume_protocol::id::NodeName;
use relume_protocol::sample::JobSample;
use rustix::process::WaitOptions;

use super::census::{self, Census};
use super::commands::Commands;
use super::sampling::Sampling;
use super::sealed::{JobKey, Sender};
use super::wire::{Answer, BEAT_EVERY, Briefing, FromHelper, Question, Run, ToHelper, Welcome};
use crate::checkpoint::{PartAnswer, PartQuestion};
use crate::progress::notify::{Notice, Socket};
use crate::socket::Address;
use door::Door;
use pace::Pace;

/// Looking for processes that are not below the helper reads all of /proc, so it gets rarer while it finds none.
const SEARCH_EVERY: (Duration, Duration) = (Duration::from_millis(100), Duration::from_secs(10));
const LOOK_EVERY: (Duration, Duration) = (Duration::from_millis(100), Duration::from_secs(1));
/// A census reads every process of the job once more than sampling does.
const RAREST_CENSUS: Duration = Duration::from_secs(5);
const DIE_WITHIN: Duration = Duration::from_secs(3);

/// What differs between a helper in a Slurm job and one on a site.
pub trait Home: Send + Sync + 'static {
    /// Variables that the job's processes have on this node, beside the mark of the [`Briefing`].
    fn marks(&self) -> Vec<(String, String)>;

    /// The agent that has started this helper.
    fn agent(&self) -> Option<Address> {
        None
    }

    /// A runner has the job, and has connected for the first time.
    fn welcomed(&self) {}

    /// Returns whether this word from the node's agent ends the helper.
    fn hear_agent(&self, _word: &FromAgent) -> bool {
        false
    }

    /// The runner has answered a beat.
    fn hear_runner(&self) {}

    fn answer_about_part(&self, _question: PartQuestion, _processes: &ProcessTree) -> PartAnswer {
        PartAnswer::Failed {
            cause: "only a submitted job may save to a node's own disk".into(),
            is_damaged: false,
        }
    }

    /// Puts this node's own version in the place of the job's command, if it has one.
    fn adapt(&self, _run: &mut Run) {}
}

pub enum Ending {
    /// The runner or the agent has said so, and the job's processes here have been ended.
    Dismissed,
    /// The caller's own test has held.
    Abandoned,
}

enum Message {
    Connected(Box<Welcome>, Arc<Sender>),
    FromRunner(ToHelper),
    Disconnected(Arc<Sender>),
    Evicted,
}

/// The connection to the runner, as all threads share it.
#[derive(Clone, Default)]
struct Line(Arc<Mutex<Option<Arc<Sender>>>>);

impl Line {
    fn sender(&self) -> Option<Arc<Sender>> {
        crate::lock(&self.0).clone()
    }

    /// A send that fails ends the connection, which its reader then reports.
    fn send(&self, message: &FromHelper) {
        if let Some(sender) = self.sender() {
            let _ = sender.send(message);
        }
    }
}

pub struct Helper<H> {
    home: Arc<H>,
    node: NodeName,
    pub port: u16,
    pub processes: ProcessTree,
    pub welcome: Option<Welcome>,
    pub briefing: Briefing,
    line: Line,
    messages: mpsc::Sender<Message>,
    inbox: mpsc::Receiver<Message>,
    /// For the questions that wait for the node's disk.
    disk_work: mpsc::Sender<Box<dyn FnOnce() + Send>>,
    commands: Option<Arc<Commands>>,
    census: Census,
    sampling: Option<Sampling>,
    status: Option<(JobSample, JobFacts)>,
    notify: Option<Socket>,
    sees_state: bool,
    has_own_disk: bool,
    alone_since: Option<Instant>,
    search: Pace,
    look: Pace,
    last_census: Instant,
}

impl<H: Home> Helper<H> {
    /// It takes over the process's children. With the job's folder and a `spool` for their output, it runs commands.
    pub(crate) fn start(
        home: H,
        node: NodeName,
        key: JobKey,
        spool: Option<(PathBuf, PathBuf)>,
    ) -> io::Result<Self> {
        let listener = TcpListener::bind("[::]:0").or_else(|_| TcpListener::bind("0.0.0.0:0"))?;
        let (home, processes, line) = (Arc::new(home), ProcessTree::found()?, Line::default());
        let commands = spool.map(|(folder, spool)| Arc::new(Commands { folder, spool, marks: home.marks() }));
        let ((messages, inbox), (disk_work, work)) = (channel(), channel::<Box<dyn FnOnce() + Send>>());
        crate::spawn("disk", move || work.into_iter().for_each(|work| work()));
        let port = listener.local_addr()?.port();
        let door = Door {
            home: home.clone(),
            node: node.clone(),
            key,
            messages: messages.clone(),
            commands: commands.clone(),
        };
        crate::spawn("listener", move || Arc::new(door).listen(&listener));
        let telling = line.clone();
        Ok(Self {
            census: Census::new(processes.clone(), move |change| telling.send(&FromHelper::Change(change))),
            home,
            node,
            port,
            processes,
            welcome: None,
            briefing: Briefing::default(),
            line,
            messages,
            inbox,
            disk_work,
            commands,
            sampling: None,
            status: None,
            notify: None,
            sees_state: false,
            has_own_disk: false,
            alone_since: Some(Instant::now()),
            search: Pace::new(SEARCH_EVERY),
            look: Pace::new(LOOK_EVERY),
            last_census: Instant::now(),
        })
    }

    /// Serves until it is dismissed. While no runner is connected, `is_abandoned` is asked about once a second, with the
    /// time since there was one.
    pub fn serve(&mut self, mut is_abandoned: impl FnMut(&Self, Duration) -> bool) -> Ending {
        loop {
            let sample_at = self.sampling.as_ref().and_then(Sampling::due);
            let wake_at = sample_at.into_iter().fold(self.look.due.min(self.search.due), Instant::min);
            match self.inbox.recv_timeout(wake_at.saturating_duration_since(Instant::now())) {
                Ok(Message::FromRunner(ToHelper::Farewell) | Message::Evicted) => {
                    self.end_processes();
                    self.clear_commands();
                    return Ending::Dismissed;
                }
                Ok(Message::Connected(welcome, sender)) => self.connected(*welcome, sender),
                Ok(Message::FromRunner(message)) => self.obey(message),
                Ok(Message::Disconnected(sender)) => {
                    if crate::lock(&self.line.0).take_if(|current| Arc::ptr_eq(current, &sender)).is_some() {
                        self.alone_since = Some(Instant::now());
                        self.status = None;
                    }
                }
                Err(_) => {}
            }
            if self.search.is_due() {
                self.search();
            }
            if self.look.is_due() {
                self.look.done();
                reap();
                if self.is_census_due() {
                    self.last_census = Instant::now();
                    self.census.look();
                }
                if self.alone_since.is_some_and(|since| is_abandoned(self, since.elapsed())) {
                    return Ending::Abandoned;
                }
            }
            self.send_frame();
        }
    }

    fn is_census_due(&self) -> bool {
        let is_settled = self.census.has_ranks() && self.look.is_at_its_rarest();
        !is_settled
            || self.welcome.as_ref().is_some_and(|welcome| welcome.tells_lagging)
            || self.last_census.elapsed() >= RAREST_CENSUS
    }

    fn send_frame(&mut self) {
        let Some(sampling) = &mut self.sampling else { return };
        let parts = sampling.frame(self.status.as_ref());
        if let Some(sender) = self.line.sender() {
            let _ = parts.iter().try_for_each(|part| sender.send_bytes(part));
        }
    }

    fn connected(&mut self, welcome: Welcome, sender: Arc<Sender>) {
        if self.welcome.is_none() {
            self.home.welcomed();
            self.sees_state = crate::journal::exists(&welcome.state);
            self.has_own_disk = welcome.sign_of_shared_disk.as_ref().is_some_and(|sign| !sign.exists());
            let (home, messages) = (self.home.clone(), self.messages.clone());
            self.sampling = Some(Sampling::start(&self.node, &welcome, self.home.agent(), move |order| {
                if home.hear_agent(&order) {
                    let _ = messages.send(Message::Evicted);
                }
            }));
        }
        let _ =
            sender.send(&FromHelper::Hello { sees_state: self.sees_state, has_own_disk: self.has_own_disk });
        let (beating, period) = (sender.clone(), welcome.interval.min(BEAT_EVERY));
        crate::spawn("beat", move || {
            while beating.send(&FromHelper::Beat).is_ok() {
                std::thread::sleep(period);
            }
        });
        if let Some(earlier) = crate::lock(&self.line.0).replace(sender) {
            earlier.hang_up();
        }
        self.welcome = Some(welcome);
        self.alone_since = None;
        if let Some(sampling) = &mut self.sampling {
            sampling.start_over();
        }
        self.census.forget();
        self.look.hurry();
    }

    fn obey(&mut self, message: ToHelper) {
        match message {
            ToHelper::Briefing(briefing) => self.brief(briefing),
            ToHelper::Status(status) => {
                self.home.hear_runner();
                if let Some((sampling, status)) = self.sampling.as_ref().zip(status.as_ref()) {
                    sampling.hear(status);
                }
                self.status = status;
            }
            ToHelper::Signal(signal, recipients) => {
                self.search();
                census::select(&self.processes, recipients).iter().for_each(|member| member.signal(signal));
            }
            ToHelper::Ask(id, question) => self.answer(id, question),
            ToHelper::Farewell => {}
        }
    }

    fn brief(&mut self, briefing: Briefing) {
        // The runner could not reach this node when it ended the attempt that these belong to.
        let is_superseded = self.briefing.mark.is_some() && self.briefing.mark != briefing.mark;
        if is_superseded {
            self.end_processes();
        }
        let before = std::mem::replace(&mut self.briefing, briefing);
        if self.briefing.lost.contains(&self.node) {
            self.end_processes();
        }
        if before.notify_socket != self.briefing.notify_socket {
            let (line, has_own_disk) = (self.line.clone(), self.has_own_disk);
            let forward = move |notice| match notice {
                Notice::Checkpoint(_) if has_own_disk => {}
                notice => line.send(&FromHelper::Notice(notice)),
            };
            self.notify =
                self.briefing.notify_socket.as_ref().and_then(|path| Socket::open_like(path, forward).ok());
        }
        if !self.sees_state {
            for (path, text) in &self.briefing.files {
                if let Err(error) = crate::replace_file(path, text.as_bytes()) {
                    tracing::warn!("cannot write {path:?}: {error}");
                }
            }
        }
        self.search.hurry();
        self.look.hurry();
    }

    fn answer(&mut self, id: u64, question: Question) {
        self.search();
        let answer = match question {
            Question::Check { with_gpus } => return self.check(id, with_gpus),
            Question::Count => {
                reap();
                Answer::Count(census::living(&self.processes).len())
            }
            Question::Handles(signal, recipients) => {
                let ranks = census::select(&self.processes, recipients);
                Answer::Handles { ranks: ranks.len(), deaf: census::deaf_to(signal, &ranks) }
            }
            Question::Waits => {
                Answer::Waits(relume_host::usage::waits(&self.node, &census::living(&self.processes)))
            }
            Question::WrittenPaths => {
                let processes = self.processes.clone();
                return self.answer_later(id, move || Answer::WrittenPaths(processes.written_paths()));
            }
            Question::Part(question) => {
                let (home, processes) = (self.home.clone(), self.processes.clone());
                // A copy may take minutes, in which the runner asks about later saves.
                let line = self.line.clone();
                let answer = move || Answer::Part(home.answer_about_part(question, &processes));
                crate::spawn("part", move || line.send(&FromHelper::Answer(id, answer())));
                return;
            }
        };
        self.line.send(&FromHelper::Answer(id, answer));
    }

    fn answer_later(&self, id: u64, answer: impl FnOnce() -> Answer + Send + 'static) {
        let line = self.line.clone();
        let _ = self.disk_work.send(Box::new(move || line.send(&FromHelper::Answer(id, answer()))));
    }

    fn check(&mut self, id: u64, with_gpus: bool) {
        let stuck = (!self.end_processes()).then(|| "a process of the job outlives KILL there".to_owned());
        self.clear_commands();
        let known = stuck.or_else(|| if with_gpus { self.sampling.as_ref()?.gpu_fault() } else { None });
        let folder = self.welcome.as_ref().map(|welcome| welcome.folder.clone()).unwrap_or_default();
        let unreadable = move || Some(format!("it cannot read {folder:?}: {}", folder.read_dir().err()?));
        self.answer_later(id, || Answer::Checked(known.or_else(unreadable)));
    }

    fn clear_commands(&self) {
        if let Some(commands) = &self.commands {
            commands.clear();
        }
    }

    fn search(&mut self) {
        self.search.done();
        let mut marks = self.home.marks();
        let is_known = self.briefing.mark.is_some() || self.commands.is_some();
        marks.extend(self.briefing.mark.clone());
        if is_known && let Some(pids) = self.processes.adopt_marked(&marks) {
            if let Some(sampling) = &mut self.sampling {
                sampling.adopt(pids);
            }
            self.search.hurry();
            self.search.done();
            self.look.hurry();
        }
    }

    /// Kills the job's processes on this node, and returns whether they are gone.
    pub fn end_processes(&mut self) -> bool {
        let deadline = Instant::now() + DIE_WITHIN;
        loop {
            self.search();
            reap();
            let left = census::living(&self.processes);
            if left.is_empty() || Instant::now() >= deadline {
                return left.is_empty();
            }
            left.iter().for_each(|member| member.signal(libc::SIGKILL));
            std::thread::sleep(Duration::from_millis(10));
        }
    }
}

fn reap() {
    while let Ok(Some(_)) = rustix::process::wait(WaitOptions::NOHANG) {}
}
