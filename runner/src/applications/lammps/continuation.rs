//! Makes a script's output files go on from a checkpoint, with each frame once.
//!
//! What a dead attempt wrote after its last save is moved to the workspace. A dump is then appended to. A fix can only
//! begin a file, so after a resume it writes a part in the workspace, which is added to its file afterwards.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{self, BufReader, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};

use super::frames::{Frames, Span};
use super::notes::{self, Notes, Position};
use super::outputs::{Layout, Writer};
use super::plan::Plan;

pub const PARTS: &str = "parts";
pub const CUT: &str = "cut";

/// The fixes that write a part when an attempt resumes in this run, each with that part's name.
pub fn parts(plan: &Plan, run: usize) -> impl Iterator<Item = (&Writer, String)> {
    let at = plan.runs[run].at;
    let is_open = move |writer: &&Writer| writer.at < at && plan.entries[writer.at].is_in_effect_at(at);
    let writers = plan.writers.iter().filter(|writer| writer.layout.is_of_fix()).filter(is_open);
    writers.enumerate().map(|(index, writer)| (writer, format!("{PARTS}/{}", index + 1)))
}

/// The later commands that write to the same file as `writer`.
pub fn successors<'a>(plan: &'a Plan, writer: &'a Writer) -> impl Iterator<Item = &'a Writer> {
    plan.writers.iter().filter(|later| later.at > writer.at && later.path == writer.path)
}

pub struct Outputs<'a> {
    pub plan: &'a Plan,
    pub notes: &'a Notes,
    pub folder: &'a Path,
    pub workspace: &'a Path,
}

fn about(path: &Path) -> impl FnOnce(io::Error) -> io::Error {
    move |cause| io::Error::new(cause.kind(), format!("{path:?}: {cause}"))
}

