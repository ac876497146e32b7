//! A submission to Slurm: job arrays whose tasks each run under `relume run`.

use std::collections::{BTreeMap, HashSet};
use std::ffi::OsString;
use std::time::Duration;

use jiff::Timestamp;
use relume_protocol::id::{self, JobId, stable_hash};
use relume_protocol::indices::Indices;
use relume_runner::STATE_FOLDERS;
use relume_runner::applications::{program_name, quote_for_shell};
use relume_runner::slurm::{Commands, setting};

use super::site::WITHHELD_VARIABLES;
use super::work::Work;
use crate::daemon::Wrong;
use crate::in_slurm::{Array, HOME_PREFIX, ONLY_TASK, Record, VERSION};
use crate::narrate;

/// They start a rank for each of Slurm's tasks.
const LAUNCHERS: [&str; 3] = ["mpirun", "mpiexec", "srun"];

fn ask(words: &[String], input: &str) -> anyhow::Result<String> {
    Ok(Commands::default().run(&Vec::from_iter(words.iter().map(String::as_str)), input)?)
}

/// What Slurm must know of a submission's dependencies.
#[derive(Default)]
struct Awaited {
    /// Slurm's ids of those that have not finished. It forgets the others within minutes.
    unfinished: Vec<String>,
    has_failed: bool,
}

impl Awaited {
    fn of(after: &[String]) -> anyhow::Result<Self> {
        let mut awaited = Self::default();
        for wanted in after {
            match Record::find(wanted)? {
                Some((record, task)) => match record.progress(task)?.job {
                    job if job.finished => awaited.has_failed |= job.state != "succeeded",
                    _ => awaited.unfinished.extend(record.slurm_ids(task)),
                },
                None if wanted.split('_').all(|number| number.parse::<u32>().is_ok()) => {
                    awaited.unfinished.push(wanted.clone())
                }
                None => anyhow::bail!(Wrong(format!(
                    "{wanted:?} is neither from `relume submit --slurm` nor the number of a Slurm job"
                ))),
            }
        }
        Ok(awaited)
    }

    /// With a limit on tasks at once, each array also waits for the one `before` it.
    fn dependency(&self, before: Option<&Array>) -> String {
        let successes =
            (!self.unfinished.is_empty()).then(|| format!("afterok:{}", self.unfinished.join(":")));
        Vec::from_iter(successes.into_iter().chain(before.map(|array| format!("afterany:{}", array.number))))
            .join(",")
    }
}

fn resource_options(work: &Work, time: Option<Duration>) -> Vec<String> {
    let is_launched =
        work.job.command.iter().any(|word| LAUNCHERS.iter().any(|name| program_name(word).starts_with(name)));
    let options = [
        Some(format!("--nodes={}", work.gang.nodes)),
        (work.slots > 1).then(|| {
            format!("--{}={}", if is_launched { "ntasks-per-node" } else { "cpus-per-task" }, work.slots)
        }),
        work.needs.memory_bytes.map(|bytes| format!("--mem={}M", bytes.div_ceil(1 << 20))),
        work.needs.gpus.filter(|&gpus| gpus > 0).map(|gpus| format!("--gres=gpu:{gpus}")),
        time.map(|time| format!("--time={}", time.as_secs().div_ceil(60).max(1))),
        (work.gang.min_nodes < work.gang.nodes).then(|| "--no-kill".into()),
    ];
    options.into_iter().flatten().collect()
}

fn script(record: &Record, offset: u32) -> anyhow::Result<String> {
    let word = |path: &std::path::Path| quote_for_shell(&path.to_string_lossy());
    let run = format!(
        "unset {}\nexec {} slurm-task {}",
        WITHHELD_VARIABLES[..3].join(" "),
        word(&std::env::current_exe()?),
        word(&record.folder)
    );
    if record.sweep.is_none() {
        return Ok(format!("#!/bin/sh\n{run} {ONLY_TASK}\n"));
    }
    let id =
        record.arrays.first().map_or_else(|| "$SLURM_ARRAY_JOB_ID".into(), |array| array.number.to_string());
    Ok(format!(
        "#!/bin/sh\ntask=$((SLURM_ARRAY_TASK_ID + {offset}))\nmkdir -p relume-{id}\n{run} $task >> relume-{id}/$task.out 2>&1\n"
    ))
}

