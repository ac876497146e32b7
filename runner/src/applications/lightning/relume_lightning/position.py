"""Where training stands between two batches, beyond what Lightning's checkpoint says of it.

Lightning saves no random state, and begins an epoch's data again when it resumes in the middle of one. It
also saves before it has finished with a batch or an epoch, and skips the rest of that when it resumes.
"""

from __future__ import annotations

import copy
from importlib import import_module

from relume_hooks.torch_state import random_state, set_random_state
from relume_hooks.wrapping import Foreign, tolerated

# The attribute in which a data fetcher keeps the random state that it began its epoch with.
AT_START = "_relume_random_state"


def generators(data_fetcher: Foreign) -> list[Foreign]:
    """Those that the script gave to its data loaders and samplers."""
    loaders = data_fetcher.combined_loader.flattened
    owners = [*loaders, *(getattr(loader, "sampler", None) for loader in loaders)]
    found = [getattr(owner, "generator", None) for owner in owners]
    return [generator for generator in found if hasattr(generator, "get_state")]


def data_state(data_fetcher: Foreign) -> dict[str, Foreign]:
    return {**random_state(), "generators": [generator.get_state() for generator in generators(data_fetcher)]}


def set_data_state(data_fetcher: Foreign, state: dict[str, Foreign]) -> None:
    set_random_state(state)
    for generator, saved in zip(generators(data_fetcher), state["generators"]):
        generator.set_state(saved)


def start_data(original: Foreign, data_fetcher: Foreign) -> Foreign:
    with tolerated("note the order of the data"):
        setattr(data_fetcher, AT_START, data_state(data_fetcher))
    return original(data_fetcher)


def monitors(trainer: Foreign) -> list[Foreign]:
    return [*trainer.checkpoint_callbacks, *trainer.early_stopping_callbacks]


def describe(trainer: Foreign, at_first_batch: Foreign, is_between_batches: bool) -> dict[str, Foreign]:
    data_fetcher = trainer.fit_loop._data_fetcher
    note = {
        "now": data_state(data_fetcher) if data_fetcher else {**random_state(), "generators": []},
        "at_start": getattr(data_fetcher, AT_START, None),
        "at_first_batch": at_first_batch,
        "should_stop": trainer.should_stop,
        # The property of this name would compute the epoch's metrics too early.
        "metrics": dict(trainer._logger_connector._callback_metrics),
        "logged_metrics": dict(trainer._logger_connector._logged_metrics),
    }
    if is_between_batches:
        note["fit_loop"] = trainer.fit_loop.state_dict()
        note["monitors"] = {it.state_key: it.state_dict() for it in monitors(trainer)}
        note["schedulers"] = [config.scheduler.state_dict() for config in trainer.lr_scheduler_configs]
        note["rates"] = [[group.get("lr") for group in it.param_groups] for it in trainer.optimizers]
    return note


def amend(trainer: Foreign, checkpoint: dict[str, Foreign], note: dict[str, Foreign]) -> None:
    """Changes a checkpoint that has been read, and not yet applied."""
    states = checkpoint.get("callbacks", {})
    if "fit_loop" in note:
        checkpoint["loops"]["fit_loop"] = copy.deepcopy(note["fit_loop"])
        states.update({key: state for key, state in note["monitors"].items() if state})
    # Each attempt has another `version_N` folder, in which ModelCheckpoint would forget its best models.
    for callback in trainer.checkpoint_callbacks:
        if "dirpath" in states.get(callback.state_key, {}):
            states[callback.state_key]["dirpath"] = callback.dirpath


def restore_metrics(trainer: Foreign, note: dict[str, Foreign]) -> None:
    trainer._logger_connector._callback_metrics.update(note["metrics"])
    trainer._logger_connector._logged_metrics.update(note["logged_metrics"])


def end_restart(trainer: Foreign) -> None:
    """The loops stand between two batches, so Lightning has nothing to make up for."""
    fit_loop = trainer.fit_loop
    for loop in (fit_loop, fit_loop.epoch_loop, fit_loop.epoch_loop.val_loop):
        loop._restarting = False
        if hasattr(loop, "on_iteration_done"):
            loop.on_iteration_done()


def start_epoch_again(trainer: Foreign) -> None:
    """Since 2.5, Lightning leaves this hook out in mid-epoch, though scripts set up each epoch in it."""
    if getattr(trainer.fit_loop, "restarted_mid_epoch", False):
        call = import_module(type(trainer.fit_loop).__module__).call
        call._call_callback_hooks(trainer, "on_train_epoch_start")
        call._call_lightning_module_hook(trainer, "on_train_epoch_start")


def restore(trainer: Foreign, data_fetcher: Foreign, note: dict[str, Foreign]) -> None:
    """Before the first batch of a resumed call."""
    restore_metrics(trainer, note)
    if "fit_loop" in note:
        end_restart(trainer)
        for config, state in zip(trainer.lr_scheduler_configs, note["schedulers"]):
            config.scheduler.load_state_dict(state)
        for optimizer, rates in zip(trainer.optimizers, note["rates"]):
            for group, rate in zip(optimizer.param_groups, rates):
                if isinstance(rate, float):
                    group["lr"] = rate

    progress = trainer.fit_loop.epoch_loop.batch_progress
    loaders = data_fetcher.combined_loader.flattened
    keeps_own_place = any(hasattr(loader, "load_state_dict") for loader in loaders)
    is_read_by_script = "DataLoaderIter" in type(data_fetcher).__name__
    if keeps_own_place or is_read_by_script or progress.is_last_batch:
        set_data_state(data_fetcher, note["now"])
    elif progress.current.ready == 0 and "fit_loop" not in note:
        # The save is from the end of the epoch before.
        set_data_state(data_fetcher, note["now"])
        iter(data_fetcher)
    else:
        set_data_state(data_fetcher, note["at_start"])
        iter(data_fetcher)
        set_data_state(data_fetcher, note["at_first_batch"])
        for _ in range(progress.current.ready):
            next(data_fetcher)
        set_data_state(data_fetcher, note["now"])
