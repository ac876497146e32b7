"""What the runner has told this attempt, and the notices that go back to it."""

from __future__ import annotations

import contextlib
import os
import socket
import sys
import time
from pathlib import Path

from . import FOLDER

WORKSPACE = Path(FOLDER).parent
REQUEST = WORKSPACE / "save-request"
SHORTFALL = WORKSPACE / "shortfall"
CHECKPOINT = os.environ.get("RELUME_CHECKPOINT") or None
# torchrun may start its workers again within one attempt of relume's.
ATTEMPT = "/".join(
    os.environ.get(name, "0") for name in ("RELUME_JOB_ID", "RELUME_ATTEMPT", "TORCHELASTIC_RESTART_COUNT")
)
# The kind of the job's `checkpoint.interval`: "auto", "every" or "never".
INTERVAL = os.environ.get("RELUME_INTERVAL", "auto")
SAVE_WITHIN_SECONDS = float(os.environ.get("RELUME_SAVE_WITHIN", "0"))
# How long the script may work outside the library, where no hook sees its progress.
UNSEEN_WITHIN_SECONDS = float(os.environ.get("RELUME_UNSEEN_WITHIN", "0"))

# The runner judges a resume by an attempt's first steps, so none of those is left out.
FIRST_STEPS = 3
NOTICE_GAP_SECONDS = 0.05

said: set[str] = set()


def say(text: str) -> None:
    """Tells the user, once."""
    if text not in said:
        said.add(text)
        with contextlib.suppress(OSError, ValueError):
            print(f"relume: {text}", file=sys.stderr, flush=True)


class Notices:
    """A notice that the runner does not take is dropped, since the job must go on without it."""

    def __init__(self) -> None:
        self.address = os.environ.get("NOTIFY_SOCKET", "")
        self.last_step: int | None = None
        self.steps_sent = 0
        self.sent_at = 0.0
        self.is_excused = False

    def send(self, text: str, patience_seconds: float = 0.0) -> None:
        with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender:
            sender.settimeout(patience_seconds)
            sender.sendto(os.fsencode(text), self.address)

    def is_time(self) -> bool:
        now = time.monotonic()
        if now - self.sent_at < NOTICE_GAP_SECONDS:
            return False
        self.sent_at = now
        return True

    def step(self, step: int, total: int | None = None, at_once: bool = False) -> None:
        if step != self.last_step and (at_once or self.steps_sent < FIRST_STEPS or self.is_time()):
            self.send(f"STEP={step}\nEXTEND_TIMEOUT_USEC=0" + (f"\nTOTAL={total}" if total else ""))
            self.last_step = step
            self.steps_sent += 1
            self.is_excused = False

    def alive(self) -> None:
        if self.is_time():
            self.send("WATCHDOG=1")

    def saved(self, step: int, path: str) -> None:
        self.send(f"STEP={step}\nCHECKPOINT={path}\nEXTEND_TIMEOUT_USEC=0", patience_seconds=0.2)
        self.is_excused = False

    def saving(self, within_seconds: float) -> None:
        self.send(f"EXTEND_TIMEOUT_USEC={int(within_seconds * 1e6)}")
        self.is_excused = False

    def leaving_library(self) -> None:
        """Until the next step, silence is no hang."""
        if UNSEEN_WITHIN_SECONDS and not self.is_excused:
            self.send(f"EXTEND_TIMEOUT_USEC={int(UNSEEN_WITHIN_SECONDS * 1e6)}")
            self.is_excused = True


notices = Notices()
