//! One of the many jobs that an array makes of one job file.

use super::{JobFile, Paths, Written};

/// Stands for the task's index.
pub const TASK_PLACEHOLDER: &str = "{task}";

/// A task of an array, by its index.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Task(pub u32);

impl Task {
    /// Puts the index in the place of each `{task}`. `${task}` is left, since that is a shell's variable.
    pub fn fill(self, text: &str) -> String {
        let mut filled = String::new();
        for piece in text.split_inclusive(TASK_PLACEHOLDER) {
            match piece.strip_suffix(TASK_PLACEHOLDER).filter(|before| !before.ends_with('$')) {
                Some(before) => filled.push_str(&format!("{before}{}", self.0)),
                None => filled.push_str(piece),
            }
        }
        filled
    }

    /// A form of `text` that no other task makes of it. One whose last number is the index stays as it is, since a
    /// batch script has probably put `$SLURM_ARRAY_TASK_ID` there.
    pub fn distinguish(self, text: &str, separator: &str) -> String {
        let last_number = text.rsplit(|c: char| !c.is_ascii_digit()).find(|digits| !digits.is_empty());
        if has_placeholder(text) || last_number.and_then(|digits| digits.parse().ok()) == Some(self.0) {
            self.fill(text)
        } else {
            format!("{text}{separator}{}", self.0)
        }
    }
}

fn has_placeholder(text: &str) -> bool {
    Task(0).fill(text) != text
}

/// The settings in which `{task}` counts, but for the name.
pub(super) fn texts(written: &mut Written) -> Vec<&mut String> {
    let mut texts: Vec<&mut String> = written.command.iter_mut().collect();
    texts.extend(written.resume.iter_mut().flatten());
    texts.extend(written.resume_args.iter_mut().flatten());
    texts.extend(&mut written.progress.log);
    if let Some(checkpoint) = &mut written.checkpoint {
        texts.extend(checkpoint.path.iter_mut().flat_map(Paths::as_mut_slice));
        if let Some(request) = &mut checkpoint.request {
            texts.extend(request.command.iter_mut().flatten());
            texts.extend(&mut request.file);
        }
    }
    texts
}

impl JobFile {
    /// Makes this the file of one task. The job then gets a name of its own, whether or not the file uses `{task}`.
    pub fn assign(&mut self, task: Task) {
        for text in texts(&mut self.written) {
            *text = task.fill(text);
        }
        self.task = Some(task);
    }

    pub fn task(&self) -> Option<Task> {
        self.task
    }

    /// Whether `{task}` reaches the job as it stands, since the job is no task.
    pub fn has_unfilled_task(&self) -> bool {
        self.task.is_none()
            && (self.written.name.as_deref().is_some_and(has_placeholder)
                || texts(&mut self.written.clone()).iter().any(|text| has_placeholder(text)))
    }
}

#[cfg(test)]
mod tests {
    use std::path::{Path, PathBuf};

    use super::*;
    use crate::job_file::RequestBy;

    const SWEEP: &str = "name = 'T{task}-v2'
        command = ['sh', '-c', 'run {task}{task} ${task}']
        resume_args = ['--task={task}']
        progress.log = 'log.{task}'
        checkpoint = { path = ['ck{task}/*'], request = { file = 'save.{task}' } }";

    fn file(text: &str) -> JobFile {
        JobFile::from_text(Path::new("job.toml"), text).unwrap()
    }

    #[test]
    fn a_task_has_its_index_in_every_setting_and_a_shells_variable_is_left() {
        let mut file = file(SWEEP);
        file.assign(Task(7));
        let job = file.resolve_by_format().unwrap();
        assert_eq!(job.name, "T7-v2");
        assert_eq!(job.resume, ["sh", "-c", "run 77 ${task}", "--task=7"]);
        assert_eq!(job.progress.log, Some(PathBuf::from("log.7")));
        assert_eq!(job.request().unwrap().by, RequestBy::File("save.7".into()));
        assert_eq!(job.checkpoint.unwrap().paths, ["ck7/*"]);
        assert!(!file.has_unfilled_task());
    }

    #[test]
    fn outside_an_array_the_placeholder_is_text() {
        let literal = file("command = ['echo', '{task}']");
        assert_eq!(literal.resolve_by_format().unwrap().command, ["echo", "{task}"]);
        assert!(literal.has_unfilled_task());
        assert!(!file("command = ['sh', '-c', 'echo ${task}']").has_unfilled_task());
    }

    #[test]
    fn no_two_tasks_have_one_name() {
        for (name, of_task_2, of_task_12) in [
            ("melt", "melt-2", "melt-12"),
            ("run-012", "run-012-2", "run-012"),
            ("2-v12", "2-v12-2", "2-v12"),
        ] {
            assert_eq!([2, 12].map(|index| Task(index).distinguish(name, "-")), [of_task_2, of_task_12]);
        }
        let mut unnamed = JobFile::read(None).unwrap();
        unnamed.written.command = vec!["python3".into()];
        unnamed.assign(Task(3));
        assert_eq!(unnamed.resolve_by_format().unwrap().name, "python3-3");
    }
}
