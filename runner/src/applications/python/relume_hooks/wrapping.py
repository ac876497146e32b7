"""Standing between a library and its caller."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

from .runner import say

# An object of the library's. Its types are not imported, since they differ between its versions.
Foreign = Any


def wrap(owner: Foreign, name: str, wrapper: Callable[..., Foreign]) -> None:
    """From now on, `wrapper` is called in the place of a method, and gets that as its first argument."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def method(*args: Foreign, **kwargs: Foreign) -> Foreign:
        return wrapper(original, *args, **kwargs)

    setattr(owner, name, method)


@contextlib.contextmanager
def replaced(owner: Foreign, **values: Foreign) -> Iterator[None]:
    """Gives an object other attributes for a while."""
    before = {name: value for name, value in vars(owner).items() if name in values}
    owner.__dict__.update(values)
    try:
        yield
    finally:
        for name in values:
            owner.__dict__.pop(name, None)
        owner.__dict__.update(before)


@contextlib.contextmanager
def tolerated(task: str) -> Iterator[None]:
    """A fault in relume's own work is reported, and the job goes on."""
    try:
        yield
    except Exception as error:
        say(f"cannot {task}: {error!r}")