/// Slurm takes no index from its MaxArraySize on, so higher ones go into further arrays. Each is given by its offset.
fn arrays(record: &Record) -> anyhow::Result<BTreeMap<u32, Indices>> {
    let config = ask(&["scontrol", "show", "config"].map(String::from), "")?;
    let size =
        setting(&config, "MaxArraySize").and_then(|size| size.parse::<u32>().ok()).unwrap_or(u32::MAX).max(1);
    let mut arrays = BTreeMap::<_, Indices>::new();
    record.tasks().iter().for_each(|task| arrays.entry(task - task % size).or_default().insert(task % size));
    Ok(arrays)
}

fn hand_over(record: &mut Record, options: &[String]) -> anyhow::Result<()> {
    let (awaited, most) =
        (Awaited::of(&record.after)?, record.sweep.as_ref().and_then(|sweep| sweep.max_running));
    for (offset, indices) in arrays(record)? {
        let dependency = awaited.dependency(most.and(record.arrays.last()));
        let limit = most.map_or_else(String::new, |most| format!("%{most}"));
        let home = record.home().file_name().unwrap_or_default().display();
        let own = [
            Some(format!("--job-name={}", record.name)),
            Some(format!("--chdir={}", record.path.parent().unwrap_or(&record.path).display())),
            record.sweep.as_ref().map(|_| format!("--array={indices}{limit}")),
            // A sweep's file gets only Slurm's own messages.
            Some(if record.sweep.is_some() {
                format!("--output={STATE_FOLDERS}/{home}/slurm-%A.out")
            } else {
                "--output=relume-%j.out".into()
            }),
            (!dependency.is_empty()).then(|| format!("--dependency={dependency}")),
            awaited.has_failed.then(|| "--hold".into()),
        ];
        let fixed =
            ["sbatch", "--parsable", "--open-mode=append", "--kill-on-invalid-dep=no"].map(String::from);
        let words: Vec<_> =
            fixed.into_iter().chain(own.into_iter().flatten()).chain(options.iter().cloned()).collect();
        let printed = ask(&words, &script(record, offset)?)?;
        let number = printed.lines().rev().find_map(|line| line.split(';').next()?.trim().parse().ok());
        record.arrays.push(Array {
            number: number.ok_or_else(|| anyhow::anyhow!("sbatch has printed no job's number: {printed}"))?,
            offset,
        });
    }
    Ok(())
}

fn all_tasks(record: &Record) -> Indices {
    record.sweep.as_ref().map(|sweep| sweep.tasks.clone()).unwrap_or_default()
}

/// What of the `new` submission stands for the `earlier` one, or for its task, if anything does.
fn successor(earlier: &Record, task: Option<u32>, new: &Record) -> Option<JobId> {
    let tasks = all_tasks(new);
    let Some(task) = task else {
        let has_succeeded =
            |task| new.rows.is_empty() && new.home().join("succeeded").join(new.key(task)).exists();
        return all_tasks(earlier)
            .iter()
            .all(|task| tasks.contains(task) || has_succeeded(task))
            .then(|| new.id.clone());
    };
    let key = earlier.key(task);
    let same = tasks.iter().find(|&other| new.key(other) == key);
    same.or(new.tasks().contains(task).then_some(task)).map(|task| new.id.part(task))
}

/// A row may overwrite the files of the one that it replaces. A shorter table is a part, and replaces none.
fn forget_replaced_rows(record: &Record) {
    let marks = Vec::from_iter(record.home().join("succeeded").read_dir().into_iter().flatten().flatten());
    if marks.len() <= record.rows.len() {
        let keys: HashSet<_> =
            all_tasks(record).iter().map(|task| OsString::from(record.key(task))).collect();
        for mark in marks.iter().filter(|mark| !keys.contains(&mark.file_name())) {
            let _ = std::fs::remove_file(mark.path());
        }
    }
}

