//! What each command of a script means for an attempt that resumes after it.

use super::outputs::{self, Writer};
use super::run::Run;
use super::script::{Capture, Command, branch_commands};
use super::self_resuming::restart_files;
use super::{Refusal, styles, syntax};

/// They change what a restart file holds, so they must not be given again.
const CHANGES: &str = "balance change_box create_atoms create_bonds delete_atoms displace_atoms group read_dump \
    replicate reset_atom_ids reset_atoms reset_ids reset_mol_ids reset_timestep set velocity";
/// They leave nothing behind in the simulation.
const REPORTS: &str =
    "bond_write info label log pair_write print quit write_coeff write_data write_dump write_restart";
/// A restart file holds none of what they set, or not all of it.
const SETTINGS: &str = "atom_modify atom_style boundary box comm_modify comm_style dielectric dimension echo lattice \
    mass min_modify min_style molecule neigh_modify neighbor newton package processors run_style special_bonds suffix \
    thermo timer timestep units variable";
pub const FORCES: [&str; 6] = ["pair", "bond", "angle", "dihedral", "improper", "kspace"];

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Role {
    /// It is left out.
    Once,
    /// The checkpoint is read in its place.
    MakesBox,
    /// It is given again, while it is in effect.
    Setting,
    /// The same, but not before the checkpoint is read, which would undo it or lose its state.
    SettingAfterBox,
    /// The same, but after all else, since it may name what was defined anew.
    Thermo,
    Run,
}

#[derive(Debug)]
pub struct Entry {
    pub command: Command,
    pub role: Role,
    /// What it defines or modifies, such as `fix 1`.
    pub subject: String,
    /// The index of the command that ends its effect.
    pub until: Option<usize>,
}

#[derive(Debug, Default)]
pub struct Plan {
    pub entries: Vec<Entry>,
    pub runs: Vec<Run>,
    pub writers: Vec<Writer>,
}

fn is_among(list: &str, name: &str) -> bool {
    list.split(' ').any(|known| known == name)
}

impl Entry {
    pub fn is_in_effect_at(&self, index: usize) -> bool {
        self.until.is_none_or(|until| until > index)
    }

    pub fn changes_simulation(&self) -> bool {
        matches!(self.command.name(), "read_data" | "clear" | "if" | "delete_bonds")
            || is_among(CHANGES, self.command.name())
    }

    /// Whether an attempt that resumes needs the values of its captures.
    pub fn is_noted(&self) -> bool {
        self.role != Role::Once || matches!(self.command.name(), "log" | "print" | "read_data" | "shell")
    }
}

impl Plan {
    pub fn new(commands: Vec<Command>) -> Result<Self, Refusal> {
        let mut plan = Self::default();
        for mut command in commands {
            let (role, subject) = plan.follow(&mut command)?;
            plan.entries.push(Entry { command, role, subject, until: None });
        }
        plan.writers = outputs::writers(&plan.entries)?;
        plan.runs = super::run::runs(&plan)?;
        super::state::check(&plan)?;
        Ok(plan)
    }

