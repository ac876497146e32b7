use super::*;

fn load(text: &str) -> Result<Job, SettingsError> {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("job.toml");
    std::fs::write(&path, text).unwrap();
    Job::load(Some(&path), |_| ())
}

#[test]
fn only_the_command_is_required_and_such_a_job_is_never_restarted() {
    let job = load("command = ['true']").unwrap();
    assert_eq!((job.name.as_str(), job.max_restarts), ("job", None));
    assert_eq!(
        job.allows(false),
        Allows { actions: true, by_hand: true, gpu_fault: true, ..Allows::default() }
    );
}

#[test]
fn a_format_supplies_what_is_usual() {
    let job = load("command = ['lmp']\n[checkpoint]\nformat = 'LAMMPS'").unwrap();
    assert_eq!(job.command_from(Some("a b.rst")), ["lmp", "-var", "from", "a b.rst"]);
    assert_eq!(job.command_from(None), ["lmp"]);
    assert_eq!(job.max_restarts, Some(3));
    let pattern = job.progress.pattern.unwrap();
    assert!(pattern.is_match(b"   350   0.75  -5.7\n") && !pattern.is_match(b"  4000 atoms\n"));
}

fn of_format(format: &str, command: &str) -> Job {
    let words: Vec<_> = command.split(' ').collect();
    load(&format!("command = {words:?}\n[checkpoint]\nformat = '{format}'")).unwrap()
}

fn step_in(job: &Job, line: &str) -> Option<String> {
    let found = job.progress.pattern.as_ref()?.captures(line.as_bytes())?;
    Some(String::from_utf8_lossy(&found[1]).into_owned())
}

#[test]
fn the_files_of_gromacs_follow_from_its_command_line() {
    for (command, state, log) in [
        ("gmx mdrun", "state.cpt", Some("md.log")),
        ("gmx mdrun -deffnm out/npt -v", "out/npt.cpt", Some("out/npt.log")),
        ("gmx mdrun -deffnm npt -cpo s[1].cpt -g run", "s[[]1[]].cpt", Some("run.log")),
        ("gmx mdrun -cpo -noappend", "state.cpt", None),
        ("./run.sh -deffnm npt", "*.cpt", None),
    ] {
        let job = of_format("gromacs", command);
        assert_eq!(job.checkpoint.unwrap().paths[0], state, "{command}");
        assert_eq!(job.progress.log, log.map(PathBuf::from), "{command}");
    }
    let job = of_format("gromacs", "gmx mdrun");
    assert_eq!(
        step_in(&job, "           Step           Time\n           1500        3.00000\n").unwrap(),
        "1500"
    );
}

#[test]
fn gromacs_is_asked_to_save_past_its_launcher_and_never_through_a_script() {
    let term = |to| Some(Request { by: RequestBy::Signal { number: libc::SIGTERM, to }, stops: true });
    for (command, request) in [
        ("nice /opt/bin/gmx mdrun", term(Target::Command)),
        ("/usr/bin/mpirun.openmpi -np 4 gmx_mpi mdrun", term(Target::Ranks)),
        ("srun mdrun_mpi", term(Target::Ranks)),
        ("./run.sh", None),
    ] {
        assert_eq!(of_format("gromacs", command).request(), request.as_ref(), "{command}");
    }
}

#[test]
fn a_flag_that_resumes_is_replaced_and_not_repeated() {
    for (format, command, resume) in [
        ("gromacs", "gmx mdrun -cpi old.cpt -v", "gmx mdrun -v -cpi C"),
        ("gromacs", "gmx mdrun -cpi -v", "gmx mdrun -v -cpi C"),
        ("huggingface", "t.py --resume_from_checkpoint=old x", "t.py x --resume_from_checkpoint C"),
        ("lammps", "lmp -var n 3", "lmp -var n 3 -var from C"),
    ] {
        assert_eq!(of_format(format, command).command_from(Some("C")).join(" "), resume);
    }
}

#[test]
fn training_scripts_get_their_library_s_paths_and_a_guess_at_their_steps() {
    let job = of_format("huggingface", "python t.py --output_dir runs/a/");
    assert_eq!(job.checkpoint.as_ref().unwrap().paths, ["runs/a/checkpoint-*"]);
    assert_eq!(step_in(&job, "\r 43%|████▎     | 3/7 [00:00<00:00, 90.1it/s]").unwrap(), "3");
    for format in ["torch", "torch-dcp", "orbax"] {
        let job = of_format(format, "python t.py");
        assert!(job.progress.is_pattern_guessed && job.checkpoint.as_ref().unwrap().are_paths_guessed);
        for line in ["step 12 loss 0.5", "epoch 3 | Step: 12", "global_step=12", "iter [12/100]"] {
            assert_eq!(step_in(&job, line).unwrap(), "12", "{line}");
        }
        assert_eq!(step_in(&job, "max_steps 100, timestep 5"), None);
    }
}

