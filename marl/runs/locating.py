"""Import the class or function that a run's config names, and give an object a name that leads back to it."""

import importlib
import importlib.util
import sys
import sysconfig
import uuid
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from marl.errors import UserError, unknown

IN_MEMORY = "in-memory:"
_in_memory: dict[str, Any] = {}
"""Objects that no import path leads to, such as lambdas. A run that uses one can find it in this process."""


def locate(target: str) -> Any:
    """Return the object that a `_target_` names, importing its module."""
    if target in _in_memory:
        return _in_memory[target]
    module, _, name = target.rpartition(".")
    if target.startswith(IN_MEMORY) or (module == "__main__" and not hasattr(sys.modules[module], name)):
        raise UserError(
            f"'{target}' existed only in the script that trained this run. Pass it again in Python, as in "
            "marl.evaluate(policy, task=...) or marl.resume(run, task=...), or define it in a module of its own."
        )
    if not module:
        raise UserError(f"_target_ must be 'module.Name', got '{target}'.")
    found = import_module(module)
    if not hasattr(found, name):
        raise unknown(f"name in the module {module}:", name, [n for n in vars(found) if not n.startswith("_")])
    return getattr(found, name)


def remember(objects: Mapping[str, Any]) -> None:
    """Take over another process's objects that no import path leads to, under the names that it gave them."""
    _in_memory.update(objects)


def import_module(name: str) -> Any:
    if name not in sys.modules:
        importlib.invalidate_caches()
    try:
        return importlib.import_module(name)
    except SyntaxError as error:
        raise UserError(f"{error.filename}, line {error.lineno}: {error.msg}") from None
    except ModuleNotFoundError as error:
        raise UserError(f"Cannot import '{name}': {error}. Install it, or run from the folder that holds it.") from None


def add_import_path(folder: str | Path) -> None:
    # Last, so that a user's file never hides an installed package.
    if str(folder) not in sys.path:
        sys.path.append(str(folder))


def name_of(thing: Any) -> str:
    """Return the name under which `locate` finds an object: its import path, or else a token for this process."""
    module, name = getattr(thing, "__module__", ""), getattr(thing, "__qualname__", type(thing).__name__)
    if getattr(sys.modules.get(module), name, None) is thing:
        return f"{module}.{name}"
    known = next((token for token, other in _in_memory.items() if other is thing), None)
    token = known or f"{IN_MEMORY}{name}:{uuid.uuid4().hex[:8]}"
    _in_memory[token] = thing
    return token


def targets_in(node: Any) -> Iterator[str]:
    """Yield the names of all classes, functions and objects in a config node, at any depth."""
    if isinstance(node, Mapping):
        for key, value in node.items():
            yield from [value] if key in ("_target_", "_object_") else targets_in(value)
    elif isinstance(node, list):
        for item in node:
            yield from targets_in(item)


def import_roots(modules: list[str]) -> list[str]:
    """Return the folders that the `modules` are imported from, leaving out installed packages."""
    installed = [Path(sysconfig.get_path(name)) for name in ("stdlib", "purelib", "platlib")]
    roots = set()
    for name in modules:
        top = sys.modules.get(name.partition(".")[0]) or _not_imported(name.partition(".")[0])
        place = next(iter(getattr(top, "__path__", ())), None) or getattr(top, "__file__", None)
        if top and place and top.__name__ not in ("marl", "__main__"):
            roots.add(Path(place).absolute().parent)
    return sorted(str(root) for root in roots if not any(root.is_relative_to(path) for path in installed))


def _not_imported(name: str) -> Any:
    """Return an empty module that knows where its file is. The env of a task with `python` is never imported here."""
    spec = importlib.util.find_spec(name) if name.isidentifier() else None
    pure = spec and (spec.submodule_search_locations or str(spec.origin).endswith(".py"))
    return importlib.util.module_from_spec(spec) if spec and pure else None


def is_importable(name: str) -> bool:
    """Whether another process can find what this names. It cannot if a script or a notebook has defined it."""
    return not name.startswith((IN_MEMORY, "__main__."))
