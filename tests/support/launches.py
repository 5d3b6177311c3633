"""Prints what eager training asks of a device: `python -m tests.support.launches [TASK ...]`.

Each task runs MAPPO, or REINFORCE if it picks items, with its own defaults on the stand-in device.
"""

import sys
from collections import Counter

from marl.config.compose import compose
from marl.config.schema import RunConfig
from marl.training.execution import Execution
from marl.training.loop import Trainer
from tests.support import stand_in

TASKS = ("referential", "digits", "spread", "tsp", "knapsack")
HEADINGS = ("operations", "for random numbers", "host reads", "copies from the host")


def measure(task: str) -> dict[str, list[float]]:
    """The figures of `HEADINGS`. A rollout step has its share of what is done once in a rollout."""
    algo = "reinforce" if task in ("tsp", "knapsack", "shopping") else "mappo"
    config = RunConfig.from_dict(compose([f"task={task}", f"algo={algo}", "num_envs=16", "eval.episodes=2"]))
    trainer = Trainer([config], stand_in.DEVICE, Execution())
    trainer.iterate()
    rng = trainer.rng.fork("measured")
    with stand_in.counting() as rollout:
        batch = trainer.rollout.collect(rng)
    drawn = next(iter(trainer.updaters[0].learner.minibatches(batch, rng)))
    with stand_in.counting() as step:
        trainer.updaters[0].whole_step(drawn)
    trainer.close()
    return {"rollout step": _figures(rollout, config.algo.steps), f"gradient step ({algo})": _figures(step, 1)}


def _figures(counts: stand_in.Counts, steps: int) -> list[float]:
    random = Counter({place: n for place, n in counts.operations.items() if place.startswith("marl/randomness.py")})
    return [own.total() / steps for own in (counts.operations, random, counts.reads, counts.copies)]


def main(tasks: list[str]) -> None:
    print("| task | in one | " + " | ".join(HEADINGS) + " |\n|---|---|" + "---:|" * len(HEADINGS))
    with stand_in.plugged_in():
        for task in tasks or TASKS:
            for part, figures in measure(task).items():
                print(f"| {task} | {part} | " + " | ".join(f"{round(x, 1):g}" for x in figures) + " |")


if __name__ == "__main__":
    main(sys.argv[1:])