#[test]
fn a_criu_job_has_a_folder_for_each_command_unless_it_names_one() {
    let folder = |job: Job| job.request().unwrap().by.clone();
    assert_ne!(folder(of_format("criu", "a 1")), folder(of_format("criu", "a 2")));
    for path in ["dumps", "dumps/", "dumps/*"] {
        let job = load(&format!("command = ['x']\n[checkpoint]\nformat = 'criu'\npath = '{path}'")).unwrap();
        assert_eq!(job.checkpoint.as_ref().unwrap().paths, ["dumps/dump-*"]);
        assert_eq!(folder(job), RequestBy::Dump("dumps".into()));
    }
}

#[test]
fn a_file_saved_on_windows_reads_the_same() {
    let text =
        "\u{feff}command = ['x']\r\n\r\n[checkpoint]\r\nrequest = { signal = 'sigusr2', to = 'Ranks' }\r\n";
    let by = load(text).unwrap().request().unwrap().by.clone();
    assert_eq!(by, RequestBy::Signal { number: libc::SIGUSR2, to: Target::Ranks });
}

#[test]
fn every_fault_names_line_key_and_remedy() {
    let cases = [
        ("max_restart = 3", 2, "max_restart", "max_restarts"),
        ("max_restarts = -1", 2, "max_restarts", "max_restarts = 3"),
        ("memory_limit = '4096'", 2, "memory_limit", "2GiB"),
        ("name = melt", 2, "name", "quotes"),
        ("resume_args = ['-r']", 2, "resume_args", "Add [checkpoint]"),
        ("resume = ['a']\nresume_args = []\n[checkpoint]", 2, "resume", "not both"),
        ("[checkpoint]\n\nformat = 'lamps'", 4, "checkpoint.format", "files, lammps"),
        ("[checkpoint]\npath = 'a/***'", 3, "checkpoint.path", "glob"),
        ("[checkpoint]\ninterval = '5m'", 3, "checkpoint.interval", "signal = \"USR1\""),
        ("[checkpoint]\nrequest = 'USR1'", 3, "checkpoint.request", "signal = \"USR1\""),
        ("[checkpoint]\nrequest = { signal = 'KILL' }", 3, "checkpoint.request.signal", "handle KILL"),
        ("[checkpoint]\nrequest = { signal = 'USR1', file = 'S' }", 3, "checkpoint.request", "exactly one"),
        ("[progress]\npattern = 'step \\d+'", 3, "progress.pattern", "group"),
        ("[checkpoint]\npath = '~/ck/*'", 3, "checkpoint.path", "write it out"),
        ("resume_args = ['--from={ckpt}']\n[checkpoint]", 2, "resume_args", "{checkpoint}"),
        ("[checkpoint]\nmax_restarts = 1", 3, "checkpoint.max_restarts", "above the first [table]"),
        ("[progress]\npattern = '(('", 3, "progress.pattern", "unclosed"),
        ("resume_args = ['-r']\n[checkpoint]\nformat = 'criu'", 2, "resume_args", "Leave it out"),
        ("[checkpoint]\nformat = 'criu'\npath = 'a*/b'", 4, "checkpoint.path", "one folder"),
        ("[checkpoint]\nif_ignored = 'retry'", 3, "checkpoint.if_ignored", "stop, continue"),
        ("[checkpoint]\nif_ignored = true", 3, "checkpoint.if_ignored", "\"continue\""),
        ("[progress]\nstall_after = 30", 3, "progress.stall_after", "\"10m\""),
    ];
    for (text, line, key, remedy) in cases {
        let error = load(&format!("command = ['x']\n{text}")).unwrap_err();
        assert_eq!((error.line, error.key.as_deref()), (Some(line), Some(key)), "{error}");
        assert!(error.to_string().contains("job.toml") && error.to_string().contains(remedy), "{error}");
    }
}

#[test]
fn a_command_is_a_list_with_a_program() {
    for text in ["", "command = []", "command = 'lmp -in x'", "command = ['lmp', 2]"] {
        let error = load(text).unwrap_err();
        assert_eq!(error.key.as_deref(), Some("command"), "{error}");
        assert!(error.remedy.contains("command = ["), "{error}");
    }
}

#[test]
fn a_file_past_the_limit_is_refused() {
    let error = load(&format!("command = ['x']\n#{}", " ".repeat(1 << 20))).unwrap_err();
    assert!(error.problem.contains("1 MiB"), "{error}");
}
