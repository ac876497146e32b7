//! OpenFOAM's time folders: `0.5`, or `processor0/0.5` and its like for each rank, or the collated `processors4/0.5`.
//!
//! A solver writes `uniform/time` first, and then each field in turn under its final name. Nothing marks the end of a
//! save, so whether a field is missing can only be told from the other ranks and from the save before.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use super::{Check, one_set};
use crate::checkpoint::listing::{Match, Unreadable, gather, if_present};
use crate::checkpoint::{FileInfo, Set};

const HEADER_BYTES: u64 = 4096;
/// A field that is this much older than `uniform/time` is left from another run. A copy scrambles times by less.
const STALE_NANOS: i128 = 10_000_000_000;

fn name(path: &Path) -> &str {
    path.file_name().and_then(|name| name.to_str()).unwrap_or_default()
}

pub fn time_of(folder: &Path) -> Option<f64> {
    name(folder).parse().ok().filter(|time: &f64| time.is_finite())
}

/// The time folders in a case or in one rank's folder, earliest first.
pub fn time_folders(parent: &Path) -> Vec<PathBuf> {
    let paths = parent.read_dir().into_iter().flatten().flatten().map(|entry| entry.path());
    let mut timed: Vec<_> =
        paths.filter_map(|path| Some((time_of(&path)?, path))).filter(|it| it.1.is_dir()).collect();
    timed.sort_by(|a, b| a.0.total_cmp(&b.0));
    timed.into_iter().map(|(_, path)| path).collect()
}

/// What the folders of all ranks of one run have in common: `processor`, or `processors4` for `processors4_0-1`.
pub fn rank_prefix(folder: &Path) -> Option<&str> {
    let is_number = |text: &str| !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit());
    let collated = name(folder).split('_').next()?;
    if collated.strip_prefix("processors").is_some_and(is_number) {
        return Some(collated);
    }
    name(folder).strip_prefix("processor").is_some_and(is_number).then_some("processor")
}

/// The same time's folder for every rank, whether or not it is there.
fn shares(folder: &Path) -> Vec<PathBuf> {
    let rank = folder.parent().unwrap_or(folder);
    let (Some(prefix), Some(case)) = (rank_prefix(rank), rank.parent()) else {
        return vec![folder.to_owned()];
    };
    let ranks = case.read_dir().into_iter().flatten().flatten().map(|entry| entry.path());
    ranks.filter(|other| rank_prefix(other) == Some(prefix)).map(|other| other.join(name(folder))).collect()
}

fn is_time_file(file: &FileInfo) -> bool {
    file.path.ends_with("uniform/time") || file.path.ends_with("uniform/time.gz")
}

/// Initial conditions have no `uniform/time`, and nor does a folder that a function object has made.
pub(super) fn group(matches: Vec<Match>) -> Vec<Set> {
    let mut sets: BTreeMap<PathBuf, Set> = BTreeMap::new();
    for mut found in matches.into_iter().filter(|found| time_of(&found.path).is_some()) {
        let rank = found.path.parent().unwrap_or(&found.path);
        let key = rank.with_file_name(rank_prefix(rank).unwrap_or(name(rank))).join(name(&found.path));
        match sets.get_mut(&key) {
            Some(set) => set.files.append(&mut found.files),
            None => drop(sets.insert(key, one_set(found))),
        }
    }
    sets.into_values().filter(|set| set.files.iter().any(is_time_file)).collect()
}

pub(super) fn inspect(set: &mut Set) -> Result<Check, Unreadable> {
    set.step = set.files.iter().find(|file| is_time_file(file)).map(time_index).transpose()?.flatten();
    Ok(fault(&set.path, &set.files)?.map_or(Check::Sealed, Check::torn))
}

/// What a time folder holds, with those of the other ranks.
#[derive(Debug, PartialEq)]
pub enum Contents {
    /// Fields that no solver has written, such as initial conditions.
    Prepared,
    Saved {
        index: u64,
    },
    Torn,
}

pub fn contents(folder: &Path) -> Result<Contents, Unreadable> {
    let mut files = Vec::new();
    for share in shares(folder) {
        gather(&share, &mut files)?;
    }
    Ok(match files.iter().find(|file| is_time_file(file)) {
        None if !files.is_empty() => Contents::Prepared,
        Some(file) if fault(folder, &files)?.is_none() => {
            time_index(file)?.map_or(Contents::Torn, |index| Contents::Saved { index })
        }
        _ => Contents::Torn,
    })
}

