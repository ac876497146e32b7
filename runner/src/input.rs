//! Gives each attempt the standard input that the first one had.
//!
//! A file is rewound. A pipe or a socket is passed on through a pipe of ours, and what the job takes is remembered.
//! No more is taken from it than the job reads, because a shell's loop may be reading the same one.

use std::io::{self, PipeReader, PipeWriter, Read, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::process::Stdio;
use std::thread::JoinHandle;

use rustix::event::PollFlags;
use rustix::fs::{FileType, SeekFrom};
use rustix::net::RecvFlags;
use rustix::pipe::SpliceFlags;

use crate::wake::Wake;

const MOST_REMEMBERED: usize = 64 << 20;
/// Our pipe holds one page, so it can be written again exactly when the job has read all that was in it.
const PAGE_BYTES: usize = 4096;

/// What the job has read of a stream. `None` once that is more than is remembered.
type Taken = Option<Vec<u8>>;

pub enum StandardInput {
    Inherited,
    File { offset: u64 },
    Stream { taken: Taken, relay: Option<(Wake, JoinHandle<Taken>)> },
}

impl StandardInput {
    pub fn find() -> Self {
        let input = rustix::stdio::stdin();
        match rustix::fs::fstat(input).map(|stat| FileType::from_raw_mode(stat.st_mode)) {
            Ok(FileType::RegularFile) => {
                rustix::fs::tell(input).map_or(Self::Inherited, |offset| Self::File { offset })
            }
            Ok(FileType::Fifo | FileType::Socket) => Self::Stream { taken: Some(Vec::new()), relay: None },
            _ => Self::Inherited,
        }
    }

    /// For the next attempt. The one before has no process left.
    pub fn rewind(&mut self) -> io::Result<Stdio> {
        match self {
            Self::Inherited => Ok(Stdio::inherit()),
            Self::File { offset } => {
                rustix::fs::seek(rustix::stdio::stdin(), SeekFrom::Start(*offset))?;
                Ok(Stdio::inherit())
            }
            Self::Stream { .. } => {
                self.finish();
                self.start_relay()
            }
        }
    }

    fn start_relay(&mut self) -> io::Result<Stdio> {
        let Self::Stream { taken, relay } = self else { return Ok(Stdio::inherit()) };
        let taken = taken.take().ok_or_else(|| {
            io::Error::other(
                "it has read more than 64 MiB from a pipe, which cannot be read again; give it a file",
            )
        })?;
        let (theirs, ours) = io::pipe()?;
        rustix::pipe::fcntl_setpipe_size(&ours, PAGE_BYTES)?;
        let end = Wake::new()?;
        let mut work =
            Relay { pipe: ours, left_in_pipe: theirs.try_clone()?, end: end.clone(), taken: Some(taken) };
        let thread = crate::spawn("input", move || {
            // However the input ends, the job then sees the end of its own.
            let _ = work.run(rustix::stdio::stdin());
            work.taken
        });
        *relay = Some((end, thread));
        Ok(theirs.into())
    }

    /// Leaves in the stream what the job has not read.
    pub fn finish(&mut self) {
        if let Self::Stream { taken, relay } = self
            && let Some((end, thread)) = relay.take()
        {
            end.ring();
            *taken = thread.join().ok().flatten();
        }
    }
}

struct Relay {
    pipe: PipeWriter,
    /// The job's end, to count what it has left unread.
    left_in_pipe: PipeReader,
    end: Wake,
    taken: Taken,
}

impl Relay {
    fn run(&mut self, source: BorrowedFd) -> io::Result<()> {
        for page in self.taken.clone().unwrap_or_default().chunks(PAGE_BYTES) {
            self.pipe.write_all(page)?;
            if self.end.wait_until(self.pipe.as_fd(), PollFlags::OUT) {
                return Ok(());
            }
        }
        while !self.end.wait_until(source, PollFlags::IN) {
            let offered = match self.offer(source) {
                Ok(0) => return Ok(()),
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => continue,
                other => other?,
            };
            let is_over = self.end.wait_until(self.pipe.as_fd(), PollFlags::OUT);
            let mut read =
                vec![0; offered.saturating_sub(rustix::io::ioctl_fionread(&self.left_in_pipe)? as usize)];
            std::fs::File::from(source.try_clone_to_owned()?).read_exact(&mut read)?;
            if let Some(taken) = &mut self.taken {
                taken.extend(read);
            }
            self.taken.take_if(|taken| taken.len() > MOST_REMEMBERED);
            if is_over {
                break;
            }
        }
        Ok(())
    }

    /// Copies the source's next bytes into the job's pipe, and leaves them in the source.
    fn offer(&mut self, source: BorrowedFd) -> io::Result<usize> {
        match rustix::pipe::tee(source, &self.pipe, PAGE_BYTES, SpliceFlags::NONBLOCK) {
            Err(rustix::io::Errno::INVAL) => {
                let mut page = [0; PAGE_BYTES];
                let (length, _) =
                    rustix::net::recv(source, &mut page, RecvFlags::PEEK | RecvFlags::DONTWAIT)?;
                self.pipe.write_all(&page[..length]).map(|()| length)
            }
            other => Ok(other?),
        }
    }
}
