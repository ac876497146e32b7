"""Which of a job's calls the checkpoint belongs to, and what becomes of the others.

A call is one `fit`, one `train`, or one process of OpenMM's. The job's steps are counted through all of them.
Only a call's first rank reads and writes this record.
"""

from __future__ import annotations

import json
import os
import re
from dataclasses import asdict, dataclass, field

from .place import Place
from .runner import ATTEMPT, CHECKPOINT, WORKSPACE, say

RECORD = WORKSPACE / "calls.json"
REMEMBERED_SAVES = 100
# How the name of a save of relume's own begins.
OWN_NAME = re.compile(r"call(\d+)-(end-)?")


@dataclass
class Call:
    number: int
    rough_place: str
    exact_place: str
    # The last attempt that made this call.
    attempt: str
    # Added to the call's own step count, it gives the job's.
    step_offset: int | None = None
    # The job's step when the call returned, and a save of that moment.
    end_step: int | None = None
    end_path: str | None = None


@dataclass
class Plan:
    """What a call is to do in this attempt."""

    number: int
    # The job's step when the call before it returned.
    previous_end_step: int = 0
    step_offset: int | None = None
    load: str | None = None
    # It returned in an earlier attempt, and `load` holds its result.
    has_ended: bool = False
    # The checkpoint belongs to a later call, so this one reports no steps and no saves.
    is_before_checkpoint: bool = False


@dataclass
class Calls:
    calls: list[Call] = field(default_factory=list)
    # The number of the call that wrote each path, oldest first.
    writers: dict[str, int] = field(default_factory=dict)
    attempt: str = ""
    # The number of the call that this attempt's checkpoint belongs to, or 0.
    resumed: int = 0
    # That number is a guess, since nothing is known of the checkpoint.
    is_guess: bool = False

    @staticmethod
    def read() -> Calls:
        try:
            fields = json.loads(RECORD.read_text())
        except (FileNotFoundError, ValueError):
            return Calls()
        return Calls(calls=[Call(**call) for call in fields.pop("calls")], **fields)

    def write(self) -> None:
        draft = RECORD.with_suffix(f".{os.getpid()}.tmp")
        with draft.open("w") as file:
            json.dump(asdict(self), file)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(RECORD)

    def writer_of(self, path: str) -> int | None:
        """`path` may be a copy of the save, under the same name."""
        name = os.path.basename(path)
        own = OWN_NAME.match(name)
        alike = [number for saved, number in self.writers.items() if os.path.basename(saved) == name]
        return self.writers.get(path) or (int(own[1]) if own else alike[-1] if alike else None)

    def open_attempt(self, attempt: str, checkpoint: str | None) -> None:
        writer = self.writer_of(checkpoint) if checkpoint else 0
        self.attempt = attempt
        self.is_guess = writer is None and not self.calls
        self.resumed = max(len(self.calls), 1) if writer is None else writer
        # The calls after the checkpoint's begin again.
        del self.calls[self.resumed :]

    def recognise(self, place: Place) -> Call | None:
        waiting = [call for call in self.calls if call.attempt != self.attempt]
        for call in waiting:
            if call.exact_place == place.exact:
                return call
        # An edit, a changed argument, or the script's own branch for resuming may have moved the call.
        alike = [call for call in waiting if call.rough_place == place.rough]
        if len(alike) == 1 and alike[0].number == self.resumed and alike[0].end_step is None:
            return alike[0]
        return None

    def begin(self, place: Place, checkpoint: str | None) -> Plan:
        call = self.recognise(place)
        if call is None:
            call = Call(len(self.calls) + 1, place.rough, place.exact, self.attempt)
            self.calls.append(call)
        call.attempt = self.attempt
        call.exact_place = place.exact
        previous_end_step = max((it.end_step or 0 for it in self.calls[: call.number - 1]), default=0)
        plan = Plan(call.number, previous_end_step, call.step_offset)
        if call.number < self.resumed:
            plan.is_before_checkpoint = True
            if call.end_path and os.path.exists(call.end_path):
                plan.load = call.end_path
                plan.has_ended = True
            else:
                say(f"call {call.number} runs again, since no save holds its result")
        elif call.number == self.resumed and checkpoint:
            own = OWN_NAME.match(os.path.basename(checkpoint))
            plan.load = checkpoint
            plan.has_ended = bool(own and own[2])
            if not plan.has_ended:
                call.end_step = call.end_path = None
        elif checkpoint and self.calls[self.resumed - 1].attempt != self.attempt:
            say(f"{checkpoint} was saved for another model or another call, so this one begins at its start")
        elif self.is_guess:
            say(f"nothing shows which call saved {checkpoint}; the first call was resumed from it")
        return plan


def begin(place: Place) -> Plan:
    calls = Calls.read()
    if calls.attempt != ATTEMPT:
        calls.open_attempt(ATTEMPT, CHECKPOINT)
    plan = calls.begin(place, CHECKPOINT)
    try:
        calls.write()
    except OSError as error:
        say(f"cannot write {RECORD}: {error}")
    return plan


def note_save(plan: Plan, path: str) -> None:
    calls = Calls.read()
    calls.calls[plan.number - 1].step_offset = plan.step_offset
    calls.writers.pop(path, None)
    calls.writers = dict([*calls.writers.items(), (path, plan.number)][-REMEMBERED_SAVES:])
    calls.write()


def note_end(plan: Plan, step: int, path: str | None) -> None:
    calls = Calls.read()
    call = calls.calls[plan.number - 1]
    call.step_offset = plan.step_offset
    call.end_step = step
    call.end_path = path
    calls.write()