impl Outputs<'_> {
    /// The regular files that exist under a writer's path.
    fn files(&self, writer: &Writer) -> Vec<PathBuf> {
        let name = self.notes.resolved(&writer.path);
        let most = if name.contains('%') && !writer.layout.is_of_fix() { usize::MAX } else { 1 };
        let of_rank =
            |rank: usize| if most == 1 { name.clone() } else { name.replacen('%', &rank.to_string(), 1) };
        (0..most).map(|rank| self.folder.join(of_rank(rank))).take_while(|path| path.is_file()).collect()
    }

    fn size_note(&self, file: &Path) -> String {
        let name = file.strip_prefix(self.folder).unwrap_or(file);
        format!("size-{:016x}", relume_protocol::id::stable_hash(name.as_os_str().as_encoded_bytes()))
    }

    /// Before the first attempt, notes how much of each file is not the job's.
    pub fn note_sizes(&self) -> io::Result<()> {
        for file in
            self.plan.writers.iter().filter(|writer| writer.appends).flat_map(|writer| self.files(writer))
        {
            let note = self.workspace.join(notes::FOLDER).join(self.size_note(&file));
            fs::write(note, format!("{}\n", file.metadata()?.len()))?;
        }
        Ok(())
    }

    /// Adds the parts that the last attempt wrote to their files.
    pub fn join_parts(&self) -> io::Result<()> {
        let Some(Position { run, step }) = self.notes.resumed().filter(|it| it.run < self.plan.runs.len())
        else {
            return Ok(());
        };
        for (writer, part) in parts(self.plan, run) {
            let part = self.workspace.join(part);
            if !part.exists() {
                continue;
            }
            // A later command empties the file, so that nothing of the part would have stayed.
            if successors(self.plan, writer).all(|later| later.appends) {
                let mut source = BufReader::new(File::open(&part)?);
                // The file has the titles already, and what is due at the step of the save.
                let mut frames = Frames::new(&mut source, 0)?;
                let is_minimization = self.plan.runs[run].is_minimization;
                frames.pass(&writer.layout, &[Span { steps: step..=step, is_minimization }])?;
                let path = self.folder.join(self.notes.resolved(&writer.path));
                let mut file = File::options().create(true).append(true).open(&path).map_err(about(&path))?;
                io::copy(&mut source, &mut file).map_err(about(&path))?;
            }
            fs::remove_file(part)?;
        }
        Ok(())
    }

    /// Cuts each file back to what it held at `position`, or before the job began.
    pub fn cut_back(&self, position: Option<Position>) -> io::Result<()> {
        let at = position.map_or(0, |position| self.plan.runs[position.run].at);
        let paths: BTreeSet<&str> = self.plan.writers.iter().map(|writer| writer.path.as_str()).collect();
        for path in paths {
            let all: Vec<&Writer> = self.plan.writers.iter().filter(|writer| writer.path == path).collect();
            let (earlier, later) = all.split_at(all.partition_point(|writer| writer.at < at));
            let earlier = &earlier[earlier.iter().rposition(|writer| !writer.appends).unwrap_or(0)..];
            let is_open =
                |it: &&Writer| it.layout.is_written_in_runs() && self.plan.entries[it.at].is_in_effect_at(at);
            let goes_on =
                earlier.last().is_some_and(is_open) || later.first().is_some_and(|writer| writer.appends);
            // A file that is finished, or will be emptied anyway, is left alone.
            if goes_on && later.iter().all(|writer| writer.appends) {
                for file in self.files(all[0]) {
                    self.cut_file(&file, earlier, later.is_empty(), position).map_err(about(&file))?;
                }
            }
        }
        Ok(())
    }

    fn cut_file(
        &self,
        path: &Path,
        writers: &[&Writer],
        is_last: bool,
        position: Option<Position>,
    ) -> io::Result<()> {
        let is_appended = writers.first().is_none_or(|writer| writer.appends);
        let size = self.notes.number(&self.size_note(path), 0);
        // If the job began without relume, or the name was not known then, the file may hold what is not the job's.
        let is_size_known = self.notes.text(notes::STARTED).is_some()
            && self
                .plan
                .writers
                .iter()
                .all(|it| !it.path.contains("${") || !self.files(it).iter().any(|it| it == path));
        let start = match size {
            _ if !is_appended => 0,
            Some(size) => size,
            None if is_size_known => 0,
            None => return Ok(()),
        };
        let mut file = BufReader::new(File::open(path)?);
        let mut frames = Frames::new(&mut file, start)?;
        for writer in writers {
            let spans = position.map(|position| self.spans(writer, position)).unwrap_or_default();
            let runs = self.plan.runs.iter().enumerate().filter(|(index, run)| {
                run.at > writer.at
                    && (self.notes.text(&notes::began(*index)).is_some() || run.first.is_some())
            });
            let stages: BTreeSet<usize> = runs.map(|(_, run)| run.stage).collect();
            match position {
                Some(Position { step, .. })
                    if writer.layout == Layout::Dump
                        && writers.len() == 1
                        && is_last
                        && stages.len() == 1 =>
                {
                    frames.approach(step)?;
                    frames.pass(&writer.layout, &[Span { steps: 0..=step, is_minimization: false }])?;
                }
                _ => frames.pass(&writer.layout, &spans)?,
            }
        }
        let length = frames.offset();
        if length < file.get_ref().metadata()?.len() {
            file.seek(SeekFrom::Start(length))?;
            io::copy(&mut file, &mut self.keeper_of(path)?)?;
            File::options().write(true).open(path)?.set_len(length)?;
        }
        Ok(())
    }

    /// The runs in which a command has written, up to `position`.
    fn spans(&self, writer: &Writer, position: Position) -> Vec<Span> {
        let is_open = |&run: &usize| {
            let at = self.plan.runs[run].at;
            writer.at < at && self.plan.entries[writer.at].is_in_effect_at(at)
        };
        let span = |run: usize| {
            let span = self.notes.span(self.plan, run)?;
            let last = if run == position.run { position.step } else { *span.steps.end() };
            Some(Span { steps: *span.steps.start()..=last, ..span })
        };
        (0..=position.run).filter(is_open).filter_map(span).collect()
    }

    /// A new file in the workspace, for what `path` is about to lose.
    pub fn keeper_of(&self, path: &Path) -> io::Result<File> {
        let folder = self.workspace.join(CUT);
        let number = folder.read_dir()?.count() + 1;
        File::create(folder.join(format!("{number}-{}", path.file_name().unwrap_or_default().display())))
    }
}

/// Ends a line that a kill has torn, so that what is appended begins on a new one.
pub fn end_last_line(path: &Path) -> io::Result<()> {
    use std::os::unix::fs::FileExt;
    let Some(length) = path.metadata().ok().filter(|it| it.is_file() && it.len() > 0).map(|it| it.len())
    else {
        return Ok(());
    };
    let mut file = File::options().read(true).append(true).open(path)?;
    let mut last = [0];
    file.read_exact_at(&mut last, length - 1)?;
    if last == *b"\n" { Ok(()) } else { file.write_all(b"\n") }
}
