//! Orbax's folders, one for each step.
//!
//! It commits one by renaming it or, on a store that cannot rename, by adding a file. Beyond that, its metadata and
//! the manifests and trees of TensorStore's OCDBT show a cut. A file of bare array data does not.

use serde::de::IgnoredAny;

use super::{Check, take, torch};
use crate::checkpoint::listing::Unreadable;
use crate::checkpoint::name::Name;
use crate::checkpoint::{FileInfo, Set};

const TEMPORARY: &str = ".orbax-checkpoint-tmp";
const COMMITTED: &str = "commit_success.txt";
const METADATA: &str = "_CHECKPOINT_METADATA";
const JSON_FILES: [&str; 3] = [METADATA, "_METADATA", "_sharding"];
const MANIFEST_MAGIC: [u8; 4] = [0x0c, 0xdb, 0x3a, 0x2a];
const TREE_MAGIC: [u8; 4] = [0x0c, 0xdb, 0x20, 0xde];

/// A temporary name ends in a number that is no step.
pub fn named_as_when_done(mut set: Set) -> Set {
    if let Some((_, counter)) = set.path.to_string_lossy().rsplit_once(TEMPORARY) {
        let steps = set.name.numbers.len().saturating_sub(Name::read(counter).numbers.len());
        set.name.numbers.truncate(steps);
    }
    set
}

pub fn inspect(set: &Set) -> Result<Check, Unreadable> {
    #[derive(serde::Deserialize)]
    struct Metadata {
        commit_timestamp_nsecs: Option<u64>,
    }
    let parent = set.path.parent().unwrap_or(&set.path);
    let is_temporary = |path: &std::path::Path| {
        path.strip_prefix(parent).is_ok_and(|it| it.to_string_lossy().contains(TEMPORARY))
    };
    let is_marked = set.file(COMMITTED).is_some();
    let uncommitted = || Ok(Check::torn("Orbax has not committed it"));
    if set.files.is_empty() || (!is_marked && set.files.iter().any(|file| is_temporary(&file.path))) {
        return uncommitted();
    }
    for file in &set.files {
        if is_cut(file)? {
            return Ok(torch::cut_short(file));
        }
    }
    // Older releases write no such file.
    match set.file(METADATA).map(FileInfo::json::<Metadata>).transpose()?.flatten() {
        Some(Metadata { commit_timestamp_nsecs: None }) if !is_marked => uncommitted(),
        _ => Ok(Check::WHOLE),
    }
}

fn is_cut(file: &FileInfo) -> Result<bool, Unreadable> {
    let is_in = |folder: &str| file.path.parent().is_some_and(|parent| parent.ends_with(folder));
    if JSON_FILES.contains(&file.name()) || is_in("array_metadatas") {
        return Ok(file.json::<IgnoredAny>()?.is_none());
    }
    let is_manifest = file.name() == "manifest.ocdbt";
    if !is_manifest && !is_in("d") {
        return Ok(false);
    }
    let head = file.read(0, 12)?;
    let head = &mut &head[..];
    Ok(match (take(head), take(head).map(u64::from_le_bytes)) {
        (Some(MANIFEST_MAGIC | TREE_MAGIC), Some(length)) => file.bytes < length,
        (_, length) => is_manifest || length.is_none(),
    })
}
