//! Unedited OpenFOAM cases under `--format auto`.

use rustix::process::Signal;

use crate::harness::*;

/// Debian's programs find their settings by this.
const ENV: &str = "env WM_PROJECT_DIR=/usr/share/openfoam";
const START_AT_ZERO: &str =
    "startFrom startTime; writeControl timeStep; writeInterval 100; writeFormat binary;";
const END: &str = "0.3";

/// A channel between two walls, in the folders `channel` and `plain`.
fn channel(settings: &str) -> Scene {
    let scene = Scene::alone();
    let control =
        format!("startTime 0; stopAt endTime; endTime {END}; deltaT 0.0005; writePrecision 17; {settings}");
    let files = [
        ("system/controlDict", "dictionary", control.as_str()),
        (
            "system/blockMeshDict",
            "dictionary",
            "vertices ((0 0 0) (2 0 0) (2 1 0) (0 1 0) (0 0 1) (2 0 1) (2 1 1) (0 1 1));\n\
             blocks (hex (0 1 2 3 4 5 6 7) (40 20 1) simpleGrading (1 1 1));\n\
             boundary (inlet { type patch; faces ((0 4 7 3)); } outlet { type patch; faces ((1 2 6 5)); }\n\
             walls { type wall; faces ((0 1 5 4) (3 7 6 2)); });",
        ),
        (
            "system/fvSchemes",
            "dictionary",
            "ddtSchemes { default Euler; } gradSchemes { default Gauss linear; } divSchemes { default Gauss linear; }\n\
             laplacianSchemes { default Gauss linear orthogonal; } interpolationSchemes { default linear; }\n\
             snGradSchemes { default orthogonal; }",
        ),
        (
            "system/fvSolution",
            "dictionary",
            "solvers { \"p.*\" { solver PCG; preconditioner DIC; tolerance 1e-12; relTol 0; }\n\
             U { solver smoothSolver; smoother symGaussSeidel; tolerance 1e-12; relTol 0; } }\nPISO { nCorrectors 2; }",
        ),
        (
            "system/decomposeParDict",
            "dictionary",
            "numberOfSubdomains 2; method simple; simpleCoeffs { n (2 1 1); delta 0.001; }",
        ),
        ("constant/transportProperties", "dictionary", "nu 0.05;"),
        (
            "0/U",
            "volVectorField",
            "dimensions [0 1 -1 0 0 0 0]; internalField uniform (0 0 0);\n\
             boundaryField { inlet { type fixedValue; value uniform (1 0 0); } outlet { type zeroGradient; }\n\
             walls { type noSlip; } defaultFaces { type empty; } }",
        ),
        (
            "0/p",
            "volScalarField",
            "dimensions [0 2 -2 0 0 0 0]; internalField uniform 0;\n\
             boundaryField { \"inlet|walls\" { type zeroGradient; } outlet { type fixedValue; value uniform 0; }\n\
             defaultFaces { type empty; } }",
        ),
    ];
    for (name, class, text) in files {
        let object = name.rsplit('/').next().unwrap();
        let header = format!("FoamFile {{ version 2.0; format ascii; class {class}; object {object}; }}");
        scene.write(&format!("channel/{name}"), &format!("{header}\n{text}\n"));
    }
    scene.shell(&format!(
        "{ENV} blockMesh -case channel; cp -r channel plain; {ENV} icoFoam -case plain > plain.out"
    ));
    scene
}

/// The time at which each attempt began.
fn start_times(scene: &Scene) -> Vec<String> {
    let output = scene.read("run.out");
    output.lines().filter_map(|line| Some(line.strip_prefix("Create mesh for time = ")?.to_owned())).collect()
}

fn velocities(scene: &Scene, case: &str) -> Vec<f64> {
    let field = scene.shell(&format!(
        "{ENV} foamDictionary -entry writeFormat -set ascii {case}/system/controlDict > /dev/null; \
         {ENV} foamFormatConvert -case {case} -time {END} > /dev/null; zcat -f {case}/{END}/U*"
    ));
    let rows = field.lines().filter_map(|line| line.strip_prefix('(')?.strip_suffix(')'));
    rows.flat_map(str::split_whitespace).map(|number| number.parse().unwrap()).collect()
}

