"""One call of `Trainer.train`."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from importlib import import_module
from pathlib import Path

from relume_hooks import torch_state
from relume_hooks.calls import Plan
from relume_hooks.runner import notices
from relume_hooks.saves import Ranks, Saves
from relume_hooks.wrapping import Foreign, replaced, tolerated

# The Trainer's sums for the losses that it logs, which begin at zero again when it resumes.
LOSS_SUMS = ("_total_loss_scalar", "_globalstep_last_logged")


class NoStepsLeft(BaseException):
    """Leaves the Trainer once it has loaded a checkpoint. It would take one more step before it stopped."""


def ranks_of(trainer: Foreign) -> Ranks:
    if trainer.args.world_size == 1:
        return Ranks()
    accelerate = import_module("accelerate.utils")
    return Ranks(
        trainer.args.process_index,
        lambda value: accelerate.broadcast_object_list([value])[0],
        lambda value: all(accelerate.gather_object([value])),
    )


class Training:
    def __init__(self, trainer: Foreign, plan: Plan) -> None:
        self.trainer = trainer
        self.plan = plan
        self.saves = Saves(plan, ranks_of(trainer), torch_state.expected_bytes(trainer.model))
        self.save_checkpoint = trainer._save_checkpoint
        # The note on the checkpoint that was loaded.
        self.note: dict[str, Foreign] = {}
        self.is_in_step = False
        self.saved_step = 0

    def run(self, train: Callable[[], Foreign]) -> Foreign:
        trainer = self.trainer
        # On the object, so that they also surround what a subclass does in these methods.
        hooks = {
            "_save_checkpoint": self.save_for_script,
            "_maybe_log_save_evaluate": functools.partial(self.finish_step, trainer._maybe_log_save_evaluate),
        }
        try:
            with replaced(trainer, **hooks):
                output = train()
        except NoStepsLeft:
            output = self.finish_without_steps()
        if not self.plan.has_ended:
            name = f"checkpoint-{trainer.state.global_step}"
            self.saves.end(trainer.state.global_step, name, lambda folder: self.write(folder, output))
        elif self.saves.reports:
            self.saves.report(trainer.state.global_step, at_once=True)
            notices.leaving_library()
        return output

    def begin(self, tell_callbacks: Callable[[], Foreign]) -> Foreign:
        """The Trainer has loaded its checkpoint, if it has one."""
        state = self.trainer.state
        self.saved_step = state.global_step
        self.saves.start_at(state.global_step)
        if not self.plan.load:
            return tell_callbacks()
        self.note = torch_state.read_note(self.saves, None if self.plan.has_ended else state.global_step)
        control = None if self.plan.has_ended else tell_callbacks()
        with tolerated("restore what the Trainer leaves out"):
            self.restore()
        if self.plan.has_ended or self.note.get("is_last") or state.global_step >= state.max_steps:
            raise NoStepsLeft
        return control

    def restore(self) -> None:
        trainer = self.trainer
        if "loss" in self.note and hasattr(trainer, "_tr_loss"):
            trainer.__dict__.update(self.note["loss_sums"])
            trainer._tr_loss += self.note["loss"]
        # Such as the patience that EarlyStoppingCallback has used up, which is saved but not loaded.
        saved = getattr(trainer.state, "stateful_callbacks", {})
        for callback in trainer.callback_handler.callbacks:
            state = saved.get(type(callback).__name__)
            if isinstance(state, dict):
                callback.__dict__.update(state.get("attributes", {}))

    def finish_without_steps(self) -> Foreign:
        trainer = self.trainer
        state = trainer.state
        if not self.plan.has_ended:
            if trainer.args.load_best_model_at_end and state.best_model_checkpoint is not None:
                trainer._load_best_model()
            trainer.control = trainer.callback_handler.on_train_end(trainer.args, state, trainer.control)
        trainer.is_in_train = False
        if getattr(trainer, "neftune_hook_handle", None) is not None:
            trainer.neftune_hook_handle.remove()
        if self.note:
            torch_state.set_random_state(self.note["random"])
        loss_sum = self.note.get("loss", 0.0) + self.note.get("loss_sums", {}).get(LOSS_SUMS[0], 0.0)
        loss = loss_sum / max(state.global_step, 1)
        metrics = {"train_loss": loss, "total_flos": state.total_flos, "epoch": state.epoch}
        output = self.note.get("output") or (state.global_step, loss, metrics)
        return import_module("transformers.trainer_utils").TrainOutput(*output)

    def after_step(self) -> None:
        self.is_in_step = True
        self.saves.report(self.trainer.state.global_step, self.trainer.state.max_steps)

    def finish_step(self, original: Foreign, *args: Foreign, **kwargs: Foreign) -> Foreign:
        """The Trainer logs, evaluates and saves here, after each step and again after each epoch."""
        result = original(*args, **kwargs)
        state, control = self.trainer.state, self.trainer.control
        # A resume from an epoch's last step would skip the evaluation that follows the epoch.
        is_epoch_ending = self.is_in_step and (float(state.epoch).is_integer() or control.should_epoch_stop)
        self.is_in_step = False
        can_save = state.global_step != self.saved_step and not control.should_training_stop
        if can_save and not is_epoch_ending and self.saves.is_due():
            self.saved_step = state.global_step
            self.saves.save(state.global_step, f"checkpoint-{state.global_step}", self.write)
        return result

    def save_for_script(self, *args: Foreign, **kwargs: Foreign) -> Foreign:
        trainer = self.trainer
        step = trainer.state.global_step
        began_at = self.saves.saving()
        # The note comes first, since the Trainer may delete its last checkpoint as it finishes this one.
        with tolerated("write the note on a save"):
            self.write_note(step)
        result = self.save_checkpoint(*args, **kwargs)
        if getattr(trainer.args, "save_only_model", False):
            self.saves.is_wanted = True
            self.saves.give_up()
        elif self.saves.ranks.all(True):
            self.saved_step = step
            path = os.path.join(trainer._get_output_dir(trial=None), f"checkpoint-{step}")
            self.saves.announce_scripts(step, path, began_at)
        return result

    def write_note(self, step: int | None, output: Foreign = None) -> None:
        trainer = self.trainer
        note = {
            "random": torch_state.random_state(),
            "is_last": trainer.control.should_training_stop,
            "output": output and tuple(output),
            "loss_sums": {name: getattr(trainer, name) for name in LOSS_SUMS},
            "loss": float(getattr(trainer, "_tr_loss", 0.0)),
        }
        torch_state.write_note(self.saves, step, note)

    def write(self, folder: Path, output: Foreign = None) -> Path:
        """The Trainer's own save, in a folder where it neither deletes checkpoints nor finds a best one."""
        trainer = self.trainer
        state = trainer.state
        path = folder / f"checkpoint-{state.global_step}"
        settings = replaced(trainer.args, save_only_model=False, push_to_hub=False, save_total_limit=None)
        no_best = replaced(state, best_global_step=None, best_model_checkpoint=None)
        with settings, no_best, replaced(trainer, _get_output_dir=lambda trial: str(folder)):
            self.save_checkpoint(trainer.model_wrapped, trial=None)
        if trainer.args.should_save:
            state.save_to_json(str(path / "trainer_state.json"))
        self.write_note(state.global_step if output is None else None, output)
        return path
