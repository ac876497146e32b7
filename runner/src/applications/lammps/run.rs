//! A script's `run` and `minimize` commands: their steps, and how each is saved.

use super::plan::{Plan, Role, is_self_contained};
use super::schedule::{Demands, Schedule};
use super::script::Command;
use super::self_resuming::restart_files;
use super::syntax::{is_named_by, unquoted};
use super::{Refusal, styles};

/// Beginning a run of no more steps than this again costs little.
const FEW_STEPS: u64 = 100;

#[derive(Debug, Default)]
pub struct Run {
    /// The index of its command.
    pub at: usize,
    pub is_minimization: bool,
    /// The step before its first, and its last, if they are known before the job starts.
    pub first: Option<u64>,
    pub last: Option<u64>,
    /// Its number of steps, or the most that it may take.
    pub length: Option<u64>,
    /// Runs have the same stage if steps only rise from one to the other.
    pub stage: usize,
    /// The period of `every`, and the commands between the pieces.
    pub every: Option<(u64, Vec<String>)>,
    /// It has `pre no`.
    pub skips_setup: bool,
    /// The names of the script's own restart files that are checkpoints of this run.
    pub restart_files: Vec<String>,
    /// Of relume's saves, if the script makes none.
    pub schedule: Option<Schedule>,
}

impl Run {
    pub fn takes_steps(&self) -> bool {
        self.length != Some(0)
    }

    pub fn is_saved(&self) -> bool {
        self.takes_steps() && (self.schedule.is_some() || !self.restart_files.is_empty())
    }
}

/// The words of a `run` up to its `every`, after which come other commands.
pub fn options(run: &Command) -> Command {
    let words = run.words.iter().take_while(|word| *word != "every").cloned().collect();
    Command { words, ..run.clone() }
}

pub fn runs(plan: &Plan) -> Result<Vec<Run>, Refusal> {
    let mut runs: Vec<Run> = Vec::new();
    let (mut step, mut stage) = (Some(0), 1);
    for (at, entry) in plan.entries.iter().enumerate() {
        let command = &entry.command;
        match command.name() {
            "reset_timestep" | "clear" | "read_restart" | "read_dump" => {
                step = if command.name() == "clear" { Some(0) } else { command.word(1).parse().ok() };
                stage = runs.last().map_or(1, |run| run.stage + 1);
            }
            _ if entry.role == Role::Run => {
                let run = Run { stage, ..read(plan, at, step)? };
                step = run.last;
                runs.push(run);
            }
            _ => {}
        }
    }
    add_schedules(plan, &mut runs)?;
    check_written_restarts(plan, &mut runs)?;
    check_minimizations(plan, &runs)?;
    Ok(runs)
}

/// No restart file holds a minimizer's search direction, so relume adds no saves to a minimization.
fn check_minimizations(plan: &Plan, runs: &[Run]) -> Result<(), Refusal> {
    match runs.iter().find(|run| run.is_minimization && run.takes_steps()) {
        Some(run) if !runs.iter().any(Run::is_saved) => Err(plan.entries[run.at].command.refuse(
            "a minimization that resumes takes another path, and may end in another minimum",
            "If that will do, put `restart 1000 a.rst b.rst` before it",
        )),
        _ => Ok(()),
    }
}

fn read(plan: &Plan, at: usize, first: Option<u64>) -> Result<Run, Refusal> {
    let command = &plan.entries[at].command;
    let mut run = Run { at, first, is_minimization: command.name() == "minimize", ..Run::default() };
    for (_, restart) in plan.in_effect("restart", at) {
        if restart.words.iter().skip(2).any(|word| word.contains("${")) {
            return Err(
                restart.refuse("the name of these files depends on the simulation", "Give a fixed name")
            );
        }
        run.restart_files.extend(restart_files(&restart.words));
    }
    run.skips_setup = options(command).option("pre") == Some("no");
    let count: Option<u64> = command.word(if run.is_minimization { 3 } else { 1 }).parse().ok();
    if run.is_minimization {
        return Ok(Run { length: count, ..run });
    } else if options(command).after("upto").is_some() {
        run.last = count;
        run.length = count.zip(first).map(|(last, first)| last.saturating_sub(first));
    } else {
        run.last = count.zip(first).map(|(length, first)| first.saturating_add(length));
        run.length = count;
    }
    if let [_, period, commands @ ..] = &command.words[options(command).words.len()..] {
        let commands: Vec<String> =
            commands.iter().map(|word| unquoted(word).to_owned()).filter(|text| text != "NULL").collect();
        if let Some(text) = commands.iter().find(|text| !is_self_contained(text)) {
            let problem =
                format!("relume cannot restore what `{text}` has done between the pieces of this run");
            return Err(command.refuse(problem, "Use a fix, or write the pieces out as runs"));
        }
        run.every = Some((period_of(command, period)?, commands));
    }
    Ok(run)
}