#[track_caller]
fn assert_same_end(scene: &Scene, tolerance: f64) {
    assert_eq!(scene.read("channel/system/controlDict"), scene.read("plain/system/controlDict"));
    let (own, plain) = (velocities(scene, "channel"), velocities(scene, "plain"));
    assert!(own.len() >= 2400 && own.len() == plain.len());
    let worst = own.iter().zip(&plain).map(|(a, b)| (a - b).abs()).fold(0.0, f64::max);
    assert!(worst < tolerance, "{worst}");
}

/// Ends the first attempt and relume, without a save.
fn kill_everything(scene: &Scene, mut run: Running) {
    run.signal(Signal::STOP);
    for process in scene.read("run.out").lines().filter_map(|line| line.strip_prefix("PID    : ")) {
        signal(process, Signal::KILL);
        wait_for(|| (!is_alive(process)).then_some(()));
    }
    run.kill();
}

#[test]
#[ignore = "needs OpenFOAM: run tests/services/slow.sh"]
fn a_case_that_starts_from_its_start_time_goes_on_from_its_last_save() {
    let scene = channel(&format!("{START_AT_ZERO} purgeWrite 2; runTimeModifiable true;"));
    let mut run = scene.run_auto(&format!("{ENV} icoFoam -case channel"));
    scene.save_of("channel/0.");
    scene.signal_attempt(1, Signal::KILL);
    assert_eq!(run.status(), Some(0));
    let times = start_times(&scene);
    assert!(times.len() == 2 && times[0] == "0" && times[1] != "0", "{times:?}");
    assert_eq!(scene.events().field("resume_checked", "verdict"), ["resumed"]);
    assert_same_end(&scene, 1e-9);
}

#[test]
#[ignore = "needs OpenFOAM: run tests/services/slow.sh"]
fn a_torn_latest_time_is_passed_over() {
    let scene =
        channel("startFrom latestTime; writeControl runTime; writeInterval 0.05; writeCompression on;");
    scene.shell("cp -a plain/0.05 plain/0.1 plain/0.15 channel; truncate -s -9 channel/0.15/U.gz");
    assert_eq!(scene.run_auto(&format!("{ENV} icoFoam -case channel")).status(), Some(0));
    assert_eq!(start_times(&scene), ["0.1"]);
    assert_same_end(&scene, 1e-9);
}

#[test]
#[ignore = "needs OpenFOAM: run tests/services/slow.sh"]
fn a_time_that_only_some_ranks_have_written_is_passed_over() {
    for (handler, tear) in
        [("uncollated", "rm -r processor1/0.1"), ("collated", "truncate -s -9 processors2/0.1/p")]
    {
        let scene = channel(START_AT_ZERO);
        let flags = format!("-case channel -fileHandler {handler}");
        scene.shell(&format!("{ENV} decomposePar {flags}"));
        let solver = format!("{ENV} mpirun -np 2 icoFoam -parallel {flags}");
        let run = scene.run_auto(&solver);
        scene.save_of("/0.1");
        kill_everything(&scene, run);
        scene.shell(&format!("cd channel; rm -rf processor*/0.15 processor*/0.[23]*; {tear}"));
        assert_eq!(scene.run_auto(&solver).status(), Some(0));
        assert_eq!(start_times(&scene), ["0.05"], "{handler}");
        scene.shell(&format!("{ENV} reconstructPar -latestTime {flags}"));
        assert_same_end(&scene, 1e-6);
    }
}

#[test]
#[ignore = "needs OpenFOAM: run tests/services/slow.sh"]
fn a_solver_saves_on_request_and_goes_on_after_its_own_stop_signal() {
    for own_signal in ["", "OptimisationSwitches { stopAtWriteNowSignal 12; }"] {
        let scene = channel(&format!("{START_AT_ZERO} writeInterval 600; {own_signal}"));
        let mut run = scene.run_auto(&format!("{ENV} icoFoam -case channel"));
        wait_for(|| scene.read("run.out").contains("\nTime = 0.01\n").then_some(()));
        if own_signal.is_empty() {
            scene.stdout("restart job --wait");
        } else {
            scene.signal_attempt(1, Signal::USR2);
        }
        assert_eq!(run.status(), Some(0));
        assert_eq!(start_times(&scene).len(), 2);
        assert_eq!(scene.read("run.out").matches("\nTime = ").count(), 600);
        assert_same_end(&scene, 1e-9);
    }
}
