"""The tasks, algorithms and models on offer, and which of them combine."""

import contextlib
import inspect

import torch

from marl.config.choices import choices
from marl.config.compose import compose
from marl.config.schema import build_section
from marl.config.targets import locate
from marl.envs.game import Game
from marl.envs.tasks import open_env
from marl.errors import UserError


def summaries(group: str) -> dict[str, str]:
    """The first line of each choice's docstring."""
    found = {}
    for name in choices(group):
        try:
            text = inspect.getdoc(locate(compose([f"{group}={name}"])[group].get("_target_", ""))) or ""
        except UserError as error:
            text = f"(unusable) {error}"
        found[name] = text.partition("\n")[0]
    return found


def combinations() -> dict[str, dict[str, str | None]]:
    """For each game, and each algorithm, the reason why they do not combine, or None.

    Games that can have continuous actions get a second row. What other tasks allow depends on the env.
    """
    algos = {name: build_section(compose([f"algo={name}"]), "algo") for name in choices("algo")}
    table = {}
    for name in choices("task"):
        for overrides in ([], ["task.continuous_actions=true"]):
            with contextlib.suppress(UserError):
                if isinstance(task := build_section(compose([f"task={name}", *overrides]), "task"), Game):
                    contract = open_env(task, 1, torch.device("cpu")).contract
                    row = {algo: settings.refusal(contract) for algo, settings in algos.items()}
                    table[name + " (continuous)" * bool(overrides)] = row
    return table
