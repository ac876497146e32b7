//! Checks a written job and fills in its defaults.

use std::path::PathBuf;
use std::time::Duration;

use regex::bytes::{Regex, RegexBuilder};

use super::defaults::Defaults;
use super::written::{Paths, Written, WrittenCheckpoint, WrittenProgress, WrittenRequest};
use super::{
    Checkpoint, DUMP_PREFIX, Format, Interval, Job, JobFile, MAX_NAME_BYTES, PLACEHOLDER, Progress, Request,
    RequestBy, Target, Task,
};
use crate::id::stable_hash;
use crate::settings_file::{SettingsError, SettingsFile};
use crate::signal;
use crate::units::{parse_duration, parse_size};

type Result<T> = std::result::Result<T, SettingsError>;

const MAX_RESTARTS: u32 = 3;
const STOP_TIMEOUT: Duration = Duration::from_secs(30);
const SETTLE: Duration = Duration::from_millis(250);
const SAVE_WITHIN: Duration = Duration::from_secs(1800);
/// Start-up may take this long in a job that declares only `stall_after`.
const START_WITHIN: Duration = Duration::from_secs(3600);

pub fn resolve(job_file: &JobFile, format: Format, mut defaults: Defaults) -> Result<Job> {
    let (mut written, file) = (job_file.written.clone(), &job_file.file);
    check_command("command", &written.command, file)?;
    job_file.if_ignored()?;
    job_file.layout()?;
    job_file.needs()?;
    job_file.replicas()?;
    if format == Format::Criu {
        let folder = dump_folder(&mut written, job_file.task, file)?;
        defaults.paths = vec![format!("{}/{DUMP_PREFIX}*", glob::Pattern::escape(&folder))];
        defaults.request = Some(Request { by: RequestBy::Dump(folder.into()), stops: false });
    }
    let checkpoint =
        written.checkpoint.map(|table| checkpoint(table, format, &defaults, file)).transpose()?;

    let resume = match (written.resume, written.resume_args) {
        (Some(_), Some(_)) => return Err(file.fault("resume", "give `resume` or `resume_args`, not both")),
        (Some(_), None) if checkpoint.is_none() => return Err(needs_checkpoint("resume", file)),
        (None, Some(_)) if checkpoint.is_none() => return Err(needs_checkpoint("resume_args", file)),
        (Some(resume), None) => check_command("resume", &resume, file).map(|()| resume)?,
        (None, Some(args)) if has_only_other_placeholders(&args) => {
            return Err(file.fault("resume_args", format!("the one placeholder is {PLACEHOLDER}")));
        }
        (None, Some(args)) => {
            let resume = [written.command.clone(), args].concat();
            check_command("resume_args", &resume, file).map(|()| resume)?
        }
        (None, None) => defaults.resume(&written.command),
    };

    let name = job_file.name();
    let name = match job_file.task {
        _ if job_file.is_name_final => name,
        Some(task) if job_file.is_named() => task.distinguish(&name, "-"),
        Some(Task(index)) => format!("{name}-{index}"),
        None => name,
    };
    if name.trim().is_empty() || name.len() > MAX_NAME_BYTES || name.contains('\0') {
        return Err(file.fault("name", format!("a name has 1 to {MAX_NAME_BYTES} bytes, and no NUL")));
    }

    Ok(Job {
        name,
        folder: job_file.folder()?,
        command: written.command,
        resume,
        memory_limit_bytes: file.value("memory_limit", written.memory_limit.as_deref(), parse_size)?,
        max_restarts: written.max_restarts.or(checkpoint.is_some().then_some(MAX_RESTARTS)),
        stop_timeout: file
            .value("stop_timeout", written.stop_timeout.as_deref(), parse_duration)?
            .unwrap_or(STOP_TIMEOUT),
        checkpoint,
        progress: progress(written.progress, &defaults, file)?,
        slurm_requeue: written.slurm.requeue,
        environment: None,
    })
}