/// Has what is held for an earlier submission of the same job wait for the `new` one.
fn redirect(new: &Record) -> anyhow::Result<()> {
    for mut dependent in Record::latest()
        .into_iter()
        .filter(|it| !it.after.is_empty() && it.id != new.id && !new.after.contains(&it.id.to_string()))
    {
        let before = dependent.after.clone();
        for id in &mut dependent.after {
            if let Some((earlier, task)) = Record::find(id)?
                && earlier.home() == new.home()
                && earlier.progress(task)?.job.state != "succeeded"
                && let Some(successor) = successor(&earlier, task, new)
            {
                *id = successor.to_string();
            }
        }
        if dependent.after == before || dependent.progress(None)?.job.finished {
            continue;
        }
        let (awaited, most) =
            (Awaited::of(&dependent.after)?, dependent.sweep.as_ref().and_then(|sweep| sweep.max_running));
        for (at, Array { number, .. }) in dependent.arrays.iter().enumerate() {
            let dependency = awaited.dependency(most.and(dependent.arrays[..at].last()));
            let release = if awaited.has_failed { String::new() } else { format!("release {number}\n") };
            ask(&["scontrol".into()], &format!("update JobId={number} Dependency={dependency}\n{release}"))?;
        }
        dependent.write()?;
    }
    Ok(())
}

/// `options` go to sbatch. Gives the submission's id.
pub fn submit(
    work: &Work,
    after: &[String],
    time: Option<Duration>,
    options: &[String],
) -> anyhow::Result<JobId> {
    anyhow::ensure!(
        work.replicas.is_none(),
        Wrong("replicas run only on a site, and not under --slurm".into())
    );
    let may_run_beside_itself =
        work.variant.is_some() && work.sweep.is_none() && work.job.checkpoint.is_none();
    let identity = format!("{}\0{}", work.name, work.variant.as_deref().unwrap_or_default());
    let mut home = work
        .job
        .folder
        .join(STATE_FOLDERS)
        .join(format!("{HOME_PREFIX}{:016x}", stable_hash(identity.as_bytes())));
    if let Some(twin) = Record::latest().into_iter().rfind(|record| record.home() == home)
        && !twin.progress(None)?.job.finished
    {
        anyhow::ensure!(
            may_run_beside_itself,
            "this job is there already as {}; cancel that, or give this one its own name and checkpoints",
            twin.id
        );
        home.set_file_name(format!("{HOME_PREFIX}{:016x}", id::random()));
    }
    let id_of = |wanted: &String| {
        Ok(Record::find(wanted)?.map_or_else(
            || wanted.clone(),
            |(it, task)| task.map_or(it.id.clone(), |task| it.id.part(task)).to_string(),
        ))
    };
    let (drawn, new) = (
        JobId::new(rustix::process::geteuid().as_raw(), id::random()),
        work.sweep.clone().unwrap_or_default(),
    );
    let mut record = Record {
        version: VERSION,
        folder: home.join(drawn.as_str()),
        id: drawn,
        name: work.name.clone(),
        submitted: Timestamp::now(),
        path: work.path.clone(),
        text: work.text.clone(),
        sweep: work.sweep.as_ref().map(|new| new.sweep()),
        columns: new.columns,
        rows: new.rows,
        arrays: Vec::new(),
        after: after.iter().map(id_of).collect::<anyhow::Result<_>>()?,
    };
    let skipped = record
        .tasks()
        .iter()
        .filter(|&task| !new.rerun && home.join("succeeded").join(record.key(task)).exists())
        .collect();
    if let Some(sweep) = &mut record.sweep {
        sweep.skipped = skipped;
    }
    record.write()?;
    if let Err(error) = hand_over(&mut record, &[resource_options(work, time), options.to_vec()].concat()) {
        // Half a sweep would run under no id.
        if !record.arrays.is_empty() {
            ask(&[vec!["scancel".into()], record.slurm_ids(None)].concat(), "")?;
        }
        let _ = std::fs::remove_dir_all(&record.folder);
        return Err(error);
    }
    if let Some(first) = record.arrays.first() {
        record.id = first.number.to_string().parse()?;
    }
    record.write()?;
    record.link()?;
    forget_replaced_rows(&record);
    if let Err(error) = redirect(&record) {
        narrate::say(format_args!("a job that waits for the last submission stays held: {error:#}"));
    }
    match &record.sweep {
        Some(sweep) => {
            narrate::say(super::tasks_in_words(&record.name, sweep.tasks.len(), sweep.skipped.len()))
        }
        None => narrate::say(format_args!("{} is queued", record.name)),
    }
    Ok(record.id)
}
