//! Refuses a script that relies on state which neither a restart file nor a repeated command brings back.

use super::outputs::Layout;
use super::plan::Plan;
use super::run::{self, Run};
use super::script::Command;
use super::syntax::mentions;
use super::{Refusal, styles};

pub fn check(plan: &Plan) -> Result<(), Refusal> {
    let has_adapt = plan.entries.iter().any(|entry| styles::style(&entry.command) == "adapt");
    for run in plan.runs.iter().filter(|run| run.is_saved()) {
        for (at, fix) in plan.fixes(run.at) {
            styles::check_options(fix)?;
            check_reported_values(plan, run, at, fix)?;
        }
        for (_, compute) in plan.in_effect("compute", run.at) {
            styles::check_options(compute)?;
        }
        let once =
            plan.in_effect("neigh_modify", run.at).filter(|(_, it)| it.option("once").is_some()).last();
        if let Some((_, command)) = once.filter(|(_, it)| it.option("once") == Some("yes")) {
            return Err(
                command.refuse("a save would build the neighbour lists again", "Leave out `once yes`")
            );
        }
        if has_adapt {
            check_adapted_coefficients(plan, run)?;
        }
    }
    check_printed_files(plan)?;
    check_elapsed(plan)
}

fn mentioned_by(command: &Command, name: &str) -> bool {
    command.words.iter().skip(1).any(|word| mentions(word, name)) || mentions_in_captures(command, name)
}

fn mentions_in_captures(command: &Command, name: &str) -> bool {
    command.captures.iter().any(|capture| mentions(&capture.substitution, name))
}

fn check_reported_values(plan: &Plan, run: &Run, at: usize, fix: &Command) -> Result<(), Refusal> {
    let reference = format!("f_{}", fix.word(1));
    let entries = &plan.entries[..plan.entries[at].until.unwrap_or(plan.entries.len())];
    let mut commands =
        entries.iter().filter(|entry| entry.is_in_effect_at(run.at)).map(|entry| &entry.command);
    if styles::reports_total(fix) {
        let is_coupled = |it: &Command| mentioned_by(it, "ecouple") || mentioned_by(it, "econserve");
        let is_tallied = fix.option("tally") == Some("yes");
        if let Some(user) = commands.find(|it| mentioned_by(it, &reference) || (is_tallied && is_coupled(it)))
        {
            let problem =
                format!("it uses what the fix at {} has summed up, which no restart file holds", fix.place);
            return Err(user.refuse(problem, &format!("Leave out {reference}")));
        }
    } else if styles::averaging_period(fix).is_some() && !run.restart_files.is_empty() {
        // The script's own `restart` may save at the run's last step, after which no average is completed again.
        let is_user = |it: &&Command| {
            (matches!(it.name(), "variable" | "print") && mentioned_by(it, &reference))
                || mentions_in_captures(it, &reference)
        };
        if let Some(user) = commands.find(is_user) {
            let problem =
                format!("it uses the average of the fix at {}, which no restart file holds", fix.place);
            return Err(
                user.refuse(problem, "Remove the `restart` command, so that relume chooses when to save")
            );
        }
    }
    Ok(())
}

/// The lines of a `fix print` have no step, so they are counted. It prints once more in each setup of a run.
fn check_printed_files(plan: &Plan) -> Result<(), Refusal> {
    for writer in plan.writers.iter().filter(|writer| matches!(writer.layout, Layout::Printed { .. })) {
        let fix = &plan.entries[writer.at];
        let mut runs = plan.runs.iter().filter(|run| run.at > writer.at && fix.is_in_effect_at(run.at));
        if let Some(run) = runs.find(|run| run.every.is_some() || run.skips_setup) {
            let problem = format!(
                "relume cannot count the lines that the fix at {} writes in this run",
                fix.command.place
            );
            return Err(plan.entries[run.at].command.refuse(problem, "Leave out `every` and `pre no`"));
        }
    }
    Ok(())
}

/// Without `reset yes`, `fix adapt` leaves its coefficients behind, where giving `pair_coeff` again would undo them.
fn check_adapted_coefficients(plan: &Plan, run: &Run) -> Result<(), Refusal> {
    for earlier in plan.runs.iter().take_while(|earlier| earlier.at <= run.at) {
        for (at, fix) in plan.fixes(earlier.at).into_iter().filter(|(_, fix)| styles::style(fix) == "adapt") {
            let is_scaled = fix.option("scale") == Some("yes");
            let is_set_anew = !is_scaled && plan.fixes(run.at).iter().any(|(live, _)| *live == at);
            let is_left_behind = |force: &&str| {
                let mut entries = plan.entries[..earlier.at].iter();
                fix.after(force).is_some()
                    && entries.any(|it| it.subject == *force && it.is_in_effect_at(run.at))
            };
            let has_lasted = earlier.at < run.at && fix.option("reset") != Some("yes") && !is_set_anew;
            if (has_lasted && ["pair", "bond", "angle"].iter().any(is_left_behind))
                || (is_scaled && fix.after("atom").is_some())
            {
                let problem = "relume cannot restore the values that this fix has changed";
                return Err(fix.refuse(problem, "Add `reset yes`, and set values without `scale yes`"));
            }
        }
    }
    Ok(())
}

/// `elapsed` begins again after a resume. `elaplong` takes its place, if the two are the same in every run.
pub fn elapsed_is_elaplong(plan: &Plan) -> bool {
    plan.runs
        .iter()
        .all(|it| it.every.is_none() && run::options(&plan.entries[it.at].command).after("start").is_none())
}

fn check_elapsed(plan: &Plan) -> Result<(), Refusal> {
    let mut variables = plan.entries.iter().map(|entry| &entry.command).filter(|it| it.name() == "variable");
    match variables.find(|it| mentions(it.word(3), "elapsed")) {
        Some(user) if !elapsed_is_elaplong(plan) => {
            Err(user.refuse("`elapsed` begins again when a run resumes", "Use `step`"))
        }
        _ => Ok(()),
    }
}
