"""The one gate between a stored run and the code that it names. Nothing outside this package is imported here."""

import re
import typing
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from marl.callback import Callback
from marl.data.pretrained import Pretrained
from marl.envs.adapters.farama import Gymnasium, HostTask
from marl.envs.adapters.unity import Unity
from marl.envs.adapters.vmas import VMAS
from marl.errors import UserError
from marl.games.signalling import Signalling
from marl.runs.folder import Run
from marl.runs.locating import IN_MEMORY, add_import_path, locate
from marl.settings import Settings, checked
from marl.specs.contract import Contract

_BUNDLED = {(Gymnasium, "env"): r"[^:]+", (VMAS, "scenario"): r"\w+", (Signalling, "channel"): "continuous"}
"""Text that picks from a library's own list. Any other text in a key that can hold a function counts as code."""
_PROGRAMS = {(HostTask, "python"), (Unity, "python"), (Unity, "player")}
"""Keys that name a program to start."""
_vouched: dict[Path, set[str]] = {}


class Untrusted(UserError):
    """A run names outside code, and nobody said to trust it."""


def vouch(run: Path, config: Mapping[str, Any]) -> None:
    """This process trains `run` from a config that its user gave or trusted, so it may open it again."""
    _vouched[run.resolve()] = set(outside_code(config))


def trusted_config(run: Run, trust_code: bool, contract: Contract | None = None) -> dict[str, Any]:
    """Return a run's config if its code is trusted. A checkpoint's `contract` can name code too: its pick masks."""
    config = run.config
    if checked("trust_code", trust_code, typing.Literal[True, False]):
        add_import_path(Path.cwd())
        return config
    known = _vouched.get(run.dir.resolve())
    code = [line for line in outside_code(config) if line not in (known or ())]
    if contract and known is None:
        masks = (action.among.pick_mask for _, action in contract.actions() if action.among)
        code += [f"the checkpoint's pick_mask: {name!r}" for name in masks if name and not _is_shipped_mask(name)]
    if code:
        raise Untrusted(
            f"{run.dir} names code from outside marl, which opening it would run:\n  "
            + "\n  ".join(dict.fromkeys(code))
            + "\nIf you trust that code and the run's author, add --trust-code (in Python, trust_code=True)."
        )
    return config


def outside_code(config: Mapping[str, Any]) -> list[str]:
    """Return a line for each place where the config names code that is not this package's."""
    named = list(_named(config, (), set()))
    # Libraries try to import optional modules, so a folder on the path is enough to run code.
    if folders := config.get("import_path"):
        named.append((("import_path",), folders))
    return [f"{repr('.'.join(map(str, key)))[1:-1]}: {name!r}" for key, name in named]


def names_of_outside_code(node: Any) -> set[str]:
    return {str(name) for _, name in _named(node, (), set())}


def _named(node: Any, key: tuple[Any, ...], seen: set[int]) -> Iterator[tuple[tuple[Any, ...], Any]]:
    if not isinstance(node, Mapping | list | tuple) or id(node) in seen:  # A YAML alias can repeat a node for ever.
        return
    seen.add(id(node))
    entries: Mapping[Any, Any] = node if isinstance(node, Mapping) else dict(enumerate(node))
    shipped = _shipped(entries.get("_target_"))
    hints = typing.get_type_hints(shipped) if shipped and issubclass(shipped, Settings) else {}
    for name, value in entries.items():
        if name in ("_target_", "_object_"):
            # Only the process that made such a name can look it up, and that imports nothing.
            harmless = name == "_target_" and (
                shipped or (key[-2:] == ("algo", "optimiser") and _of_torch_optim(value))
            )
            if not harmless and not (isinstance(value, str) and value.startswith(IN_MEMORY)):
                yield (*key, name), value
        elif shipped and _starts_or_imports(shipped, name, value):
            yield (*key, name), value
        elif shipped and isinstance(value, str) and _holds_code(hints.get(name)):
            bundled = (text for (kind, field), text in _BUNDLED.items() if issubclass(shipped, kind) and field == name)
            if not any(re.fullmatch(text, value) for text in bundled):
                yield (*key, name), value
        else:
            yield from _named(value, (*key, name), seen)


def _shipped(target: Any) -> Any:
    """Return the task, algorithm, callback, network or the like that marl ships under this name.

    Its other classes and its functions do not count: one such as `import_module` is not harmless.
    """
    found = _in_this_package(target)
    if not isinstance(found, type):
        return None
    is_method = found.__module__.startswith("marl.methods.") and issubclass(found, Callback | torch.nn.Module)
    return found if is_method or issubclass(found, Settings) or found is Pretrained else None


def _starts_or_imports(shipped: type, key: str, value: Any) -> bool:
    """Whether the key names a program, or could name a scripted partner, as self-play's `against` can."""
    if issubclass(shipped, Callback):
        items = value if isinstance(value, list | tuple) else [value]
        return any(isinstance(item, list | tuple) or (isinstance(item, str) and ":" in item) for item in items)
    return value is not None and any(issubclass(shipped, kind) and field == key for kind, field in _PROGRAMS)


def _of_torch_optim(target: Any) -> bool:
    kinds = (kind for kind in vars(torch.optim).values() if isinstance(kind, type))
    return any(target in (f"torch.optim.{kind.__name__}", f"{kind.__module__}.{kind.__name__}") for kind in kinds)


def _is_shipped_mask(name: str) -> bool:
    return getattr(_in_this_package(name.replace(":", ".", 1)), "__module__", "").startswith("marl.games.")


def _in_this_package(name: Any) -> Any:
    if not isinstance(name, str) or not re.fullmatch(r"marl(\.[a-z]\w*)*\.\w+", name):
        return None
    try:
        found = locate(name)
    except UserError:
        return None
    return found if str(getattr(found, "__module__", "")).startswith("marl.") else None


def _holds_code(hint: Any) -> bool:
    return hint is Any or typing.get_origin(hint) is Callable or any(map(_holds_code, typing.get_args(hint)))
