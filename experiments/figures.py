"""Measure the learning figures of docs/results.md.

    python experiments/figures.py --out runs/figures [--jobs 2] [ROW ...]

Each seed is a `marl train` of its own with the shipped defaults and one thread. Finished runs are kept, so the
command can be stopped and run again.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

import marl
from marl.config.compose import compose
from marl.config.schema import build_section

TASKS = {
    "referential": "task=referential",
    "digits": "task=digits",
    "speaker_listener": "task=speaker_listener",
    "navigation": "task=vmas task.scenario=navigation",
    "balance": "task=vmas task.scenario=balance",
}
ROWS = {f"{name}-{algo}": f"{task} algo={algo}" for name, task in TASKS.items() for algo in ("mappo", "maddpg")}
ROWS |= {
    "cartpole-ippo": "task=gymnasium task.env=CartPole-v1 algo=ippo",
    "mpe2-mappo": "experiment=mpe2_speaker_listener",
}
SEEDS = range(5)


def train(folder: Path, overrides: str, seed: int) -> None:
    if (folder / "seconds.json").exists():
        return
    start = time.perf_counter()
    command = (
        ["resume", str(folder)]
        if folder.exists()
        else ["train", *overrides.split(), f"seed={seed}", f"run_dir={folder}"]
    )
    one_thread = os.environ | {"OMP_NUM_THREADS": "1"}
    subprocess.run([sys.executable, "-m", "marl", *command, "device=cpu", "progress=false"], check=True, env=one_thread)
    (folder / "seconds.json").write_text(json.dumps(time.perf_counter() - start if command[0] == "train" else None))


def random_return(overrides: str, episodes: int = 256) -> float:
    torch.manual_seed(0)
    env = marl.make_env(build_section(compose(overrides.split()), "task"), episodes)
    step, playing, total = env.reset(), torch.ones(episodes), 0.0
    while playing.any():
        played, step = env.step_and_maybe_reset(env.rand_action(step))
        total += (env.contract.team(played["next"], "reward").mean(-1) * playing).mean().item()
        playing = playing * ~played["next", "done"][:, 0]
    return total


def spread(values: list[float], digits: int) -> str:
    return f"{statistics.median(values):.{digits}f} ({min(values):.{digits}f} to {max(values):.{digits}f})"


def report(name: str, folders: list[Path]) -> str:
    scores = [marl.Run(folder).summary["eval"] for folder in folders]
    cells = [name, "return " + spread([score["return"] for score in scores], 2)]
    if "success" in scores[0]:
        cells.append("success " + spread([score["success"] for score in scores], 3))
    policies = [marl.load(folder) for folder in folders]
    for kind in ("mute", "shuffle") if policies[0].contract.messages else ():
        cells.append(f"{kind} " + spread([marl.evaluate(policy, intervene=kind)["return"] for policy in policies], 3))
    seconds = [s for folder in folders if (s := json.loads((folder / "seconds.json").read_text()))]
    return " | ".join([*cells, f"random {random_return(ROWS[name]):.2f}", f"seconds {spread(seconds, 0)}"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"by default all: {', '.join(ROWS)}")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--jobs", type=int, default=2)
    arguments = parser.parse_args()
    folders = {name: [arguments.out / name / f"seed_{seed}" for seed in SEEDS] for name in arguments.rows or ROWS}
    with ThreadPoolExecutor(arguments.jobs) as pool:
        jobs = [pool.submit(train, own[seed], ROWS[name], seed) for name, own in folders.items() for seed in SEEDS]
    for job in jobs:
        job.result()
    for name, own in folders.items():
        print(report(name, own), flush=True)


if __name__ == "__main__":
    main()
