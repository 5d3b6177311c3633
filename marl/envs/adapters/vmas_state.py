"""The state of a VMAS env as plain data. VMAS cannot save it, and scenarios keep it in any attribute they like.

So this walks everything that the scenario, the world and the entities hold. A reference to one of those
three, such as an agent's goal, is stored by name; so is a second reference to one tensor, because scenarios
write into tensors in place.
"""

import enum
from typing import Any

import numpy as np
from torch import Tensor


def _roots(env: Any) -> dict[str, Any]:
    entities = {f"{i} {entity.name}": entity for i, entity in enumerate(env.world.entities)}
    return entities | {"world": env.world, "scenario": env.scenario}


def _parts(value: Any) -> dict[Any, Any] | None:
    """What a container or an object holds, by keys that are the same in any copy of the env."""
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    if isinstance(value, dict):
        return value if all(type(key) in (str, int) for key in value) else dict(enumerate(value.values()))
    fixed = callable(value) or isinstance(value, enum.Enum | type(np))
    return vars(value) if hasattr(value, "__dict__") and not fixed else None


def capture(env: Any) -> dict[str, Any]:
    roots = _roots(env)
    names = {id(root): name for name, root in roots.items()}
    tensors: dict[int, tuple[int, Tensor]] = {}
    visited = {id(env)}

    def walk(value: Any) -> list[Any]:
        if id(value) in names:
            return ["root", names[id(value)]]
        if isinstance(value, Tensor):
            return ["tensor", tensors.setdefault(id(value), (len(tensors), value))[0]]
        if value is None or type(value) in (bool, int, float, str) or isinstance(value, np.ndarray | np.generic):
            return ["value", value]
        parts = _parts(value)
        if parts is None or id(value) in visited:
            return ["keep", None]
        container = isinstance(value, list | tuple | dict)
        if not container:
            visited.add(id(value))
        kind = type(value).__name__ if type(value) in (list, tuple) or parts is value else "in place"
        return [kind, {key: walk(part) for key, part in parts.items()}]

    objects = {name: {key: walk(part) for key, part in vars(root).items()} for name, root in roots.items()}
    return {"objects": objects, "tensors": [tensor for _, tensor in tensors.values()]}


def put_back(env: Any, captured: dict[str, Any]) -> None:
    roots = _roots(env)

    def rebuild(current: Any, kind: str, content: Any) -> Any:
        if kind in ("root", "tensor"):
            return (roots if kind == "root" else captured["tensors"])[content]
        if kind in ("value", "keep"):
            return content if kind == "value" else current
        present = _parts(current) or {}
        parts = {key: rebuild(present.get(key), *part) for key, part in content.items()}
        if kind in ("list", "tuple"):
            return list(parts.values()) if kind == "list" else tuple(parts.values())
        if kind != "in place":
            return parts
        if isinstance(current, dict):
            current.update(zip(list(current), parts.values(), strict=False))
        else:
            present.update(parts)
        return current

    for name, attributes in captured["objects"].items():
        rebuild(roots[name], "in place", attributes)
