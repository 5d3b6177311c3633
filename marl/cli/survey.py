"""Work out what `marl list` says, by importing each choice and opening each game."""

import contextlib
import functools
import inspect
from collections.abc import Sequence
from typing import Any

import torch
import yaml

from marl.algorithms.base import Algorithm, refusal_of
from marl.config import CONF
from marl.config.compose import compose
from marl.config.schema import build_section
from marl.envs.game import Game
from marl.envs.tasks import open_env
from marl.errors import UserError
from marl.runs.locating import locate
from marl.specs.contract import Contract

VARIANTS = {"": [], " (continuous)": ["task.continuous_actions=true"]}


def summaries(group: str, names: Sequence[str]) -> dict[str, str]:
    """Return the first line of each choice's docstring, or why it cannot be used."""
    return {name: _summary(group, name) for name in names}


def _summary(group: str, name: str) -> str:
    try:
        text = inspect.getdoc(locate(compose([f"{group}={name}"])[group].get("_target_", ""))) or ""
    except UserError as error:
        text = f"(unusable) {error}"
    return text.partition("\n")[0]


def refusals(tasks: Sequence[str], algos: Sequence[str]) -> dict[str, dict[str, str]]:
    """Return for each game the algorithms that cannot train it, with their reasons."""

    @functools.cache
    def built(algo: str) -> Algorithm | None:
        with contextlib.suppress(UserError):
            return build_section(compose([f"algo={algo}"]), "algo")
        return None

    def refusal(algo: str, contract: Contract) -> str | None:
        return refusal_of(settings, contract) if (settings := built(algo)) else "its config cannot be used."

    table = {}
    for task in tasks:
        tuned = (yaml.safe_load(path.read_bytes()) for path in CONF.glob(f"tuned/{task}_*.yaml"))
        may_get_channel = any("channel" in defaults for defaults in tuned)
        for suffix, overrides in VARIANTS.items():
            if not (contract := _contract([f"task={task}", *overrides])):
                continue
            reasons = {algo: refusal(algo, contract) for algo in algos}
            for algo in (algo for algo in algos if may_get_channel and reasons[algo]):
                reasons[algo] = refusal(algo, _contract([f"task={task}", f"algo={algo}", *overrides]) or contract)
            table[task + suffix] = {algo: reason for algo, reason in reasons.items() if reason}
    return table


def _contract(overrides: list[str]) -> Contract | None:
    """Return the contract of a game, or None if the task is no game or needs other keys."""
    with contextlib.suppress(UserError):
        task: Any = build_section(compose(overrides), "task")
        if isinstance(task, Game):
            return open_env(task, 1, torch.device("cpu")).contract
    return None
