"""Count what a job launches on a CUDA GPU, by running its CUDA path on the CPU."""

from collections.abc import Sequence

import torch

from marl.config.compose import compose
from marl.config.schema import RunConfig
from marl.training.execution import Execution
from marl.training.loop import Trainer
from marl.training.rollout import GameRollout

from .graphs import Counting
from .simulation import simulated


def count_launches(overrides: Sequence[str]) -> dict[str, int]:
    """A kernel, a copy and each call of torch count as one, though a sort or a large product may take a few."""
    config = RunConfig.from_dict(compose(["eval.episodes=1", *overrides]))
    precision = "tf32" if config.precision == "auto" else config.precision
    execution = Execution(config.compile != "graphs", precision=precision, cuda_graphs=True)
    with simulated():
        trainer = Trainer(list(config.members().values()), torch.device("cpu"), execution)
        while trainer.updates < 3:
            trainer.iterate()
        with Counting() as iteration:
            trainer.iterate()
        if not isinstance(trainer.rollout, GameRollout):
            raise SystemExit("Launches are counted only for a marl.Game. Any other env steps in its own code.")
        with Counting() as rollout:
            trainer.rollout.play(trainer.needs_actions)
        assert trainer.compiler
        part = next(part for part in trainer.compiler.parts if part.name.startswith("gradient step"))
        with Counting() as step:
            part(*part.inputs)
    return {"rollout": len(rollout.names), "gradient_step": len(step.names), "iteration": len(iteration.names)}
