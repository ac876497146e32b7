//! Each format on what its own library wrote. `samples` holds those files, and the scripts that made them.

use std::process::Command;
use std::time::{Duration, SystemTime};

use relume_host::testing::write;

use super::*;
use crate::checkpoint::listing::gather;
use crate::checkpoint::{Ending, Tracker};

/// A job whose one setting is its format, in a folder with a copy of that format's sample.
struct Saved {
    job: Job,
    _root: tempfile::TempDir,
}

impl Saved {
    fn new(format: Format, below: &str) -> Self {
        let root = tempfile::tempdir().unwrap();
        let text = format!("command = ['gmx', 'mdrun']\ncheckpoint.format = '{format}'");
        let saved = Self { job: Job::from_text(&root.path().join("job.toml"), &text).unwrap(), _root: root };
        let samples = format!("{}/src/checkpoint/samples/{format}/.", env!("CARGO_MANIFEST_DIR"));
        assert!(Command::new("cp").arg("-r").arg(samples).arg(saved.path(below)).status().unwrap().success());
        let _ = std::fs::remove_file(saved.path("make.sh"));
        saved.files().iter().for_each(|file| saved.rewrite(file, &std::fs::read(file).unwrap()));
        saved
    }

    fn path(&self, name: &str) -> PathBuf {
        self.job.folder.join(name)
    }

    fn files(&self) -> Vec<PathBuf> {
        let mut files = Vec::new();
        gather(&self.job.folder, &mut files).unwrap();
        files.into_iter().map(|file| file.path).collect()
    }

    /// All files have one time, so that only their bytes can give a cut away.
    fn rewrite(&self, path: &Path, bytes: &[u8]) {
        write(path, bytes);
        File::options()
            .write(true)
            .open(path)
            .unwrap()
            .set_modified(SystemTime::UNIX_EPOCH + Duration::from_secs(1 << 30))
            .unwrap();
    }

    fn resume(&self) -> Option<crate::checkpoint::Resume> {
        let tracker = Tracker::new(
            self.job.checkpoint.as_ref().unwrap(),
            &self.job.folder,
            &self.path(".relume"),
            &[],
            Default::default(),
        );
        tracker.survey(Ending::Abrupt).unwrap().1.resume
    }

    fn chosen(&self) -> Option<String> {
        Some(self.resume()?.path.strip_prefix(&self.job.folder).unwrap().display().to_string())
    }

    fn rename(&self, from: &str, to: &str) {
        std::fs::rename(self.path(from), self.path(to)).unwrap();
    }
}

#[test]
fn each_format_finds_its_sample_whole_and_passes_over_any_cut() {
    // What has no length of its own that a cut would contradict.
    let is_bare = |path: &Path| {
        path.ends_with("commit_success.txt") || path.ends_with("0bd873470f9f36d4e4488aa3534983a3")
    };
    for (format, below, whole) in [
        (Format::Gromacs, "", "state.cpt"),
        (Format::Torch, "checkpoints", "checkpoints/ckpt_7.pt"),
        (Format::TorchDcp, "checkpoints", "checkpoints/step-7"),
        (Format::HuggingFace, "out", "out/checkpoint-7"),
        (Format::Orbax, "checkpoints", "checkpoints/7"),
    ] {
        let saved = Saved::new(format, below);
        assert_eq!(saved.chosen().as_deref(), Some(whole));
        for path in saved.files().into_iter().filter(|path| !is_bare(path)) {
            let bytes = std::fs::read(&path).unwrap();
            let end = if path.extension().is_some_and(|it| it == "json") {
                bytes.trim_ascii_end().len()
            } else {
                bytes.len()
            };
            for length in (0..end).filter(|length| *length < 40 || end - length < 110 || length % 97 == 0) {
                saved.rewrite(&path, &bytes[..length]);
                assert_eq!(saved.chosen(), None, "{path:?} cut at {length}");
            }
            saved.rewrite(&path, &bytes);
        }
        assert_eq!(saved.chosen().as_deref(), Some(whole));
    }
}

