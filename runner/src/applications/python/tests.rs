use std::collections::BTreeMap;

use relume_protocol::job_file::{Format, JobFile};

use crate::applications::AdaptedJob;

const LIGHTNING: &str = "import lightning as L\nL.Trainer().fit(model)\n";
const TRAINER: &str = "from transformers import (\n    Trainer,\n    TrainingArguments,\n)\n";
const OPENMM: &str = "from openmm.app import *\nsimulation = Simulation(topology, system, integrator)\n";

/// The words of `command` are parted by spaces, and `~` stands for a space within one.
fn adapt(
    format: &str,
    command: &str,
    files: &[(&str, &str)],
) -> (Result<AdaptedJob, String>, tempfile::TempDir) {
    let folder = tempfile::tempdir().unwrap();
    for (name, text) in files {
        let path = folder.path().join(name);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(path, text).unwrap();
    }
    let words: Vec<_> = command.split(' ').map(|word| word.replace('~', " ")).collect();
    let text = format!("command = {words:?}\n[checkpoint]\nformat = {format:?}");
    let file = JobFile::from_text(&folder.path().join("job.toml"), &text).unwrap();
    let environment = BTreeMap::from([("PYTHONPATH".to_owned(), "lib".to_owned())]);
    let adapted = AdaptedJob::new(file, Some(environment)).map_err(|error| error.to_string());
    (adapted.map(|it| it.in_workspace(folder.path().join("work")).unwrap()), folder)
}

fn recognised(command: &str, files: &[(&str, &str)]) -> Option<Format> {
    adapt("auto", command, files).0.ok().map(|adapted| adapted.job.format())
}

#[track_caller]
fn assert_refused(command: &str, files: &[(&str, &str)], cause: &str) {
    let refusal = adapt("auto", command, files).0.err().unwrap_or_default();
    assert!(refusal.contains(cause), "{command}: {refusal:?}");
}

#[test]
fn a_script_is_found_behind_launchers_and_in_shell_scripts() {
    let files = [
        ("train.py", LIGHTNING),
        ("train", "#!/usr/bin/env python3\nimport train\n"),
        (
            "job.sh",
            "set -e\ncd sub && PYTHONPATH=x:$PYTHONPATH python \\\n  \"$HERE/inner.py\" --lr 1 # -I\n",
        ),
        ("sub/inner.py", LIGHTNING),
    ];
    for command in [
        "python train.py",
        "/opt/bin/python3.12 -u -X importtime -WIgnore train.py -S",
        "python -m train",
        "./train.py",
        "./train",
        "torchrun --nproc-per-node 2 train.py",
        "accelerate launch --config_file a.yaml train.py",
        "srun -n 2 --export=ALL,A=1 env A=1 uv run train.py",
        "conda run -n ml python -m torch.distributed.run train.py",
        "bash job.sh",
        "bash -lc python~train.py~>~log",
        "python -c import~train",
    ] {
        assert_eq!(recognised(command, &files), Some(Format::Lightning), "{command}");
    }
}

#[test]
fn the_import_may_be_in_a_module_of_the_users() {
    let files = [
        ("app/__main__.py", "from . import cli\n"),
        ("app/cli.py", "def main():\n    from .deep.run import go\n"),
        ("app/deep/run.py", "import os, shared as it\nfrom .. import cli\n"),
        ("lib/shared/__init__.py", TRAINER),
    ];
    assert_eq!(recognised("python -m app", &files), Some(Format::HuggingFace));
    assert_eq!(recognised("python md.py", &[("md.py", OPENMM)]), Some(Format::OpenMm));
}

#[test]
fn a_library_that_does_not_do_the_training_is_not_the_application() {
    let format = |text: &str| recognised("python a.py", &[("a.py", text)]);
    assert_eq!(format("from lightning.fabric import Fabric\n"), None);
    assert_eq!(format("from transformers import AutoModel\nclass Trainer: pass\n"), None);
    assert_eq!(format("# import lightning\nimport lightning_fast\nTrainer()\n"), None);
    assert_eq!(format(&format!("import transformers\n{LIGHTNING}")), Some(Format::Lightning));
    assert_eq!(
        format(&format!("from lightning import seed_everything\n{TRAINER}")),
        Some(Format::HuggingFace)
    );
}

#[test]
fn what_would_keep_the_hooks_out_is_refused() {
    let files = [("a.py", LIGHTNING), ("job.sh", "export PYTHONPATH=src\npython a.py\n")];
    assert_refused("python -I a.py", &files, "with -I");
    assert_refused("python3 -W ignore -uE a.py", &files, "with -E");
    assert_refused("sh -c python~-S~a.py", &files, "with -S");
    assert_refused("env -i python a.py", &files, "-i takes PYTHONPATH away");
    assert_refused("srun --export=NONE python a.py", &files, "--export=NONE takes");
    assert_refused("docker run image python a.py", &files, "docker starts it elsewhere");
    assert_refused("sh job.sh", &files, "write PYTHONPATH=src:$PYTHONPATH");
}

#[test]
fn openmm_work_that_a_save_cannot_hold_is_refused() {
    let script = format!("{OPENMM}simulation.runForClockTime(1)\n");
    assert_refused("python md.py", &[("md.py", &script)], "runForClockTime");
}

#[test]
fn the_hooks_come_before_the_users_python_path() {
    let (adapted, folder) = adapt("auto", "env PYTHONPATH=src python a.py", &[("a.py", LIGHTNING)]);
    let launch = adapted.unwrap().launch(None).unwrap();
    let hooks = folder.path().join("work/python");
    assert!(hooks.join("sitecustomize.py").is_file());
    assert_eq!(launch.command[1], format!("PYTHONPATH={}:src", hooks.display()));
    assert!(launch.variables.contains(&("PYTHONPATH".into(), format!("{}:lib", hooks.display()))));
}

#[test]
fn the_trainers_flag_goes_only_to_a_job_that_names_the_format_and_may_know_it() {
    let gets_flag = |format: &str, script: &str| {
        let (adapted, _folder) = adapt(format, "python a.py", &[("a.py", script)]);
        let launch = adapted.unwrap().launch(Some("/out/checkpoint-5".as_ref())).unwrap();
        launch.command.ends_with(&["--resume_from_checkpoint".into(), "/out/checkpoint-5".into()])
    };
    let with_flag = format!("{TRAINER}parser.add_argument('--resume_from_checkpoint')\n");
    assert!(gets_flag("huggingface", &with_flag));
    assert!(gets_flag("huggingface", "import installed_elsewhere\n"));
    assert!(!gets_flag("huggingface", TRAINER));
    assert!(!gets_flag("auto", &with_flag));
}
