"""One call's progress and saves: when a save is due, where relume's own go, and what the runner is told."""

from __future__ import annotations

import contextlib
import os
import shutil
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from . import calls
from .calls import Plan
from .place import Place
from .runner import CHECKPOINT, INTERVAL, REQUEST, SAVE_WITHIN_SECONDS, WORKSPACE, notices, say
from .wrapping import Foreign, tolerated

FOLDER = WORKSPACE / "saves"
# The job works this many times as long as a save takes before it gets one that nobody asked for.
WORK_PER_SAVE = 30
SHORTEST_GAP_SECONDS = 2.0
# The gap is a tenth of the time that the call has run, up to this.
LONGEST_GAP_SECONDS = 600.0
# What a first save is expected to cost.
BYTES_PER_SECOND = 500e6
# A save of relume's own leaves room for this many more of its size, which the job may need.
SPARE_SAVES = 2
# The ranks ask the first one whether to save about this often, and after this many steps at the latest.
CHECK_SECONDS = 0.2
MOST_STEPS_UNCHECKED = 20


@dataclass
class Ranks:
    """Every rank must call `broadcast` and `all` at the same point."""

    rank: int = 0
    broadcast: Callable[[Foreign], Foreign] = lambda value: value
    all: Callable[[bool], bool] = lambda value: value


def begin(place: Place, ranks: Ranks) -> Plan | None:
    plan = None
    if ranks.rank == 0:
        with tolerated("tell where to resume"):
            plan = calls.begin(place)
    agreed: Plan | None = ranks.broadcast(plan)
    return agreed


def size_of(path: Path) -> int:
    return sum(file.stat().st_size for file in [path, *path.rglob("*")] if file.is_file())


def remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


