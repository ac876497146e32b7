//! The command line of `gmx mdrun`.

use std::ops::Range;

use relume_protocol::job_file::Target;

use crate::applications::command_line::{program_name, signal_target};

#[derive(Clone, Debug)]
pub struct Mdrun {
    pub words: Vec<String>,
    /// Where `gmx` or `mdrun_mpi` stands.
    pub program_at: usize,
    flags_at: usize,
}

/// How the command of an attempt that resumes differs from the first one.
#[derive(Debug)]
pub struct Resume {
    pub checkpoint: String,
    /// For `-nsteps`, which counts from the checkpoint.
    pub steps_left: Option<u64>,
    pub needs_new_files: bool,
}

fn is_flag(word: &str) -> bool {
    word.starts_with('-') && word.parse::<f64>().is_err()
}

fn with_ending(name: &str, ending: &str) -> String {
    format!("{}{ending}", name.strip_suffix(ending).unwrap_or(name))
}

impl Mdrun {
    pub fn find(words: &[String]) -> Option<Self> {
        let is_gmx = |word: &String| program_name(word).to_ascii_lowercase().contains("gmx");
        let runs_mdrun = |at: usize| {
            let name = program_name(&words[at]);
            if is_gmx(&words[at]) && !name.starts_with("mdrun") {
                let tool = (at + 1..words.len()).find(|&tool| !is_flag(&words[tool]))?;
                return (words[tool] == "mdrun").then_some((at, tool + 1));
            }
            // Elsewhere, such a word may be the name of a file.
            let is_program =
                at == 0 || words[at].contains('/') || signal_target(&words[..at]) == Target::Ranks;
            let is_own_build =
                name.starts_with("mdrun_") && !name.contains('.') && !words[..at].iter().any(is_gmx);
            ((name == "mdrun" && is_program) || is_own_build).then_some((at, at + 1))
        };
        let (program_at, flags_at) = (0..words.len()).find_map(runs_mdrun)?;
        Some(Self { words: words.to_vec(), program_at, flags_at })
    }

    /// A flag and its values. GROMACS takes one dash or two.
    fn span(&self, name: &str) -> Option<Range<usize>> {
        let is_it = |&at: &usize| is_flag(&self.words[at]) && self.words[at].trim_start_matches('-') == name;
        let at = (self.flags_at..self.words.len()).find(is_it)?;
        Some(at..at + 1 + self.words[at + 1..].iter().take_while(|word| !is_flag(word)).count())
    }

    pub fn has(&self, name: &str) -> bool {
        self.span(name).is_some()
    }

    pub fn values(&self, name: &str) -> &[String] {
        self.span(name).map_or(&[], |span| &self.words[span.start + 1..span.end])
    }

    pub fn number(&self, name: &str) -> Option<f64> {
        self.values(name).first()?.parse().ok()
    }

    fn file(&self, flag: &str, default: &str, ending: &str) -> String {
        let name = self.values(flag).first().or(self.values("deffnm").first());
        with_ending(name.map_or(default, String::as_str), ending)
    }

    pub fn run_input(&self) -> String {
        self.file("s", "topol", ".tpr")
    }

    pub fn log(&self) -> String {
        self.file("g", "md", ".log")
    }

    pub fn final_coordinates(&self) -> String {
        let named = self.values("c").first().filter(|name| program_name(name).contains('.'));
        named.cloned().unwrap_or_else(|| self.file("c", "confout", ".gro"))
    }

    /// The name of the checkpoints that it writes, without `.cpt`.
    pub fn checkpoint_stem(&self) -> String {
        let name = self.file("cpo", "state", ".cpt");
        name[..name.len() - ".cpt".len()].to_owned()
    }

    /// The checkpoint that the command itself starts from, if that file exists.
    pub fn input_checkpoint(&self) -> Option<String> {
        self.has("cpi").then(|| self.file("cpi", "state", ".cpt"))
    }

    /// `-nsteps`: -1 is without end, and -2 leaves it to the run input.
    pub fn steps(&self) -> Option<i64> {
        self.values("nsteps").first()?.parse().ok().filter(|&steps| steps >= -1)
    }

    pub fn appends(&self) -> bool {
        !self.has("noappend") && self.values("append").first().is_none_or(|value| value != "no")
    }

    pub fn exchanges_replicas(&self) -> bool {
        self.number("replex").is_some_and(|period| period > 0.0)
    }

    pub fn signal_target(&self) -> Target {
        signal_target(&self.words[..self.program_at])
    }

    /// `spelled` has these same words, as the caller writes them; `spell` writes a new one in that way.
    pub fn resumed(
        &self,
        resume: &Resume,
        spelled: &[String],
        spell: impl Fn(&str) -> String,
    ) -> Vec<String> {
        let replaced = [self.span("cpi"), resume.steps_left.and(self.span("nsteps"))];
        let stays = |at: &usize| !replaced.iter().flatten().any(|span| span.contains(at));
        let mut words: Vec<String> = (0..spelled.len()).filter(stays).map(|at| spelled[at].clone()).collect();
        words.extend(["-cpi".into(), spell(&resume.checkpoint)]);
        if let Some(steps) = resume.steps_left {
            words.extend(["-nsteps".into(), steps.to_string()]);
        }
        if resume.needs_new_files && !self.has("append") && !self.has("noappend") {
            words.push("-noappend".into());
        }
        words
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn find(line: &str) -> Option<Mdrun> {
        Mdrun::find(&line.split(' ').map(String::from).collect::<Vec<_>>())
    }

    #[test]
    fn the_program_is_found_behind_its_launchers() {
        for (line, program, target) in [
            ("nice -n 5 gmx -quiet mdrun", "gmx", Target::Command),
            ("env A=1 /opt/gmx_d mdrun -v", "/opt/gmx_d", Target::Command),
            ("mpirun -np 4 gmx_mpi mdrun", "gmx_mpi", Target::Ranks),
            ("srun -c 4 mdrun_mpi", "mdrun_mpi", Target::Ranks),
        ] {
            let mdrun = find(line).unwrap();
            assert_eq!((mdrun.words[mdrun.program_at].as_str(), mdrun.signal_target()), (program, target));
        }
        for other in ["gmx grompp -o mdrun_1", "sh mdrun_all.sh", "mkdir mdrun"] {
            assert!(find(other).is_none(), "{other}");
        }
    }

    #[test]
    fn names_follow_from_the_flags_after_the_program() {
        let mdrun = find("srun -c 4 gmx mdrun -deffnm a.1 -cpo s.cpt --g run -cpi -nsteps -1").unwrap();
        assert_eq!(
            [mdrun.run_input(), mdrun.checkpoint_stem(), mdrun.log(), mdrun.final_coordinates()],
            ["a.1.tpr", "s", "run.log", "a.1.gro"]
        );
        assert_eq!((mdrun.input_checkpoint().unwrap().as_str(), mdrun.steps()), ("a.1.cpt", Some(-1)));
    }

    #[test]
    fn a_resume_replaces_the_flags_that_it_changes() {
        let mdrun = find("gmx mdrun -cpi old.cpt -nsteps 900 -multidir a b").unwrap();
        let resume = Resume { checkpoint: "C".into(), steps_left: Some(600), needs_new_files: true };
        assert_eq!(
            mdrun.resumed(&resume, &mdrun.words, str::to_owned).join(" "),
            "gmx mdrun -multidir a b -cpi C -nsteps 600 -noappend"
        );
    }
}
