//! Writes the script that an attempt runs: the user's own with saves and notes, or the rest of it after a checkpoint.

use std::collections::BTreeMap;
use std::path::Path;

use super::continuation::{parts, successors};
use super::notes::{self, Notes, Position};
use super::plan::{Entry, Plan, Role};
use super::script::Command;
use super::self_resuming::restart_files;
use super::syntax::{mentions, quoted, rename};
use super::{Refusal, coefficients, outputs, run, state, styles};

pub const SAVES: &str = "saves";
/// The order of the numbers after `offset` in `read_data`.
const OFFSETS: [&str; 5] = ["pair", "bond", "angle", "dihedral", "improper"];

pub struct Resume<'a> {
    pub position: Position,
    /// As LAMMPS is to read it.
    pub checkpoint: &'a str,
    pub notes: &'a Notes,
    /// The working directory.
    pub folder: &'a Path,
}

/// `workspace` is as LAMMPS is to find it.
pub fn from_start(plan: &Plan, workspace: &str) -> Vec<String> {
    let mut script = Script::new(plan, workspace);
    script.go_on_at(0);
    script.lines
}

pub fn resuming(plan: &Plan, workspace: &str, resume: &Resume) -> Result<Vec<String>, Refusal> {
    let mut script = Script::new(plan, workspace);
    let at = plan.runs[resume.position.run].at;
    for (writer, part) in parts(plan, resume.position.run) {
        // What is appended to the same file later must come after the part.
        let writers = [writer].into_iter().chain(successors(plan, writer).take_while(|later| later.appends));
        script.files.extend(writers.map(|writer| (writer.at, quoted(&format!("{workspace}/{part}")))));
    }
    script.renames_elapsed = state::elapsed_is_elaplong(plan);
    script.corrects_time = uses_time(plan);
    script.restore(at, resume)?;
    script.finish_run(resume)?;
    if script.corrects_time {
        script.add("variable relume_time equal time+$(v_relume_time-time)");
    }
    script.go_on_at(at + 1);
    Ok(script.lines)
}

/// Older releases count `time` from 0 again after a restart file is read.
fn uses_time(plan: &Plan) -> bool {
    plan.entries.iter().any(|entry| mentions(&entry.command.text.replace("ave/time", ""), "time"))
}

struct Script<'a> {
    plan: &'a Plan,
    workspace: &'a str,
    lines: Vec<String>,
    /// The files that commands write in place of their own, by the command's index.
    files: BTreeMap<usize, String>,
    renames_elapsed: bool,
    corrects_time: bool,
}

impl<'a> Script<'a> {
    fn new(plan: &'a Plan, workspace: &'a str) -> Self {
        Self {
            plan,
            workspace,
            lines: Vec::new(),
            files: BTreeMap::new(),
            renames_elapsed: false,
            corrects_time: false,
        }
    }

    fn add(&mut self, line: impl Into<String>) {
        self.lines.push(line.into());
    }

    fn note_file(&self, name: &str) -> String {
        quoted(&format!("{}/{}/{name}", self.workspace, notes::FOLDER))
    }

    fn note(&mut self, name: &str, text: &str) {
        let file = self.note_file(name);
        self.add(format!("print \"{text}\" file {file} screen no"));
    }

    /// A formula, with the keywords replaced that a resume makes wrong.
    fn corrected(&self, formula: &str) -> String {
        let formula =
            if self.renames_elapsed { rename(formula, "elapsed", "elaplong") } else { formula.into() };
        if self.corrects_time { rename(&formula, "time", "v_relume_time") } else { formula }
    }

    fn corrected_immediates(&self, text: &str) -> String {
        super::syntax::substitute(
            text,
            |it| if it.starts_with("$(") { self.corrected(it) } else { it.to_owned() },
        )
    }

    /// The words of the command at `at`, as this attempt needs them.
    fn words(&self, at: usize) -> Vec<String> {
        let command = &self.plan.entries[at].command;
        let mut words = command.words.clone();
        for (index, word) in words.iter_mut().enumerate() {
            match (command.name(), index) {
                ("variable", 3) if matches!(command.word(2), "equal" | "atom" | "vector") => {
                    *word = self.corrected(word)
                }
                ("thermo_style", 2..) => *word = self.corrected(word),
                ("print", 1) | ("fix", 5) => {
                    let text = command.word(index);
                    *word = word.replacen(text, &self.corrected_immediates(text), 1);
                }
                _ => {}
            }
        }
        if let Some(file) = self.files.get(&at) {
            words[outputs::file_word(command).unwrap_or(5)] = file.clone();
        }
        words
    }

