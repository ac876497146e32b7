"""Judges whether a LAMMPS job that was killed and resumed has ended as the undisturbed one did."""

import re
import statistics
from dataclasses import dataclass, field
from pathlib import Path

# They depend on the machine, not on the simulation.
TIMINGS = {"CPU", "S/CPU", "T/CPU", "CPULeft"}
SAME = 1e-5
# A sum that should be zero, such as a shear stress, is rounded to this share of its row's largest value.
NOISE = 1e-10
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
                if (
                    "Step" in run.names
                    and len(words) == len(run.names)
                    and re.fullmatch(r"[-+.\de\snaif]+", line)
                ):
                    run.rows[int(words[run.names.index("Step")])] = [float(word) for word in words]
        runs.append(run)
    return runs


def is_same(a: float, b: float) -> bool:
    return abs(a - b) <= SAME * max(abs(a), abs(b)) + 1e-9 or (a != a and b != b)


@dataclass
class Deviation:
    """Of a column's mean, over the rows that two runs of one script have in common."""

    plain: float
    other: float
    allowed: float


def deviations(plain: list[Run], other: list[Run]) -> tuple[dict[str, Deviation], list[str]]:
    """The columns that differ, and the runs whose steps do. `other` are the last runs of the script."""
    found, faults = {}, []
    # A minimization from other positions stops at another step.
    has_other_steps = False
    for index, (base, ours) in enumerate(zip(plain[-len(other) :], other, strict=False)):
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
            theirs, mine = (statistics.fmean(pair[side][column] for pair in pairs) for side in (0, 1))
            values = [row[column] for row in base.rows.values()]
            spread = statistics.pstdev(values[len(values) // 3 :] if len(values) > 5 else values)
            allowed = DEVIATIONS * spread + 1e-3 * abs(theirs) + NOISE * max(map(abs, pairs[-1][0]))
            found[f"run {index} of the rest: {name}"] = Deviation(theirs, mine, allowed)
    return found, faults


def same_stretch(control: list[Run], resumed: list[Run]) -> list[Run]:
    """The part of an undisturbed run that comes after the resumed one's save."""
    first, *later = control[-len(resumed) :]
    saved = min(resumed[0].rows, default=0)
    rows = {saved: [], **{step: row for step, row in first.rows.items() if step > saved}}
    return [Run(first.names, rows, first.is_minimization), *later]


def compare_thermo(plain: list[Run], resumed: list[Run], controls: list[list[Run]]) -> tuple[bool, list[str]]:
    """Whether all values are the same, and the faults. `controls` show what rounding alone does."""
    found, faults = deviations(plain, resumed)
    by_rounding = [deviations(plain, same_stretch(control, resumed))[0] for control in controls if control]
    for name, it in found.items():
        chaos = max((abs(them[name].other - it.plain) for them in by_rounding if name in them), default=0)
        allowed = max(it.allowed, DEVIATIONS * chaos)
        if not abs(it.plain - it.other) <= allowed:
            faults.append(f"{name} is {it.other:.6g}, not {it.plain:.6g} ± {allowed:.3g}")
    return not found, faults


def compare_at_save(killed: Run, resumed: Run) -> list[str] | None:
    """The energies and sizes that both attempts printed for the step of the save, if any."""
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
