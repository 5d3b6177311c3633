"""Upgrade what a stored run holds about its scores and the runs that it borrowed from."""

from collections.abc import Mapping
from typing import Any


def upgrade(config: dict[str, Any]) -> None:
    """Change the config in place."""


def upgrade_borrowed(run: str, record: Mapping[str, Any], task: Mapping[str, Any]) -> dict[str, Any]:
    """Complete a copy of another run that release 0.1 made. `task` is that of the run which holds the copy.

    Such a run never took the other's env statistics, and did not note its task. If the other had no record of its
    data, it played on a whole grid, which is taken to be of this task's size.
    """
    grid = {key: task[key] for key in ("n_attributes", "n_values") if key in task}
    return {"run": run, "task": {**grid, "split_by": None}, "statistics": {}, "earlier": [], **record}


def releases_of(summary: Mapping[str, Any]) -> list[str]:
    """Return the releases of marl that trained a run, in order. Two releases called themselves 0.1.0."""
    if "releases" in summary:
        return list(summary["releases"])
    version = (summary.get("versions") or {}).get("marl-lab")
    if version == "0.1.0" and "cuda_graphs" in summary:
        return ["0.1.0-7a578a9"]
    return [version] if version else []


def always_picks_by_score(summary: Mapping[str, Any]) -> bool:
    """Whether the run began in a release that picked the best checkpoint by return, with opponents or resets too."""
    return any(release.startswith("0.1.") for release in releases_of(summary))
