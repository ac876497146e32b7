//! The files that a job's globs match.

use std::collections::{BTreeMap, HashSet};
use std::io::{self, ErrorKind};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use super::name::Name;
use super::{FileInfo, Set};

const MOST_FILES: usize = 200_000;
const MOST_ENTRIES: usize = 1_000_000;
/// Endings of names that writers use until they are done.
const TEMPORARY: [&str; 5] = [".tmp", ".temp", ".part", ".partial", "~"];

#[derive(Debug, thiserror::Error)]
#[error("cannot read {path:?}: {cause}")]
pub struct Unreadable {
    path: PathBuf,
    cause: io::Error,
}

impl Unreadable {
    pub(super) fn at(path: &Path) -> impl FnOnce(io::Error) -> Self {
        move |cause| Self { path: path.to_owned(), cause }
    }
}

/// What vanishes while it is being looked at is simply not there.
pub fn if_present<T>(result: io::Result<T>, path: &Path) -> Result<Option<T>, Unreadable> {
    match result {
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => Ok(None),
        other => other.map(Some).map_err(Unreadable::at(path)),
    }
}

/// A link that leads back to itself is no more a checkpoint than one that leads nowhere.
fn is_circular(error: &io::Error) -> bool {
    error.raw_os_error() == Some(libc::ELOOP)
}

/// A glob, split at its first wildcard.
#[derive(Clone, Debug, PartialEq)]
pub struct Glob {
    /// The deepest folder that it names outright.
    pub base: PathBuf,
    /// Below `base`.
    rest: String,
}

impl Glob {
    pub fn new(folder: &Path, pattern: &str) -> Self {
        let pattern = pattern.trim_end_matches('/');
        let literal = &pattern[..pattern.find(is_wildcard).unwrap_or(pattern.len())];
        let (base, rest) = pattern.split_at(literal.rfind('/').map_or(0, |slash| slash + 1));
        Self { base: folder.join(base).components().collect(), rest: rest.to_owned() }
    }

    /// A match without the numbers that stand before the glob's first wildcard.
    fn varying<'a>(&self, below_base: &'a str) -> &'a str {
        let Some(wildcard) = self.rest.find(is_wildcard) else { return "" };
        let fixed = self.rest[..wildcard].rfind(|c: char| c.is_ascii_digit()).map_or(0, |digit| digit + 1);
        below_base.get(fixed..).unwrap_or_default()
    }

    /// Hidden and temporary names match only a glob that spells them out.
    fn passes_over(&self, below_base: &str) -> bool {
        let is_hidden = |path: &str| path.split('/').any(|name| name.starts_with('.'));
        (is_hidden(below_base) && !is_hidden(&self.rest))
            || (is_temporary(below_base) && !is_temporary(&self.rest))
    }
}

pub fn is_temporary(path: &str) -> bool {
    path.split('/').any(|name| TEMPORARY.iter().any(|end| name.ends_with(end)))
}

fn past_limit(path: &Path, problem: &str) -> Unreadable {
    Unreadable::at(path)(io::Error::new(ErrorKind::QuotaExceeded, problem))
}

/// A folder's size is at least its count of entries wherever it has one, so small ones need not be counted.
fn is_overfull(folder: &Path) -> bool {
    folder.metadata().is_ok_and(|it| it.len() > MOST_ENTRIES as u64)
        && folder.read_dir().is_ok_and(|mut it| it.nth(MOST_ENTRIES).is_some())
}

fn is_wildcard(c: char) -> bool {
    matches!(c, '*' | '?' | '[')
}

/// A file or folder that a glob matched.
#[derive(Debug)]
pub struct Match {
    pub path: PathBuf,
    pub(super) name: Name,
    /// The file itself, or those below the folder.
    pub(super) files: Vec<FileInfo>,
}