    /// The commands of this name that come before `index`, and are still in effect there.
    pub fn in_effect<'a>(
        &'a self,
        name: &'a str,
        index: usize,
    ) -> impl Iterator<Item = (usize, &'a Command)> {
        let entries = self.entries[..index].iter().enumerate();
        let entries = entries.filter(move |(_, it)| it.command.name() == name && it.is_in_effect_at(index));
        entries.map(|(at, entry)| (at, &entry.command))
    }

    /// Without those that a fix of the same ID has replaced.
    pub fn fixes(&self, index: usize) -> Vec<(usize, &Command)> {
        let mut fixes: Vec<(usize, &Command)> = Vec::new();
        for (at, fix) in self.in_effect("fix", index) {
            fixes.retain(|(_, earlier)| earlier.word(1) != fix.word(1));
            fixes.push((at, fix));
        }
        fixes
    }

    /// The present command ends the effect of these.
    fn end(&mut self, is_ended: impl Fn(&Entry) -> bool) {
        let now = self.entries.len();
        for entry in self.entries.iter_mut().filter(|entry| entry.until.is_none() && is_ended(entry)) {
            entry.until = Some(now);
        }
    }

    fn follow(&mut self, command: &mut Command) -> Result<(Role, String), Refusal> {
        let (name, id) = (command.name().to_owned(), command.word(1).to_owned());
        let (stem, verb) = name.split_once('_').unwrap_or((&name, ""));
        let subject = format!("{} {id}", stem.trim_start_matches("un"));
        let has_box = self.entries.iter().any(|entry| entry.role == Role::MakesBox && entry.until.is_none());
        let role = match name.as_str() {
            "run" | "minimize" => Role::Run,
            "create_box" | "read_data" | "read_restart" if !has_box => Role::MakesBox,
            "read_data" | "" => Role::Once,
            "clear" => {
                self.end(|entry| !matches!(entry.command.name(), "variable" | "echo" | "log"));
                Role::Once
            }
            "fix" => {
                styles::check(command)?;
                self.note_edges(command);
                // The earlier fix keeps its place in the order of fixes, if it can be given again without harm.
                self.end(|entry| entry.subject == subject && !can_hold_place(&entry.command));
                Role::SettingAfterBox
            }
            "compute" => styles::check(command).map(|()| Role::Setting)?,
            "dump" | "dump_modify" | "fix_modify" | "compute_modify" => Role::SettingAfterBox,
            "unfix" | "uncompute" | "undump" => {
                // A fix's own computes have names such as `ID_temp`.
                let is_owned = |entry: &Entry| {
                    let owner = entry.command.word(1).rsplit_once('_').map(|(owner, _)| owner);
                    name == "unfix" && entry.command.name() == "compute_modify" && owner == Some(&id)
                };
                let uses_it =
                    |entry: &Entry| entry.role == Role::Thermo && entry.command.option("temp") == Some(&id);
                self.end(|entry| {
                    entry.subject == subject || is_owned(entry) || (name == "uncompute" && uses_it(entry))
                });
                Role::Once
            }
            "thermo_style" => {
                // `temp` also reaches the pressure's compute, which outlives the style.
                self.end(|entry| entry.role == Role::Thermo && !modifies_only_temperature(&entry.command));
                Role::Thermo
            }
            "thermo_modify" => Role::Thermo,
            "restart" => {
                // LAMMPS keeps one schedule of numbered files, and one of two alternating files.
                let count = restart_files(&command.words).len();
                let is_replaced = |it: &Command| count == 0 || restart_files(&it.words).len() == count;
                self.end(|entry| entry.command.name() == "restart" && is_replaced(&entry.command));
                if count == 0 { Role::Once } else { Role::Setting }
            }
            "region" => {
                self.note_edges(command);
                Role::Setting
            }
            "group" if matches!(command.word(2), "dynamic" | "static" | "delete") => {
                self.end(|entry| entry.subject == subject);
                if command.word(2) == "dynamic" { Role::Setting } else { Role::Once }
            }
            "if" => check_branches(command).map(|()| Role::Once)?,
            "shell" if matches!(id.as_str(), "mkdir" | "rm") => Role::Once,
            "shell" => {
                return Err(command.refuse(
                    "relume cannot tell what a shell command does twice",
                    "Run it before or after the job",
                ));
            }
            "delete_bonds" if command.after("remove").is_some() => Role::Once,
            "delete_bonds" => {
                return Err(command.refuse("a restart file turns these bonds on again", "Add `remove`"));
            }
            _ if FORCES.contains(&stem) && matches!(verb, "style" | "coeff" | "modify") => {
                return self.follow_force(command, stem);
            }
            _ if is_among(CHANGES, &name) || is_among(REPORTS, &name) => Role::Once,
            _ if is_among(SETTINGS, &name) => Role::Setting,
            _ => {
                return Err(
                    command.refuse(format!("relume cannot resume a script with `{name}`"), "Do without it")
                );
            }
        };
        Ok((role, subject))
    }

    fn follow_force(&mut self, command: &Command, force: &str) -> Result<(Role, String), Refusal> {
        if command.name() == "pair_style" {
            styles::check_pair(command)?;
        }
        if command.name().ends_with("_style") {
            // The same pair style again keeps its coefficients. Any other begins without them.
            let before = self.in_effect("pair_style", self.entries.len()).last();
            if force != "pair" || before.is_none_or(|(_, before)| before.word(1) != command.word(1)) {
                self.end(|entry| entry.subject == force);
            }
        }
        Ok((Role::SettingAfterBox, force.to_owned()))
    }

    /// `EDGE` is where the box ended when the command was first given, and the box may have changed since.
    fn note_edges(&self, command: &mut Command) {
        const BOUNDS: [&str; 6] = ["xlo", "xhi", "ylo", "yhi", "zlo", "zhi"];
        let earlier = self.entries.iter().filter(|entry| entry.command.text.contains("EDGE")).count();
        for index in
            (1..command.words.len()).filter(|&index| command.words[index] == "EDGE").collect::<Vec<_>>()
        {
            let bound = match (command.name(), command.word(2)) {
                ("fix", _) => command.word(index - 1).to_owned(),
                (_, "block" | "prism") => BOUNDS[(index + 3) % 6].to_owned(),
                (_, "cylinder") => format!("{}{}", command.word(3), if index == 7 { "lo" } else { "hi" }),
                _ => format!("{}{}", command.word(3), if index == 8 { "lo" } else { "hi" }),
            };
            let substitution = match command.option("units") {
                Some("box") => format!("$({bound})"),
                _ => format!("$({bound}/{}lat)", bound.get(..1).unwrap_or_default()),
            };
            let name = format!("relume_{bound}_edge{earlier}");
            command.words[index] = format!("${{{name}}}");
            command.captures.push(Capture { name, substitution });
        }
    }
}

fn can_hold_place(command: &Command) -> bool {
    let is_bound = |word: &String| ["c_", "f_", "file", "append"].iter().any(|start| word.starts_with(start));
    command.name() == "fix" && styles::style(command) != "deform" && !command.words.iter().any(is_bound)
}

fn modifies_only_temperature(command: &Command) -> bool {
    command.word(1) == "temp" && command.words.len() == 3
}

/// Whether a command may be executed or not, any number of times, with no trace but in the restart file.
pub fn is_self_contained(text: &str) -> bool {
    let words = syntax::words(syntax::without_comment(text));
    let has = |keyword: &str| words.iter().skip(1).any(|word| word == keyword);
    match words.first().map_or("", String::as_str) {
        "reset_timestep" | "read_dump" | "group" => false,
        "print" => !has("append") && !has("file"),
        name => matches!(name, "quit" | "info" | "write_data" | "write_dump") || is_among(CHANGES, name),
    }
}

fn check_branches(command: &Command) -> Result<(), Refusal> {
    let Some(text) = branch_commands(&command.words).find(|text| !is_self_contained(text)) else {
        return Ok(());
    };
    let problem = match text.trim().starts_with("jump") {
        true => "this jump depends on the simulation, as in a loop, and no restart file says where it led"
            .to_owned(),
        false => {
            format!("whether `{text}` is executed depends on the simulation, and no restart file says so")
        }
    };
    Err(command.refuse(problem, "Give the commands without a condition, or use one on a -var"))
}
