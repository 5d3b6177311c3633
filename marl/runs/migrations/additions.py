"""Fill in what was added without a new format version, so that a stored run equals the same run made today."""

from collections.abc import Callable, Mapping
from typing import Any


def with_added_keys(config: dict[str, Any]) -> dict[str, Any]:
    """Change the config in place, and return it."""
    if isinstance(task := config.get("task"), dict) and task.get("_target_") == "marl.games.hanabi.Hanabi":
        task.setdefault("other_play", False)
    return config


def add_lever_symmetries(checkpoint: Mapping[str, Any], config: Callable[[], Mapping[str, Any]]) -> None:
    """The lever game once drew its relabelling within a step. Give the waiting episodes of such a run theirs."""
    for trainer in (checkpoint, *checkpoint.get("ranks", {}).values()):
        env = trainer.get("rollout", {}).get("env") or {}
        state = env.get("state") if "keys" in env else None
        if not state or "pulled" not in state or "_symmetry/player" in state:
            continue
        if (task := config()["task"]).get("other_play") and "odd_payoff" in task:
            from marl.randomness import Random  # Here, so that reports read runs without torch.

            state["_symmetry/player"] = Random(env["keys"], env["episode"]).integers(task["n_levers"] - 1, 2)