#[test]
fn gromacs_falls_back_on_the_one_before_and_goes_on_in_new_files_if_its_outputs_are_gone() {
    let saved = Saved::new(Format::Gromacs, "");
    assert_eq!(saved.resume().unwrap().step, Some(200));
    let bytes = std::fs::read(saved.path("state.cpt")).unwrap();
    saved.rename("state.cpt", "state_prev.cpt");
    write(&saved.path("state_step300.cpt"), &bytes[..900]);
    assert_eq!(saved.chosen().unwrap(), "state_prev.cpt");

    let last_word = || resume_command(&saved.job, &saved.path("state_prev.cpt")).pop().unwrap();
    assert_eq!(last_word(), "-noappend");
    ["md.log", "ener.edr"].iter().for_each(|output| write(&saved.path(output), [0; 100_000]));
    assert!(last_word().ends_with("state_prev.cpt"));
}

#[test]
fn a_dcp_folder_that_is_being_overwritten_is_not_whole() {
    let saved = Saved::new(Format::TorchDcp, "checkpoints");
    let shard = saved.path("checkpoints/step-7/__0_1.distcp");
    write(&shard, std::fs::read(&shard).unwrap());
    assert_eq!(saved.chosen(), None);
    std::fs::remove_file(shard).unwrap();
    assert_eq!(saved.chosen(), None);
}

#[test]
fn trainer_folders_go_by_number_and_need_every_ranks_file_and_no_mark() {
    let saved = Saved::new(Format::HuggingFace, "out");
    for step in [900, 1000] {
        assert!(
            Command::new("cp")
                .arg("-a")
                .args(["out/checkpoint-7".into(), format!("out/checkpoint-{step}")].map(|it| saved.path(&it)))
                .status()
                .unwrap()
                .success()
        );
    }
    assert_eq!(saved.chosen().unwrap(), "out/checkpoint-1000");
    saved.rename("out/checkpoint-1000/rng_state.pth", "out/checkpoint-1000/rng_state_0.pth");
    assert_eq!(saved.chosen().unwrap(), "out/checkpoint-900");
    saved.rewrite(&saved.path("out/checkpoint-900/checkpoint-is-incomplete.txt"), b"");
    assert_eq!(saved.chosen().unwrap(), "out/checkpoint-7");
}

#[test]
fn an_orbax_folder_with_a_temporary_name_is_whole_only_with_its_mark() {
    let saved = Saved::new(Format::Orbax, "checkpoints");
    saved.rename("checkpoints/7", "checkpoints/7.orbax-checkpoint-tmp-3");
    assert!(saved.chosen().is_some());
    std::fs::remove_file(saved.path("checkpoints/7.orbax-checkpoint-tmp-3/commit_success.txt")).unwrap();
    assert_eq!(saved.chosen(), None);
}

#[test]
fn pythons_words_for_numbers_that_json_lacks_do_not_tear_a_trainers_state() {
    let saved = Saved::new(Format::HuggingFace, "out");
    let state = "{\n  \"global_step\": 7,\n  \"losses\": [\n    NaN,\n    -Infinity,\n    NaN\n  ],\n  \"best\": NaN\n}\n";
    saved.rewrite(&saved.path("out/checkpoint-7/trainer_state.json"), state.as_bytes());
    assert_eq!(saved.chosen().unwrap(), "out/checkpoint-7");
}

#[test]
fn a_dcp_folder_may_have_metadata_for_each_rank() {
    let saved = Saved::new(Format::TorchDcp, "checkpoints");
    saved.rename("checkpoints/step-7/.metadata", "checkpoints/step-7/__0.metadata");
    assert_eq!(saved.chosen().unwrap(), "checkpoints/step-7");
    saved.rename("checkpoints/step-7/__0.metadata", "checkpoints/step-7/__1.metadata");
    assert_eq!(saved.chosen(), None);
}

#[test]
fn a_copy_of_a_dcp_folder_is_whole_though_its_metadata_was_copied_first() {
    let saved = Saved::new(Format::TorchDcp, "original");
    let copy = "mkdir -p checkpoints/step-7; cd original/step-7
        for file in .metadata __0_0.distcp __0_1.distcp; do cp $file ../../checkpoints/step-7; sleep 0.02; done";
    assert!(Command::new("sh").args(["-ec", copy]).current_dir(saved.path("")).status().unwrap().success());
    assert_eq!(saved.chosen().unwrap(), "checkpoints/step-7");
}
