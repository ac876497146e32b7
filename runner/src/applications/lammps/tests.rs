//! The derivation, on scripts as text. The scenarios run what it derives with LAMMPS itself.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;
use std::time::{Duration, SystemTime};

use super::continuation::{self, Outputs};
use super::derive::{self, Resume};
use super::notes::{self, Notes, Position};
use super::self_resuming::{self, SelfResuming};
use super::{Plan, Refusal, Variables, script};

const BOX: &str = "units lj\nregion box block 0 9 0 9 0 9\ncreate_box 1 box\n";

fn plan_in(folder: &Path, text: &str) -> Result<Plan, Refusal> {
    let (given, environment) = ([("T".to_owned(), "2".to_owned())], BTreeMap::new());
    Plan::new(script::commands("in.x", text, folder, Variables::new(&given, &environment))?)
}

fn plan(commands: &str) -> Plan {
    plan_in(Path::new("/nowhere"), &format!("{BOX}{commands}")).unwrap()
}

fn at_second(second: usize) -> SystemTime {
    SystemTime::UNIX_EPOCH + Duration::from_secs(second as u64)
}

/// They are written ten seconds apart.
fn notes(texts: &[(&str, &str)]) -> Notes {
    let note = |(index, (name, text)): (usize, &(&str, &str))| {
        (name.to_string(), (text.to_string(), at_second(10 * index)))
    };
    Notes(texts.iter().enumerate().map(note).collect())
}

/// Without the lines that save and take notes.
fn resuming_in(folder: &Path, plan: &Plan, run: usize, step: u64, notes: &Notes) -> String {
    let resume = Resume { position: Position { run, step }, checkpoint: "ck", notes, folder };
    let mut lines = derive::resuming(plan, "work", &resume).unwrap();
    let own = [
        "variable relume_",
        "compute relume_",
        "uncompute relume_",
        "restart v_relume",
        "restart 0",
        "thermo_modify flush",
    ];
    lines.retain(|line| !line.contains("work/notes") && !own.iter().any(|start| line.starts_with(start)));
    lines.join("\n")
}

fn resuming(commands: &str, run: usize, step: u64) -> String {
    let script = resuming_in(Path::new("/nowhere"), &plan(commands), run, step, &Notes::default());
    script.split_once("read_restart \"ck\"\n").unwrap().1.to_owned()
}

#[test]
fn what_is_in_effect_is_given_again_and_what_changed_the_atoms_is_not() {
    let script = "velocity all create ${T} 1\nfix 1 all nvt temp $T &\n $(v_T*2) 0.1\nfix_modify 1 energy yes\nrun 100\n\
                  unfix 1\nfix 2 all nve # on\nset type 1 vx 0\nrun 400 post no\nvelocity all scale 1\nwrite_data end";
    assert_eq!(
        resuming(script, 1, 300),
        "fix 2 all nve\nrun 500 upto start 100 stop 500 post no\nvelocity all scale 1\nwrite_data end"
    );
    assert!(
        resuming(script, 0, 50)
            .starts_with("fix 1 all nvt temp 2 4 0.1\nfix_modify 1 energy yes\nrun 100 upto start 0")
    );
}

#[test]
fn a_ramp_over_several_runs_and_a_run_in_pieces_keep_their_ends() {
    assert_eq!(resuming("run 500 upto start 0 stop 900", 0, 100), "run 500 upto start 0 stop 900");
    assert_eq!(
        resuming("run 500 every 100 'print a'", 0, 200),
        "run 0 post no\nprint a\nrun 500 upto every 100 'print a'"
    );
}

#[test]
fn a_value_from_the_simulation_is_noted_and_not_computed_again() {
    let plan = plan("run 100\nvariable L equal lx\nvariable L0 equal ${L}\nrun $(v_L0*10)");
    let first = derive::from_start(&plan, "work").join("\n");
    let noting = "variable relume_L_1 string ${L}\nprint \"${relume_L_1}\" file \"work/notes/relume_L_1\" screen no\n\
                  variable L0 equal ${relume_L_1}\n";
    assert!(first.contains(noting), "{first}");

    let mut notes = notes(&[("relume_L_1", "7.5"), ("relume_v_L010_1", "75")]);
    let resume = |notes: &Notes| {
        let position = Position { run: 1, step: 150 };
        derive::resuming(&plan, "work", &Resume { position, checkpoint: "ck", notes, folder: Path::new("") })
    };
    let lines = resume(&notes).unwrap();
    assert_eq!(lines[0], "variable relume_L_1 string \"7.5\"");
    assert!(lines.contains(&"run 175 upto start 100 stop 175".to_owned()), "{lines:#?}");
    notes.0.remove("relume_L_1");
    assert!(
        resume(&notes)
            .unwrap_err()
            .0
            .starts_with("in.x:6: no attempt of this job has noted the value of ${L}")
    );
}

