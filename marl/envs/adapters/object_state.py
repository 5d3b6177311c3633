"""The state of arbitrary Python objects as plain data, which is put back into objects of the same structure.

A reference to one of the roots, such as an agent's goal, is stored by name. So is a second reference to one tensor,
because envs write into tensors in place.
"""

import enum
import io
import logging
import os
import random
import threading
from collections import deque
from collections.abc import Mapping
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torchrl.data import TensorSpec

from marl.runtime.plain_data import NotRestored, Opaque, is_plain

CONSTANTS = (TensorSpec, torch.device, torch.dtype, torch.Size)
_STATELESS = (*CONSTANTS, enum.Enum, ModuleType, np.dtype, os.PathLike, range, bytes, frozenset, logging.Logger)
_HANDLES = (io.IOBase, type(threading.Lock()), type(threading.RLock()))


def capture(roots: Mapping[str, Any], owner: Any, strict: bool = False) -> dict[str, Any]:
    """Walk everything that the roots hold, but not their `owner`.

    What can be neither saved nor walked is left out, or with `strict` raises `Opaque`.
    """
    names = {id(root): name for name, root in roots.items()}
    tensors: dict[int, tuple[int, Tensor]] = {}
    visited = {id(owner)}

    def walk(value: Any) -> list[Any]:
        if id(value) in names:
            return ["root", names[id(value)]]
        if isinstance(value, Tensor):
            return ["tensor", tensors.setdefault(id(value), (len(tensors), value))[0]]
        if value is None or type(value) in (bool, int, float, str) or isinstance(value, np.ndarray | np.generic):
            return ["value", value]
        if isinstance(value, np.random.Generator | torch.Generator | set | deque) and is_plain(value):
            return ["value", value]
        if isinstance(value, random.Random | np.random.RandomState):
            return ["random", value.getstate() if isinstance(value, random.Random) else value.get_state()]
        if callable(value) or isinstance(value, (*_STATELESS, *_HANDLES)) or id(value) in visited:
            return ["keep", None]
        if (parts := _parts(value)) is None:
            if strict and type(value) is not object:
                raise Opaque
            return ["keep", None]
        if not isinstance(value, list | tuple | dict):
            visited.add(id(value))
        kind = type(value).__name__ if type(value) in (list, tuple) or parts is value else "in place"
        return [kind, {key: walk(part) for key, part in parts.items()}]

    objects = {name: {key: walk(part) for key, part in vars(root).items()} for name, root in roots.items()}
    return {"objects": objects, "tensors": [tensor for _, tensor in tensors.values()]}


def put_back(roots: Mapping[str, Any], captured: dict[str, Any], strict: bool = False) -> None:
    """An object that the roots no longer have is left out, or with `strict` raises `NotRestored`."""

    def rebuild(current: Any, kind: str, content: Any) -> Any:
        if kind in ("root", "tensor"):
            return (roots if kind == "root" else captured["tensors"])[content]
        if kind == "value":
            return content
        if strict and current is None and kind in ("keep", "random", "in place"):
            raise NotRestored("there are objects that a new env does not have")
        if kind == "random" and current is not None:
            (current.setstate if isinstance(current, random.Random) else current.set_state)(content)
        if kind in ("keep", "random"):
            return current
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


def _parts(value: Any) -> dict[Any, Any] | None:
    """Return what a container or an object holds, by keys that are the same in any copy of the env."""
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    if isinstance(value, dict):
        return value if all(type(key) in (str, int) for key in value) else dict(enumerate(value.values()))
    return getattr(value, "__dict__", None)
