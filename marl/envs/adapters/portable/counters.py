"""The numbers that an env carries from one episode to the next, such as the stage of a curriculum."""

from __future__ import annotations

from typing import Any, Dict

Numbers = Dict[str, Any]


def numbers_of(env: Any) -> Numbers:
    attributes = getattr(env, "__dict__", {})
    return {name: x for name, x in attributes.items() if type(x) in (bool, int, float)}


def counters_of(env: Any, first: Numbers) -> Numbers:
    """Return the numbers that differ from those after the env's first reset.

    One that does not may be a port or a process id, of which a new env has its own.
    """
    return {name: x for name, x in numbers_of(env).items() if first.get(name) != x}