/// The matches of `globs`, and those of `named` that exist, by path.
pub fn list<'a>(globs: &[Glob], named: impl Iterator<Item = &'a PathBuf>) -> Result<Vec<Match>, Unreadable> {
    let mut names: BTreeMap<PathBuf, Name> = BTreeMap::new();
    for glob in globs {
        // The glob library takes a folder that it cannot look up for one that is not there.
        if if_present(std::fs::read_dir(&glob.base), &glob.base)?.is_none() {
            continue;
        } else if is_overfull(&glob.base) {
            return Err(past_limit(
                &glob.base,
                "it has more than the limit of 1,000,000 entries; move old ones away",
            ));
        }
        let pattern = format!("{}/{}", glob::Pattern::escape(&glob.base.to_string_lossy()), glob.rest);
        let found = glob::glob(&pattern).map_err(io::Error::other).map_err(Unreadable::at(&glob.base))?;
        for path in found {
            let path = match path {
                Ok(path) => path,
                // Such as `lost+found`: what the job's user may not enter, the job did not write.
                Err(error) if error.error().kind() == ErrorKind::PermissionDenied => continue,
                Err(error) if is_circular(error.error()) => continue,
                Err(error) => return Err(Unreadable { path: error.path().to_owned(), cause: error.into() }),
            };
            let Some(below_base) = path.strip_prefix(&glob.base).ok().and_then(Path::to_str) else {
                continue;
            };
            if !glob.passes_over(below_base) {
                let name = Name::read(glob.varying(below_base));
                names.insert(path, name);
            }
        }
    }
    // Beside `s.1.pt`, `last.pt` may be a checkpoint. `log.txt` is not.
    let numbered = names.iter().filter(|(_, name)| !name.numbers.is_empty());
    let endings: HashSet<_> = numbered.map(|(path, _)| path.extension().map(ToOwned::to_owned)).collect();
    let is_alike =
        |path: &Path| path.extension().is_none_or(|ending| endings.contains(&Some(ending.to_owned())));
    names.retain(|path, _| endings.is_empty() || is_alike(path));
    // A link such as `latest` is another name for a save, and may lead elsewhere by the time that it is read.
    let (links, others): (Vec<_>, Vec<_>) = names.keys().cloned().partition(|path| path.is_symlink());
    if !links.is_empty() {
        let targets: HashSet<_> = others.iter().filter_map(|path| path.canonicalize().ok()).collect();
        for link in links.iter().filter(|link| link.canonicalize().is_ok_and(|it| targets.contains(&it))) {
            names.remove(link);
        }
    }
    for path in named {
        names.entry(path.clone()).or_default();
    }

    let mut matches = Vec::new();
    for (path, name) in names {
        let mut files = Vec::new();
        if gather(&path, &mut files)? {
            matches.push(Match { path, name, files });
        }
    }
    Ok(matches)
}

pub(super) fn is_as_listed(set: &Set) -> Result<bool, Unreadable> {
    let mut now = Vec::new();
    for file in &set.files {
        gather(&file.path, &mut now)?;
    }
    Ok(now == set.files)
}

/// Adds the file at `path`, or those below it. False if nothing is there.
pub(super) fn gather(path: &Path, files: &mut Vec<FileInfo>) -> Result<bool, Unreadable> {
    let metadata = match std::fs::metadata(path) {
        Err(error) if is_circular(&error) => None,
        other => if_present(other, path)?,
    };
    let Some(metadata) = metadata else { return Ok(false) };
    if metadata.is_file() && files.len() >= MOST_FILES {
        return Err(past_limit(path, "its checkpoint has more than the limit of 200,000 files"));
    } else if metadata.is_file() {
        let nanos = |seconds: i64, nanos: i64| i128::from(seconds) * 1_000_000_000 + i128::from(nanos);
        let modified_nanos = nanos(metadata.mtime(), metadata.mtime_nsec());
        files.push(FileInfo {
            path: path.to_owned(),
            id: (metadata.dev(), metadata.ino()),
            bytes: metadata.len(),
            modified_nanos,
            touched_since: nanos(metadata.ctime(), metadata.ctime_nsec()) > modified_nanos,
        });
    } else if metadata.is_dir() {
        for entry in if_present(std::fs::read_dir(path), path)?.into_iter().flatten() {
            let below = entry.map_err(Unreadable::at(path))?.path();
            // A link to a folder could lead round in a circle.
            if !(below.is_symlink() && below.is_dir()) {
                gather(&below, files)?;
            }
        }
    }
    Ok(metadata.is_file() || metadata.is_dir())
}
