"""Upgrade the keys of a stored config that concern outside envs and wandb."""

from typing import Any

_SHARED_GOAL = ("simple_speaker_listener", "simple_reference", "simple_adversary", "simple_push")
"""The VMAS scenarios that were played with one goal for all envs."""


def upgrade(config: dict[str, Any]) -> None:
    """Change the config in place."""
    task, logger = config.get("task"), config.get("logger")
    keys = task.keys() if isinstance(task, dict) and "find_time_limit" not in task else set()
    if keys >= {"scenario", "continuous_actions", "options"}:
        config["task"] |= {"shared_goal": config["task"]["scenario"] in _SHARED_GOAL, "find_time_limit": True}
    elif keys >= {"env", "options", "workers"}:
        config["task"]["find_time_limit"] = True  # A checkpoint that has looked for none goes on without one.
    elif keys >= {"python", "player", "time_scale"} and "window" not in keys:
        config["task"] |= {"window": [84, 84], "quality_level": None}
    if isinstance(logger, dict) and "project" in logger and "artifact" not in logger:
        logger |= {"tags": [], "artifact": False, "examples": False, "full_config": False}
        if logger.get("video_episodes") == 4:  # The default then, so nobody had asked for a GIF.
            logger["video_episodes"] = None
