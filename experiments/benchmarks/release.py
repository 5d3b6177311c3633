"""This marl beside an earlier one on the same libraries: learning curves."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from .markdown import spread, table
from .processes import Result, train
from .workloads import CURVES

POINTS = 5
"""How many validations of a curve are shown."""


def curves(checkout: Path, threads: int, timeout: float, seeds: int) -> dict[str, dict[str, Result]]:
    stack = f"seeds={list(range(seeds))}".replace(" ", "")
    return {
        name: {
            "release": train([*overrides, stack, "compile=true"], threads, timeout, checkout=checkout),
            "now": train([*overrides, stack, "compile=true"], threads, timeout),
        }
        for name, overrides in CURVES.items()
    }


def curves_table(jobs: Mapping[str, Mapping[str, Result]]) -> str:
    if problem := _problem([run for runs in jobs.values() for run in runs.values()]):
        return problem
    rows, apart = [], []
    for name, runs in jobs.items():
        old, new = (dict(runs[side]["returns"]) for side in ("release", "now"))
        shared = sorted(old.keys() & new.keys())
        differ = [x for x in shared if min(old[x]) > max(new[x]) or min(new[x]) > max(old[x])]
        apart.append(f"- {name}: the ranges overlap at {len(shared) - len(differ)} of {len(shared)} validations.")
        shown = sorted({*shared[:: -max(1, len(shared) // POINTS)], *differ})
        rows += [[name, f"{x:,}", spread(old[x], ".3f"), spread(new[x], ".3f")] for x in shown]
    method = "The validation return: median and range over seeds. Both are compiled."
    return "\n\n".join([method, table(["Job", "Frames", "Release", "Now"], rows), "\n".join(apart)])


def _problem(runs: Sequence[Result]) -> str | None:
    return next((run["problem"] for run in runs if "problem" in run), None)