/// Takes a CRIU job's `path`, which names a folder. A dump holds its command, so another command gets another folder.
fn dump_folder(written: &mut Written, task: Option<Task>, file: &SettingsFile) -> Result<String> {
    let table = written.checkpoint.get_or_insert_default();
    let needless = [
        ("resume", written.resume.is_some()),
        ("resume_args", written.resume_args.is_some()),
        ("checkpoint.request", table.request.is_some()),
    ];
    let fault =
        |key, problem, remedy: &str| SettingsError { remedy: remedy.into(), ..file.fault(key, problem) };
    if let Some((key, _)) = needless.iter().find(|(_, is_given)| *is_given) {
        return Err(fault(key, "CRIU saves and restores the job without its help", "Leave it out"));
    }
    let folder = match table.path.take() {
        Some(Paths::One(path)) => Some(path.trim_end_matches('*').trim_end_matches('/').to_owned()),
        Some(Paths::Several(_)) => None,
        None => {
            let index = task.map(|Task(index)| index.to_string());
            let identity = [written.name.as_slice(), &written.command, index.as_slice()].concat().join("\0");
            Some(format!(".relume/criu_{:08x}", stable_hash(identity.as_bytes()) >> 32))
        }
    };
    folder.filter(|folder| !folder.is_empty() && !folder.contains(['*', '?', '['])).ok_or_else(|| {
        fault("checkpoint.path", "for CRIU it names one folder", r#"Write it like this: path = "dumps""#)
    })
}

/// Such as `{ckpt}`, which would reach the job as it stands.
fn has_only_other_placeholders(args: &[String]) -> bool {
    let is_name = |name: &str| !name.is_empty() && name.chars().all(|c| c.is_ascii_alphabetic() || c == '_');
    let is_placeholder =
        |word: &str| word.strip_prefix('{').and_then(|word| word.strip_suffix('}')).is_some_and(is_name);
    args.iter().flat_map(|word| word.split('=')).any(is_placeholder)
        && !args.iter().any(|word| word.contains(PLACEHOLDER))
}

fn needs_checkpoint(key: &str, file: &SettingsFile) -> SettingsError {
    SettingsError {
        remedy: file.fault("checkpoint", "").remedy.replace("Write it like this:", "Add"),
        ..file.fault(key, "the job has no checkpoints to resume from")
    }
}

pub(super) fn check_command(key: &str, words: &[String], file: &SettingsFile) -> Result<()> {
    if words.first().is_none_or(String::is_empty) {
        Err(file.fault(key, "no program is given"))
    } else if words.iter().any(|word| word.contains('\0')) {
        Err(file.fault(key, "an argument holds a NUL character"))
    } else {
        Ok(())
    }
}

fn is_word(text: &str, word: &str) -> bool {
    text.trim().eq_ignore_ascii_case(word)
}

fn checkpoint(
    written: WrittenCheckpoint,
    format: Format,
    defaults: &Defaults,
    file: &SettingsFile,
) -> Result<Checkpoint> {
    let are_paths_guessed = written.path.is_none() && defaults.are_paths_guessed;
    let paths = match written.path {
        Some(Paths::One(path)) => vec![path],
        Some(Paths::Several(paths)) => paths,
        None => defaults.paths.clone(),
    };
    for path in &paths {
        file.value("checkpoint.path", Some(path), |path| match glob::Pattern::new(path) {
            Ok(_) if path.starts_with(['~', '$']) => Err(format!("no shell expands {path:?}; write it out")),
            Ok(_) if path.is_empty() => Err("the path is empty".to_owned()),
            parsed => parsed.map_err(|error| format!("{path:?} is not a glob: {}", error.msg)),
        })?;
    }

    let request = written.request.map(|table| request(table, file)).transpose()?.or(defaults.request.clone());
    let interval = file.value("checkpoint.interval", written.interval.as_deref(), |text| match text {
        _ if is_word(text, "auto") => Ok(Interval::Auto),
        _ if is_word(text, "never") => Ok(Interval::Never),
        _ => parse_duration(text).map(Interval::Every),
    })?;
    let interval = match (interval.unwrap_or(Interval::Auto), &request) {
        (Interval::Every(_), None) => {
            let fault = file.fault("checkpoint.interval", "the job declares no way to request a checkpoint");
            return Err(SettingsError { remedy: file.fault("checkpoint.request", "").remedy, ..fault });
        }
        // A save that stops the job costs a restart, so only an explicit interval asks for one.
        (Interval::Auto, None | Some(Request { stops: true, .. })) => Interval::Never,
        (interval, _) => interval,
    };
    let settle =
        file.value("checkpoint.settle", written.settle.as_deref(), parse_duration)?.unwrap_or(SETTLE);
    let save_within = file.value("checkpoint.save_within", written.save_within.as_deref(), parse_duration)?;
    Ok(Checkpoint {
        format,
        paths,
        are_paths_guessed,
        request,
        interval,
        settle,
        save_within: save_within.unwrap_or(SAVE_WITHIN),
    })
}

fn request(written: WrittenRequest, file: &SettingsFile) -> Result<Request> {
    let to = file.value("checkpoint.request.to", written.to.as_deref(), str::parse::<Target>)?;
    let number =
        file.value("checkpoint.request.signal", written.signal.as_deref(), signal::parse_catchable)?;
    let by = match (number, written.command, written.file) {
        (Some(number), None, None) => RequestBy::Signal { number, to: to.unwrap_or(Target::Command) },
        (None, ..) if to.is_some() => {
            return Err(file.fault("checkpoint.request.to", "`to` goes with `signal`"));
        }
        (None, Some(command), None) => {
            check_command("checkpoint.request.command", &command, file)?;
            RequestBy::Command(command)
        }
        (None, None, Some(path)) if !path.is_empty() => RequestBy::File(path.into()),
        _ => {
            return Err(
                file.fault("checkpoint.request", "give exactly one of `signal`, `command` and `file`")
            );
        }
    };
    Ok(Request { by, stops: written.stops })
}

fn progress(written: WrittenProgress, defaults: &Defaults, file: &SettingsFile) -> Result<Progress> {
    if written.total == Some(0) {
        return Err(file.fault("progress.total", "the number of steps must be above zero"));
    }
    let declared = written.stall_after.as_deref().filter(|text| !is_word(text, "auto"));
    let stall_after = file.value("progress.stall_after", declared, parse_duration)?;
    let start_within =
        file.value("progress.start_within", written.start_within.as_deref(), parse_duration)?;
    Ok(Progress {
        // A pattern of the user's own is meant for the job's output, unless they name a log.
        log: written
            .log
            .or(if written.pattern.is_none() { defaults.log.clone() } else { None })
            .map(PathBuf::from),
        is_pattern_guessed: written.pattern.is_none() && defaults.is_pattern_guessed,
        pattern: file.value("progress.pattern", written.pattern.as_deref().or(defaults.pattern), pattern)?,
        total: written.total.or(defaults.total),
        stall_after,
        start_within: start_within.or(stall_after.map(|stall_after| stall_after.max(START_WITHIN))),
    })
}

fn pattern(text: &str) -> std::result::Result<Regex, String> {
    let regex = RegexBuilder::new(text).multi_line(true).crlf(true).build().map_err(|error| {
        let message = error.to_string();
        let cause = message.lines().last().unwrap_or_default().trim_start_matches("error: ");
        format!("it is not a regular expression: {cause}")
    })?;
    if regex.captures_len() < 2 {
        return Err("it has no group to capture the step count".to_owned());
    }
    Ok(regex)
}