    /// Has LAMMPS evaluate each capture once, so that a random number is drawn no more often than in the original.
    fn capture(&mut self, command: &Command) {
        for capture in &command.captures {
            self.add(format!(
                "variable {} string {}",
                capture.name,
                self.corrected_immediates(&capture.substitution)
            ));
            self.note(&capture.name, &format!("${{{}}}", capture.name));
        }
    }

    /// The user's commands from `start` to the end.
    fn go_on_at(&mut self, start: usize) {
        for (at, entry) in self.plan.entries.iter().enumerate().skip(start) {
            let (command, mut words) = (&entry.command, self.words(at));
            let is_as_written = words == command.words && (command.captures.is_empty() || !entry.is_noted());
            let line = if is_as_written {
                self.corrected_immediates(&command.text)
            } else {
                self.capture(command);
                // Its noted value, scaled by the lattice, may differ in the last bit.
                for word in
                    words.iter_mut().filter(|word| word.starts_with("${relume_") && word.contains("_edge"))
                {
                    *word = "EDGE".to_owned();
                }
                words.join(" ")
            };
            match self.plan.runs.iter().position(|run| run.at == at) {
                Some(run) => self.begin_run(run, line),
                None => self.add(line),
            }
            if command.name() == "clear" && self.corrects_time {
                self.add("variable relume_time equal time");
            }
        }
    }

    fn begin_run(&mut self, index: usize, line: String) {
        let (plan, run) = (self.plan, &self.plan.runs[index]);
        let options = run::options(&plan.entries[run.at].command);
        // `fix deform` starts each run from the present box, but saves the box from when it was given.
        for (at, fix) in plan.fixes(run.at) {
            let changes_box = |entry: &Entry| entry.role == Role::Run || entry.command.name() == "change_box";
            let is_stale = styles::style(fix) == "deform" && plan.entries[at..run.at].iter().any(changes_box);
            if is_stale && run.is_saved() && options.after("start").is_none() && !run.skips_setup {
                self.add(self.words(at).join(" "));
            }
        }
        self.note(&notes::began(index), &self.corrected_immediates("$(step) $(time)"));
        let count = options.word(if run.is_minimization { 3 } else { 1 });
        let last =
            if options.after("upto").is_some() { count.to_owned() } else { format!("$(step)+{count}") };
        let mut commands = vec![line];
        if uses_time(plan) && self.follows_restart_file(index) {
            // Only the run's setup settles the time. A `fix print` prints then, if its period divides the step.
            let file = self.note_file(&notes::set_up(index));
            let period = "$(step*(step<2e9)+2e9*((step==0)||(step>=2e9)):%.0f)";
            let fix = format!("fix relume_time all print {period} \"$(step) $(time)\" file {file} screen no");
            commands = [vec![fix], commands, vec!["unfix relume_time".to_owned()]].concat();
        }
        self.save_during(index, ["$(step)", &last], index % 2 == 1, commands);
    }

    fn follows_restart_file(&self, run: usize) -> bool {
        let earlier = self.plan.entries[..self.plan.runs[run].at].iter().rev();
        earlier
            .take_while(|entry| entry.role != Role::Run)
            .any(|entry| entry.command.name() == "read_restart")
    }

    /// Adds `commands`, which make up a run, with relume's saves and the note of its end.
    fn save_during(
        &mut self,
        index: usize,
        [first, last]: [&str; 2],
        is_swapped: bool,
        commands: Vec<String>,
    ) {
        let run = &self.plan.runs[index];
        let mut files =
            notes::save_names(run).map(|name| quoted(&format!("{}/{SAVES}/{name}", self.workspace)));
        if is_swapped {
            files.reverse();
        }
        // A kill would lose what the log holds back, and progress would not be seen.
        self.add("thermo_modify flush yes");
        let (start, stop) = match &run.schedule {
            Some(schedule) => (schedule.start(first, last, &files), schedule.stop()),
            // Only a run's setup makes saves build the neighbour lists, which puts every atom back into the box.
            None if run.restart_files.is_empty() && self.sets_up_later_run(index) => {
                (vec![format!("restart {} {}", i32::MAX, files.join(" "))], vec!["restart 0".to_owned()])
            }
            None => Default::default(),
        };
        self.lines.extend([start, commands, stop].concat());
        self.note(&notes::ended(index), "$(step)");
    }

