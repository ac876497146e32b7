//! Passes a job's output through, byte for byte, and shows it to a [`Scanner`] on the way.

use std::io::{self, IsTerminal};
use std::os::fd::{BorrowedFd, OwnedFd};
use std::process::Command;
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender, channel};
use std::sync::{Arc, Mutex, Once};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags};
use rustix::io::Errno;
use rustix::pty::{self, OpenptFlags};
use rustix::termios;

use super::Scanner;
use crate::post_mortem::TAIL_BYTES;
use crate::wake::Wake;

/// Programs hold their output back in blocks unless it goes to a terminal.
#[derive(Clone, Copy, PartialEq)]
pub enum Channel {
    /// A terminal where relume has one.
    LikeOurs,
    /// The same, and for standard output in any case.
    LineByLine,
    Pipes,
}

pub struct Output {
    finishes: Vec<Wake>,
    /// Each pump holds a clone for as long as it runs.
    running: Sender<()>,
    all_done: Receiver<()>,
    /// The job's ends of its standard output and error.
    ends: Vec<OwnedFd>,
    /// The last bytes of each channel.
    tails: Vec<Arc<Mutex<Vec<u8>>>>,
}

impl Output {
    /// Sets the command's standard output and error.
    pub fn connect(command: &mut Command, scanner: &Scanner, kind: Channel) -> io::Result<Self> {
        let (running, all_done) = channel();
        let mut output =
            Self { finishes: Vec::new(), running, all_done, ends: Vec::new(), tails: Vec::new() };
        let (stdout, stderr) = (rustix::stdio::stdout(), rustix::stdio::stderr());
        let is_terminal = |sink: BorrowedFd| kind != Channel::Pipes && sink.is_terminal();
        let job_stdout =
            output.pump_to(stdout, scanner, kind == Channel::LineByLine || is_terminal(stdout))?;
        // Two channels into one file would mix up the order of its lines.
        let job_stderr = if is_same_file(stdout, stderr) {
            job_stdout.try_clone()?
        } else {
            output.pump_to(stderr, scanner, is_terminal(stderr))?
        };
        output.ends = vec![job_stdout, job_stderr];
        output.share_with(command)?;
        Ok(output)
    }

    /// Gives a further command the same standard output and error.
    pub fn share_with(&self, command: &mut Command) -> io::Result<()> {
        if let [stdout, stderr] = &self.ends[..] {
            command.stdout(stdout.try_clone()?).stderr(stderr.try_clone()?);
        }
        Ok(())
    }

    /// No further command will have them.
    pub fn keep_to_one(&mut self) {
        self.ends.clear();
    }

    /// Returns the job's end of a new channel.
    fn pump_to(
        &mut self,
        sink: BorrowedFd<'static>,
        scanner: &Scanner,
        as_terminal: bool,
    ) -> io::Result<OwnedFd> {
        let (ours, theirs) = match as_terminal.then(|| terminal(sink)) {
            Some(Ok(ends)) => ends,
            _ => io::pipe().map(|(ours, theirs)| (ours.into(), theirs.into()))?,
        };
        rustix::io::ioctl_fionbio(&ours, true)?;
        let finish = Wake::new()?;
        let (scanner, wake, running) = (scanner.clone(), finish.clone(), self.running.clone());
        self.finishes.push(finish);
        let tail = Arc::<Mutex<Vec<u8>>>::default();
        self.tails.push(tail.clone());
        crate::spawn("output", move || {
            pump(&ours, sink, scanner, &tail, &wake);
            drop(running);
        });
        Ok(theirs)
    }

    /// Waits until all that the job wrote has been passed on, or else a little longer than until `gives_up`.
    /// Gives the ends of its error output and of its standard output, or the one end of both.
    pub fn finish(self, gives_up: impl Fn() -> bool) -> Vec<Vec<u8>> {
        let Self { finishes, running, all_done, tails, .. } = self;
        drop(running);
        finishes.iter().for_each(Wake::ring);
        while all_done.recv_timeout(Duration::from_secs(1)) == Err(RecvTimeoutError::Timeout) && !gives_up() {
        }
        tails.iter().rev().map(|tail| crate::lock(tail).clone()).collect()
    }
}

fn is_same_file(a: BorrowedFd, b: BorrowedFd) -> bool {
    let id = |fd| rustix::fs::fstat(fd).ok().map(|stat| (stat.st_dev, stat.st_ino));
    id(a).is_some() && id(a) == id(b)
}

/// A pseudo-terminal that changes no byte, of the same size as `like`.
fn terminal(like: BorrowedFd) -> io::Result<(OwnedFd, OwnedFd)> {
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let ours = pty::openpt(flags)?;
    pty::unlockpt(&ours)?;
    let theirs = pty::ioctl_tiocgptpeer(&ours, flags)?;
    let mut settings = termios::tcgetattr(&theirs)?;
    settings.make_raw();
    termios::tcsetattr(&theirs, termios::OptionalActions::Now, &settings)?;
    if let Ok(size) = termios::tcgetwinsize(like) {
        termios::tcsetwinsize(&theirs, size)?;
    }
    Ok((ours, theirs))
}

static WARN_ONCE: Once = Once::new();

fn pump(source: &OwnedFd, sink: BorrowedFd, mut scanner: Scanner, tail: &Mutex<Vec<u8>>, finish: &Wake) {
    let mut buffer = vec![0; 128 << 10];
    let mut is_finishing = false;
    loop {
        match rustix::io::read(source, &mut buffer[..]) {
            Ok(length @ 1..) => {
                scanner.feed(&buffer[..length]);
                keep_end(&mut crate::lock(tail), &buffer[..length]);
                // A job that waits for whoever reads our output is not hung.
                scanner.set_unreadable(true);
                if let Err(error) = pass_on(sink, &buffer[..length]) {
                    WARN_ONCE.call_once(|| {
                        tracing::warn!("the job's output is being dropped, and the job runs on: {error}")
                    });
                }
                scanner.set_unreadable(false);
            }
            Err(Errno::AGAIN) if !is_finishing => is_finishing = finish.wait(Some(source), None),
            Err(Errno::INTR) => {}
            // A terminal ends with EIO.
            Ok(0) | Err(_) => return,
        }
    }
}

fn keep_end(tail: &mut Vec<u8>, more: &[u8]) {
    tail.extend_from_slice(&more[more.len().saturating_sub(TAIL_BYTES)..]);
    if tail.len() > 2 * TAIL_BYTES {
        tail.drain(..tail.len() - TAIL_BYTES);
    }
}

fn pass_on(sink: BorrowedFd, mut bytes: &[u8]) -> Result<(), Errno> {
    while !bytes.is_empty() {
        match rustix::io::write(sink, bytes) {
            Ok(written) => bytes = &bytes[written..],
            Err(Errno::AGAIN) => drop(rustix::event::poll(&mut [PollFd::new(&sink, PollFlags::OUT)], None)),
            Err(Errno::INTR) => {}
            Err(error) => return Err(error),
        }
    }
    Ok(())
}
