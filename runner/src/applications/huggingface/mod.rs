//! The Trainer of Hugging Face's Transformers, and those that are built on it.

use relume_protocol::job_file::{Defaults, Format};

use super::adapter::{Adapted, Application, Invocation, Refusal};
use super::python::{Hooks, Library, Sources};

pub(super) const APPLICATION: Application = Application { format: Format::HuggingFace, recognise, adapt };

const LIBRARY: Library = Library {
    package: "relume_huggingface",
    watched: &["transformers.trainer"],
    files: &[
        ("relume_huggingface/__init__.py", include_str!("relume_huggingface/__init__.py")),
        ("relume_huggingface/training.py", include_str!("relume_huggingface/training.py")),
    ],
    description: "lines that Python loads at its start give the checkpoint to the Trainer's train",
};
/// A script that has one of these takes `--resume_from_checkpoint`.
const FLAG_PARSERS: [&str; 3] = ["--resume_from_checkpoint", "HfArgumentParser", "TrlParser"];

pub(super) fn uses_trainer(sources: &Sources) -> bool {
    let has_arguments = sources.imports("transformers") && sources.mentions("TrainingArguments");
    let is_named = sources.imports("transformers.Trainer") || sources.mentions("transformers.Trainer");
    let is_derived = sources.imports("trl") || sources.mentions("SentenceTransformerTrainer");
    (has_arguments || is_named || is_derived) && sources.mentions("Trainer")
}

fn recognise(invocation: &Invocation) -> bool {
    uses_trainer(&Sources::of(invocation))
}

fn adapt(invocation: &Invocation) -> Result<Adapted, Refusal> {
    let sources = Sources::of(invocation);
    if invocation.is_auto {
        return Ok(Some(Box::new(Hooks::new(&LIBRARY, invocation, &sources)?)));
    }
    // A job that names the format may rely on the format's paths and flag, with or without the hooks.
    let takes_flag = FLAG_PARSERS.iter().any(|parser| sources.mentions(parser));
    let is_told = invocation.written.resume.is_some() || invocation.written.resume_args.is_some();
    if !uses_trainer(&sources) || (sources.obstacle.is_some() && (takes_flag || is_told)) {
        return Ok(None);
    }
    let mut hooks = Hooks::new(&LIBRARY, invocation, &sources)?;
    let usual = Defaults::of(Format::HuggingFace, &invocation.written.command);
    hooks.identity = None;
    hooks.adopts_checkpoints |= !usual.are_paths_guessed;
    hooks.defaults = Defaults {
        paths: usual.paths,
        are_paths_guessed: usual.are_paths_guessed,
        resume_args: if takes_flag { usual.resume_args } else { &[] },
        ..Defaults::default()
    };
    Ok(Some(Box::new(hooks)))
}
