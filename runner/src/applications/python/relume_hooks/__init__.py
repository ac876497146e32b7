"""Puts relume's hooks into a library when a process imports it. Other processes load only this file."""

from __future__ import annotations

import os
import sys

# Importing `typing` would slow the start of every process.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType

FOLDER = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))


class ImportWatcher:
    """Calls `install` in the package `hooks` with each of the `watched` modules, once that is loaded."""

    def __init__(self, hooks: str, watched: list[str]) -> None:
        self.hooks = hooks
        self.watched = watched

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name == self.hooks:
            from importlib.machinery import PathFinder

            return PathFinder.find_spec(name, [FOLDER])
        if name not in self.watched:
            return None
        # Only later finders are asked, since an earlier one may be asking this one in the same way.
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
            if spec is not None:
                self.follow(spec)
                return spec
        return None

    def follow(self, spec: ModuleSpec) -> None:
        execute = getattr(spec.loader, "exec_module", None)
        if execute is None:
            return

        def execute_and_install(module: ModuleType) -> None:
            execute(module)
            try:
                if module.__name__ == spec.name:
                    __import__(self.hooks).install(module)
            except Exception as error:
                sys.stderr.write(f"relume: this {spec.name} cannot be saved or resumed: {error!r}\n")

        vars(spec.loader)["exec_module"] = execute_and_install


def watch_imports() -> None:
    hooks, _, watched = os.environ.get("RELUME_HOOKS", "").partition(":")
    if watched:
        sys.meta_path.insert(0, ImportWatcher(hooks, watched.split(",")))
