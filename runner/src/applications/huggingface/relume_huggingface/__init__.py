"""The hooks for the Hugging Face Trainer and its subclasses. They add no callback, and touch no signal."""

from __future__ import annotations

import inspect
from types import ModuleType

from relume_hooks import first_draws, place, saves, torch_state
from relume_hooks.runner import notices
from relume_hooks.wrapping import Foreign, tolerated, wrap

from .training import Training, ranks_of

# The call that is under way in this process. One that a callback makes within it is left alone.
current: Training | None = None


def install(module: ModuleType) -> None:
    for name in ("_save_checkpoint", "_maybe_log_save_evaluate", "_get_output_dir"):
        getattr(module.Trainer, name)
    wrap(module.CallbackHandler, "on_train_begin", on_train_begin)
    wrap(module.CallbackHandler, "on_step_end", on_step_end)
    wrap(module.CallbackHandler, "on_substep_end", on_other_work)
    wrap(module.CallbackHandler, "on_prediction_step", on_other_work)
    wrap(module.Trainer, "train", train)
    first_draws.repeat()


def training_of(handler: Foreign) -> Training | None:
    return current if current is not None and current.trainer.callback_handler is handler else None


def train(original: Foreign, trainer: Foreign, *args: Foreign, **kwargs: Foreign) -> Foreign:
    global current
    given = inspect.signature(original).bind(trainer, *args, **kwargs)
    call_place = None
    # A trial of `hyperparameter_search` has other settings in each attempt.
    if current is None and given.arguments.get("trial") is None:
        with tolerated("follow this call of train"):
            limits = (trainer.args.num_train_epochs, trainer.args.max_steps)
            call_place = place.here().of_model(torch_state.shape_of(trainer.model), limits)
    plan = call_place and saves.begin(call_place, ranks_of(trainer))
    if not plan:
        return original(trainer, *args, **kwargs)
    # The script's own choice is a fixed starting point, or its last checkpoint whether that is whole or not.
    if plan.load:
        given.arguments["resume_from_checkpoint"] = plan.load
    current = Training(trainer, plan)
    try:
        return current.run(lambda: original(*given.args, **given.kwargs))
    finally:
        current = None


def on_train_begin(original: Foreign, handler: Foreign, *args: Foreign, **kwargs: Foreign) -> Foreign:
    training = training_of(handler)
    if training is None:
        return original(handler, *args, **kwargs)
    return training.begin(lambda: original(handler, *args, **kwargs))


def on_step_end(original: Foreign, handler: Foreign, *args: Foreign, **kwargs: Foreign) -> Foreign:
    training = training_of(handler)
    if training is None:
        return on_other_work(original, handler, *args, **kwargs)
    training.after_step()
    return original(handler, *args, **kwargs)


def on_other_work(
    original: Foreign, handler: Foreign, settings: Foreign, *args: Foreign, **kwargs: Foreign
) -> Foreign:
    if settings.process_index == 0:
        notices.alive()
    return original(handler, settings, *args, **kwargs)
