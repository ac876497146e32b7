//! Subcommands that are not for people: an agent starts its own binary as the runner of a submitted job, and a runner
//! starts it to work with CRIU.

use std::io::Write;
use std::process::ExitCode;

use relume_runner::criu;
use relume_runner::site::placed;

use crate::event_printer::EventPrinter;
use crate::narrate;

/// `None` unless the arguments name one.
pub fn run() -> Option<ExitCode> {
    let args: Vec<_> = std::env::args_os().skip(1).collect();
    if args.first()? == criu::SUBCOMMAND {
        return Some(criu::help(&args[1..]));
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
