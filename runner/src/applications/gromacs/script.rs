//! A shell script that runs `mdrun` among other commands, one after another.
//!
//! Each attempt runs a derived script, in which every command notes in the workspace that it has succeeded. A later
//! attempt passes over those commands, but for the ones that set the shell's own state, such as `cd`.

use std::collections::{BTreeMap, BTreeSet};
use std::io::Read;
use std::ops::Range;
use std::path::{Component, Path, PathBuf};

use relume_protocol::job_file::{Defaults, Job};

use super::mdrun::Mdrun;
use super::shell::{self, Pipeline};
use super::simulation::Simulation;
use crate::applications::adapter::{Adapter, Invocation, Launch, Refusal};
use crate::applications::command_line::{assignment, find_program, program_name, quote_for_shell};
use crate::applications::record;

/// The derived script is one argument of a command, and must stay below the 128 KiB that Linux allows for one.
const MOST_BYTES: u64 = 32 << 10;
const SHELLS: [&str; 3] = ["sh", "bash", "dash"];
/// They make what runs next depend on more than the order of the lines.
const CONTROL: &[&str] = &[
    "if", "for", "while", "until", "case", "select", "function", "{", "!", "[", "[[", "test", "eval",
    "alias", "trap", "read", "shift", "pushd", "popd", "let", "declare", "typeset", "readonly", "getopts",
    "builtin",
];
/// They change the shell's own state, and no file.
const SETTINGS: [&str; 10] =
    ["set", "shopt", "module", "ml", "spack", "conda", "ulimit", "umask", "exit", "exec"];
/// Parts of the names of files that are known to set up an environment, and do no more.
const SETUP_FILES: [&str; 5] = ["GMXRC", "profile", "bashrc", "activate", "setup-env"];
/// The value of such a flag says nothing of files or steps, so it need not be known.
const SIZING_FLAGS: [&str; 9] =
    ["-n", "-np", "-c", "-nt", "-ntmpi", "-ntomp", "-npme", "-gpu_id", "-pinoffset"];

/// A command that runs shell code.
pub struct Source {
    /// The shell and its flags.
    shell: Vec<String>,
    text: String,
    /// From `$0` on.
    arguments: Vec<String>,
}

fn read_script(path: &Path) -> Option<String> {
    let mut text = String::new();
    let file = path.is_file().then(|| std::fs::File::open(path))?.ok()?;
    file.take(MOST_BYTES + 1).read_to_string(&mut text).ok().map(|_| text)
}

impl Source {
    pub fn find(invocation: &Invocation) -> Option<Self> {
        let command = &invocation.written.command;
        let is_shell = |word: &String| SHELLS.contains(&program_name(word));
        if !is_shell(command.first()?) {
            let text = read_script(&find_program(
                &command[0],
                invocation.folder,
                invocation.environment.get("PATH"),
            )?)?;
            let shell: Vec<String> =
                text.strip_prefix("#!")?.lines().next()?.split_whitespace().map(String::from).collect();
            return shell.iter().take(2).any(is_shell).then(|| Self {
                shell,
                text,
                arguments: command.clone(),
            });
        }
        let takes_value = |flag: &str| flag.starts_with('-') && flag.ends_with('o');
        let at =
            (1..command.len()).find(|&at| !command[at].starts_with('-') && !takes_value(&command[at - 1]))?;
        let is_short = |word: &str| word.starts_with('-') && !word.starts_with("--");
        if command[1..at].iter().any(|flag| is_short(flag) && flag.contains('c')) {
            let without_c = |word: &String| if is_short(word) { word.replace('c', "") } else { word.clone() };
            let shell = command[..at].iter().map(without_c).filter(|word| word != "-").collect();
            let arguments = if at + 1 < command.len() { &command[at + 1..] } else { &command[..1] };
            return Some(Self { shell, text: command[at].clone(), arguments: arguments.to_vec() });
        }
        let text = read_script(&invocation.folder.join(&command[at]))?;
        Some(Self { shell: command[..at].to_vec(), text, arguments: command[at..].to_vec() })
    }

    pub fn mentions_mdrun(&self) -> bool {
        self.text.lines().any(|line| !line.trim_start().starts_with('#') && line.contains("mdrun"))
    }