class Saves:
    """Every rank has one, and calls its methods at the same points. Steps are the call's own."""

    def __init__(self, plan: Plan, ranks: Ranks, expected_bytes: int) -> None:
        self.plan = plan
        self.ranks = ranks
        self.is_first_rank = ranks.rank == 0
        self.reports = self.is_first_rank and not plan.is_before_checkpoint
        self.bytes = expected_bytes
        self.cost_seconds = expected_bytes / BYTES_PER_SECOND
        self.began_at = self.saved_at = self.checked_at = time.monotonic()
        self.failed_at: float | None = None
        # The script has saved in a way that it cannot be resumed from.
        self.is_wanted = False
        self.steps_between_checks = self.steps_until_check = 1

    def start_at(self, step: int) -> None:
        self.began_at = self.saved_at = time.monotonic()
        if self.plan.step_offset is None:
            self.plan.step_offset = max(self.plan.previous_end_step - step, 0)

    def job_step(self, step: int) -> int:
        return (self.plan.step_offset or 0) + step

    def report(self, step: int, total: int | None = None, at_once: bool = False) -> None:
        if self.reports:
            notices.step(self.job_step(step), total and self.job_step(total), at_once)
        elif self.is_first_rank:
            notices.alive()

    def is_due(self) -> bool:
        """The first rank decides for all, and says after how many steps they are to ask again."""
        self.steps_until_check -= 1
        if self.steps_until_check > 0 or self.plan.is_before_checkpoint:
            return False
        now = time.monotonic()
        is_due = False
        if self.is_first_rank:
            step_seconds = max(now - self.checked_at, 1e-6) / self.steps_between_checks
            self.steps_between_checks = max(1, min(int(CHECK_SECONDS / step_seconds), MOST_STEPS_UNCHECKED))
            with tolerated("tell whether to save"):
                is_due = (REQUEST.exists() and self.has_room(0)) or (self.is_time(now) and self.has_room())
        self.checked_at = now
        is_due, self.steps_until_check = self.ranks.broadcast((is_due, self.steps_between_checks))
        return bool(is_due)

    def is_time(self, now: float) -> bool:
        if INTERVAL == "never" or (self.failed_at and now - self.failed_at < LONGEST_GAP_SECONDS):
            return False
        gap = min(max((now - self.began_at) / 10, SHORTEST_GAP_SECONDS), LONGEST_GAP_SECONDS)
        is_wanted = self.is_wanted or (INTERVAL == "auto" and now - self.saved_at >= gap)
        return is_wanted and now - self.saved_at >= WORK_PER_SAVE * self.cost_seconds

    def has_room(self, spare_saves: int = SPARE_SAVES) -> bool:
        if shutil.disk_usage(WORKSPACE).free > (1 + spare_saves) * self.bytes:
            return True
        say(f"the disk of {WORKSPACE} has too little room for saves of relume's own")
        return False

    def remove_old(self, kept: int) -> None:
        """Of relume's own saves, those of a call's end stay, and so do the newest `kept` of the others."""
        others = [path for path in FOLDER.glob("call*") if "-end-" not in path.name]
        others.sort(key=lambda path: path.stat().st_mtime_ns, reverse=True)
        for path in others[kept:]:
            remove(path)

    def saving(self) -> float:
        if self.is_first_rank:
            notices.saving(SAVE_WITHIN_SECONDS)
        return time.monotonic()

    def give_up(self) -> None:
        """The save that was begun will not be announced."""
        if self.is_first_rank:
            notices.saving(within_seconds=0)

    def announce(self, step: int, path: str, began_at: float) -> None:
        """The save at `path` is whole on every rank."""
        self.saved_at = time.monotonic()
        self.cost_seconds = self.saved_at - began_at
        self.is_wanted = False
        if not self.reports:
            return
        with tolerated("record a save"):
            self.bytes = size_of(Path(path))
            calls.note_save(self.plan, path)
        with contextlib.suppress(OSError):
            REQUEST.unlink()
        notices.saved(self.job_step(step), path)

    def announce_scripts(self, step: int, path: str, began_at: float) -> None:
        """The script's own save. One of relume's stays beside it, in case the script overwrites its own."""
        self.announce(step, os.path.abspath(path), began_at)
        if self.reports:
            with tolerated("remove an old save"):
                self.remove_old(kept=int(shutil.disk_usage(WORKSPACE).free > SPARE_SAVES * self.bytes))

    def write(self, name: str, write: Callable[[Path], Path]) -> str | None:
        """`write` gets an empty folder, and returns the path of what it has written there."""
        drafts, path = FOLDER / "draft", FOLDER / f"call{self.plan.number}-{name}"
        if self.is_first_rank:
            with tolerated("remove an old save"):
                remove(drafts)
                # The runner may have passed over the newest save for the one that this attempt was given.
                is_given_older = CHECKPOINT is not None and self.saved_at == self.began_at
                self.remove_old(kept=2 if is_given_older else 1)
        self.ranks.all(True)
        draft = None
        with tolerated("save"):
            drafts.mkdir(parents=True, exist_ok=True)
            draft = write(drafts)
        is_whole = self.ranks.all(draft is not None)
        if self.is_first_rank:
            is_in_place = False
            with tolerated("save"):
                if draft is not None and is_whole:
                    remove(path)
                    draft.rename(path)
                    is_in_place = True
                remove(drafts)
            is_whole = is_in_place
        if self.ranks.broadcast(is_whole):
            return str(path)
        self.failed_at = time.monotonic()
        self.give_up()
        with contextlib.suppress(OSError):
            REQUEST.unlink()
        return None

    def save(self, step: int, name: str, write: Callable[[Path], Path]) -> None:
        began_at = self.saving()
        path = self.write(name, write)
        if path is not None:
            self.announce(step, path, began_at)

    def end(self, step: int, name: str, write: Callable[[Path], Path]) -> None:
        """Saves the call's result, so that it need not run again if the job is killed later."""
        self.report(step, at_once=True)
        is_worth_it = False
        if self.is_first_rank:
            with tolerated("tell whether to save"):
                is_cheap = self.cost_seconds < max((time.monotonic() - self.began_at) / 10, 2.0)
                # A call that was resumed has run for longer than this attempt has seen.
                is_worth_it = (is_cheap or self.plan.load is not None) and self.has_room()
        began_at = self.saving()
        path = self.write(f"end-{name}", write) if self.ranks.broadcast(is_worth_it) else None
        if self.is_first_rank:
            with tolerated("record a call's end"):
                calls.note_end(self.plan, self.job_step(step), path)
        if path is not None:
            self.announce(step, path, began_at)
        if self.is_first_rank:
            notices.leaving_library()
