//! OpenMM scripts that know nothing of relume. The Reference platform resumes bit for bit.

use rustix::process::Signal;

use crate::harness::*;
use crate::unedited_python::{kill_attempt, next_save, run_unedited};

const PYTHON: &str = "python-for-openmm";

/// A few argon atoms. Its reporter `Pace` makes steps slow while there is a file `slow`.
const SYSTEM: &str = r#"
import os, time
from openmm import *
from openmm.app import *
from openmm.unit import *

class Pace:
    def __init__(self):
        self.steps = []
    def describeNextReport(self, simulation):
        return (10 - simulation.currentStep % 10, False, False, False, False)
    def report(self, simulation, state):
        self.steps.append(simulation.currentStep)
        print("reached", simulation.currentStep, flush=True)
        if os.path.exists("slow"):
            time.sleep(0.05)

topology, system, force = Topology(), System(), NonbondedForce()
chain = topology.addChain()
for _ in range(27):
    topology.addAtom("Ar", element.argon, topology.addResidue("AR", chain))
    system.addParticle(40)
    force.addParticle(0, 0.34, 1.0)
system.addForce(force)
integrator = LangevinMiddleIntegrator(50, 1, 0.004)
integrator.setRandomNumberSeed(1)
simulation = Simulation(topology, system, integrator, Platform.getPlatformByName("Reference"))
simulation.context.setPositions([Vec3(i % 3, i // 3 % 3, i // 9) * 0.4 for i in range(27)])
pace = Pace()
simulation.reporters.append(pace)
"#;

const STAGES: &str = r#"
simulation.minimizeEnergy()
simulation.context.setVelocitiesToTemperature(50, 1)
simulation.reporters.append(PDBReporter("warm.pdb", 100))
energies = open("energies", "w")
for temperature in range(50, 80):
    integrator.setTemperature(temperature)
    simulation.step(30)
    print(simulation.currentStep, simulation.context.getState(getEnergy=True).getPotentialEnergy(), file=energies)
simulation.reporters.pop()
simulation.saveState("warm.xml")
simulation.currentStep = 0
simulation.reporters += [DCDReporter("run.dcd", 20), XTCReporter("run.xtc", 20), PDBReporter("run.pdb", 100),
    StateDataReporter("run.csv", 20, step=True, time=True, totalEnergy=True), CheckpointReporter("run.chk", 300)]
simulation.step(2000)
simulation.saveState("end.xml")
print(pace.steps, file=open("reported", "w"))
"#;

const RESUMES_BY_ITSELF: &str = r#"
if os.path.exists("run.chk"):
    simulation.loadCheckpoint("run.chk")
else:
    simulation.minimizeEnergy()
simulation.reporters.append(CheckpointReporter("run.chk", 200))
simulation.step(2000 - simulation.currentStep)
simulation.saveState("end.xml")
"#;

/// A slow job's script, and the results of the same script in `plain`, without relume.
fn scene_with(steps: &str) -> Scene {
    let scene = Scene::alone();
    scene.write("md.py", &format!("{SYSTEM}{steps}"));
    scene.write("slow", "");
    scene.shell(&format!("mkdir plain; cd plain; {PYTHON} ../md.py"));
    scene
}

fn reach(scene: &Scene, step: u32, times: usize) {
    wait_for(|| (scene.read("run.out").matches(&format!("reached {step}\n")).count() >= times).then_some(()));
}

#[test]
#[ignore = "needs OpenMM: run tests/services/slow.sh"]
fn openmm_is_killed_in_each_stage_and_writes_the_same_files() {
    let scene = scene_with(STAGES);
    let mut run = run_unedited(&scene, &format!("{PYTHON} md.py"));
    next_save(&scene, "call1-");
    kill_attempt(&scene, 1);
    // Frames are written between the last save and this kill.
    reach(&scene, 1060, 1);
    kill_attempt(&scene, 2);
    reach(&scene, 1200, 1);
    scene.stdout("checkpoint job --wait");
    kill_attempt(&scene, 3);
    std::fs::remove_file(scene.path("slow")).unwrap();

    assert_eq!(run.status(), Some(0));
    scene.shell("for file in energies warm.pdb warm.xml run.xtc run.pdb run.csv end.xml reported; do cmp $file plain/$file; done");
    // A DCD file has the time of its making between these bytes.
    scene.shell("cmp -n 180 run.dcd plain/run.dcd; cmp -i 260 run.dcd plain/run.dcd");
    assert_eq!(scene.read("run.out").matches("reached 10\n").count(), 2, "once in each stage");
}

#[test]
#[ignore = "needs OpenMM: run tests/services/slow.sh"]
fn an_openmm_script_that_resumes_by_itself_takes_no_step_too_many() {
    let scene = scene_with(RESUMES_BY_ITSELF);
    let mut run = run_unedited(&scene, &format!("{PYTHON} md.py"));
    reach(&scene, 450, 1);
    kill_attempt(&scene, 1);
    reach(&scene, 850, 1);
    kill_attempt(&scene, 2);
    std::fs::remove_file(scene.path("slow")).unwrap();

    assert_eq!(run.status(), Some(0));
    scene.shell("cmp end.xml plain/end.xml");
    assert_eq!(scene.read("run.out").matches("reached 10\n").count(), 1);
    assert!(run.log().contains("the script resumes by itself from step "), "{}", run.log());
}

#[test]
#[ignore = "needs OpenMM: run tests/services/slow.sh"]
fn an_openmm_script_that_takes_another_path_is_stopped_with_its_files_intact() {
    let steps = "simulation.reporters.append(StateDataReporter('run.csv', 20, step=True))\n\
                 simulation.step(2000 if os.path.exists('slow') else 3000)\n";
    let scene = scene_with(steps);
    let mut run = run_unedited(&scene, &format!("{PYTHON} md.py"));
    next_save(&scene, "call1-");
    signal(&scene.event("attempt_started", 1)["pid"], Signal::STOP);
    std::fs::remove_file(scene.path("slow")).unwrap();
    kill_attempt(&scene, 1);

    assert_eq!(run.status(), Some(1));
    assert!(run.log().contains("it asks for 3000 steps of simulation 1, not 2000 steps"), "{}", run.log());
    assert!(scene.read("run.csv").starts_with("#\"Step\"\n20\n40\n"));
}
