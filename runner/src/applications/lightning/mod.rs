//! PyTorch Lightning, as `lightning` or as `pytorch_lightning`.

use relume_protocol::job_file::Format;

use super::adapter::{Adapted, Application, Invocation, Refusal};
use super::huggingface;
use super::python::{Hooks, Library, Sources};

pub(super) const APPLICATION: Application = Application { format: Format::Lightning, recognise, adapt };

const LIBRARY: Library = Library {
    package: "relume_lightning",
    watched: &["lightning.pytorch", "pytorch_lightning"],
    files: &[
        ("relume_lightning/__init__.py", include_str!("relume_lightning/__init__.py")),
        ("relume_lightning/fit.py", include_str!("relume_lightning/fit.py")),
        ("relume_lightning/position.py", include_str!("relume_lightning/position.py")),
    ],
    description: "lines that Python loads at its start give the checkpoint to Lightning's Trainer.fit",
};

fn recognise(invocation: &Invocation) -> bool {
    let sources = Sources::of(invocation);
    // Fabric comes in the same package, and leaves the training loop to the script.
    let has_trainer = sources.mentions("LightningCLI")
        || sources.mentions("LightningModule") && sources.mentions(".fit(")
        || sources.mentions("Trainer") && !huggingface::uses_trainer(&sources);
    (sources.imports("lightning") || sources.imports("pytorch_lightning")) && has_trainer
}

fn adapt(invocation: &Invocation) -> Result<Adapted, Refusal> {
    Ok(Some(Box::new(Hooks::new(&LIBRARY, invocation, &Sources::of(invocation))?)))
}
