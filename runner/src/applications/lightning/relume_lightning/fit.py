"""One call of `Trainer.fit`."""

from __future__ import annotations

import math
import os
import zipfile
from collections.abc import Callable
from pathlib import Path

from relume_hooks import torch_state
from relume_hooks.calls import Plan
from relume_hooks.runner import SHORTFALL, notices
from relume_hooks.saves import Ranks, Saves
from relume_hooks.wrapping import Foreign, replaced, tolerated

from . import position


def ranks_of(trainer: Foreign) -> Ranks:
    strategy = trainer.strategy
    return Ranks(trainer.global_rank, strategy.broadcast, lambda it: strategy.reduce_boolean_decision(it))


def is_newer_and_whole(path: str, other: str) -> bool:
    return zipfile.is_zipfile(path) and os.path.getmtime(path) > os.path.getmtime(other)


class Fit:
    def __init__(self, trainer: Foreign, plan: Plan) -> None:
        self.trainer = trainer
        self.plan = plan
        self.saves = Saves(plan, ranks_of(trainer), torch_state.expected_bytes(trainer.lightning_module))
        self.is_running = False
        # The note on the checkpoint that was loaded.
        self.note: dict[str, Foreign] = {}
        self.step_before_batch: int | None = None
        self.random_at_first_batch: Foreign = None
        # The step of the script's last save and the version of its weights, until the next batch.
        self.scripts_save: tuple[int, int] | None = None

    def choose(self, scripts_path: str | None) -> str | None:
        """A script's own choice holds if it is the newer. A fixed starting point never is."""
        path = self.plan.load
        if self.saves.is_first_rank and path and scripts_path and not self.plan.has_ended:
            with tolerated(f"compare {scripts_path} with {path}"):
                path = scripts_path if is_newer_and_whole(scripts_path, path) else path
        agreed: str | None = self.saves.ranks.broadcast(path)
        return agreed

    def amend(self, checkpoint: dict[str, Foreign]) -> None:
        step = None if self.plan.has_ended else checkpoint.get("global_step", 0)
        self.note = torch_state.read_note(self.saves, step)
        # The job may have died when only some of the ranks had brought their notes up to date.
        if not self.saves.ranks.all("fit_loop" in self.note):
            self.note.pop("fit_loop", None)
        with tolerated("restore what Lightning's checkpoint leaves out"):
            position.amend(self.trainer, checkpoint, self.note)

    def run(self, train: Callable[[], Foreign]) -> Foreign:
        trainer = self.trainer
        self.saves.start_at(trainer.global_step)
        if self.note:
            trainer.should_stop = self.note["should_stop"]
            position.restore_metrics(trainer, self.note)
        if self.plan.has_ended:
            return self.pass_over()
        self.is_running = True
        try:
            result = train()
        except SystemExit:
            # Lightning answers TERM by leaving the script with status 0.
            if trainer.received_sigterm:
                with tolerated("record that the call is unfinished"):
                    SHORTFALL.write_text(f"a TERM stopped Lightning at step {trainer.global_step}")
            raise
        finally:
            self.is_running = False
        self.saves.end(trainer.global_step, self.name(), lambda folder: self.write(folder, None))
        return result

    def pass_over(self) -> None:
        """The call returned in an earlier attempt, and its result has been loaded."""
        self.trainer.fit_loop.setup_data()
        position.end_restart(self.trainer)
        if self.note:
            with tolerated("restore the random state"):
                position.set_data_state(self.trainer.fit_loop._data_fetcher, self.note["now"])
        if self.saves.reports:
            self.saves.report(self.trainer.global_step, at_once=True)
            notices.leaving_library()

    def total(self) -> int | None:
        trainer = self.trainer
        # With several optimisers, a batch may be more than one step.
        if not trainer.lightning_module.automatic_optimization:
            return int(trainer.max_steps) if trainer.max_steps > 0 else None
        total = trainer.estimated_stepping_batches
        return int(total) if math.isfinite(total) and total > 0 else None

    def weights_version(self) -> int:
        return sum(weights._version for weights in torch_state.parameters(self.trainer.lightning_module))

    def before_batch(self, data_fetcher: Foreign) -> None:
        trainer = self.trainer
        step = trainer.global_step
        is_calls_first = self.step_before_batch is None
        if is_calls_first and self.plan.load:
            position.start_epoch_again(trainer)
            self.random_at_first_batch = self.note.get("at_first_batch")
            with tolerated("go on from the batch after the save"):
                if self.note:
                    position.restore(trainer, data_fetcher, self.note)
        is_epochs_first = trainer.fit_loop.epoch_loop.batch_progress.current.ready == 0
        if is_epochs_first or self.random_at_first_batch is None:
            with tolerated("note the order of the data"):
                self.random_at_first_batch = position.data_state(data_fetcher)

        # No checkpoint holds the gradients that have been accumulated since the last step.
        has_stepped = not is_calls_first and step != self.step_before_batch
        self.step_before_batch = step
        if self.scripts_save is not None:
            if self.scripts_save == (step, self.weights_version()):
                with tolerated("write the note on a save"):
                    self.write_note(step, is_between_batches=True)
            self.scripts_save = None
        if has_stepped and self.saves.is_due():
            self.saves.save(step, self.name(), lambda folder: self.write(folder, step))

    def after_batch(self) -> None:
        if self.trainer.global_step != self.step_before_batch:
            self.saves.report(self.trainer.global_step, self.total())
        elif self.saves.is_first_rank:
            notices.alive()

    def after_scripts_save(self, path: str, is_weights_only: bool, began_at: float) -> None:
        """It may be in a signal's handler, or on one rank alone, so the ranks do not talk here."""
        step = self.trainer.global_step
        batches = self.trainer.fit_loop.epoch_loop.batch_progress.total
        is_after_step = batches.ready == batches.processed and self.step_before_batch not in (None, step)
        if is_weights_only or not is_after_step or self.saves_in_background() or "://" in path:
            self.saves.is_wanted = True
            self.saves.give_up()
            return
        with tolerated("write the note on a save"):
            self.write_note(step, is_between_batches=False)
            self.scripts_save = (step, self.weights_version())
        self.saves.announce_scripts(step, path, began_at)

    def saves_in_background(self) -> bool:
        return hasattr(self.trainer.strategy.checkpoint_io, "_executor")

    def name(self) -> str:
        return f"step-{self.trainer.global_step}.ckpt"

    def write_note(self, step: int | None, is_between_batches: bool) -> None:
        note = position.describe(self.trainer, self.random_at_first_batch, is_between_batches)
        torch_state.write_note(self.saves, step, note)

    def write(self, folder: Path, step: int | None) -> Path:
        """As `Trainer.save_checkpoint`, less a barrier that a rank would miss if its disk were full."""
        strategy = self.trainer.strategy
        writer = (
            strategy.checkpoint_io.checkpoint_io if self.saves_in_background() else strategy.checkpoint_io
        )
        with replaced(strategy, _checkpoint_io=writer):
            checkpoint = self.trainer._checkpoint_connector.dump_checkpoint(False)
            strategy.save_checkpoint(checkpoint, str(folder / self.name()))
        self.write_note(step, is_between_batches=step is not None)
        return folder / self.name()