fn period_of(command: &Command, word: &str) -> Result<u64, Refusal> {
    let period = word.parse().ok().filter(|&period| period > 0);
    period
        .ok_or_else(|| command.refuse("relume must know this period before the job starts", "Give a number"))
}

/// How often LAMMPS builds its neighbour lists, if it does so whether or not the atoms have moved.
fn neighbour_period(plan: &Plan, at: usize) -> Option<u64> {
    let option = |keyword| plan.in_effect("neigh_modify", at).filter_map(|(_, it)| it.option(keyword)).last();
    let every: u64 = option("every").unwrap_or("1").parse().ok().filter(|&every| every > 0)?;
    // Older releases wait 10 steps by default and newer ones none, for which this is a multiple of the period.
    let delay: u64 = option("delay").unwrap_or("10").parse().ok()?;
    (option("check") == Some("no")).then(|| delay.max(1).next_multiple_of(every))
}

fn add_schedules(plan: &Plan, runs: &mut [Run]) -> Result<(), Refusal> {
    let is_wanted = |run: &Run| run.takes_steps() && !run.is_minimization;
    let longest = runs.iter().filter(|run| is_wanted(run)).map(|run| run.length.unwrap_or(u64::MAX)).max();
    let mut steps_before = 0u64;
    for run in runs.iter_mut().filter(|run| is_wanted(run)) {
        let command = &plan.entries[run.at].command;
        let mut periods = Vec::new();
        for (_, fix) in plan.fixes(run.at) {
            if let Some(period) = styles::averaging_period(fix) {
                periods.push((fix, period_of(fix, period)?));
            }
        }
        if run.restart_files.is_empty() {
            let demands = Demands {
                averages: periods.iter().map(|(_, period)| *period).collect(),
                neighbours: neighbour_period(plan, run.at),
                must_save: run.length == longest,
                steps_before,
            };
            run.schedule = Schedule::new(run, &demands);
            let is_long = run.length.is_none_or(|length| length > FEW_STEPS);
            if run.schedule.is_none() && is_long && (!periods.is_empty() || run.every.is_some()) {
                let fix = periods.iter().max_by_key(|(_, period)| *period).map_or(command, |(fix, _)| *fix);
                let problem = format!(
                    "the run at {} has no step between two periods of this to save at",
                    command.place
                );
                return Err(fix.refuse(problem, "Use a period of at most half of the run"));
            }
        } else {
            let origin = run.every.as_ref().map(|_| run.first.unwrap_or(1));
            periods.extend(run.every.as_ref().map(|(period, _)| (command, *period)));
            check_restart_periods(plan, run.at, &periods, origin)?;
        }
        steps_before = steps_before.saturating_add(run.length.unwrap_or_default());
    }
    Ok(())
}

/// The script's own saves must fall between two averages, and between two pieces of a run that begin at `origin`.
fn check_restart_periods(
    plan: &Plan,
    at: usize,
    periods: &[(&Command, u64)],
    origin: Option<u64>,
) -> Result<(), Refusal> {
    for (_, restart) in plan.in_effect("restart", at) {
        for (command, period) in periods {
            let is_aligned =
                command.name() != "run" || origin.is_some_and(|step| step.is_multiple_of(*period));
            if !is_aligned || !restart.word(1).parse().is_ok_and(|every: u64| every.is_multiple_of(*period)) {
                let problem =
                    format!("it saves within a period of {}, which no restart file holds", command.place);
                return Err(restart
                    .refuse(problem, &format!("Save at multiples of {period} steps, or remove this line")));
            }
        }
    }
    Ok(())
}

/// A `write_restart` under the name of a checkpoint must hold just what a save at the end of the run before it would.
fn check_written_restarts(plan: &Plan, runs: &mut [Run]) -> Result<(), Refusal> {
    let patterns: Vec<String> = runs.iter().flat_map(|run| run.restart_files.clone()).collect();
    for (at, entry) in plan.entries.iter().enumerate().filter(|(_, it)| it.command.name() == "write_restart")
    {
        let name = entry.command.word(1);
        if !patterns.iter().any(|pattern| is_named_by(name, pattern)) {
            continue;
        }
        match runs.iter_mut().rfind(|run| run.at < at && run.takes_steps()) {
            Some(run) if !plan.entries[run.at..at].iter().any(|entry| entry.changes_simulation()) => {
                run.restart_files.push(name.to_owned());
            }
            _ => {
                let problem = "this file would be taken for one that `restart` has written during a run";
                return Err(entry.command.refuse(problem, "Give it another name"));
            }
        }
    }
    Ok(())
}
