"""Has a resumed script draw the same random numbers before its training as the attempt that saved.

A script that sets no seed would otherwise split its data anew, and validate on what it has trained on.
"""

from __future__ import annotations

import itertools
import multiprocessing
import os
import pickle

from .place import arguments, digest
from .runner import ATTEMPT, CHECKPOINT, WORKSPACE
from .torch_state import random_state, set_random_state
from .wrapping import tolerated

FOLDER = WORKSPACE / "random"
RANK_VARIABLES = ("RANK", "LOCAL_RANK", "SLURM_PROCID", "OMPI_COMM_WORLD_RANK", "PMI_RANK")


def claim_name() -> str:
    """The same in each attempt. Processes with one command and rank are numbered, so that they differ."""
    process = digest(arguments(), [os.environ.get(name) for name in RANK_VARIABLES])
    claims = FOLDER / digest(ATTEMPT)
    claims.mkdir(parents=True, exist_ok=True)
    for number in itertools.count():
        try:
            (claims / f"{process}-{number}").touch(exist_ok=False)
            break
        except FileExistsError:
            continue
    return f"{process}-{number}"


def repeat() -> None:
    """For when the library has just been imported."""
    if multiprocessing.current_process().name != "MainProcess":
        return
    with tolerated("repeat the random numbers of the script's start"):
        path = FOLDER / claim_name()
        if CHECKPOINT and path.exists():
            set_random_state(pickle.loads(path.read_bytes()))
        else:
            path.with_suffix(".tmp").write_bytes(pickle.dumps(random_state()))
            path.with_suffix(".tmp").replace(path)
