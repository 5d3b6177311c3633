"""Apply dotted keys to a plain config: Python's keyword arguments, and the changes to a stored run."""

import dataclasses
import re
from collections.abc import Mapping, Sequence
from typing import Any

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from marl.algorithms.base import Algorithm
from marl.config.targets import describe
from marl.errors import UserError

NAMES_A_CLASS = re.compile(
    r"groups\.[^.]+\.(algo|model|network|critic)"
    r"|(groups\.[^.]+\.)?(model\.(network|critic|body)|algo\.optimiser)"
    r"|(callbacks|losses)\.[^.]+"
)
"""The keys whose value may be the short name of a class, such as `iddpg` or `nets.py:Speaker`."""
NAMES_A_PART = re.compile(r"(?:groups\.[^.]+\.)?model\.(speaker|listener)")
"""The keys whose value stays a short name, such as `gru`, unless it is given keys."""


def with_override(config: Mapping[str, Any], key: str, value: Any, replace_objects: bool = False) -> dict[str, Any]:
    """Return a copy of the config with a dotted key set. A mapping is merged into the section that is there.

    Args:
        replace_objects: whether a mapping with a `_target_` takes that section's place instead.
    """

    def changed(node: Any, path: tuple[Any, ...], below: Sequence[Any], value: Any) -> Any:
        if below:
            if isinstance(node, str) and NAMES_A_PART.fullmatch(".".join(map(str, path))):
                node = {"_target_": node}
            section = dict(node) if isinstance(node, Mapping) else {}
            section[below[0]] = changed(section.get(below[0]), (*path, below[0]), below[1:], value)
            return section
        if NAMES_A_CLASS.fullmatch(".".join(map(str, path))):
            value = _as_node(value, path[-1])
        if not isinstance(value, Mapping):
            return value
        if not isinstance(node, Mapping) or (replace_objects and "_target_" in value):
            node = {}
        for name, item in value.items():
            # Elsewhere a dot can be part of a name, as in the options of an env.
            is_dotted = path in (("groups",), ("schedules",)) and isinstance(name, str)
            node = changed(node, path, name.split(".") if is_dotted else [name], item)
        return node

    result: dict[str, Any] = changed(config, (), key.split("."), value)
    return result


def _as_node(value: Any, key: str) -> Any:
    """Turn a class's name, an algorithm or a model into a section, so that further keys can stand beside it."""
    if isinstance(value, str):
        return {"_target_": value}
    return as_given(value) if key in ("algo", "model") and not isinstance(value, Mapping) else value


def as_given(settings: Any) -> Any:
    """Describe an object. Of an algorithm, leave out the keys left at their defaults, which tuned ones replace."""
    node = describe(settings)
    if isinstance(settings, Algorithm):
        for field in dataclasses.fields(settings):
            left_out = field.init and field.name not in settings._arguments[1]
            if left_out and getattr(settings, field.name) == field.default:
                del node[field.name]
    return node


def split_override(override: str) -> tuple[str, str]:
    """Return the key and the text of the value of `key=value` or `+key=value`."""
    key, _, text = override.lstrip("+").partition("=")
    return key, text


def read_changes(overrides: Sequence[str], example: str) -> dict[str, Any]:
    """Return the overrides of a command that changes a stored run, as nested sections."""
    changes: dict[str, Any] = {}
    keys = [split_override(override)[0] for override in overrides]
    for override in overrides:
        if "=" not in override:
            raise UserError(f"Overrides look like key=value, got '{override}'.")
        key, text = split_override(override)
        try:
            parsed: Any = OmegaConf.to_container(OmegaConf.from_dotlist([f"value={text}"]))
        except (yaml.YAMLError, OmegaConfBaseException):
            raise UserError(f"Cannot read {override}. Write, for example, {example}.") from None
        below = [other for other in keys if other.startswith(f"{key}.")]
        if below and not isinstance(parsed["value"], dict):
            raise UserError(f"{override} and {below[0]} cannot be given together, as one replaces the other. Keep one.")
        changes = with_override(changes, key, parsed["value"])
    return changes
