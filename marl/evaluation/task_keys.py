"""A run's task with some of its keys changed."""

import contextlib
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator

from marl.config.overrides import with_override
from marl.config.schema import build_section
from marl.data.source import format_of
from marl.envs.channel import Channel
from marl.envs.tasks import Task
from marl.errors import UserError
from marl.games.data_keys import COLUMN_KEYS, GRID_KEYS
from marl.games.objects import Objects
from marl.games.pointing import Pointing
from marl.games.rewards import OwnReward
from marl.runs import locating
from marl.settings import checked, nameable, shown

Place = Annotated[Path, AfterValidator(nameable)]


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
    keys: list[str] = []
    bases = getattr(kind, "__mro__", ())
    if Objects in bases and "path" in changes:
        path = changes["path"]
        source = (
            format_of(checked("task.path", path, Place).expanduser()) if isinstance(path, str | os.PathLike) else None
        )
        # The run's preparation knows what each column is for.
        keys += [*COLUMN_KEYS, "sheet", *GRID_KEYS * bool(source), "text_column"]
        keys += ["image_size"] * (source != "images" and "listener_path" not in changes)
        keys += ["header"] * (source != "table") + ["duplicate_labels"] * (not source)
    if Objects in bases and "views" in changes and changes["views"] is None:
        keys.append("n_views")
    if Objects in bases and "split_by" in changes:
        keys += ["split_attribute"] * (changes["split_by"] != "values")
        keys += ["split_share", "split_seed"] * (changes["split_by"] == "none")
    if Pointing in bases and changes.keys() & {"path", "instances"}:
        drawn = callable(source := changes.get("instances")) or isinstance(source, str)
        keys += ["path", "instances", "arrays", "split_share" if drawn else "n_items"]
    if OwnReward in bases and "reward" in changes and changes["reward"] is None:
        keys += ["reward_form", "reward_workers"]
    if OwnReward in bases and changes.get("reward_form", "python") != "python":
        keys.append("reward_workers")
    if Channel in bases and changes.get("variable_length") is False:
        keys.append("length_cost")
    return keys