fn is_compressed(file: &FileInfo) -> bool {
    file.name().ends_with(".gz")
}

fn time_index(file: &FileInfo) -> Result<Option<u64>, Unreadable> {
    let mut bytes = file.read(0, HEADER_BYTES)?;
    if is_compressed(file) {
        let packed = std::mem::take(&mut bytes);
        let _ = flate2::read::GzDecoder::new(packed.as_slice()).take(HEADER_BYTES).read_to_end(&mut bytes);
    }
    let text = String::from_utf8_lossy(&bytes);
    Ok(text
        .lines()
        .find_map(|line| line.trim().strip_prefix("index")?.strip_suffix(';')?.trim().parse().ok()))
}

/// Why the files of a time folder and its like are no whole save.
fn fault(folder: &Path, files: &[FileInfo]) -> Result<Option<String>, Unreadable> {
    let shown = |path: &Path| path.strip_prefix(folder).unwrap_or(path).display().to_string();
    let mut by_share: BTreeMap<PathBuf, Vec<&FileInfo>> =
        shares(folder).into_iter().map(|it| (it, vec![])).collect();
    for file in files {
        if let Some(share) = file.path.ancestors().find(|above| by_share.contains_key(*above)) {
            by_share.entry(share.to_owned()).or_default().push(file);
        }
    }
    let field = |file: &FileInfo| file.name().trim_end_matches(".gz").to_owned();
    let mut fields_of_others: Option<BTreeSet<String>> = None;
    let initial = folder.parent().map(time_folders).unwrap_or_default().into_iter().next();
    let is_initial_field = |file: &FileInfo| {
        let names = [field(file), format!("{}.gz", field(file))];
        initial
            .as_ref()
            .is_some_and(|first| first != folder && names.iter().any(|name| first.join(name).exists()))
    };
    for (share, files) in &by_share {
        let fields = || files.iter().filter(|file| file.path.parent() == Some(share));
        let names: BTreeSet<String> = fields().map(|file| field(file)).collect();
        if files.iter().all(|file| file.path.starts_with(share.join("uniform"))) {
            return Ok(Some(format!("{} has no fields", share.display())));
        } else if *fields_of_others.get_or_insert_with(|| names.clone()) != names {
            return Ok(Some("its processors have different fields".into()));
        }
        let begun = files.iter().find(|file| is_time_file(file)).map_or(0, |file| file.modified_nanos);
        if let Some(old) =
            fields().find(|file| file.modified_nanos + STALE_NANOS < begun && is_initial_field(file))
        {
            return Ok(Some(format!("{} is left from an earlier run", shown(&old.path))));
        }
        let last_written =
            files.iter().filter(|file| is_compressed(file)).map(|file| file.modified_nanos).max();
        for file in files {
            if is_cut(file, Some(file.modified_nanos) == last_written)? {
                return Ok(Some(format!("{} is cut short", shown(&file.path))));
            }
        }
    }
    Ok(None)
}

/// Only unpacking shows whether a compressed file is whole, so that is done just for the one that a kill could cut.
fn is_cut(file: &FileInfo, was_written_last: bool) -> Result<bool, Unreadable> {
    if file.bytes == 0 {
        return Ok(true);
    } else if is_compressed(file) {
        let Some(opened) = if_present(File::open(&file.path), &file.path)? else { return Ok(true) };
        let mut unpacked = flate2::read::GzDecoder::new(opened);
        return Ok(was_written_last && std::io::copy(&mut unpacked, &mut std::io::sink()).is_err());
    }
    let head = file.read(0, HEADER_BYTES)?;
    let text = String::from_utf8_lossy(&head);
    if !text.starts_with("/*") && !text.starts_with("FoamFile") {
        // Such as a table that a function object has written.
        return Ok(false);
    } else if text.contains("decomposedBlockData") {
        return lacks_blocks(file, &text);
    }
    // A file that was edited by hand may lack the closing line of stars.
    let tail = file.tail(256)?;
    let last_line = tail.trim_ascii_end().rsplit(|&byte| byte == b'\n').next().unwrap_or_default();
    let has_body =
        !text.trim_end().ends_with('}') || text.matches("\n}").count() > 1 || file.bytes > HEADER_BYTES;
    Ok(!((last_line.starts_with(b"// ****") && last_line.ends_with(b"* //"))
        || (last_line == b"}" && has_body)))
}

