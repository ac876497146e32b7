"""The hooks for Lightning 2, under either of its names. They add no callback, and touch no signal."""

from __future__ import annotations

import inspect
import os
from importlib import import_module
from types import ModuleType

from relume_hooks import first_draws, place, saves, torch_state
from relume_hooks.runner import notices
from relume_hooks.wrapping import Foreign, tolerated, wrap

from . import position
from .fit import Fit, ranks_of

# The attribute in which a trainer carries the place of its `fit` call, also into processes that it spawns.
PLACE = "_relume_place"
# The call that is under way in this process. One that a callback makes within it is left alone.
current: Fit | None = None


def install(package: ModuleType) -> None:
    def find(module: str, name: str) -> Foreign:
        return getattr(import_module(f"{package.__name__}.{module}"), name)

    hooks: list[tuple[Foreign, str, Foreign]] = [
        (package.Trainer, "fit", fit),
        (package.Trainer, "_run_stage", run_stage),
        (package.Trainer, "save_checkpoint", save_checkpoint),
        (find("trainer.connectors.checkpoint_connector", "_CheckpointConnector"), "resume_start", load),
        (find("loops.training_epoch_loop", "_TrainingEpochLoop"), "advance", advance),
        (find("loops.fetchers", "_DataFetcher"), "__iter__", position.start_data),
        (find("loops.evaluation_loop", "_EvaluationLoop"), "_evaluation_step", evaluate),
        (find("loops.prediction_loop", "_PredictionLoop"), "_predict_step", evaluate),
    ]
    # A version that lacks one of these methods gets no hook at all.
    for owner, name, _ in hooks:
        getattr(owner, name)
    for owner, name, hook in hooks:
        wrap(owner, name, hook)
    first_draws.repeat()


def fit_of(trainer: Foreign) -> Fit | None:
    return current if current is not None and current.trainer is trainer else None


def fit(original: Foreign, trainer: Foreign, model: Foreign, *args: Foreign, **kwargs: Foreign) -> Foreign:
    global current
    # The Tuner's searches call `fit` too, and put everything back afterwards.
    is_trial = trainer.fast_dev_run or any(getattr(it, "_early_exit", False) for it in trainer.callbacks)
    if is_trial or current is not None:
        return original(trainer, model, *args, **kwargs)
    with tolerated("follow this call of fit"):
        limits = (trainer.max_epochs, trainer.max_steps)
        setattr(trainer, PLACE, place.here().of_model(torch_state.shape_of(model), limits))
    try:
        return original(trainer, model, *args, **kwargs)
    finally:
        trainer.__dict__.pop(PLACE, None)
        current = None


def load(original: Foreign, connector: Foreign, *args: Foreign, **kwargs: Foreign) -> None:
    """Lightning has found the script's own choice of checkpoint, and the ranks can reach each other."""
    global current
    trainer = connector.trainer
    call_place = trainer.__dict__.pop(PLACE, None)
    plan = call_place and saves.begin(call_place, ranks_of(trainer))
    if plan:
        current = Fit(trainer, plan)
    if current is None or not plan or plan.load is None:
        original(connector, *args, **kwargs)
        return
    given = inspect.signature(original).bind(connector, *args, **kwargs)
    scripts_path = given.arguments.get("checkpoint_path")
    given.arguments["checkpoint_path"] = current.choose(scripts_path and os.fspath(scripts_path))
    # The job wrote this file itself, and its hyperparameters may be of any class.
    if "weights_only" in given.signature.parameters:
        given.arguments["weights_only"] = False
    original(*given.args, **given.kwargs)
    current.amend(connector._loaded_checkpoint)


def run_stage(original: Foreign, trainer: Foreign) -> Foreign:
    call = fit_of(trainer)
    if call is None or call.is_running:
        return original(trainer)
    return call.run(lambda: original(trainer))


def advance(original: Foreign, loop: Foreign, data_fetcher: Foreign) -> Foreign:
    call = fit_of(loop.trainer)
    if call is None or not call.is_running:
        return original(loop, data_fetcher)
    call.before_batch(data_fetcher)
    result = original(loop, data_fetcher)
    call.after_batch()
    return result


def save_checkpoint(original: Foreign, trainer: Foreign, *args: Foreign, **kwargs: Foreign) -> None:
    call = fit_of(trainer)
    if call is None or not call.is_running:
        original(trainer, *args, **kwargs)
        return
    given = inspect.signature(original).bind(trainer, *args, **kwargs).arguments
    began_at = call.saves.saving()
    original(trainer, *args, **kwargs)
    call.after_scripts_save(str(given["filepath"]), bool(given.get("weights_only")), began_at)


def evaluate(original: Foreign, loop: Foreign, *args: Foreign, **kwargs: Foreign) -> Foreign:
    result = original(loop, *args, **kwargs)
    # The sanity check is part of the start, for which the runner has a longer limit.
    if loop.trainer.is_global_zero and not loop.trainer.sanity_checking:
        notices.alive()
    return result
