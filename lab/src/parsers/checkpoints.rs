//! The validators of checkpoints.

use std::path::Path;
use std::sync::LazyLock;

use relume_protocol::job_file::JobFile;
use relume_runner::Begin;
use relume_runner::applications::AdaptedJob;

use super::{Parser, sample, source, with_files};

const SAMPLES: &str = "runner/src/checkpoint/samples";
/// Each format, its sample, and the file of that which the input takes the place of.
const TARGETS: [(&str, &str, &str); 9] = [
    ("lammps", "one.20.rst", "one.20.rst"),
    ("gromacs", "gromacs/state.cpt", "gromacs/state.cpt"),
    ("torch", "torch/ckpt_7.pt", "torch/ckpt_7.pt"),
    ("torch-dcp", "torch-dcp/step-7", "torch-dcp/step-7/.metadata"),
    ("huggingface", "huggingface/checkpoint-7", "huggingface/checkpoint-7/model.safetensors"),
    ("huggingface", "huggingface/checkpoint-7", "huggingface/checkpoint-7/trainer_state.json"),
    ("orbax", "orbax/7", "orbax/7/default/manifest.ocdbt"),
    ("orbax", "orbax/7", "orbax/7/_CHECKPOINT_METADATA"),
    ("lammps", "many.20.*.rst", "many.20.base.rst"),
];

fn files_below(name: &str) -> Vec<(String, Vec<u8>)> {
    let Ok(entries) = source(SAMPLES).join(name).read_dir() else {
        return vec![(name.into(), sample(&format!("{SAMPLES}/{name}")))];
    };
    entries
        .flatten()
        .flat_map(|entry| files_below(&Path::new(name).join(entry.file_name()).to_string_lossy()))
        .collect()
}

/// The input's first byte picks one of [`TARGETS`], and the rest is its file. Damage is a verdict and never an error,
/// changes no file, and an empty file is never whole.
pub const CHECKPOINTS: Parser = Parser {
    name: "checkpoints",
    seeds: || {
        (0..)
            .zip(TARGETS)
            .map(|(index, (.., name))| [vec![index], sample(&format!("{SAMPLES}/{name}"))].concat())
            .collect()
    },
    check: |bytes| {
        static FILES: LazyLock<Vec<(String, Vec<u8>)>> = LazyLock::new(|| files_below(""));
        let Some((index, bytes)) = bytes.split_first() else { return false };
        let (format, glob, name) = TARGETS[usize::from(*index) % TARGETS.len()];
        let others = FILES
            .iter()
            .filter(|file| file.0.starts_with(glob.split('*').next().unwrap_or(glob)) && file.0 != name);
        let files: Vec<_> =
            others.map(|(name, bytes)| (name.as_str(), &bytes[..])).chain([(name, bytes)]).collect();
        with_files(&files, |folder| {
            let text = format!(
                "command = ['x']\ncheckpoint = {{ format = '{format}', path = '{glob}' }}\nprogress.pattern = '(1)'"
            );
            let file = JobFile::from_text(&folder.join("job.toml"), &text).expect("it is sound");
            let job = AdaptedJob::new(file, None).expect("it is sound");
            let (_, start) = relume_runner::survey(&job, &folder.join("state"), &Begin::Resume)
                .expect("every file can be read");
            assert_eq!(std::fs::read(folder.join(name)).ok().as_deref(), Some(bytes));
            assert!(start.is_none() || !bytes.is_empty());
            start.is_some()
        })
    },
};