/// A collated file has a block for each rank: a comment with its number, its length, and its bytes in parentheses.
fn lacks_blocks(file: &FileInfo, head: &str) -> Result<bool, Unreadable> {
    let declared = head
        .lines()
        .find_map(|line| line.trim().strip_prefix("blocks")?.strip_suffix(';')?.trim().parse().ok());
    let Some(mut at) = head.find("// Processor").or_else(|| head.find("// processor")).map(|at| at as u64)
    else {
        return Ok(true);
    };
    let mut blocks = 0_u64;
    loop {
        let bytes = file.read(at, 256)?;
        let Some(open) = bytes.iter().position(|&byte| byte == b'(') else {
            let is_begun = bytes.to_ascii_lowercase().windows(9).any(|word| word == b"processor");
            return Ok(is_begun || blocks < declared.unwrap_or(1));
        };
        let before = String::from_utf8_lossy(&bytes[..open]);
        let Some(length) = before.split_whitespace().last().and_then(|word| word.parse::<u32>().ok()) else {
            return Ok(true);
        };
        at += open as u64 + u64::from(length) + 2;
        if file.read(at - 1, 1)? != b")" {
            return Ok(true);
        }
        blocks += 1;
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::time::{Duration, SystemTime};

    use super::*;
    use relume_host::testing::write;

    const HEADER: &str = "FoamFile\n{\n    class x;\n}\n// * * * * //\n\n";
    const END: &str = "\n// ******** //";

    fn save(folder: &Path, fields: &[&str]) {
        write(&folder.join("uniform/time"), format!("{HEADER}index 20;\n{END}"));
        for field in fields {
            write(&folder.join(field), format!("{HEADER}internalField 2\n(\n(1 2 3)\n(4 5 6)\n)\n;{END}"));
        }
    }

    #[test]
    fn a_save_needs_the_same_fields_from_every_rank() {
        let case = tempfile::tempdir().unwrap();
        let [first, second] = ["processor0/0.1", "processor1/0.1"].map(|name| case.path().join(name));
        write(&case.path().join("processor1/0/U"), "prepared");
        assert_eq!(contents(&case.path().join("processor1/0")).unwrap(), Contents::Prepared);
        save(&first, &["U", "p"]);
        for fields in [&[][..], &["U"], &["U", "p"]] {
            assert_eq!(contents(&first).unwrap(), Contents::Torn, "before {fields:?}");
            save(&second, fields);
        }
        assert_eq!(contents(&first).unwrap(), Contents::Saved { index: 20 });

        write(&case.path().join("processor0/0/U"), "prepared");
        let long_ago = SystemTime::now() - Duration::from_secs(60);
        File::open(first.join("U")).unwrap().set_modified(long_ago).unwrap();
        assert_eq!(contents(&first).unwrap(), Contents::Torn);
    }

    #[test]
    fn no_cut_of_a_plain_or_compressed_or_collated_field_is_whole() {
        let case = tempfile::tempdir().unwrap();
        let folder = case.path().join("2");
        save(&folder, &["U"]);
        let plain = std::fs::read(folder.join("U")).unwrap();
        let mut packer = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::default());
        packer.write_all(&plain).unwrap();
        let collated = "FoamFile\n{\n class decomposedBlockData;\n blocks 2;\n}\n// Processor0\n\n3\n(a)b)\n// Processor1\n\n2\n(cd)";
        for (name, bytes) in [("p", plain), ("k.gz", packer.finish().unwrap()), ("T", collated.into())] {
            for length in (0..=bytes.len()).filter(|length| !(1.."FoamFile".len()).contains(length)) {
                write(&folder.join(name), &bytes[..length]);
                assert_eq!(
                    contents(&folder).unwrap() == Contents::Torn,
                    length < bytes.len(),
                    "{name} {length}"
                );
            }
        }
    }
}
