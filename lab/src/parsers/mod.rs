//! Each parser that relume has of its own, as a function of any bytes that panics if a promise is broken.
//!
//! The test here feeds them seeded mutations of real input, and `fuzz/` feeds them whatever libFuzzer finds.

mod checkpoints;
mod host;
mod recorded;
mod wire;

use std::path::{Path, PathBuf};

pub struct Parser {
    pub name: &'static str,
    /// Returns whether the bytes were taken for sound.
    pub check: fn(&[u8]) -> bool,
    /// Input that is.
    pub seeds: fn() -> Vec<Vec<u8>>,
}

pub const ALL: [Parser; 9] = [
    host::PROC,
    host::NOTIFY,
    wire::FRAMES,
    wire::COUNTERS,
    wire::SPOOL,
    checkpoints::CHECKPOINTS,
    recorded::JOB_LOGS,
    recorded::FAILURES,
    recorded::MODEL,
];

/// Writes files in a folder of this thread's, which is emptied first.
fn with_files<T>(files: &[(&str, &[u8])], read: impl FnOnce(&Path) -> T) -> T {
    thread_local!(static FOLDER: tempfile::TempDir = tempfile::tempdir_in("/dev/shm").expect("there is shared memory"));
    let folder = FOLDER.with(|folder| folder.path().join("files"));
    let _ = std::fs::remove_dir_all(&folder);
    for (path, bytes) in files.iter().map(|(name, bytes)| (folder.join(name), bytes)) {
        std::fs::create_dir_all(path.parent().unwrap_or(&folder))
            .and_then(|()| std::fs::write(path, bytes))
            .expect("there is room");
    }
    read(&folder)
}

/// A file of the source tree.
fn sample(path: &str) -> Vec<u8> {
    std::fs::read(source(path)).expect("the samples are there")
}

fn source(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(path)
}

#[cfg(test)]
mod tests {
    use super::*;

    const EDGES: [&[u8]; 10] = [
        b"18446744073709551615",
        b"9223372036854775807",
        b"4294967295",
        b"-1",
        b"0",
        b"1e308",
        b"NaN",
        &[0xff; 9],
        b"\n",
        b"",
    ];

    fn mutate(bytes: &mut Vec<u8>, rng: &mut fastrand::Rng) {
        let from = rng.usize(..=bytes.len());
        let to = bytes.len().min(from + rng.usize(..12));
        let digits = bytes[from..].iter().position(u8::is_ascii_digit).map(|at| {
            from + at..from + at + bytes[from + at..].iter().take_while(|byte| byte.is_ascii_digit()).count()
        });
        match (rng.u8(..6), digits) {
            (0, _) => bytes.truncate(from),
            (1, _) => bytes[from..to].iter_mut().take(rng.usize(1..3)).for_each(|byte| *byte = rng.u8(..)),
            (2, _) => drop(bytes.splice(from..from, bytes[from..to].to_vec())),
            (3 | 4, Some(number)) => drop(bytes.splice(number, EDGES[rng.usize(..7)].to_vec())),
            _ => drop(bytes.splice(from..to, EDGES[rng.usize(..EDGES.len())].to_vec())),
        }
    }

    #[test]
    fn each_parser_takes_its_seeds_and_keeps_its_promises_for_mutations_of_them() {
        let rounds = std::env::var("RELUME_TEST_ROUNDS").map_or(1500, |rounds| rounds.parse().unwrap());
        for Parser { name, check, seeds } in ALL {
            let (seeds, mut rng) = (seeds(), fastrand::Rng::with_seed(1));
            assert!(seeds.iter().all(|seed| check(seed)), "{name}");
            let taken = (0..rounds).filter(|round| {
                let mut bytes = seeds[round % seeds.len()].clone();
                (0..rng.u8(1..4)).for_each(|_| mutate(&mut bytes, &mut rng));
                std::panic::catch_unwind(|| check(&bytes)).unwrap_or_else(|_| panic!("{name}, round {round}"))
            });
            // Otherwise the mutations would never get past its first check, or never meet one.
            assert!((1..rounds).contains(&taken.count()), "{name}");
        }
    }
}
