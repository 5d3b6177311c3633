"""Times marl against BenchMARL, JaxMARL and EGG on this machine's CPU, and prints Markdown tables. Linux only.

    python -m experiments.benchmarks --benchmarl-python VENV/bin/python --jaxmarl-python VENV/bin/python \\
        --jaxmarl-checkout JaxMARL --egg-python VENV/bin/python --egg-checkout EGG --release-checkout OLD

Run it from the repository's root, on an idle machine. A peer that is not given is reported as missing. The parts
`commands` and `curves` compare with an earlier marl, such as that of `git worktree add OLD 7a578a9`.
The exit status is 1 if a run failed.
"""

import argparse
import contextlib
import json
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from . import release
from .commands import time_commands
from .measure import Bench
from .processes import Peer
from .tables import report
from .workloads import COLD, COLUMNS, EGG_LR, OURS, TUNING_SEED, WORKLOADS

PARTS = ("speed", "commands", "accuracy", "scaling", "curves")


def count(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, got {text}")
    return int(text)


def parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "python -m experiments.benchmarks", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    for flag in (
        "benchmarl-python",
        "jaxmarl-python",
        "jaxmarl-checkout",
        "egg-python",
        "egg-checkout",
        "release-checkout",
    ):
        add(f"--{flag}", type=lambda text: Path(text).expanduser().absolute(), metavar="PATH")
    add("--parts", nargs="+", choices=PARTS, default=PARTS)
    add("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    add("--columns", nargs="+", choices=COLUMNS, default=list(COLUMNS), help="marl's settings to compare")
    add("--repeats", type=count, default=3, help="of the peers and of columns with a target (default: %(default)s)")
    add("--extra-repeats", type=count, default=1, help="of the other columns (default: %(default)s)")
    add("--length", type=float, default=1.0, help="a factor on the timed iterations, of which there are at least 3")
    add("--threads", type=count, default=len(os.sched_getaffinity(0)), help="words always has one (default: all)")
    add("--seeds", type=count, default=5, help="for accuracy and curves: how many, from seed 0 (default: %(default)s)")
    add("--frames", type=count, help="for accuracy: when to give up (default: the preset's length)")
    add("--egg-lr", type=float, default=EGG_LR, help="for accuracy (default: %(default)s)")
    add(
        "--tune",
        nargs="+",
        type=float,
        metavar="LR",
        help=f"instead of the parts, time both sides to accuracy with each learning rate, on seed {TUNING_SEED}",
    )
    add("--tune-only", choices=(OURS, "EGG"), help="tune one side")
    add("--timeout", type=count, default=600, help="seconds for one run (default: %(default)s)")
    add("--json", type=Path, default=Path("runs/benchmark.json"), help="for raw results (default: %(default)s)")
    options = parser.parse_args(arguments)
    if options.release_checkout and not (options.release_checkout / "marl/__main__.py").is_file():
        parser.error(f"--release-checkout names {options.release_checkout}, which is not a checkout of marl")
    return options


def peers_of(options: argparse.Namespace) -> dict[str, Peer]:
    def paths(*names: str) -> dict[str, Path | None]:
        return {f"--{name}": getattr(options, name.replace("-", "_")) for name in names}

    return {
        "BenchMARL": Peer("run_benchmarl.py", paths("benchmarl-python")),
        "JaxMARL": Peer("run_jaxmarl.py", paths("jaxmarl-python", "jaxmarl-checkout")),
        "EGG": Peer("run_egg.py", paths("egg-python", "egg-checkout"), imported=True),
    }


def measure(bench: Bench, options: argparse.Namespace, results: dict[str, Any]) -> None:
    if options.tune:
        sides = [options.tune_only] if options.tune_only else [OURS, "EGG"]
        grid = [(who, TUNING_SEED, lr) for lr in options.tune for who in sides]
        results["accuracy"] = bench.accuracy(grid, options.frames)
        return
    columns = [column for column in COLUMNS if column in options.columns]
    for name in options.workloads if "speed" in options.parts else ():
        results["speed"][name] = bench.speed(name, columns, options.repeats, options.extra_repeats)
    checkout, limits = options.release_checkout, (options.threads, options.timeout)
    if "commands" in options.parts:
        results["commands"] = time_commands(checkout, *limits, options.repeats)
    if "accuracy" in options.parts:
        rates = {COLD: None, OURS: None, "EGG": options.egg_lr}
        entries = [(who, seed, lr) for seed in range(options.seeds) for who, lr in rates.items()]
        results["accuracy"] = bench.accuracy(entries, options.frames)
    if "scaling" in options.parts:
        results["scaling"] = bench.scaling()
    if checkout and "curves" in options.parts:
        results["curves"] = release.curves(checkout, *limits, options.seeds)


def main(arguments: Sequence[str] | None = None) -> int:
    options = parse(arguments)
    options.json.parent.mkdir(parents=True, exist_ok=True)
    with contextlib.closing(Bench(peers_of(options), options.threads, options.timeout, options.length)) as bench:
        results = {"machine": bench.machine(), "tune": bool(options.tune)}
        results |= {"speed": {}, "commands": [], "accuracy": [], "scaling": {}, "curves": {}}
        try:
            measure(bench, options, results)
        finally:  # So that an interrupted benchmark keeps the workloads that it finished.
            options.json.write_text(json.dumps(results, indent=1))
            print(report(results))
    if not options.release_checkout and "curves" in options.parts:
        print("\nCurves beside the release are missing: give --release-checkout.")
    groups = [*(own["runs"] for own in results["speed"].values()), results["accuracy"], *results["scaling"].values()]
    groups += [results["commands"], *(list(runs.values()) for runs in results["curves"].values())]
    return int(any(run.get("problem", "").startswith("failed") for runs in groups for run in runs))


if __name__ == "__main__":
    sys.exit(main())
