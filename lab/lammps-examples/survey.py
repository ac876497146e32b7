"""Runs each of LAMMPS's example inputs undisturbed, to find those that finish within a minute of CPU time.

Usage: survey.py EXAMPLES RESULTS. An input that already has a result is not run again.
"""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

LIMIT_SECONDS = 60.0
# Each input first gets this much, so that the cheap ones are done first.
FIRST_TURN_SECONDS = 1.5
# These would open a socket.
NEEDS_PEER = re.compile(r"^\s*(fix\s+\S+\s+\S+\s+(imd|ipi)\b|kim[ _]+query|message\s|server\s)", re.MULTILINE)
ENVIRONMENT = os.environ | {
    "LAMMPS_POTENTIALS": "/usr/share/lammps/potentials",
    "OMP_NUM_THREADS": "1",
    "OMPI_MCA_ess_singleton_isolated": "1",
    "OMPI_MCA_btl": "self",
    "OMPI_MCA_pml": "ob1",
}


def scratch_copy(examples: Path, name: str, to: Path) -> Path:
    """Copies an input's folder, among links to the folders around it, and returns the copy."""
    shutil.rmtree(to, ignore_errors=True)
    source = examples.parent
    for part in (examples.name, *Path(name).parent.parts):
        to.mkdir(parents=True)
        for sibling in source.iterdir():
            if sibling.name != part:
                (to / sibling.name).symlink_to(sibling)
        source, to = source / part, to / part
    subprocess.run(["cp", "-rLp", source, to], check=False, stderr=subprocess.DEVNULL)
    return to


def cpu_seconds(pid: int) -> float:
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return sum(map(int, fields[11:15])) / os.sysconf("SC_CLK_TCK")


class Baseline:
    """One undisturbed run, which is stopped between its turns."""

    def __init__(self, examples: Path, name: str, place: Path) -> None:
        self.name, self.place = name, place
        self.folder = scratch_copy(examples, name, place / "plain")
        self.cpu = self.projected = self.run_began = 0.0
        self.runs = 0
        with (place / "screen").open("w") as screen:
            self.process = subprocess.Popen(
                ["stdbuf", "-oL", "lmp", "-in", Path(name).name],
                cwd=self.folder,
                env=ENVIRONMENT,
                stdin=subprocess.DEVNULL,
                stdout=screen,
                stderr=subprocess.STDOUT,
            )

    def project(self) -> None:
        """Estimates, on the low side, the CPU time at which the present run will end."""
        before, *runs = (self.folder / "log.lammps").read_text(errors="replace").split("Per MPI rank")
        if len(runs) != self.runs:
            self.runs, self.run_began = len(runs), self.cpu
        if not runs or "Loop time" in runs[-1]:
            return
        command = re.findall(r"^\s*(run|minimize)\s+(\S+)", [before, *runs][-2], re.MULTILINE)
        steps = [int(step) for step in re.findall(r"^(?:\s*|-+ Step +)(\d+) ", runs[-1], re.MULTILINE)]
        if command and command[-1][0] == "run" and command[-1][1].isdigit() and steps:
            every = re.findall(r"^\s*thermo\s+(\d+)", "".join([before, *runs]), re.MULTILINE)
            asked = int(command[-1][1])
            done_at_most = steps[-1] - steps[0] + (int(every[-1]) if every and int(every[-1]) else asked)
            self.projected = self.run_began + (self.cpu - self.run_began) * asked / max(done_at_most, 1)

    def record(self, outcome: str) -> None:
        result = {"input": self.name, "outcome": outcome, "cpu": self.cpu, "projected": self.projected}
        (self.place / "survey.json").write_text(json.dumps(result))
        if outcome != "ran":
            shutil.rmtree(self.place / "plain")

    def advance(self, until: float) -> bool:
        """Lets it run until it has used this much CPU time, and says whether it has a result."""
        pid = self.process.pid
        os.kill(pid, signal.SIGCONT)
        while True:
            time.sleep(0.1 if self.cpu < 1 else 0.5)
            has_ended = os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT) is not None
            self.cpu = cpu_seconds(pid)
            if has_ended:
                self.record("ran" if self.process.wait() == 0 else "failed")
                return True
            if self.cpu > 0.5 and (self.folder / "log.lammps").exists():
                self.project()
            if max(self.cpu, self.projected) > LIMIT_SECONDS:
                self.process.kill()
                self.process.wait()
                self.record("too long")
                return True
            if self.cpu > until:
                os.kill(pid, signal.SIGSTOP)
                return False


def main() -> None:
    examples, results = (Path(argument).resolve() for argument in sys.argv[1:])
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    waiting: list[Baseline] = []
    inputs = {*examples.rglob("in.*"), *examples.rglob("*.in")}
    try:
        for path in sorted(inputs, key=lambda path: ("PACKAGES" in path.parts, path)):
            name = str(path.relative_to(examples))
            place = results / name.replace("/", "+")
            if not path.is_file() or (place / "survey.json").exists():
                continue
            place.mkdir(parents=True, exist_ok=True)
            if NEEDS_PEER.search(path.read_text(errors="replace")):
                (place / "survey.json").write_text(json.dumps({"input": name, "outcome": "needs a peer"}))
                continue
            waiting.append(Baseline(examples, name, place))
            if waiting[-1].advance(FIRST_TURN_SECONDS):
                waiting.pop()
        while waiting:
            cheapest = min(waiting, key=lambda baseline: max(baseline.projected, 2 * baseline.cpu))
            if cheapest.advance(2 * cheapest.cpu):
                waiting.remove(cheapest)
    finally:
        for baseline in waiting:
            baseline.process.kill()


if __name__ == "__main__":
    main()
