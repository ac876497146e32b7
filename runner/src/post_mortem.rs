//! What a failed attempt has said last, and what that points to.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use relume_protocol::event::FailureCause as Cause;

use crate::supervisor::Exit;

/// A line with a tensor or a JSON object in it may be very long, and the traceback comes before it.
pub const TAIL_BYTES: usize = 256 << 10;
const MOST_LINES: usize = 20;
const LINE_CHARS: usize = 300;

/// In lower case. Of one line's matches the first counts.
const SIGNS: [(Cause, &[&str]); 11] = [
    (
        Cause::GpuOutOfMemory,
        &[
            "cuda out of memory",
            "cuda error: out of memory",
            "cudaerrormemoryallocation",
            "hip out of memory",
        ],
    ),
    (
        Cause::OutOfMemory,
        &[
            "memoryerror",
            "std::bad_alloc",
            "cannot allocate memory",
            "out of memory",
            "failed to allocate",
            "oom-kill",
        ],
    ),
    (Cause::DiskFull, &["no space left on device", "disk quota exceeded"]),
    (Cause::TooManyFiles, &["too many open files"]),
    (Cause::MissingModule, &["modulenotfounderror", "no module named"]),
    (Cause::MissingLibrary, &["cannot open shared object file"]),
    (Cause::MissingCommand, &["command not found"]),
    (Cause::MissingFile, &["no such file or directory"]),
    (Cause::PermissionDenied, &["permission denied"]),
    (
        Cause::Diverged,
        &["lost atoms", "simulation unstable", "coordinate is nan", "loss is nan", "blowing up"],
    ),
    (Cause::MemoryFault, &["segmentation fault", "sigsegv"]),
];

/// Of a line that was drawn anew after each `\r`, only its last state is kept.
pub fn last_lines(tail: &[u8]) -> Vec<String> {
    let text = String::from_utf8_lossy(tail);
    let lines = text.lines().filter_map(|line| line.rsplit('\r').find(|state| !state.trim().is_empty()));
    let lines = Vec::from_iter(lines.filter(|line| !line.starts_with("relume: ")));
    let kept = &lines[lines.len().saturating_sub(MOST_LINES)..];
    kept.iter().map(|line| line.trim_end().chars().take(LINE_CHARS).collect()).collect()
}

/// A Python program may have caught and printed errors before the one that ended it, so only its traceback counts.
fn cause_in(lines: &[String]) -> Option<Cause> {
    let lines =
        Vec::from_iter(lines.iter().map(|line| line.to_lowercase()).filter(|line| !line.contains("warning")));
    let is_frame = |line: &String| line.contains("  file \"") && line.contains("\", line ");
    let last_frame = lines.iter().rposition(is_frame);
    let is_source = |line: &&String| last_frame.is_some() && line.starts_with(' ');
    let mut telling = lines[last_frame.unwrap_or(0)..].iter().rev().filter(|line| !is_source(line));
    let named =
        telling.find_map(|line| SIGNS.iter().find(|(_, signs)| signs.iter().any(|sign| line.contains(sign))));
    let is_error =
        |line: &String| line.starts_with("error") || line.contains("error:") || line.contains("fatal error");
    (named.map(|(cause, _)| *cause))
        .or(last_frame.map(|_| Cause::Exception))
        .or(lines.iter().any(is_error).then_some(Cause::ReportedError))
}

