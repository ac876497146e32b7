"""The files that reporters write, and those that the script appends to.

While a script is replayed, what it writes to them goes nowhere, since they have it already. At the save,
the reporters' files are cut back to the length that they had then.
"""

from __future__ import annotations

import os
import stat
import weakref
from collections.abc import Callable

from relume_hooks.runner import WORKSPACE, say
from relume_hooks.wrapping import Foreign

# The part of a DCD file's header that is written again with each frame.
DCD_HEADER_BYTES = 92


class CannotResume(Exception):
    pass


def is_regular(path: str) -> bool:
    """A file, and not the one that the job's output has been sent to."""
    try:
        found = os.stat(path)
        return stat.S_ISREG(found.st_mode) and not any(os.path.samestat(found, os.fstat(it)) for it in (1, 2))
    except OSError:
        return False


def open_without_emptying(path: str, flags: int) -> int:
    return os.open(path, flags & ~(os.O_TRUNC | os.O_EXCL), 0o666)


def redirect(file: Foreign, path: str, flags: int) -> None:
    file.flush()
    descriptor = os.open(path, flags)
    os.dup2(descriptor, file.fileno(), inheritable=False)
    os.close(descriptor)


def measure(path: str) -> tuple[int, bytes]:
    """The length of a file, once that much of it is on the disk, and its header if that changes."""
    with open(path, "rb") as file:
        os.fsync(file.fileno())
        header = file.read(DCD_HEADER_BYTES)
        return os.fstat(file.fileno()).st_size, header if header[4:8] == b"CORD" else b""


class Outputs:
    def __init__(self, saved: dict[str, tuple[int, bytes]]) -> None:
        # What `measure` gave for each reporter's file at the save, until the replay is over.
        self.saved = saved
        self.of_reporters = set(saved)
        self.is_in_step = False
        # The replay has skipped steps, so the script has written before what it writes now.
        self.is_repeating = False
        self.repeated: set[str] = set()
        self.files: weakref.WeakKeyDictionary[Foreign, str] = weakref.WeakKeyDictionary()
        self.muted: weakref.WeakSet[Foreign] = weakref.WeakSet()

    def open(self, path: str, mode: str, open_file: Callable[..., Foreign]) -> Foreign:
        is_saved = path in self.saved
        file = open_file(opener=open_without_emptying) if is_saved else open_file()
        if path.startswith(str(WORKSPACE)) or not is_regular(path):
            return file
        self.files[file] = path
        if self.is_in_step and "a" in mode:
            self.of_reporters.add(path)
        if (is_saved and "r" not in mode) or (self.is_repeating and "a" in mode):
            self.mute(file)
        return file

    def open_files(self) -> list[tuple[Foreign, str]]:
        return [(file, path) for file, path in self.files.items() if not file.closed]

    def mute(self, file: Foreign) -> None:
        redirect(file, os.devnull, os.O_RDWR)
        self.muted.add(file)
        self.repeated.add(self.files[file])

    def begin_repeating(self) -> None:
        if not self.is_repeating:
            self.is_repeating = True
            for file, _ in self.open_files():
                if "a" in file.mode:
                    self.mute(file)

    def measure(self) -> dict[str, tuple[int, bytes]]:
        for file, _ in self.open_files():
            file.flush()
        return {path: measure(path) for path in self.of_reporters if is_regular(path)}

    def cut_back(self) -> None:
        for path, (length, _) in self.saved.items():
            if length > 0 and (not os.path.exists(path) or os.path.getsize(path) < length):
                raise CannotResume(f"{path} has lost some of the {length} bytes that it had at the save")
        for path, (length, header) in self.saved.items():
            if os.path.exists(path):
                descriptor = os.open(path, os.O_WRONLY)
                os.ftruncate(descriptor, length)
                os.write(descriptor, header)
                os.close(descriptor)
        for path in sorted(self.repeated - set(self.saved)):
            say(f"the script appends to {path}: what it added after the save will be there twice")

    def end_replay(self) -> None:
        for file, path in self.open_files():
            if file in self.muted:
                redirect(file, path, os.O_RDWR | (os.O_APPEND if "a" in file.mode else 0))
            if file in self.muted or path in self.saved:
                file.seek(0, os.SEEK_END)
        self.muted.clear()
        self.saved = {}
        self.is_repeating = False

    def hand_back(self) -> None:
        """The script resumes by itself, so the files that it has asked to empty are emptied after all."""
        for file, path in self.open_files():
            if path in self.saved and "w" in file.mode:
                os.truncate(path, 0)
        self.end_replay()
