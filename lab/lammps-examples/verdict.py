"""Judges whether a LAMMPS job that was killed and resumed has ended as the undisturbed one did."""

import re
import statistics
from dataclasses import dataclass, field
from pathlib import Path

# They depend on the machine, not on the simulation.
TIMINGS = {"CPU", "S/CPU", "T/CPU", "CPULeft"}
SAME = 1e-5
# Once trajectories have parted, a column's mean may be off by so many of its standard deviations.
DEVIATIONS = 2.0


@dataclass
class Run:
    """The thermo output of one run, by step. A row lists its columns in order."""

    names: list[str] = field(default_factory=list)
    rows: dict[int, list[float]] = field(default_factory=dict)
    is_minimization: bool = False


def runs_of(screen: str) -> list[Run]:
    runs = []
    for text in screen.split("Per MPI rank memory")[1:]:
        table = text.split("Loop time")[0]
        run = Run(is_minimization="Minimization stats" in text)
        if "-- Step " in table:
            for block in table.split("-- Step ")[1:]:
                pairs = re.findall(r"(\w+) += +(\S+)", block.partition("\n")[2])
                run.names = run.names or [name for name, _ in pairs]
                if len(pairs) == len(run.names) and block.endswith(("\n", "-")):
                    run.rows[int(block.split()[0])] = [float(value) for _, value in pairs]
        else:
            lines = table.split("\n")[1:-1]
            run.names = lines[0].split() if lines else []
            for line in lines[1:]:
                words = line.split()
                if "Step" in run.names and len(words) == len(run.names) and re.fullmatch(r"[-+.\de\snaif]+", line):
                    run.rows[int(words[run.names.index("Step")])] = [float(word) for word in words]
        runs.append(run)
    return runs


def is_same(a: float, b: float) -> bool:
    return abs(a - b) <= SAME * max(abs(a), abs(b)) + 1e-9 or (a != a and b != b)


def compare_thermo(plain: list[Run], resumed: list[Run]) -> tuple[bool, list[str]]:
    """Whether every value is the same, and the faults. `resumed` are the last of the script's runs."""
    faults, is_exact = [], True
    # A minimization that has resumed takes another path, and stops at another step.
    has_other_steps = False
    for index, (base, ours) in enumerate(zip(plain[-len(resumed) :], resumed, strict=False)):
        if not base.rows or not ours.rows:
            continue
        has_other_steps |= base.is_minimization and max(base.rows) != max(ours.rows)
        if has_other_steps or base.is_minimization:
            pairs = [(base.rows[max(base.rows)], ours.rows[max(ours.rows)])]
        else:
            # The first row of all is printed anew, at the step of the save.
            steps = [step for step in base.rows if index > 0 or step > min(ours.rows)]
            if steps != list(ours.rows)[1 if index == 0 else 0 :]:
                faults.append(f"run {index} of the rest has other steps")
                continue
            pairs = [(base.rows[step], ours.rows[step]) for step in steps]
        for column, name in enumerate(base.names):
            if name in TIMINGS | {"Step"} or all(is_same(a[column], b[column]) for a, b in pairs):
                continue
            is_exact = False
            theirs, mine = (statistics.fmean(pair[side][column] for pair in pairs) for side in (0, 1))
            values = [row[column] for row in base.rows.values()]
            spread = statistics.pstdev(values[len(values) // 3 :] if len(values) > 5 else values)
            if not abs(theirs - mine) <= DEVIATIONS * spread + 1e-3 * abs(theirs):
                faults.append(f"run {index} of the rest: {name} is {mine:.6g}, not {theirs:.6g} ± {spread:.3g}")
    return is_exact, faults


def compare_at_save(killed: Run, resumed: Run) -> list[str] | None:
    """The energies and sizes that both attempts printed for the step of the save, if the first printed any."""
    step = min(resumed.rows, default=None)
    if step not in killed.rows or step is None:
        return None
    columns = zip(killed.names, killed.rows[step], resumed.rows[step], strict=False)
    state = {"Temp", "KinEng", "PotEng", "TotEng", "E_pair", "E_mol", "E_vdwl", "E_bond", "Volume", "Atoms"}
    return [
        f"at the save, {name} went from {before:.8g} to {after:.8g}"
        for name, before, after in columns
        if name in state and not abs(before - after) <= 1e-3 * abs(before) + 1e-9
    ]


def shape(path: Path) -> object:
    """What must be equal in two copies of a file, however the trajectories have parted."""
    data = path.read_bytes()
    frames = re.findall(rb"(?:ITEM: TIMESTEP\n|Atoms\. Timestep: )(\d+)", data)
    is_binary = b"\0" in data or path.suffix in {".ppm", ".jpg", ".png"}
    return frames or (None if is_binary or "log" in path.name else data.count(b"\n"))


def compare_files(plain: Path, ours: Path) -> list[str]:
    def shapes(folder: Path) -> dict[str, object]:
        files = [path for path in folder.rglob("*") if path.is_file()]
        return {str(path.relative_to(folder)): shape(path) for path in files if ".relume" not in path.parts}

    theirs, mine = shapes(plain), shapes(ours)
    return [f"{name} differs" for name in sorted(theirs | mine) if theirs.get(name, "") != mine.get(name, "")]
