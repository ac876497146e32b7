//! Subcommands that are not for people: an agent starts its own binary as the runner of a submitted job, and a runner
//! starts it to work with CRIU, as its helper in a Slurm job, as a remote shell, and for `[notify]`.

use std::io::Write;
use std::process::ExitCode;

use relume_runner::members::remote_shell::{self, REMOTE_SHELL};
use relume_runner::site::placed;
use relume_runner::slurm::succession;
use relume_runner::{criu, hooks};

use crate::event_printer::EventPrinter;
use crate::narrate;

/// `None` unless the arguments name one.
pub fn run() -> Option<ExitCode> {
    if std::path::Path::new(&std::env::args_os().next()?).ends_with(REMOTE_SHELL) {
        let words: Vec<_> = std::env::args_os().map(|word| word.to_string_lossy().into_owned()).collect();
        return Some(remote_shell::main(&words));
    }
    let args: Vec<_> = std::env::args_os().skip(1).collect();
    if args.first()? == criu::SUBCOMMAND {
        return Some(criu::help(&args[1..]));
    } else if args[0] == hooks::SUBCOMMAND {
        return Some(crate::notify::main());
    } else if args[0] == succession::SUBCOMMAND {
        relume_host::share_one_heap();
        return Some(succession::main());
    }
    args.first().filter(|first| *first == placed::SUBCOMMAND)?;
    narrate::start_logs();
    let mut printer = EventPrinter::new(None);
    Some(match placed::run(|event, folder| printer.see(event, folder)) {
        Ok(()) => ExitCode::SUCCESS,
        Err(failure) => {
            let _ = writeln!(std::io::stderr(), "{failure}");
            placed::status_of(&failure).into()
        }
    })
}
