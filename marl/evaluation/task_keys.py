"""A run's task with some of its keys changed."""

import contextlib
from collections.abc import Mapping
from typing import Any

from marl.config.overrides import with_override
from marl.config.schema import build_section
from marl.envs.channel import Channel
from marl.envs.tasks import Task
from marl.errors import UserError
from marl.games.on_data import OnData
from marl.games.rewards import OwnReward
from marl.runs import locating
from marl.settings import checked, shown


def with_keys(config: Mapping[str, Any], changes: Mapping[str, Any]) -> Task:
    """The task of a run's config. Keys may be nested or dotted; `channel.KEY` reaches a channel that the run added."""
    changes, node = nested(changes), dict(config["task"])
    if config.get("channel") and "channel" not in node and isinstance(changes.get("channel"), Mapping):
        config = with_override(config, "channel", changes.pop("channel"), replace_objects=True)
    for key in _outdated(task_class(config) or object, changes):
        node.pop(key, None)
    task: Task = build_section(with_override({**config, "task": node}, "task", changes, replace_objects=True), "task")
    return task


def nested(changes: Mapping[str, Any]) -> dict[str, Any]:
    """`{"a.b": 1}` and `{"task.a.b": 1}` as `{"a": {"b": 1}}`."""
    tree: dict[str, Any] = {}
    for key, value in changes.items():
        if not isinstance(key, str):
            raise UserError(f"The keys of a task are names such as 'noise', got {shown(key)}.")
        tree = with_override(tree, f"task.{key.removeprefix('task.')}", value, replace_objects=True)
    return tree.get("task", {})


def task_class(config: Mapping[str, Any]) -> Any:
    """The class or function that a run's config names, or None if it existed only in the script that trained it."""
    for folder in checked("import_path", config.get("import_path", ()), tuple[str, ...]):
        locating.add_import_path(folder)
    with contextlib.suppress(UserError, KeyError, TypeError):
        return locating.locate(config["task"]["_target_"])
    return None


def _outdated(kind: Any, changes: Mapping[str, Any]) -> list[str]:
    """The stored keys that applied only with the old values of those that change."""
    bases = getattr(kind, "__mro__", ())
    keys: list[str] = kind.outdated_keys(changes) if OnData in bases else []
    if OwnReward in bases and "reward" in changes and changes["reward"] is None:
        keys += ["reward_form", "reward_workers"]
    if OwnReward in bases and changes.get("reward_form", "python") != "python":
        keys.append("reward_workers")
    if Channel in bases and changes.get("variable_length") is False:
        keys.append("length_cost")
    return keys
