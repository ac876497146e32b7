"""What a training library leaves out of its checkpoints. Each rank keeps it in a note beside the save."""

from __future__ import annotations

import random
import sys
from pathlib import Path

import torch

from .runner import WORKSPACE
from .saves import Saves
from .wrapping import Foreign, tolerated

FOLDER = WORKSPACE / "notes"
KEPT_NOTES = 8
# The weights, and the two averages of an optimiser such as Adam.
SAVED_PER_TRAINED_BYTE = 3


def parameters(model: Foreign) -> list[Foreign]:
    """Without the lazy ones, which have no size yet."""
    lazy = torch.nn.parameter.UninitializedParameter
    return [weights for weights in model.parameters() if not isinstance(weights, lazy)]


def shape_of(model: Foreign) -> list[object]:
    return [tuple(weights.shape) for weights in parameters(model)]


def expected_bytes(model: Foreign) -> int:
    return sum(
        weights.numel() * weights.element_size() * (SAVED_PER_TRAINED_BYTE if weights.requires_grad else 1)
        for weights in parameters(model)
    )


def random_state() -> dict[str, Foreign]:
    state: dict[str, Foreign] = {"python": random.getstate(), "torch": torch.get_rng_state()}
    if "numpy" in sys.modules:
        state["numpy"] = sys.modules["numpy"].random.get_state()
    if torch.cuda.is_initialized():  # type: ignore[no-untyped-call, unused-ignore]
        state["cuda"] = torch.cuda.get_rng_state()
    return state


def set_random_state(state: dict[str, Foreign]) -> None:
    random.setstate(state["python"])
    torch.set_rng_state(state["torch"])
    if "numpy" in state and "numpy" in sys.modules:
        sys.modules["numpy"].random.set_state(state["numpy"])
    if "cuda" in state and torch.cuda.is_available():
        torch.cuda.set_rng_state(state["cuda"])


def note_path(saves: Saves, step: int | None) -> Path:
    """A step of `None` stands for the call's end."""
    moment = "end" if step is None else f"step{step}"
    return FOLDER / f"rank{saves.ranks.rank}-{moment}-call{saves.plan.number}"


def write_note(saves: Saves, step: int | None, note: dict[str, Foreign]) -> None:
    path = note_path(saves, step)
    FOLDER.mkdir(exist_ok=True)
    torch.save(note, path.with_suffix(".tmp"))
    path.with_suffix(".tmp").replace(path)
    notes = sorted(FOLDER.glob(f"rank{saves.ranks.rank}-step*"), key=lambda it: it.stat().st_mtime_ns)
    for old in notes[:-KEPT_NOTES]:
        old.unlink()


def read_note(saves: Saves, step: int | None) -> dict[str, Foreign]:
    """Empty unless every rank has its note."""
    note: dict[str, Foreign] = {}
    path = note_path(saves, step)
    with tolerated("read the note on a save"):
        if path.exists():
            note = torch.load(path, map_location="cpu", weights_only=False)
    return note if saves.ranks.all(bool(note)) else {}