    /// Whether it may have been written to get its checkpoint from relume.
    pub fn takes_checkpoint(&self) -> bool {
        let added = self.arguments.len();
        let reads = ["$@", "${@", "$*", "RELUME_"].map(String::from);
        let reads_added =
            [added, added + 1].into_iter().flat_map(|at| [format!("${at}"), format!("${{{at}")]);
        reads.into_iter().chain(reads_added).any(|mark| self.text.contains(&mark))
    }

    fn refusal(&self, at: usize, problem: &str) -> Refusal {
        Refusal(format!(
            "line {} of the script has {problem}, so relume cannot tell which commands to pass over when it resumes\n  \
             Run the script without relume, and put `relume run --format auto --` before each `gmx mdrun` in it",
            self.text[..at].matches('\n').count() + 1
        ))
    }
}

/// A pipeline that does some of the job's work.
struct Step {
    span: Range<usize>,
    run: Option<Run>,
}

struct Run {
    simulation: Simulation,
    /// Its words and its redirections, as the shell is to read them.
    spelled: Vec<String>,
    redirections: String,
}

/// What the shell would know on reaching a line.
struct ShellState {
    variables: BTreeMap<String, String>,
    /// From the job's folder, or absolute.
    folder: PathBuf,
}

impl ShellState {
    fn one_field(&self, word: &str) -> Option<String> {
        shell::expand(word, &self.variables, false).map(|fields| fields.concat())
    }

    fn assign(&mut self, word: &str) {
        let Some((name, value)) = assignment(word) else { return };
        match self.one_field(value) {
            Some(value) => self.variables.insert(name.to_owned(), value),
            None => self.variables.remove(name),
        };
    }

    fn change_folder(&mut self, words: &[&str], job_folder: &Path) -> Option<()> {
        let [target] = words else { return None };
        let target =
            self.one_field(target).filter(|it| !it.starts_with('-') && !it.contains(['*', '?', '[']))?;
        let mut folder = job_folder.join(&self.folder);
        for part in Path::new(&target).components() {
            match part {
                Component::ParentDir => drop(folder.pop()),
                Component::CurDir => {}
                _ => folder.push(part),
            }
        }
        self.variables.insert("PWD".into(), folder.to_str()?.to_owned());
        self.folder = folder.strip_prefix(job_folder).unwrap_or(&folder).to_owned();
        Some(())
    }

    /// Follows a pipeline that only changes the shell's state, and says whether this is one.
    fn follow(&mut self, pipeline: &Pipeline, job_folder: &Path) -> Result<bool, &'static str> {
        let words = pipeline.words.as_slice();
        match words {
            [name, ..] if CONTROL.contains(name) => return Err("a loop, a condition or the like"),
            _ if pipeline.follows_failure && words.first() != Some(&"exit") => {
                return Err("`||` before more than `exit`");
            }
            [] => return Ok(false),
            _ if pipeline.has_pipe => return Ok(false),
            ["exec", _, ..] => return Ok(false),
            ["set", rest @ ..] if rest.contains(&"--") => return Err("`set --`"),
            ["cd", rest @ ..] => self.change_folder(rest, job_folder).ok_or("a `cd` to an unknown folder")?,
            ["source" | ".", file, ..] if SETUP_FILES.iter().any(|part| file.contains(part)) => {}
            ["source" | ".", ..] => return Err("another script that it reads in"),
            ["unset", names @ ..] => self.variables.retain(|name, _| !names.contains(&name.as_str())),
            [name, ..] if SETTINGS.contains(name) => {}
            ["export", ..] => words.iter().for_each(|word| self.assign(word)),
            _ if words.iter().all(|word| assignment(word).is_some()) => {
                words.iter().for_each(|word| self.assign(word));
            }
            _ => return Ok(false),
        }
        Ok(true)
    }

    /// The pipeline's words as a program gets them and as the shell is to read them, and whether all that matter
    /// are known.
    fn arguments(&self, pipeline: &Pipeline) -> (Vec<String>, Vec<String>, bool) {
        let (mut values, mut spelled, mut is_known) = (Vec::<String>::new(), Vec::new(), true);
        for &word in &pipeline.words {
            let fields = shell::expand(word, &self.variables, assignment(word).is_none());
            let follows_sizing_flag = values.last().is_some_and(|flag| SIZING_FLAGS.contains(&flag.as_str()));
            is_known &= fields.is_some() || follows_sizing_flag || assignment(word).is_some();
            let fields = fields.unwrap_or_else(|| vec![word.to_owned()]);
            match fields.as_slice() {
                [_] => spelled.push(word.to_owned()),
                several => spelled.extend(several.iter().map(|field| quote_for_shell(field))),
            }
            values.extend(fields);
        }
        (values, spelled, is_known)
    }
}

