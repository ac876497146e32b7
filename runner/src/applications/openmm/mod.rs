//! Scripts that step an OpenMM `Simulation`.

use relume_protocol::job_file::Format;

use super::adapter::{Adapted, Application, Invocation, Refusal};
use super::python::{Hooks, Library, Sources};

pub(super) const APPLICATION: Application = Application { format: Format::OpenMm, recognise, adapt };

const LIBRARY: Library = Library {
    package: "relume_openmm",
    watched: &["openmm.app"],
    files: &[
        ("relume_openmm/__init__.py", include_str!("relume_openmm/__init__.py")),
        ("relume_openmm/journal.py", include_str!("relume_openmm/journal.py")),
        ("relume_openmm/outputs.py", include_str!("relume_openmm/outputs.py")),
        ("relume_openmm/reporters.py", include_str!("relume_openmm/reporters.py")),
        ("relume_openmm/script.py", include_str!("relume_openmm/script.py")),
    ],
    description: "lines that Python loads at its start skip the script's steps up to the save, and load that",
};
/// What a script may use, and why a save could not take it further.
const UNSAVED: [(&str, &str); 8] = [
    ("runForClockTime", "has no last step"),
    ("Metadynamics", "keeps its bias outside the simulation"),
    ("SimulatedTempering", "keeps its weights outside the simulation"),
    ("ExpandedEnsembleSampler", "keeps its weights outside the simulation"),
    ("ReplicaExchangeSampler", "keeps its replicas outside the simulation"),
    ("PlumedForce", "keeps its state outside the simulation"),
    ("HDF5Reporter", "writes a file that cannot be cut back to a save"),
    ("NetCDFReporter", "writes a file that cannot be cut back to a save"),
];

fn recognise(invocation: &Invocation) -> bool {
    let sources = Sources::of(invocation);
    (sources.imports("openmm") || sources.imports("simtk")) && sources.mentions("Simulation(")
}

fn adapt(invocation: &Invocation) -> Result<Adapted, Refusal> {
    let sources = Sources::of(invocation);
    if let Some((name, cause)) = UNSAVED.iter().find(|(name, _)| sources.mentions(&format!("{name}("))) {
        return Err(Refusal(format!(
            "the script uses {name}, which {cause}, so relume cannot resume it. Have the script save its own \
             state and load it from RELUME_CHECKPOINT, and give format = \"files\" and checkpoint.path"
        )));
    }
    // OpenMM's own checkpoints do not say where the script stood.
    if invocation.written.checkpoint.as_ref().is_some_and(|table| table.path.is_some()) {
        let cause = "an OpenMM job resumes from relume's own saves";
        return Err(Refusal(format!("{cause}. Leave checkpoint.path out, or give format = \"files\"")));
    }
    Ok(Some(Box::new(Hooks::new(&LIBRARY, invocation, &sources)?)))
}
