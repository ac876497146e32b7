//! How a process ended.

use std::fmt;

use relume_protocol::event::EventKind;
use relume_protocol::signal;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Exit {
    Code(i32),
    Signal(i32),
}

impl Exit {
    pub const SUCCESS: Self = Self::Code(0);

    /// As a shell gives it.
    pub fn status(self) -> u8 {
        match self {
            Self::Code(code) => code as u8,
            Self::Signal(signal) => 128 + signal as u8,
        }
    }

    /// Somebody meant the job to end.
    pub fn is_deliberate(self) -> bool {
        matches!(self, Self::Signal(libc::SIGINT | libc::SIGTERM))
    }

    /// The program itself gave up or went wrong. A shell reports a killed child as 137.
    pub fn is_own_fault(self) -> bool {
        match self {
            Self::Code(code) => code != 0 && code != 128 + libc::SIGKILL,
            Self::Signal(signal) => {
                matches!(signal, libc::SIGSEGV | libc::SIGABRT | libc::SIGBUS | libc::SIGFPE | libc::SIGXFSZ)
            }
        }
    }

    pub fn event(self, step: Option<u64>) -> EventKind {
        match self {
            Self::Code(code) => EventKind::AttemptEnded { exit_code: Some(code), signal: None, step },
            Self::Signal(number) => {
                EventKind::AttemptEnded { exit_code: None, signal: Some(signal::name(number)), step }
            }
        }
    }
}

impl fmt::Display for Exit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Code(code) => write!(f, "exited with status {code}"),
            Self::Signal(number) => write!(f, "was ended by signal {}", signal::name(number)),
        }
    }
}
