"""Multi-agent reinforcement learning on TorchRL, for studying how agents learn to communicate."""

import importlib
from typing import Any

import lazy_loader

from marl.version import __version__ as __version__

# The names in __init__.pyi are imported on first use, because torch takes seconds to load and `marl --help` should not.
_load, _, _names = lazy_loader.attach_stub(__name__, __file__)
__all__ = [name for name in _names if name != "__version__"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'marl' has no attribute '{name}'")
    cli = importlib.import_module("marl.cli")
    if name != "UserError":
        cli.require_unix()
    with cli.collector_paused():
        globals()[name] = _load(name)  # Kept, since a user's game looks up names such as `marl.Step` at every step.
    return globals()[name]


def __dir__() -> list[str]:
    return list(__all__)