/// `streams` are the last lines of its error output, its standard output and its log. Gives those that say most.
pub fn examine(exit: Exit, follows_oom_kill: bool, mut streams: Vec<Vec<String>>) -> (Cause, Vec<String>) {
    streams.retain(|lines| !lines.is_empty());
    let telling = streams.iter().enumerate().find_map(|(at, lines)| Some((at, cause_in(lines)?)));
    let signal = i32::from(exit.status()) - 128;
    let cause = match (signal, telling) {
        (libc::SIGKILL, _) if follows_oom_kill => Cause::OutOfMemory,
        (libc::SIGKILL, _) => Cause::Killed,
        (libc::SIGSEGV | libc::SIGBUS, _) => Cause::MemoryFault,
        (_, Some((_, Cause::MissingLibrary))) => Cause::MissingLibrary,
        _ if exit == Exit::Code(127) => Cause::MissingCommand,
        (_, Some((_, cause))) => cause,
        _ if follows_oom_kill => Cause::OutOfMemory,
        _ => Cause::Unknown,
    };
    (cause, streams.into_iter().nth(telling.map_or(0, |(at, _)| at)).unwrap_or_default())
}

/// The file that one of this process's descriptors leads to, and its length.
pub fn file_behind(descriptor: u8) -> Option<(PathBuf, u64)> {
    let link = PathBuf::from(format!("/proc/self/fd/{descriptor}"));
    let file = link.metadata().ok().filter(|file| file.is_file())?;
    Some((link.read_link().ok()?, file.len()))
}

/// The end of what a file has gained since it had this length. One that is shorter now has been written anew.
pub fn tail_of(path: &Path, length_before: u64) -> Vec<u8> {
    let read = || {
        let length = path.metadata().ok().filter(|file| file.is_file())?.len();
        let start = length.saturating_sub(TAIL_BYTES as u64).max(if length < length_before {
            0
        } else {
            length_before
        });
        let mut tail = vec![0; (length - start) as usize];
        File::open(path).ok()?.read_exact_at(&mut tail, start).ok().map(|()| tail)
    };
    read().unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_cause_is_in_the_status_or_in_the_last_error() {
        let traceback = |last: &str| {
            format!(
                "cache: No such file or directory\nTraceback (most recent call last):\n  File \"a.py\", line 3, in <module>\n    check(MemoryError)\n{last}\n"
            )
        };
        for (exit, is_oom, errors, output, expected) in [
            (Exit::Code(1), false, traceback("ValueError: bad"), "", Cause::Exception),
            (
                Exit::Code(1),
                false,
                traceback("torch.OutOfMemoryError: CUDA out of memory."),
                "",
                Cause::GpuOutOfMemory,
            ),
            (
                Exit::Code(1),
                false,
                "mpirun detected a non-zero status".into(),
                "ERROR: Lost atoms: 9",
                Cause::Diverged,
            ),
            (Exit::Code(3), false, "Warning: Permission denied".into(), "step 7", Cause::Unknown),
            (
                Exit::Code(127),
                false,
                "x: libm.so: cannot open shared object file: No such file or directory".into(),
                "",
                Cause::MissingLibrary,
            ),
            (Exit::Code(127), false, "run.sh: 2: lpm: not found".into(), "", Cause::MissingCommand),
            (Exit::Code(137), true, String::new(), "", Cause::OutOfMemory),
            (Exit::Signal(libc::SIGKILL), false, "error: old".into(), "", Cause::Killed),
        ] {
            let (cause, lines) =
                examine(exit, is_oom, [&errors, output].map(|it| last_lines(it.as_bytes())).into());
            assert_eq!(cause, expected, "{errors}");
            assert_eq!(
                lines.last().map(String::as_str),
                if cause == Cause::Diverged { output } else { &errors }.lines().last()
            );
        }
    }

    #[test]
    fn a_progress_bar_is_one_line_and_relumes_own_lines_are_left_out() {
        assert_eq!(last_lines(b"10%\r20%\r\n\nrelume: attempt 1\nbad \xff"), ["20%", "bad \u{fffd}"]);
    }

    #[test]
    fn a_long_line_is_cut_and_hides_none_before_it() {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, format!("before\n{}\nafter\n", "x".repeat(9000))).unwrap();
        assert_eq!(last_lines(&tail_of(file.path(), 0)), ["before", &"x".repeat(LINE_CHARS), "after"]);
    }
}