#[test]
fn includes_and_known_branches_are_followed_and_coefficients_come_from_the_data_file() {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("forces.2"), "pair_style lj/cut 2.5\nbond_style harmonic\n").unwrap();
    fs::write(folder.path().join("data"), "\nPair Coeffs\n\n1 1 1\n\nBond Coeffs\n\n1 5 1\n").unwrap();
    let script = "include forces.${T}\nread_data data\nif '$T > 1' then 'bond_style zero' 'jump SELF on' else quit\n\
                  shell date\nlabel on\nrun 100";
    assert_eq!(
        resuming_in(folder.path(), &plan_in(folder.path(), script).unwrap(), 0, 50, &Notes::default()),
        "read_restart \"ck\"\npair_style lj/cut 2.5\npair_coeff 1 1 1 1\nbond_style zero\nrun 100 upto start 0 stop 100"
    );
}

#[test]
fn a_dump_is_appended_to_and_a_fix_writes_a_part() {
    let script = "dump d all atom 10 d.txt\nfix p all print 10 'a b' file p.txt\nrun 100\nunfix p\nprint end append p.txt";
    assert_eq!(
        resuming(script, 0, 50),
        "dump d all atom 10 d.txt\nfix p all print 10 'a b' file \"work/parts/1\"\ndump_modify d delay 51 first no append yes\n\
         dump_modify d every v_relume_frame_3\nrun 100 upto start 0 stop 100\ndump_modify d delay 0\n\
         dump_modify d every 10\nunfix p\nprint end append \"work/parts/1\""
    );
}

#[test]
fn runs_with_the_same_steps_are_told_apart_by_name_or_else_by_time() {
    let notes = notes(&[("run-1-began", "0 0 1"), ("run-1-ended", "1000"), ("run-2-began", "0 0 1")]);
    let run_of =
        |plan: &Plan, name, step, second| notes.locate(plan, name, step, at_second(second)).map(|it| it.run);
    let named = plan("restart 100 equil.*.rst\nrun 1000\nreset_timestep 0\nrestart 100 prod.*.rst\nrun 1000");
    assert_eq!(run_of(&named, "equil.300.rst", 300, 25), Some(0));
    assert_eq!(run_of(&named, "prod.300.rst", 300, 5), Some(1));
    assert_eq!(run_of(&named, "prod.2000.rst", 2000, 25), None);
    let alike = plan("restart 100 ck\nrun 1000\nreset_timestep 0\nrun 1000");
    assert_eq!([5, 25].map(|second| run_of(&alike, "ck.1000", 1000, second)), [Some(0), Some(1)]);
}

#[test]
fn output_is_cut_back_to_the_save_and_nothing_that_was_there_before_is_cut() {
    let (folder, workspace) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
    let (folder, workspace) = (folder.path(), workspace.path());
    for name in [notes::FOLDER, continuation::PARTS, continuation::CUT] {
        fs::create_dir(workspace.join(name)).unwrap();
    }
    let plan = plan("fix p all print 10 text append out\nrun 100");
    let read = |path: &Path| fs::read_to_string(path).unwrap();
    let with_outputs = |act: &dyn Fn(Outputs) -> std::io::Result<()>| {
        act(Outputs { plan: &plan, notes: &Notes::read(workspace).unwrap(), folder, workspace }).unwrap();
    };
    fs::write(folder.join("out"), "older\n").unwrap();
    with_outputs(&|outputs| outputs.note_sizes());

    let position = Some(Position { run: 0, step: 10 });
    fs::write(folder.join("out"), "older\ntitle\n0\n10\n20\n3").unwrap();
    with_outputs(&|outputs| outputs.cut_back(position));
    assert_eq!(read(&workspace.join("cut/1-out")), "20\n3");
    notes::note_position(&plan, workspace, position).unwrap();
    fs::write(workspace.join("parts/1"), "title\n10\n20\n30\n").unwrap();
    with_outputs(&|outputs| outputs.join_parts());
    assert_eq!(read(&folder.join("out")), "older\ntitle\n0\n10\n20\n30\n");

    with_outputs(&|outputs| outputs.cut_back(None));
    assert_eq!(read(&folder.join("out")), "older\n");
}

