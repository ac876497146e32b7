//! What an application's own bytes say of its checkpoints. A format is one file, and a line in each list here.
//!
//! No checkpoint is ever loaded: only marks, lengths and tables of contents are read.

mod containers;
pub(crate) mod cp2k;
pub(crate) mod criu;
pub(crate) mod gromacs;
mod huggingface;
pub(crate) mod lammps;
pub(crate) mod openfoam;
mod orbax;
mod pickle;
#[cfg(test)]
mod tests;
mod torch;
mod torch_dcp;

use std::fs::File;
use std::io::ErrorKind;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use regex::bytes::{Captures, Regex};
use relume_protocol::job_file::{Format, Job};

use super::listing::{Match, Unreadable, if_present};
use super::{FileInfo, Set, Verdict, grouping};

/// The longest table of contents that is read.
const MAX_INDEX_BYTES: u64 = 1 << 30;
const MOST_FILES_READ: usize = 64;

#[derive(Clone, Debug, PartialEq)]
pub(super) enum Check {
    Conclusive(Verdict),
    /// Each of its files is complete, but more may belong to it.
    Sealed,
    /// Its bytes say nothing.
    Silent,
}

impl Check {
    const WHOLE: Self = Self::Conclusive(Verdict::Whole);

    fn torn(reason: impl Into<String>) -> Self {
        Self::Conclusive(Verdict::Torn(reason.into()))
    }

    fn foreign(reason: &str) -> Self {
        Self::Conclusive(Verdict::Foreign(reason.to_owned()))
    }
}

pub(super) fn group(format: Format, matches: Vec<Match>) -> Result<Vec<Set>, Unreadable> {
    Ok(match format {
        Format::Files | Format::Torch | Format::Lightning | Format::OpenMm | Format::Auto => {
            grouping::by_name(matches)
        }
        Format::OpenFoam => openfoam::group(matches),
        Format::Cp2k => cp2k::group(matches),
        Format::Lammps => lammps::group(matches)?,
        Format::Gromacs => gromacs::group(matches),
        Format::TorchDcp => folders(matches).filter(torch_dcp::is_one).collect(),
        Format::Orbax => folders(matches).map(orbax::named_as_when_done).collect(),
        Format::HuggingFace | Format::Criu => folders(matches).collect(),
    })
}

/// It may correct what the set's name said of it.
pub(super) fn inspect(format: Format, set: &mut Set) -> Result<Check, Unreadable> {
    let check = inspect_as(format, set)?;
    if matches!(check, Check::Conclusive(_)) {
        return Ok(check);
    } else if let Some(reason) = grouping::missing_shards(set) {
        return Ok(Check::torn(reason));
    } else if check == Check::Sealed {
        return Ok(check);
    }
    // A set of many files is no script's own save, and is not worth a read of each.
    for file in set.files.iter().take(MOST_FILES_READ) {
        if containers::is_cut(file)? {
            return Ok(torch::cut_short(file));
        }
    }
    Ok(check)
}

/// Whether the set is seen to hold a model's weights, and no state of an optimiser.
pub(super) fn is_weights_only(format: Format, set: &Set) -> bool {
    matches!(format, Format::Torch | Format::Lightning) && set.files.iter().all(torch::lacks_optimizer)
}

fn inspect_as(format: Format, set: &mut Set) -> Result<Check, Unreadable> {
    match format {
        Format::Files | Format::OpenMm | Format::Auto => Ok(Check::Silent),
        Format::OpenFoam => openfoam::inspect(set),
        Format::Cp2k => cp2k::inspect(set),
        Format::Lammps => lammps::inspect(set),
        Format::Gromacs => gromacs::inspect(set),
        Format::Torch | Format::Lightning => torch::inspect(set),
        Format::TorchDcp => torch_dcp::inspect(set),
        Format::HuggingFace => huggingface::inspect(set),
        Format::Orbax => orbax::inspect(set),
        Format::Criu => criu::inspect(set),
    }
}

/// The others are put in order by their names.
pub(super) fn has_step_in_header(format: Format) -> bool {
    matches!(format, Format::Lammps | Format::Gromacs | Format::OpenFoam | Format::Cp2k)
}

/// An earlier checkpoint under a new name, whose appearance is no save.
pub(super) fn is_backup(format: Format, set: &Set) -> bool {
    (format == Format::Gromacs && gromacs::is_backup(set)) || (format == Format::Cp2k && cp2k::is_backup(set))
}

/// The file to look for when a user names a set as the application does.
pub(super) fn on_disk(format: Format, path: PathBuf) -> PathBuf {
    if format == Format::Lammps { lammps::base_of(&path) } else { path }
}

/// The command of an attempt that resumes from `path`.
pub(crate) fn resume_command(job: &Job, path: &Path) -> Vec<String> {
    // LAMMPS splits a path at spaces and reads `%` and `*` in it, so it gets no more of one than it needs.
    let short = if job.format() == Format::Lammps { path.strip_prefix(&job.folder).ok() } else { None };
    let mut words = job.command_from(Some(&short.unwrap_or(path).display().to_string()));
    if job.format() == Format::Gromacs {
        gromacs::allow_for_lost_outputs(&mut words, &job.folder, path);
    }
    words
}

fn one_set(Match { path, name, files }: Match) -> Set {
    Set { path, name, step: None, files }
}

fn folders(matches: Vec<Match>) -> impl Iterator<Item = Set> {
    matches.into_iter().map(one_set).filter(|set| set.files.iter().all(|file| file.path != set.path))
}

fn take<const N: usize>(bytes: &mut &[u8]) -> Option<[u8; N]> {
    bytes.split_off(..N)?.try_into().ok()
}

impl Set {
    /// By its path below the set's folder.
    fn file(&self, name: impl AsRef<Path>) -> Option<&FileInfo> {
        let path = self.path.join(name);
        self.files.iter().find(|file| file.path == path)
    }
}

impl FileInfo {
    fn name(&self) -> &str {
        self.path.file_name().and_then(|name| name.to_str()).unwrap_or_default()
    }

    /// Up to `length` bytes. Empty if the file has gone or shrunk since it was listed.
    fn read(&self, offset: u64, length: u64) -> Result<Vec<u8>, Unreadable> {
        let mut bytes = vec![0; self.bytes.saturating_sub(offset).min(length) as usize];
        match File::open(&self.path).and_then(|opened| opened.read_exact_at(&mut bytes, offset)) {
            Err(error) if error.kind() == ErrorKind::UnexpectedEof => Ok(Vec::new()),
            other => Ok(if_present(other, &self.path)?.map_or_else(Vec::new, |()| bytes)),
        }
    }

    fn tail(&self, length: u64) -> Result<Vec<u8>, Unreadable> {
        self.read(self.bytes.saturating_sub(length), length)
    }

    /// `None` if it does not parse. Python writes NaN and Infinity into JSON, as for a loss that has diverged.
    fn json<T: serde::de::DeserializeOwned>(&self) -> Result<Option<T>, Unreadable> {
        static STRING_OR_NOT_FINITE: LazyLock<Regex> = LazyLock::new(|| {
            Regex::new(r#"(?s-u)("(?:[^"\\]|\\.)*")|NaN|Infinity"#).expect("the pattern is sound")
        });
        let text = self.read(0, MAX_INDEX_BYTES)?;
        let finite = STRING_OR_NOT_FINITE.replace_all(&text, |found: &Captures| {
            found.get(1).map_or(&b"0"[..], |it| it.as_bytes()).to_vec()
        });
        Ok(serde_json::from_slice(&finite).ok())
    }
}
