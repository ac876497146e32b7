"""One process's way through its simulations: recorded as it goes, and replayed up to the save."""

from __future__ import annotations

import contextlib
import hashlib
import os
import pickle
import random
import sys
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path
from typing import NoReturn

from relume_hooks import calls, place, saves
from relume_hooks.calls import Plan
from relume_hooks.runner import INTERVAL, notices, say
from relume_hooks.saves import Ranks, Saves
from relume_hooks.wrapping import Foreign, tolerated

from .journal import MOST_BYTES, Journal
from .outputs import Outputs
from .reporters import Reporters

# As many as `Simulation.step` takes at a time.
STEPS_AT_A_TIME = 10


@dataclass
class Save:
    # Of `random` and of NumPy when OpenMM was imported. Modeller places ions and hydrogens by them.
    random_states: tuple[Foreign, Foreign]
    journal: bytes = b""
    # The steps that were done of the journal's last call. `None` if the script had ended.
    steps_into_call: int | None = None
    # OpenMM's checkpoint of each simulation that existed, by its number.
    contexts: dict[int, bytes] = field(default_factory=dict)
    reporters: dict[int, dict[str, bytes]] = field(default_factory=dict)
    files: dict[str, tuple[int, bytes]] = field(default_factory=dict)


def stop_job(cause: str) -> NoReturn:
    """To go on would give a wrong result. The script could catch an exception, and go on all the same."""
    say(f"cannot resume: {cause}. Undo that, or start over with --fresh.")
    os._exit(1)


def digest_of(file: Foreign) -> str | None:
    return hashlib.sha256(Path(file).read_bytes()).hexdigest() if isinstance(file, str) else None


