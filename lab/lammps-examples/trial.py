"""Runs each input that survey.py found to finish under relume, kills it halfway, and judges how it ends.

Usage: trial.py RELUME EXAMPLES RESULTS. An input that already has a result is not run again.
"""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path
from typing import Any

from survey import ENVIRONMENT, scratch_copy
from verdict import Run, compare_at_save, compare_files, compare_thermo, runs_of

# A job of a few milliseconds may be over before the kill, or be killed too soon.
TRIES = 6
SORTING_PERIODS = (7, 13, 29, 41)
BANNER = "LAMMPS ("


def events(path: Path, name: str) -> list[dict[str, Any]]:
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return [event for event in map(json.loads, lines) if event["event"] == name]


def halfway_row(plain: list[Run]) -> tuple[int, int] | None:
    """The run and the step of the first thermo row between half and three quarters of all steps."""
    total, before = sum(max(run.rows) - min(run.rows) for run in plain if run.rows), 0
    for index, run in enumerate(plain):
        for step in run.rows:
            if (done := before + step - min(run.rows)) >= total / 2:
                return (index, step) if 0 < done <= 0.75 * total else None
        before += max(run.rows, default=0) - min(run.rows, default=0)
    return None


def kill_halfway(pid: int, screen: Path, row: tuple[int, int] | None, cpu: float, share: float) -> None:
    """Kills it when it has printed that row, or else used this share of the CPU time that its runs need."""
    began, size = None, 0
    runs: list[Run] = []
    try:
        while True:
            used = int(Path(f"/proc/{pid}/schedstat").read_text().split()[0]) / 1e9
            if screen.stat().st_size != size:
                size, runs = screen.stat().st_size, runs_of(screen.read_text(errors="replace"))
            began = used if began is None and runs else began
            if row and (len(runs) - 1, max(runs[-1].rows, default=-1) if runs else -1) >= row:
                break
            if not row and began is not None and used - began >= share * max(cpu - began, 0.01):
                break
            time.sleep(0.0005 + cpu / 200)
        os.kill(pid, signal.SIGKILL)
    except (FileNotFoundError, ProcessLookupError):
        pass


def control(examples: Path, name: str, place: Path, period: int) -> list[Run]:
    """An undisturbed run without relume. It sorts its atoms at other steps, and so rounds differently."""
    script = scratch_copy(examples, name, place / "control") / Path(name).name
    script.write_bytes(f"atom_modify sort {period} 0\n".encode() + script.read_bytes())
    command = ["lmp", "-in", script.name]
    done = subprocess.run(command, cwd=script.parent, env=ENVIRONMENT, capture_output=True, check=False)
    shutil.rmtree(place / "control")
    return runs_of(done.stdout.decode(errors="replace")) if done.returncode == 0 else []


def attempt(
    relume: str, examples: Path, place: Path, baseline: dict[str, Any], share: float
) -> dict[str, Any]:
    name, plain = baseline["input"], runs_of((place / "screen").read_text(errors="replace"))
    folder = scratch_copy(examples, name, place / "killed")
    screen, log, said = place / "killed.screen", place / "killed.events", place / "killed.said"
    log.unlink(missing_ok=True)
    has_steps = any(len(run.rows) != 1 for run in plain)
    command = [relume, "run", "--no-agent", "--events", str(log), "--format", "auto", "--"]
    with screen.open("w") as out, said.open("w") as err:
        runner = subprocess.Popen(
            [*command, "nice", "-n", "19", "lmp", "-in", Path(name).name],
            cwd=folder,
            env=ENVIRONMENT | {"XDG_STATE_HOME": str(place / "killed" / "state")},
            stdin=subprocess.DEVNULL,
            stdout=out,
            stderr=err,
        )
    while runner.poll() is None and not events(log, "attempt_started"):
        time.sleep(0.01)
    if has_steps and runner.poll() is None:
        row = halfway_row(plain) if share == 0.5 else None
        kill_halfway(events(log, "attempt_started")[0]["pid"], screen, row, baseline["cpu"], share)
    status, attempts = runner.wait(), events(log, "attempt_started")
    if not attempts:
        return {"outcome": "refused", "has_steps": has_steps, "detail": said.read_text().split(". ")[0]}

    texts = screen.read_text(errors="replace").split(BANNER)[1:]
    killed, last = runs_of(texts[0]), runs_of(texts[-1])
    is_exact, faults = compare_thermo(plain, last, [])
    needs_controls = bool(faults)
    if needs_controls:
        controls = [control(examples, name, place, period) for period in SORTING_PERIODS]
        is_exact, faults = compare_thermo(plain, last, controls)
    faults += compare_files(place / "plain" / examples.name / Path(name).parent, folder)
    faults += [f"it ended with status {status} after {len(attempts)} attempts"] * (
        status != 0 or len(attempts) > 2
    )
    has_resumed, index = bool(attempts[-1].get("checkpoint")), len(plain) - len(last)
    at_save = (
        compare_at_save(killed[index], last[0]) if has_resumed and last and 0 <= index < len(killed) else None
    )
    faults += at_save or []
    if faults:
        outcome = "differs"
    elif not has_steps:
        outcome = "takes no step"
    elif len(attempts) == 1 or (
        len(killed) == len(plain) and "Loop time" in texts[0].split("Per MPI rank")[-1]
    ):
        outcome = "killed too late"
    else:
        outcome = "resumed" if has_resumed else "began again"
    return {
        "outcome": outcome,
        "is_exact": is_exact,
        "needs_controls": needs_controls,
        "was_compared_at_save": at_save is not None,
        "detail": faults,
    }


def main() -> None:
    relume, examples, results = sys.argv[1], Path(sys.argv[2]).resolve(), Path(sys.argv[3]).resolve()
    surveyed = {path.parent: json.loads(path.read_text()) for path in results.glob("*/survey.json")}
    counts: Counter[str] = Counter()
    for place, baseline in sorted(surveyed.items(), key=lambda item: item[1].get("cpu", 0)):
        if baseline["outcome"] != "ran":
            continue
        if not (place / "trial.json").exists():
            share = 0.5
            for _ in range(TRIES):
                result = attempt(relume, examples, place, baseline, share)
                if result["outcome"] not in {"killed too late", "began again"}:
                    break
                share *= 0.6 if result["outcome"] == "killed too late" else 1.3
            (place / "trial.json").write_text(json.dumps(result))
            if result["outcome"] != "differs":
                shutil.rmtree(place / "killed")
        result = json.loads((place / "trial.json").read_text())
        counts[result["outcome"]] += 1
        print(f"{result['outcome']:16} {baseline['input']} {result['detail'] or ''}".strip(), flush=True)
    print("survey:", dict(Counter(baseline["outcome"] for baseline in surveyed.values())))
    print("trial:", dict(counts))


if __name__ == "__main__":
    main()
