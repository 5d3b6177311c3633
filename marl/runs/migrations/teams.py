"""Upgrade the keys of a stored config that concern teams."""

from typing import Any


def upgrade(config: dict[str, Any]) -> None:
    """Change the config in place."""
    task = config.get("task")
    if isinstance(task, dict) and task.get("_target_") == "marl.games.traffic_junction.TrafficJunction":
        task.setdefault("agent", "slot")