    fn sets_up_later_run(&self, index: usize) -> bool {
        !self.plan.runs[index].is_minimization
            && self.plan.runs.get(index + 1).is_some_and(|run| run.skips_setup)
    }

    /// Reads the checkpoint, and gives again what was in effect at the command at `at`.
    fn restore(&mut self, at: usize, resume: &Resume) -> Result<(), Refusal> {
        let entries = &self.plan.entries[..=at];
        for command in entries.iter().filter(|entry| entry.is_noted()).map(|entry| &entry.command) {
            for capture in &command.captures {
                let problem =
                    || format!("no attempt of this job has noted the value of {}", capture.substitution);
                let value = resume.notes.text(&capture.name);
                let value = value.ok_or_else(|| command.refuse(problem(), "Start over with --fresh"))?;
                self.add(format!("variable {} string {}", capture.name, quoted(value)));
            }
        }
        let of_role = |roles: &[Role]| -> Vec<usize> {
            (0..at)
                .filter(|&it| roles.contains(&entries[it].role) && entries[it].is_in_effect_at(at))
                .collect()
        };
        let box_at = of_role(&[Role::MakesBox]).pop().unwrap_or_default();
        let is_early = |&index: &usize| index < box_at && entries[index].role == Role::Setting;
        let (early, late): (Vec<_>, Vec<_>) =
            of_role(&[Role::Setting, Role::SettingAfterBox]).into_iter().partition(is_early);
        for index in early {
            self.add(self.words(index).join(" "));
        }
        // rRESPA moves the atoms again after it has put them back into the box.
        let is_respa = self
            .plan
            .in_effect("run_style", at)
            .last()
            .is_some_and(|(_, it)| it.word(1).starts_with("respa"));
        self.add(format!(
            "read_restart {}{}",
            quoted(resume.checkpoint),
            if is_respa { " remap" } else { "" }
        ));
        if self.corrects_time {
            let (first, time) = resume.notes.start_time(resume.position.run).unwrap_or_default();
            self.add(format!("variable relume_time equal {time}+(step-{first})*dt"));
        }
        for (index, entry) in entries[..at].iter().enumerate() {
            if entry.command.name() == "read_data" && entry.is_in_effect_at(at) {
                self.restore_coefficients(index, at, resume)?;
            } else if late.binary_search(&index).is_ok() {
                let mut words = self.words(index);
                // Of two alternating files, the next save must not replace the checkpoint.
                let files =
                    if entry.command.name() == "restart" { restart_files(&words) } else { Vec::new() };
                if files.len() == 2
                    && Path::new(&files[0]).file_name() == Path::new(resume.checkpoint).file_name()
                {
                    words.swap(2, 3);
                }
                self.add(words.join(" "));
            }
        }
        for index in of_role(&[Role::Thermo]) {
            self.add(self.words(index).join(" "));
        }
        Ok(())
    }

    fn restore_coefficients(&mut self, index: usize, at: usize, resume: &Resume) -> Result<(), Refusal> {
        let (entries, command) = (&self.plan.entries, &self.plan.entries[index].command);
        if command.after("nocoeff").is_some() {
            return Ok(());
        }
        let offset = |force: &str| {
            let index = command.after("offset")? + OFFSETS.iter().position(|known| *known == force)?;
            resume.notes.resolved(command.word(index)).parse().ok()
        };
        let file = resume.notes.resolved(command.word(1));
        let found = coefficients::read(&resume.folder.join(&file), |force| offset(force).unwrap_or(0));
        let found =
            found.map_err(|cause| command.refuse(format!("cannot read {file:?}: {cause}"), "Put it back"))?;
        let is_in_effect =
            |force: &str| entries[..index].iter().any(|it| it.subject == force && it.is_in_effect_at(at));
        self.lines.extend(found.into_iter().filter(|(force, _)| is_in_effect(force)).map(|(_, line)| line));
        Ok(())
    }

