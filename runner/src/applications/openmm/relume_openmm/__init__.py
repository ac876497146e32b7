"""The hooks for OpenMM. They act on the contexts and integrators of a script's `Simulation`s, and no others.

A resumed script runs again from its top. Until it reaches the save, its steps and minimisations are skipped,
and what it reads from a simulation is what it read before. So it takes the same path, and writes the same.
"""

from __future__ import annotations

import atexit
import builtins
import functools
import inspect
import io
import multiprocessing
import os
import sys
import threading
from collections.abc import Iterator
from types import ModuleType

from relume_hooks.runner import say
from relume_hooks.wrapping import Foreign, wrap

from .script import Script

# The methods of contexts and integrators whose results depend on the steps that have been taken.
READS = {
    "getState",
    "getParameter",
    "getTime",
    "getStepCount",
    "createCheckpoint",
    "getStepSize",
    "getGlobalVariable",
    "getGlobalVariableByName",
    "getPerDofVariable",
    "getPerDofVariableByName",
    "computeHeatBathEnergy",
    "computeSystemTemperature",
}
SIZE_VARIABLES = ("SLURM_STEP_NUM_TASKS", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE")

script: Script | None = None


def install(app: ModuleType) -> None:
    global script
    openmm = sys.modules["openmm"]
    if multiprocessing.current_process().name != "MainProcess" or "RELUME_OPENMM_PID" in os.environ:
        return
    if any(os.environ.get(name, "1") != "1" for name in SIZE_VARIABLES):
        say("an OpenMM job of several ranks cannot be saved")
        return
    if not hasattr(openmm.Context, "getStepCount"):
        say("a job cannot be saved with an OpenMM before 7.7, whose checkpoints lack the step count")
        return
    script = Script.begin()
    if script is None:
        return
    for owner, name in reading_methods(openmm):
        wrap(owner, name, functools.partial(read, name))
    for owner in classes(openmm):
        if issubclass(owner, openmm.Integrator) and "step" in vars(owner):
            wrap(owner, "step", step_integrator)
    wrap(openmm.LocalEnergyMinimizer, "minimize", minimize)
    openmm.LocalEnergyMinimizer.minimize = staticmethod(openmm.LocalEnergyMinimizer.minimize)
    wrap(app.Simulation, "__init__", make_simulation)
    wrap(app.Simulation, "step", step_simulation)
    wrap(app.Simulation, "runForClockTime", run_for_clock_time)
    wrap(app.Simulation, "loadCheckpoint", load)
    wrap(app.Simulation, "loadState", load)
    wrap(app.CheckpointReporter, "report", report_checkpoint)
    # A partial object, unlike a function, does not become a method when a class keeps it.
    opener = functools.update_wrapper(functools.partial(open_file, builtins.open), builtins.open)
    vars(builtins)["open"] = vars(io)["open"] = opener
    atexit.register(exit_script)


def classes(openmm: ModuleType) -> list[Foreign]:
    return [it for it in vars(sys.modules[openmm.Context.__module__]).values() if inspect.isclass(it)]


def reading_methods(openmm: ModuleType) -> Iterator[tuple[Foreign, str]]:
    for owner in classes(openmm):
        for name, method in list(vars(owner).items()):
            if not inspect.isfunction(method):
                continue
            if issubclass(owner, (openmm.Context, openmm.Integrator)) and name in READS:
                yield owner, name
            # Such as `CustomCVForce.getCollectiveVariableValues(context)`.
            elif name.startswith(("get", "compute")) and "context" in method.__code__.co_varnames[1:2]:
                yield owner, name


def followed() -> Script | None:
    """The script, unless this is a thread or a forked child of its process."""
    is_main = threading.current_thread() is threading.main_thread()
    return script if script is not None and is_main and script.pid == os.getpid() else None


def scripts_own(*objects: Foreign) -> Script | None:
    """The script, if it calls on one of its simulations itself, and not through OpenMM or a reporter."""
    script = followed()
    return script if script and not script.is_in_call and script.number_of(*objects) is not None else None


def make_simulation(original: Foreign, simulation: Foreign, *args: Foreign, **kwargs: Foreign) -> None:
    original(simulation, *args, **kwargs)
    script = followed()
    if script is not None and not script.is_in_call:
        script.add(simulation)
        # The programs that a simulating script starts, as for analysis, are left alone.
        os.environ["RELUME_OPENMM_PID"] = str(script.pid)


def read(name: str, original: Foreign, owner: Foreign, *args: Foreign, **kwargs: Foreign) -> Foreign:
    script = scripts_own(owner, *args[:1], kwargs.get("context"))
    call = functools.partial(original, owner, *args, **kwargs)
    return script.read(name, call) if script else call()


def minimize(original: Foreign, context: Foreign, *args: Foreign, **kwargs: Foreign) -> None:
    script = scripts_own(context)
    call = functools.partial(original, context, *args, **kwargs)
    if script:
        script.minimize(call)
    else:
        call()


def step_simulation(original: Foreign, simulation: Foreign, steps: int) -> None:
    script = scripts_own(simulation)
    call = functools.partial(original, simulation)
    if script:
        script.step(simulation, steps, call)
    else:
        call(steps)


def step_integrator(original: Foreign, integrator: Foreign, steps: int) -> None:
    script = followed()
    call = functools.partial(original, integrator)
    if script is None or script.number_of(integrator) is None:
        call(steps)
    elif script.is_in_call:
        script.integrate(steps, call)
    else:
        script.step(integrator, steps, functools.partial(script.integrate_in_parts, call))


def run_for_clock_time(original: Foreign, simulation: Foreign, *args: Foreign, **kwargs: Foreign) -> None:
    script = scripts_own(simulation)
    call = functools.partial(original, simulation, *args, **kwargs)
    if script:
        script.run_for_clock_time(call)
    else:
        call()


def load(original: Foreign, simulation: Foreign, file: Foreign) -> None:
    script = scripts_own(simulation)
    original(simulation, file)
    if script:
        script.loaded(file)


def report_checkpoint(original: Foreign, *args: Foreign, **kwargs: Foreign) -> None:
    original(*args, **kwargs)
    script = followed()
    if script:
        script.saves.is_wanted = True


def open_file(
    original: Foreign, file: Foreign, mode: str = "r", *args: Foreign, **kwargs: Foreign
) -> Foreign:
    script = followed()
    call = functools.partial(original, file, mode, *args, **kwargs)
    is_written = isinstance(file, (str, os.PathLike)) and any(letter in str(mode) for letter in "wax+")
    return (
        script.outputs.open(os.fsdecode(os.path.abspath(file)), mode, call)
        if script and is_written
        else call()
    )


def exit_script() -> None:
    script = followed()
    if script:
        script.exit()
