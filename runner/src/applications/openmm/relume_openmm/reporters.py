"""A script's reporters: which files they write, and what they have counted or gathered."""

from __future__ import annotations

import os
import pickle
import sys
import weakref
from importlib import import_module

from relume_hooks.runner import say
from relume_hooks.wrapping import Foreign

from .outputs import Outputs, is_regular


class CannotSave(Exception):
    pass


def is_a(reporter: Foreign, name: str) -> bool:
    return isinstance(reporter, getattr(import_module("openmm.app"), name, ()))


def is_data(value: Foreign) -> bool:
    if isinstance(value, dict):
        return is_data(list(value.items()))
    if isinstance(value, (list, tuple, set)):
        return all(is_data(item) for item in value)
    is_numeric = type(value).__module__.startswith(("numpy", "openmm.unit"))
    return value is None or isinstance(value, (int, float, str, bytes)) or is_numeric


def data_of(reporter: Foreign) -> dict[str, bytes]:
    return {name: pickle.dumps(value) for name, value in vars(reporter).items() if is_data(value)}


def paths_of(reporter: Foreign, outputs: Outputs) -> set[str]:
    if is_a(reporter, "CheckpointReporter"):
        return set()
    paths = {os.path.abspath(reporter._fileName)} if is_a(reporter, "XTCReporter") else set()
    for value in vars(reporter).values():
        if not hasattr(value, "write") or any(value is it for it in (sys.stdout, sys.stderr)):
            continue
        name = getattr(value, "name", None)
        if value in outputs.files:
            paths.add(outputs.files[value])
        elif not isinstance(name, str) or is_regular(name):
            kind = f"{type(reporter).__name__} writes to a {type(value).__name__}"
            raise CannotSave(f"{kind} that relume cannot go on with")
    return {path for path in paths if is_regular(path)}


class Reporters:
    """Each is known by its place in the order in which they were first seen."""

    def __init__(self, outputs: Outputs) -> None:
        self.outputs = outputs
        # Each with the simulation that it reports on, and the data that it began with.
        self.seen: list[tuple[weakref.ref[Foreign], weakref.ref[Foreign], dict[str, bytes]]] = []
        self.living: weakref.WeakValueDictionary[int, Foreign] = weakref.WeakValueDictionary()

    def see(self, simulation: Foreign) -> bool:
        """Whether the simulation has a new reporter, whose file is not empty."""
        paths: set[str] = set()
        for reporter in getattr(simulation, "reporters", []):
            if id(reporter) not in self.living:
                self.living[id(reporter)] = reporter
                self.seen.append((weakref.ref(reporter), weakref.ref(simulation), data_of(reporter)))
                paths |= paths_of(reporter, self.outputs)
        self.outputs.of_reporters |= paths
        appended = {path for file, path in self.outputs.open_files() if "w" not in file.mode} if paths else ()
        return any(path in appended or os.path.getsize(path) > 0 for path in paths)

    def save(self) -> dict[int, dict[str, bytes]]:
        """Only what reporting has changed is saved, since the script sets the rest anew."""
        changes = {}
        for number, (reference, _, first) in enumerate(self.seen):
            reporter = reference()
            if reporter is not None:
                self.outputs.of_reporters |= paths_of(reporter, self.outputs)
                data = data_of(reporter)
                changes[number] = {name: data[name] for name in data if first.get(name) != data[name]}
        return changes

    def restore(self, changes: dict[int, dict[str, bytes]]) -> None:
        for number, (reference, simulation, _) in enumerate(self.seen):
            reporter = reference()
            if reporter is None or number not in changes:
                continue
            paths = paths_of(reporter, self.outputs)
            if paths - set(self.outputs.saved):
                say(f"{min(paths)} is a new file, and will hold only what comes after the save")
                continue
            for name, packed in changes[number].items():
                put(reporter, name, pickle.loads(packed))
            if any(self.outputs.saved[path][0] > 0 for path in paths):
                go_on_writing(reporter, simulation(), min(paths))
            if not type(reporter).__module__.startswith("openmm."):
                name = type(reporter).__name__
                say(f"{name} has its files and its attributes back, but not whatever else it had changed")


def put(reporter: Foreign, name: str, value: Foreign) -> None:
    """A list or a dictionary is filled again, since the script may hold it too."""
    held = getattr(reporter, name, None)
    if isinstance(held, list) and isinstance(value, list):
        held[:] = value
    elif isinstance(held, dict) and isinstance(value, dict):
        held.clear()
        held.update(value)
    else:
        setattr(reporter, name, value)


def go_on_writing(reporter: Foreign, simulation: Foreign, path: str) -> None:
    if is_a(reporter, "DCDReporter"):
        # To append, it reads the header.
        reporter._out.close()
        reporter._out = open(path, "r+b")
        reporter._append = True
    elif is_a(reporter, "XTCReporter"):
        reporter._append = True
    elif is_a(reporter, "PDBReporter") and not is_a(reporter, "PDBxReporter") and simulation is not None:
        # It writes the file's end from this.
        reporter._topology = simulation.topology
        if getattr(reporter, "_atomSubset", None) is not None:
            reporter._createSubsetTopology(simulation.topology)
            reporter._topology = reporter._subsetTopology