    /// The rest of the run in which the checkpoint was written.
    fn finish_run(&mut self, resume: &Resume) -> Result<(), Refusal> {
        let (plan, Position { run: index, step }) = (self.plan, resume.position);
        let (run, command) = (&plan.runs[index], &plan.entries[plan.runs[index].at].command);
        let unknown =
            || command.refuse("no attempt of this job has noted this run's steps", "Start over with --fresh");
        let (first, goal) =
            resume.notes.first(plan, index).zip(resume.notes.goal(plan, index)).ok_or_else(unknown)?;

        let after_run = self.skip_saved_frames(run.at, step, goal, resume.notes);

        // One that had converged here, or was halted, takes no further step.
        let has_ended = resume.notes.number(&notes::ended(index), 0) == Some(step);
        let options = run::options(command);
        let mut commands = Vec::new();
        if run.is_minimization {
            let left = if has_ended { 0 } else { goal.saturating_sub(step) };
            commands.push(format!(
                "minimize {} {} {left} {}",
                command.word(1),
                command.word(2),
                command.word(4)
            ));
        } else {
            // Ramps go from `start` to `stop`. In pieces they go over each piece, unless the script says otherwise.
            let ends =
                [("start", first), ("stop", goal)].map(|(keyword, own)| match options.option(keyword) {
                    Some(given) => format!(" {keyword} {given}"),
                    None if run.every.is_some() => String::new(),
                    None => format!(" {keyword} {own}"),
                });
            let kept = ["pre", "post"]
                .map(|it| options.option(it).map(|value| format!(" {it} {value}")).unwrap_or_default());
            let pieces: String =
                command.words[options.words.len()..].iter().map(|word| format!(" {word}")).collect();
            if let Some((_, between)) = run.every.as_ref()
                && step < goal
            {
                // They come after the save at the end of a piece.
                commands.push(format!("run 0{} post no", ends.concat()));
                commands.extend(between.iter().cloned());
            }
            commands.push(format!("run {goal} upto{}{}{pieces}", ends.concat(), kept.concat()));
        }
        let is_swapped = resume.checkpoint.ends_with(&notes::save_names(run)[0]);
        self.save_during(index, [&first.to_string(), &goal.to_string()], is_swapped, commands);
        self.lines.extend(after_run);
        Ok(())
    }

    /// Keeps the dumps of the run at `at` from writing the frame of the save again. Returns the commands that undo this.
    fn skip_saved_frames(&mut self, at: usize, step: u64, goal: u64, notes: &Notes) -> Vec<String> {
        let (plan, mut undoing) = (self.plan, Vec::new());
        for (index, dump) in plan.in_effect("dump", at) {
            let id = dump.word(1);
            let option = |keyword| {
                let own = plan.in_effect("dump_modify", at).filter(|(_, it)| it.word(1) == id);
                own.filter_map(|(_, it)| it.option(keyword)).last()
            };
            let number = |word: &str| notes.resolved(word).parse::<u64>().ok();
            let delay = option("delay").and_then(number).unwrap_or(0);
            let append = if dump.word(5).contains('*') { "" } else { " append yes" };
            self.add(format!("dump_modify {id} delay {} first no{append}", delay.max(step + 1)));
            undoing.push(format!("dump_modify {id} delay {delay}"));

            // A frame that is due but delayed does not tell computes such as `pe/atom` of the next frame, which then
            // fails. With a variable for a period, no frame is due when the run is set up.
            let period = if option("every/time").is_none() {
                number(option("every").unwrap_or(dump.word(4)))
            } else {
                None
            };
            if let Some(period) = period
                && period > 0
                && step.is_multiple_of(period)
                && step < goal
            {
                self.add(format!("variable relume_frame_{index} equal (floor(step/{period})+1)*{period}"));
                self.add(format!("dump_modify {id} every v_relume_frame_{index}"));
                undoing.push(format!("dump_modify {id} every {period}"));
            }
        }
        undoing
    }
}
