"""The C++ statements for one element of a loop, which both targets' renderers put inside their own loops."""

from collections.abc import Callable

import torch

from marl.compile.lowering.elementwise import MOVED, TYPES
from marl.compile.lowering.steps import Loop
from marl.compile.lowering.values import Constant, Expression, Load

REDUCTIONS = {
    "sum": "{total} + {x}",
    "dot": "{total} + {x}",
    "cumsum": "{total} + {x}",
    "amax": "maximum({total}, {x})",
    "amin": "minimum({total}, {x})",
    "any": "{total} | {x}",
    "all": "{total} & {x}",
}
_MOVED_AS = {1: "char", 2: "short", 4: "int", 8: "long", 16: "__int128"}


def element(
    loop: Loop, address: Callable[[int, list[str]], str], real: Callable[[Constant], str]
) -> tuple[dict[Expression, str], dict[Expression, str], str]:
    """Return the line that computes each distinct part of an element, the name of each part, and the target's element.

    Args:
        address: gives the element of a load, from its place in `loop.loads` and the names of its indices.
        real: gives a real number. None is in the source, so that a run with other rates or weights builds nothing.
    """
    names: dict[Expression, str] = {}
    lines: dict[Expression, str] = {}
    variables: dict[str, str] = {}
    places = {load: i for i, load in enumerate(loop.loads[:-1])}
    for part in loop.parts:
        if isinstance(part, Constant):
            code = real(part) if part.dtype.is_floating_point else _integer(part)
        elif isinstance(part, Load):
            code = address(places[part], [names[index.expression] for index in part.indices])
        else:
            code = part.code.format(*(names[x] for x in part.arguments))
        if (key := f"{type_of(part.dtype)} {code}") not in variables:
            variables[key] = name = f"x{len(variables)}"
            lines[part] = f"{type_of(part.dtype)} {name} = {code};\n"
        names[part] = variables[key]
    return lines, names, address(len(loop.loads) - 1, [names[index.expression] for index in loop.target.indices])


def accumulation(reduction: str, dtype: torch.dtype, total: str, x: str, counter: str = "") -> str:
    """Return the statement that takes `x` into a total. A search also keeps the best one's `counter` in `at`."""
    if "arg" in reduction:  # The first of equals wins, and NaN beats any number.
        better = f"({x} {'>' if reduction == 'argmax' else '<'} {total}) | (({x} != {x}) & ({total} == {total}))"
        return f"bool better = {better};\nat = better ? {counter} : at;\n{total} = better ? {x} : {total};\n"
    wraps = "sum" in reduction and not dtype.is_floating_point
    return f"{total} = {'(unsigned long)' if wraps else ''}{REDUCTIONS[reduction].format(total=total, x=x)};\n"


def start_of(reduction: str, dtype: torch.dtype) -> str:
    """Return a total before its first element."""
    if not reduction.endswith(("max", "min")):
        return "1" if reduction == "all" else "0"
    lowest = reduction.endswith("max")
    if dtype.is_floating_point:
        return "-__builtin_inff()" if lowest else "__builtin_inff()"
    low, high = (False, True) if dtype == torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
    return f"{(low if lowest else high) % 2**64}ul"


def type_of(dtype: torch.dtype) -> str:
    """Numbers of a dtype that loops do not compute with are only copied."""
    return TYPES.get(dtype) or MOVED.get(dtype) or _MOVED_AS[dtype.itemsize]


def _integer(constant: Constant) -> str:
    return f"{int(bool(constant.value)) if constant.dtype == torch.bool else int(constant.value) % 2**64}ul"