pub struct Script {
    source: Source,
    steps: Vec<Step>,
}

impl Script {
    pub fn new(source: Source, invocation: &Invocation) -> Result<Self, Refusal> {
        if source.text.len() as u64 > MOST_BYTES {
            return Err(source.refusal(0, "more than 32 KiB after it"));
        } else if let Some(at) = source.text.find("BASH_SOURCE") {
            return Err(source.refusal(at, "BASH_SOURCE"));
        }
        let mut state = ShellState { variables: invocation.environment.clone(), folder: PathBuf::new() };
        state
            .variables
            .extend(source.arguments.iter().enumerate().map(|(at, word)| (at.to_string(), word.clone())));
        state.variables.insert("PWD".into(), invocation.folder.to_string_lossy().into_owned());
        let mut steps: Vec<Step> = Vec::new();
        let mut stems = BTreeSet::new();
        for pipeline in shell::pipelines(&source.text).map_err(|(at, problem)| source.refusal(at, problem))? {
            let refusal = |problem| source.refusal(pipeline.span.start, problem);
            if state.follow(&pipeline, invocation.folder).map_err(refusal)? {
                continue;
            } else if steps
                .last()
                .and_then(|step| step.run.as_ref())
                .is_some_and(|run| run.simulation.mdrun.has("maxh"))
            {
                return Err(refusal(
                    "a command that would run although -maxh had stopped the mdrun before it",
                ));
            }
            let (values, spelled, is_known) = state.arguments(&pipeline);
            let is_message =
                matches!(pipeline.words.first(), Some(&("echo" | "printf"))) && !pipeline.has_pipe;
            let mdrun = if is_message { None } else { Mdrun::find(&values) };
            let run = match mdrun {
                None if !is_known
                    && values.iter().any(|word| ["mdrun", "-deffnm"].contains(&word.as_str())) =>
                {
                    return Err(refusal("an mdrun whose program only the shell can work out"));
                }
                None => None,
                Some(_) if pipeline.has_pipe => {
                    return Err(refusal("an mdrun whose failure a pipe would hide"));
                }
                Some(_) if !is_known => {
                    return Err(refusal("an mdrun with an argument that only the shell can work out"));
                }
                Some(mdrun) => {
                    let folders = (invocation.folder, state.folder.as_path());
                    let simulation = Simulation::new(mdrun, folders, invocation.environment, steps.len())?;
                    if !simulation.stems().into_iter().all(|stem| stems.insert(stem)) {
                        return Err(refusal(
                            "an mdrun that overwrites the checkpoints of an earlier one (see -deffnm)",
                        ));
                    }
                    Some(Run { simulation, spelled, redirections: pipeline.redirections.join(" ") })
                }
            };
            steps.push(Step { span: pipeline.span, run });
        }
        if stems.is_empty() {
            return Err(
                source.refusal(source.text.find("mdrun").unwrap_or(0), "no mdrun that it runs directly")
            );
        }
        Ok(Self { source, steps })
    }

    /// With the number of each one's step.
    fn simulations(&self) -> impl Iterator<Item = (usize, &Simulation)> {
        self.steps
            .iter()
            .enumerate()
            .filter_map(|(number, step)| Some((number, &step.run.as_ref()?.simulation)))
    }

    /// Each step before `next` gives the status that it had. `resumed` is the command of the step `next`.
    fn derive(
        &self,
        journal: &Path,
        succeeded: &BTreeSet<usize>,
        next: usize,
        resumed: Option<&str>,
    ) -> String {
        // A command that was killed ends the attempt, as does an mdrun that fails, or the rest would run without it.
        let mut derived = format!(
            "relume_note() {{ case $2 in 0) echo \"$1\" >> {};; 137|143) exit \"$2\";; esac; return \"$2\"; }}; ",
            quote_for_shell(&journal.to_string_lossy())
        );
        let mut copied = 0;
        for (number, step) in self.steps.iter().enumerate() {
            let own = &self.source.text[step.span.clone()];
            let command = if number == next { resumed.unwrap_or(own) } else { own };
            derived += &self.source.text[copied..step.span.start];
            derived += &match step.run {
                // The command stays in the text, since a here-document may follow.
                _ if number < next && succeeded.contains(&number) => format!("{{ true || {own}; }}"),
                _ if number < next => format!("{{ false && {own}; }}"),
                Some(_) => format!("{{ {command} || exit; relume_note {number} 0; }}"),
                None => format!("{{ {own}; relume_note {number} $?; }}"),
            };
            copied = step.span.end;
        }
        derived + &self.source.text[copied..]
    }

