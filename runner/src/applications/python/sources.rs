//! The Python source that a command runs: its scripts, and the user's modules that these import.

use std::collections::BTreeSet;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use regex::Regex;

use super::command;
use crate::applications::adapter::Invocation;
use crate::applications::command_line::program_name;

const MOST_FILES: usize = 500;
const MOST_FILE_BYTES: u64 = 1 << 20;
const SHELLS: [&str; 5] = ["sh", "bash", "dash", "zsh", "ksh"];

/// `import NAMES`, or `from MODULE import NAMES`.
static IMPORT: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"(?m)(?:^|[;:])[ \t]*(?:from[ \t]+([\w.]+)[ \t]+)?import[ \t]*(\([^)]*|[ \t*][^\n;]*)")
        .unwrap()
});

#[derive(Default)]
pub struct Sources {
    /// Why the job's Python would load no hooks, and what to change.
    pub obstacle: Option<String>,
    /// Of all the Python files, without the lines that are comments.
    text: String,
    /// Each as `package.module.name`, but for those that are relative.
    imported: BTreeSet<String>,
    read: BTreeSet<PathBuf>,
    /// Where a command's files are looked for: the job's folder, and those that its shell scripts change to.
    folders: Vec<PathBuf>,
    /// Where modules are looked for.
    roots: Vec<PathBuf>,
}

impl Sources {
    pub fn of(invocation: &Invocation) -> Self {
        let folder = invocation.folder;
        let mut sources = Self {
            folders: vec![folder.to_owned()],
            roots: vec![folder.to_owned(), folder.join("src")],
            ..Self::default()
        };
        sources.add_roots(invocation.environment.get("PYTHONPATH").map_or("", String::as_str));
        let words = &invocation.written.command;
        sources.follow_command(words);
        // Such as the command that installing the user's package has made.
        let path = invocation.environment.get("PATH").map_or("", String::as_str);
        if let Some(program) = words.first().filter(|program| !program.contains('/'))
            && let Some(file) =
                path.split(':').map(|it| folder.join(it).join(program)).find(|it| it.is_file())
            && sources.text.is_empty()
        {
            sources.follow_file(&file, false);
        }
        sources
    }

    /// Whether this module, or something in it, is imported.
    pub fn imports(&self, module: &str) -> bool {
        let is_within = |rest: &str| rest.is_empty() || rest.starts_with('.');
        self.imported.iter().any(|name| name.strip_prefix(module).is_some_and(is_within))
    }

    pub fn mentions(&self, text: &str) -> bool {
        self.text.contains(text)
    }

    fn add_roots(&mut self, python_path: &str) {
        let roots: Vec<_> = python_path.split(':').flat_map(|entry| self.candidates(entry)).collect();
        self.roots.extend(roots);
    }

    /// Where a path in a command may lead. Of one such as `$HERE/train.py`, only the end is known.
    fn candidates(&self, word: &str) -> Vec<PathBuf> {
        let known =
            word.rsplit_once(['$', ')']).map_or(word, |(_, end)| end.split_once('/').map_or("", |it| it.1));
        self.folders.iter().map(|folder| folder.join(known)).collect()
    }

    fn follow_command(&mut self, words: &[String]) {
        self.obstacle = self.obstacle.take().or_else(|| command::obstacle(words));
        for (at, word) in words.iter().enumerate() {
            let previous = at.checked_sub(1).map_or("", |at| words[at].as_str());
            let runs_shell = words[..at].iter().any(|word| SHELLS.contains(&program_name(word)));
            let runs_python = words[..at].iter().any(|word| command::is_interpreter(word));
            match previous {
                "-m" | "--module" => self.follow_module(word, &self.roots.clone(), "__main__.py"),
                "-c" if runs_python => self.follow_python(word, &self.folders[0].clone()),
                _ if runs_shell && previous.starts_with('-') && previous.ends_with('c') => {
                    self.follow_shell(word)
                }
                "cd" => self.folders.extend(self.candidates(word)),
                _ if let Some(path) = command::python_path(word) => self.add_roots(path),
                _ => {
                    // The value of an assignment such as `SCRIPT=train.py` is probably run later.
                    let name = word.rsplit('=').next().unwrap_or_default();
                    let is_shell_script = SHELLS.contains(&program_name(previous)) || name.ends_with(".sh");
                    self.candidates(name).iter().for_each(|file| self.follow_file(file, is_shell_script));
                }
            }
        }
    }

