"""Tell whether a source file is still the code that this process imported from it."""

import ast
import logging
import marshal
import os
import sys
from collections.abc import Iterator, Sequence
from importlib.machinery import ModuleSpec, SourceFileLoader
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

_verified: dict[str, tuple[ModuleSpec, CodeType]] = {}
"""By module, its code when it was found to match its file. Importing it again gives it a new spec."""


def is_stale(home: Path, name: str) -> bool:
    """Whether the module in the file `home / name` has been imported, and the file has had another code since."""
    path = home / name
    module = sys.modules.get(name.removesuffix(".py").removesuffix("/__init__").replace("/", "."))
    spec = module and module.__spec__
    # Another loader, such as pytest's, may rewrite the code.
    if not (module and spec and type(spec.loader) is SourceFileLoader) or path.stat().st_ctime < _started():
        return False
    try:
        code = compile(text := path.read_bytes(), str(spec.origin), "exec", dont_inherit=True)
    except SyntaxError:
        return True
    known_spec, known_code = _verified.get(spec.name, (None, None))
    if known_spec is spec:
        return code != known_code
    if spec.cached and not sys.dont_write_bytecode and os.access(spec.cached, os.W_OK):
        stale = code != marshal.loads(Path(spec.cached).read_bytes()[16:])
    else:
        stale = _differs(module, ast.parse(text), code)
    if not stale:
        _verified[spec.name] = spec, code
    return stale


def _started() -> float:
    """Return when `logging` was imported, which torch does. That is as near to the start as Python tells."""
    record = logging.makeLogRecord({})
    return record.created - record.relativeCreated / 1000


def _differs(module: ModuleType, tree: ast.Module, code: CodeType) -> bool:
    """Without cached bytecode, compare the module's functions, and the numbers and strings that it assigns once."""
    compiled, nodes = list(_nested(code)), list(ast.walk(tree))
    changing = {name for node in nodes if isinstance(node, ast.Global) for name in node.names}
    changing |= {node.attr for node in nodes if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)}

    def differs(holder: Any, body: Sequence[ast.stmt]) -> bool:
        held = getattr(holder, "__dict__", {})
        functions = (x.__code__ for x in held.values() if isinstance(x, FunctionType))
        if any(function.co_filename == code.co_filename and function not in compiled for function in functions):
            return True
        inner = [node for statement in body for node in ast.walk(statement)]
        assigned = [node.id for node in inner if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)]
        for node in body:
            if isinstance(node, ast.ClassDef) and differs(held.get(node.name), node.body):
                return True
            if isinstance(node, ast.Assign | ast.AnnAssign) and isinstance(node.value, ast.Constant):
                name = ast.unparse(node.targets[0] if isinstance(node, ast.Assign) else node.target)
                fixed = assigned.count(name) == 1 and name not in changing
                values = held.get(name), node.value.value
                if fixed and {*map(type, values)} <= {int, float, str} and values[0] != values[1]:
                    return True
        return False

    return differs(module, tree.body)


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)