    /// The steps that succeeded count only while the script begins with the same text.
    fn journal(&self, workspace: &Path) -> Result<(PathBuf, BTreeSet<usize>), Refusal> {
        let (path, commands_path) = (workspace.join("succeeded"), workspace.join("commands.json"));
        let commands: Vec<&str> =
            self.steps.iter().map(|step| &self.source.text[step.span.clone()]).collect();
        let earlier: Vec<String> = record::read(&commands_path).unwrap_or_default();
        let noted = std::fs::read_to_string(&path).unwrap_or_default();
        let succeeded: BTreeSet<usize> = noted.lines().filter_map(|line| line.parse().ok()).collect();
        if let Some(changed) =
            succeeded.iter().find(|&&at| earlier.get(at).map(String::as_str) != commands.get(at).copied())
        {
            return Err(Refusal(format!(
                "the script has changed at `{}`, which has already run; change it back, or start over with --fresh",
                earlier.get(*changed).map_or("", String::as_str)
            )));
        }
        record::write(&commands_path, &commands)?;
        Ok((path, succeeded))
    }
}

impl Adapter for Script {
    /// Each run counts its own steps, and other commands follow the last of them, so no log shows the job's progress.
    fn defaults(&self, _workspace: &Path) -> Defaults {
        let paths = self.simulations().flat_map(|(_, simulation)| simulation.checkpoint_globs()).collect();
        Defaults { paths, ..Defaults::default() }
    }

    fn describe(&self) -> String {
        "the script's commands that have succeeded are passed over, and the mdrun that was running gets -cpi"
            .into()
    }

    fn adopts_checkpoints(&self) -> bool {
        false
    }

    fn identity(&self) -> Option<String> {
        None
    }

    fn launch(&self, _job: &Job, workspace: &Path, checkpoint: Option<&Path>) -> Result<Launch, Refusal> {
        for (_, simulation) in self.simulations() {
            simulation.note_beginning(workspace, checkpoint.is_some())?;
        }
        let (journal, mut succeeded) = self.journal(workspace)?;
        // An mdrun that -maxh has stopped exits 0 too.
        if let Some((number, _)) = self.simulations().find(|(number, simulation)| {
            succeeded.last() == Some(number)
                && simulation.mdrun.has("maxh")
                && simulation.shortfall(workspace).is_some()
        }) {
            succeeded.remove(&number);
        }
        let mut next = succeeded.last().map_or(0, |last| last + 1);
        let mut resumed = None;
        if let Some(path) = checkpoint {
            let (number, simulation) =
                self.simulations().find(|(_, it)| it.writes(path)).ok_or_else(|| {
                    Refusal(format!("no mdrun of the script writes {path:?}; put it where its mdrun would"))
                })?;
            if let Some(run) = self.steps[number].run.as_ref()
                && number >= next
            {
                // A checkpoint that was named with --from stands for all that comes before it.
                if succeeded.is_empty() {
                    succeeded.extend(0..number);
                }
                next = number;
                let words = simulation.mdrun.resumed(
                    &simulation.resume(workspace, path)?,
                    &run.spelled,
                    quote_for_shell,
                );
                resumed = Some(format!("{} {}", words.join(" "), run.redirections));
            }
        }
        let noted: String = succeeded.iter().map(|number| format!("{number}\n")).collect();
        std::fs::write(&journal, noted).map_err(record::cannot_write(&journal))?;
        let code = ["-c".to_owned(), self.derive(&journal, &succeeded, next, resumed.as_deref())];
        let command = [&self.source.shell, &code[..], &self.source.arguments].concat();
        Ok(Launch { command, ..Launch::default() })
    }

    fn shortfall(&self, _job: &Job, workspace: &Path) -> Option<String> {
        self.steps.last()?.run.as_ref()?.simulation.shortfall(workspace)
    }

    fn release(&self, _workspace: &Path) {
        self.simulations().for_each(|(_, simulation)| simulation.remove_links());
    }
}
