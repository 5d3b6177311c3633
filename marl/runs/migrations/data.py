"""Upgrade the keys of a stored config that concern data. `readings.py` finds how such a run read its files."""

from typing import Any


def upgrade(config: dict[str, Any]) -> None:
    """Change the config in place."""
    task = config.get("task")
    if not isinstance(task, dict) or "split_by" not in task:
        return
    task.pop("reader_version", None)
    if "quotes" in task:
        return
    groups = config.get("groups")
    for group in groups.values() if isinstance(groups, dict) else ():
        network = group.get("network") if isinstance(group, dict) else None
        if isinstance(network, dict) and str(network.get("_target_")).startswith("marl.methods.fine_tuning."):
            network["version"] = 1
