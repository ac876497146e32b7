"""Tells a call of `fit` or `train` from the script's other ones, in a way that holds in the next attempt."""

from __future__ import annotations

import ast
import contextlib
import functools
import hashlib
import linecache
import os
import sys
import sysconfig
from dataclasses import dataclass
from pathlib import PurePath
from types import FrameType

from . import FOLDER
from .runner import CHECKPOINT


@dataclass(frozen=True)
class Place:
    # The values of the `for` loops around the call, and the shape of its model.
    rough: str
    # That, with the process's arguments, the lines that led to the call, and where it is to stop.
    exact: str

    def of_model(self, shape: object, limits: object) -> Place:
        return Place(digest(self.rough, shape), digest(self.exact, shape, limits))


def digest(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:16]


def arguments() -> list[str]:
    """Those of this process, less any that hand it its checkpoint."""
    words: list[str] = []
    for word in sys.argv:
        if not (CHECKPOINT and CHECKPOINT in word):
            words.append(word)
        elif word == CHECKPOINT and words and words[-1].startswith("-"):
            words.pop()
    return words


def here() -> Place:
    lines: list[tuple[str, int]] = []
    loops: list[object] = []
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if is_users(frame.f_code.co_filename):
            lines.append((os.path.basename(frame.f_code.co_filename), frame.f_lineno))
            loops.extend(loop_values(frame))
        frame = frame.f_back
    return Place(digest(loops), digest(loops, lines, arguments()))


def is_users(file: str) -> bool:
    is_installed = "site-packages" in file or "dist-packages" in file
    return not is_installed and not file.startswith((FOLDER, sysconfig.get_path("stdlib"), "<"))


def loop_values(frame: FrameType) -> list[object]:
    names = [
        name
        for first, last, name in loop_variables(frame.f_code.co_filename)
        if first <= frame.f_lineno <= last
    ]
    values = [frame.f_locals.get(name) for name in names]
    # The loop over Optuna's trials is inside Optuna.
    values.append(getattr(frame.f_locals.get("trial"), "params", None))
    return [value for value in values if value is not None and is_plain(value)]


@functools.lru_cache(maxsize=None)
def loop_variables(file: str) -> list[tuple[int, int, str]]:
    """The first and the last line of each `for` loop, with each name that it sets."""
    with contextlib.suppress(SyntaxError, ValueError):
        tree = ast.parse("".join(linecache.getlines(file)))
        return [
            (loop.lineno, loop.end_lineno or loop.lineno, target.id)
            for loop in ast.walk(tree)
            if isinstance(loop, ast.For)
            for target in ast.walk(loop.target)
            if isinstance(target, ast.Name)
        ]
    return []


def is_plain(value: object) -> bool:
    """Whether it is written in the same way in every process."""
    if isinstance(value, dict):
        return is_plain(list(value.items()))
    if isinstance(value, (list, tuple)):
        return all(is_plain(item) for item in value)
    return value is None or isinstance(value, (int, float, str, PurePath)) or getattr(value, "ndim", 1) == 0
