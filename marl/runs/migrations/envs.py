"""Upgrade the keys of a stored config that concern outside envs and wandb."""

from typing import Any


def upgrade(config: dict[str, Any]) -> None:
    """Change the config in place."""
    logger = config.get("logger")
    if isinstance(logger, dict) and "project" in logger and "artifact" not in logger:
        logger |= {"tags": [], "artifact": False, "examples": False, "full_config": False}
        if logger.get("video_episodes") == 4:  # The default then, so nobody had asked for a GIF.
            logger["video_episodes"] = None