class Script:
    def __init__(self, plan: Plan, save: Save) -> None:
        self.pid = os.getpid()
        self.saves = Saves(plan, Ranks(), expected_bytes=0)
        self.saves.start_at(0)
        self.random_states = save.random_states
        self.resumed = save
        self.journal = Journal(save.journal)
        self.outputs = Outputs(save.files)
        self.reporters = Reporters(self.outputs)
        self.contexts: list[weakref.ref[Foreign]] = []
        # The number of each simulation, and of its context and its integrator, by their ids.
        self.numbers: dict[int, tuple[weakref.ref[Foreign], int]] = {}
        self.steps = 0
        self.steps_into_call: int | None = None
        self.is_in_call = False
        self.is_integrating = False
        self.is_recording = True
        self.must_save = False
        # Since the last step that was skipped, the script has loaded a file that has changed.
        self.has_own_state = False
        self.resumes_by_itself = False

    @staticmethod
    def begin() -> Script | None:
        # The script's file tells it from the other programs that a job's shell script may run.
        arguments = place.arguments()
        plan = saves.begin(place.Place(place.digest(arguments[:1]), place.digest(arguments)), Ranks())
        if plan is None:
            return None
        numpy = import_module("numpy")
        if plan.load is None:
            return Script(plan, Save((random.getstate(), numpy.random.get_state())))
        try:
            save = pickle.loads(Path(plan.load).read_bytes())
            random.setstate(save.random_states[0])
            numpy.random.set_state(save.random_states[1])
        except Exception as error:
            stop_job(f"{plan.load} is no whole save of relume's ({error!r})")
        return Script(plan, save)

    def add(self, simulation: Foreign) -> None:
        for part in (simulation, simulation.context, simulation.integrator):
            self.numbers[id(part)] = (weakref.ref(part), len(self.contexts))
        self.contexts.append(weakref.ref(simulation.context))

    def number_of(self, *objects: Foreign) -> int | None:
        for candidate in objects:
            known = self.numbers.get(id(candidate))
            if known is not None and known[0]() is candidate:
                return known[1]
        return None

    @contextlib.contextmanager
    def in_call(self) -> Iterator[None]:
        self.is_in_call = True
        try:
            yield
        except Exception:
            # The script may catch it and try again, which a replay could not follow.
            self.stop_recording("a call of OpenMM's has failed")
            raise
        finally:
            self.is_in_call = self.outputs.is_in_step = False
            self.steps_into_call = None

    def stop_recording(self, cause: str) -> None:
        if self.is_recording:
            say(f"this job gets no further saves, since {cause}")
        self.is_recording = False

    def record(self, request: str, answer: object = None) -> None:
        if not self.is_recording:
            return
        try:
            self.journal.add(request, answer)
        except Exception as error:
            self.stop_recording(f"the result of {request} cannot be kept ({error!r})")
        if self.journal.is_full():
            self.stop_recording(f"the script has read more than {MOST_BYTES >> 20} MiB between its steps")

    def replays(self, request: str) -> bool:
        if not self.journal.is_replaying():
            return False
        expected = self.journal.next_request()
        if expected != request and self.has_own_state:
            self.leave_to_script()
        elif expected != request:
            stop_job(f"the script has changed or acts at random: it asks for {request}, not {expected}")
        return self.journal.is_replaying()

    def leave_to_script(self) -> None:
        self.resumes_by_itself = True
        self.journal.end_replay()
        with tolerated("hand the reporters' files back"):
            self.outputs.hand_back()

    def read(self, name: str, call: Callable[[], Foreign]) -> Foreign:
        if self.replays(name):
            return self.journal.take_answer()
        self.is_in_call = True
        try:
            answer = call()
        finally:
            self.is_in_call = False
        self.record(name, answer)
        return answer

    def loaded(self, file: Foreign) -> None:
        digest = None
        with tolerated(f"read {file}"):
            digest = digest_of(file)
        if self.journal.is_replaying() and self.journal.next_request() == "load":
            self.has_own_state |= self.journal.take_answer() != digest
            return
        if self.journal.is_replaying():
            self.leave_to_script()
        self.record("load", digest)

    def minimize(self, call: Callable[[], None]) -> None:
        if self.replays("minimize"):
            self.journal.take_answer()
            self.outputs.begin_repeating()
            return
        self.record("minimize")
        with self.in_call():
            call()

    def run_for_clock_time(self, call: Callable[[], None]) -> None:
        self.replays("runForClockTime")
        self.stop_recording("runForClockTime has no last step")
        with self.in_call():
            call()

    def step(self, stepped: Foreign, steps: int, call: Callable[[int], None]) -> None:
        """`stepped` is a simulation or its integrator."""
        request = f"{steps} steps of simulation {(self.number_of(stepped) or 0) + 1}"
        is_replayed = self.replays(request)
        try:
            # A file that a reporter appends to must be measured before it grows.
            self.must_save |= self.reporters.see(stepped) and not is_replayed
        except Exception as error:
            self.stop_recording(str(error))
        done = 0
        if is_replayed:
            self.journal.take_answer()
            self.has_own_state = False
            self.outputs.begin_repeating()
            if self.journal.is_replaying() or self.resumed.steps_into_call is None:
                self.steps += max(int(steps), 0)
                return
            done = self.resumed.steps_into_call
            self.steps += done
        else:
            self.record(request)
        with self.in_call():
            if is_replayed:
                self.load_save()
            elif self.resumes_by_itself:
                own_step = getattr(stepped, "currentStep", 0)
                say(
                    f"the script resumes by itself from step {own_step}, and asks for {steps} more. "
                    "Its reporters' files are not cut back, so they may have some frames twice"
                )
                self.saves.plan.step_offset = max(own_step - self.steps, 0)
                self.resumes_by_itself = False
            self.steps_into_call = done
            self.outputs.is_in_step = True
            call(steps - done)
        notices.leaving_library()

    def load_save(self) -> None:
        try:
            for number, checkpoint in self.resumed.contexts.items():
                context = self.contexts[number]()
                if context is not None:
                    context.loadCheckpoint(checkpoint)
            self.outputs.cut_back()
            self.reporters.restore(self.resumed.reporters)
            self.outputs.end_replay()
        except Exception as error:
            stop_job(str(error))
        self.resumed = Save(self.random_states)
        self.saves.start_at(self.steps)
        self.saves.report(self.steps)

    def integrate_in_parts(self, call: Callable[[int], None], steps: int) -> None:
        for done in range(0, steps, STEPS_AT_A_TIME):
            self.integrate(min(STEPS_AT_A_TIME, steps - done), call)

    def integrate(self, steps: int, call: Callable[[int], None]) -> None:
        """Every report up to the current step has been written, so this is where the job is saved."""
        if self.is_integrating or self.steps_into_call is None:
            call(steps)
            notices.alive()
            return
        if self.is_recording and not self.saves.plan.is_before_checkpoint:
            if self.saves.is_due() or (self.must_save and INTERVAL != "never"):
                self.must_save = False
                self.saves.save(self.steps, f"step-{self.steps}.save", self.write)
        self.is_integrating = True
        try:
            call(steps)
        finally:
            self.is_integrating = False
        self.steps += int(steps)
        self.steps_into_call += int(steps)
        self.saves.report(self.steps)

    def write(self, folder: Path) -> Path:
        save = Save(self.random_states, self.journal.to_bytes(), self.steps_into_call)
        if self.steps_into_call is not None:
            for number, reference in enumerate(self.contexts):
                context = reference()
                if context is not None:
                    save.contexts[number] = context.createCheckpoint()
            save.reporters = self.reporters.save()
        save.files = self.outputs.measure()
        path = folder / "save"
        with path.open("wb") as file:
            pickle.dump(save, file)
            file.flush()
            os.fsync(file.fileno())
        return path

    def exit(self) -> None:
        """If a later program of the job is killed, this one is replayed to its end."""
        has_failed = hasattr(sys, "last_value")
        if self.saves.plan.has_ended or has_failed or not self.is_recording or self.journal.is_replaying():
            return
        # It is not announced: the script may be leaving with an error, and is then to go on from its steps.
        path = self.saves.write(f"end-step-{self.steps}.save", self.write)
        with tolerated("record the script's end"):
            calls.note_end(self.saves.plan, self.saves.job_step(self.steps), path)
        if self.steps > 0:
            self.saves.report(self.steps, at_once=True)
            notices.leaving_library()