    fn follow_shell(&mut self, script: &str) {
        for words in command::shell_commands(script) {
            let replaces =
                |word: &&String| command::python_path(word).is_some_and(|it| !it.contains("PYTHONPATH"));
            // A value with `$(` in it may go on in the next word.
            if let Some(word) = words.iter().find(replaces).filter(|word| !word.contains("$(")) {
                self.obstacle.get_or_insert(format!("a shell script sets {word}; write {word}:$PYTHONPATH"));
            }
            self.follow_command(&words);
        }
    }

    fn follow_file(&mut self, path: &Path, is_shell_script: bool) {
        let Some(text) = self.read_once(path) else { return };
        let first_line = text.lines().next().and_then(|line| line.strip_prefix("#!")).unwrap_or_default();
        let interpreter: Vec<String> = first_line.split_whitespace().map(str::to_owned).collect();
        let is_python = path.extension().is_some_and(|ending| ending == "py")
            || interpreter.iter().any(|word| command::is_interpreter(word));
        let folder = path.parent().unwrap_or(path).to_owned();
        if is_python {
            self.obstacle = self.obstacle.take().or_else(|| command::obstacle(&interpreter));
            self.roots.insert(0, folder.clone());
            self.follow_python(&text, &folder);
        } else if is_shell_script || interpreter.iter().any(|word| SHELLS.contains(&program_name(word))) {
            self.folders.push(folder);
            self.follow_shell(&text);
        }
    }

    fn follow_python(&mut self, text: &str, folder: &Path) {
        let code: Vec<_> = text.lines().filter(|line| !line.trim_start().starts_with('#')).collect();
        let code = code.join("\n") + "\n";
        for import in IMPORT.captures_iter(&code) {
            let from = import.get(1).map_or("", |from| from.as_str());
            let package = from.trim_start_matches('.');
            let levels_up = (from.len() - package.len()).checked_sub(1);
            let roots = match levels_up {
                Some(levels) => folder.ancestors().nth(levels).map(Path::to_owned).into_iter().collect(),
                None => self.roots.clone(),
            };
            for name in
                import[2].trim_start_matches('(').split(',').filter_map(|it| it.split_whitespace().next())
            {
                let module = if package.is_empty() { name.to_owned() } else { format!("{package}.{name}") };
                if levels_up.is_some() || self.imported.insert(module.clone()) {
                    self.follow_module(&module, &roots, "__init__.py");
                }
            }
        }
        self.text += &code;
    }

    /// Follows the module and the packages that it is in. `last` is the file that stands for it if it is a package.
    fn follow_module(&mut self, module: &str, roots: &[PathBuf], last: &str) {
        for root in roots {
            let mut path = root.clone();
            for part in module.split('.') {
                path.push(part);
                self.follow_module_file(&path.with_extension("py"));
                self.follow_module_file(&path.join("__init__.py"));
            }
            self.follow_module_file(&path.join(last));
        }
    }

    fn follow_module_file(&mut self, path: &Path) {
        if let Some(text) = self.read_once(path) {
            self.follow_python(&text, path.parent().unwrap_or(path));
        }
    }

    /// Only a regular file is read, since reading a pipe would take its data from the job.
    fn read_once(&mut self, path: &Path) -> Option<String> {
        let is_new =
            path.is_file() && self.read.len() < MOST_FILES && self.read.insert(path.canonicalize().ok()?);
        if !is_new {
            return None;
        }
        let mut bytes = Vec::new();
        std::fs::File::open(path).ok()?.take(MOST_FILE_BYTES).read_to_end(&mut bytes).ok()?;
        Some(String::from_utf8_lossy(&bytes).into_owned())
    }
}