#[test]
fn what_relume_is_not_sure_of_is_refused_with_its_line() {
    for (commands, expected) in [
        ("label a\nrun 10\njump SELF a", "in.x:6: this jump makes a loop"),
        ("run 10\nif '$(temp) > 1' then 'jump SELF a'", "in.x:5: this jump depends on the simulation"),
        ("rerun d dump x", "in.x:4: relume cannot resume a script with `rerun`"),
        ("fix 1 all pour 9 1 1 region r\nrun 900", "in.x:4: relume does not know that a restart file holds"),
        (
            "fix 1 all ave/time 1 9 10 c_a ave running\nrun 900",
            "in.x:4: `ave running` needs the average so far",
        ),
        (
            "fix 1 all ave/time 1 9 900 c_a\nrun 900",
            "in.x:4: the run at in.x:5 has no step between two periods",
        ),
        (
            "fix 1 all ave/time 1 9 30 c_a\nrestart 100 ck\nrun 900",
            "in.x:5: it saves within a period of in.x:4",
        ),
        (
            "fix 1 all viscosity 9 x z 9\nvariable p equal f_1\nrun 900",
            "in.x:5: it uses what the fix at in.x:4 has summed",
        ),
        ("dump 1 all atom 10 d.gz", "in.x:4: relume can go on only in a dump"),
        ("restart 9 ck.*\nwrite_restart ck.*\nrun 90", "in.x:5: this file would be taken for one"),
        ("fix 1 all langevin 1 1 1 7 gjf vhalf\nrun 900", "in.x:4: `gjf` needs the last random forces"),
        ("minimize 0 0 900 900\nrun 0", "in.x:4: a minimization that resumes takes another path"),
        ("fix 1 all qeq/comb 1 0.1 file q\nrun 900", "in.x:4: `file` needs what was written"),
        (
            "fix 1 all rigid/nvt/small molecule temp 1 1 1 mol m\nrun 900",
            "in.x:4: `mol` needs the number of bodies",
        ),
        ("include absent", "in.x:4: relume cannot read \"absent\""),
    ] {
        let refusal = plan_in(Path::new("/nowhere"), &format!("{BOX}{commands}")).unwrap_err().0;
        assert!(refusal.starts_with(expected), "{refusal}");
    }
}

#[test]
fn atoms_that_respa_has_left_outside_the_box_are_mapped_back() {
    let script =
        resuming_in(Path::new("/nowhere"), &plan("run_style respa 2 2\nrun 100"), 0, 50, &Notes::default());
    assert!(script.contains("read_restart \"ck\" remap\n"), "{script}");
}

#[test]
fn a_minimization_is_saved_only_by_the_scripts_own_restart_command() {
    let saved = |commands| plan(commands).runs.iter().map(|run| run.is_saved()).collect::<Vec<_>>();
    assert_eq!(saved("minimize 0 0 900 900\nfix 1 all langevin 1 1 1 7 gjf no\nrun 900"), [false, true]);
    assert_eq!(saved("restart 100 ck\nminimize 0 0 900 900"), [true]);
}

#[test]
fn a_script_that_resumes_by_itself_is_recognised() {
    let environment = BTreeMap::new();
    let find = |text| self_resuming::find(text, Path::new("/nowhere"), Variables::new(&[], &environment));
    assert_eq!(find("read_restart ${from}\nrun 9 upto"), Some(SelfResuming::FromVariable));
    let from_files = Some(SelfResuming::FromFiles(vec!["ck.*".to_owned()]));
    assert_eq!(find("read_restart ck.*\nrestart 9 ck\nrun 90 upto"), from_files);
    assert_eq!(find("if $(is_file(ck.9)) then 'read_restart ck.9'\nrestart 9 ck\nrun 90"), from_files);
    for ordinary in [
        "read_restart equil.rst\nrestart 9 ck\nrun 90 upto",
        "read_restart ck.*\nrestart 9 ck\nrun 90",
        "write_restart a\nclear\nread_restart a\nrun 90 upto",
        "variable from equal 300\nvelocity all create ${from} 1",
    ] {
        assert_eq!(find(ordinary), None, "{ordinary}");
    }
}
