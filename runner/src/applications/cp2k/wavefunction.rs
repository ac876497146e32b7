//! The wavefunction that CP2K saves after each step, from which the next one's SCF can start.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::time::SystemTime;

/// The file's length, if it ends where one of its Fortran records does.
fn length_in_records(path: &Path, since: Option<SystemTime>) -> Option<u64> {
    let file = File::open(path).ok()?;
    let metadata = file.metadata().ok().filter(|it| it.modified().ok() >= since && it.len() > 0)?;
    let mut at = 0;
    while at < metadata.len() {
        let mut length = [0; 4];
        file.read_exact_at(&mut length, at).ok()?;
        at += u64::from(u32::from_ne_bytes(length)) + 8;
    }
    (at == metadata.len()).then_some(at)
}

/// The name of the newest whole one that was written after `since`. A cut may fall between two records, so one that is
/// shorter than its backup is not whole.
pub fn newest_whole(folder: &Path, name: &str, since: Option<SystemTime>) -> Option<String> {
    let measured = [format!("{name}.bak-1"), name.to_owned()]
        .into_iter()
        .filter_map(|name| Some((length_in_records(&folder.join(&name), since)?, name)));
    measured.max_by_key(|(length, _)| *length).map(|(_, name)| name)
}

#[cfg(test)]
mod tests {
    use super::*;
    use relume_host::testing::write;

    #[test]
    fn a_torn_wavefunction_gives_way_to_its_backup() {
        let folder = tempfile::tempdir().unwrap();
        let whole = [4_u32, 7, 4, 8, 1, 2, 8].map(u32::to_ne_bytes).concat();
        write(&folder.path().join("w.bak-1"), &whole);
        for length in 0..=whole.len() {
            write(&folder.path().join("w"), &whole[..length]);
            let expected = if length == whole.len() { "w" } else { "w.bak-1" };
            assert_eq!(newest_whole(folder.path(), "w", None).unwrap(), expected, "{length}");
        }
    }
}
