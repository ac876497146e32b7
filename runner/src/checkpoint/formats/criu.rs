//! The folders that [`crate::criu`] dumps into. It writes a manifest last, once the images are on disk.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::{Check, torch};
use crate::checkpoint::Set;
use crate::checkpoint::listing::Unreadable;

pub const MANIFEST: &str = "relume.json";
pub const VERSION: u32 = 1;

#[derive(Serialize, Deserialize)]
pub struct Manifest {
    pub version: u32,
    /// The job's standard output and error, as `/proc` named them.
    #[serde(default)]
    pub pipes: [String; 2],
    /// The length of each image.
    #[serde(default)]
    pub images: BTreeMap<String, u64>,
}

pub(super) fn inspect(set: &Set) -> Result<Check, Unreadable> {
    let manifest = set.file(MANIFEST).map(|file| file.json::<Manifest>()).transpose()?.flatten();
    let Some(manifest) = manifest else { return Ok(Check::torn("CRIU did not finish it")) };
    if manifest.version > VERSION {
        return Ok(Check::torn(format!("a newer relume wrote it (format {})", manifest.version)));
    }
    for (name, bytes) in manifest.images {
        match set.file(&name) {
            None => return Ok(Check::torn(format!("it lacks {name}"))),
            Some(file) if file.bytes < bytes => return Ok(torch::cut_short(file)),
            Some(_) => {}
        }
    }
    Ok(Check::WHOLE)
}
