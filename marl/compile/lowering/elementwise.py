"""Torch's elementwise operations in the C++ that both targets take. `kernels/arithmetic.h` has its functions."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import fx

from marl.compile.lowering.values import Constant, Expression, Operation

TYPES = {
    torch.float32: "float",
    torch.float64: "double",
    torch.int64: "long",
    torch.int32: "int",
    torch.int16: "short",
    torch.int8: "signed char",
    torch.uint8: "unsigned char",
    torch.bool: "unsigned char",
}
"""Torch computes with any other dtype."""
MOVED = {torch.bfloat16: "unsigned short"}
"""Loops only copy and convert these."""
COSTLY = 16

# In each, the arguments have the result's dtype. They are numbered as in the operation's schema.
_ANY = {
    "add": "{0} + {2} * {1}",
    "sub": "{0} - {2} * {1}",
    "rsub": "{1} - {2} * {0}",
    "mul": "{0} * {1}",
    "neg": "-{0}",
    "abs": "{0} > 0 ? {0} : 0 - {0}",
    "sgn": "({0} > 0) - ({0} < 0)",
    "sign": "({0} > 0) - ({0} < 0)",
    "relu": "{0} < 0 ? 0 : {0}",
    "threshold_backward": "{1} <= {2} ? 0 : {0}",
    "maximum": "maximum({0}, {1})",
    "minimum": "minimum({0}, {1})",
    "clamp_min": "maximum({0}, {1})",
    "clamp_max": "minimum({0}, {1})",
    "addcmul": "{0} + {3} * {1} * {2}",
    "where": "{0} ? {1} : {2}",
    "masked_fill": "{1} ? {2} : {0}",
}
_UNSCALED = {"add": "{0} + {1}", "sub": "{0} - {1}", "rsub": "{1} - {0}"}
_CONDITIONS = {("where", 0), ("masked_fill", 1)}
# Signed integers may not overflow in C++, and torch's wrap around.
_WRAPPING = {
    "add": "(unsigned long){0} + (unsigned long){2} * {1}",
    "sub": "(unsigned long){0} - (unsigned long){2} * {1}",
    "rsub": "(unsigned long){1} - (unsigned long){2} * {0}",
    "mul": "(unsigned long){0} * {1}",
    "neg": "-(unsigned long){0}",
    "abs": "{0} > 0 ? {0} : -(unsigned long){0}",
    "addcmul": "{0} + (unsigned long){3} * {1} * {2}",
}
_INTEGER = _WRAPPING | {
    **dict.fromkeys(("floor", "ceil", "round", "trunc"), "{0}"),
    "bitwise_and": "{0} & {1}",
    "bitwise_or": "{0} | {1}",
    "bitwise_xor": "{0} ^ {1}",
    "bitwise_not": "~{0}",
    "floor_divide": "floor_divide({0}, {1}, bad)",
    "remainder": "remainder_of({0}, {1}, bad)",
}
_FLOAT = {
    "div": "{0} / {1}",
    "reciprocal": "1 / {0}",
    "sqrt": "__builtin_sqrtf({0})",
    "rsqrt": "1 / __builtin_sqrtf({0})",
    "floor": "__builtin_floorf({0})",
    "ceil": "__builtin_ceilf({0})",
    "trunc": "__builtin_truncf({0})",
    "round": "__builtin_rintf({0})",
    "remainder": "modulo_of({0}, {1})",
    "sin": "sin_of({0})",
    "cos": "cos_of({0})",
    "atan2": "atan2_of({0}, {1})",
    "erf": "erf_of({0})",
    "erfinv": "erfinv_of({0})",
    "atanh": "0.5f * (log1p_of({0}) - log1p_of(-{0}))",
    "exp": "exp_of({0})",
    "expm1": "expm1_of({0})",
    "log": "log_of({0})",
    "log1p": "log1p_of({0})",
    "tanh": "tanh_of({0})",
    "sigmoid": "1 / (1 + exp_of(-{0}))",
    "silu": "{0} / (1 + exp_of(-{0}))",
    "softplus": "{0} * {1} > {2} ? {0} : log1p_of(exp_of({0} * {1})) / {1}",
    "tanh_backward": "{0} * (1 - {1} * {1})",
    "sigmoid_backward": "{0} * (1 - {1}) * {1}",
    "lerp": "__builtin_fabsf({2}) < 0.5f ? {0} + {2} * ({1} - {0}) : {1} - ({1} - {0}) * (1 - {2})",
    "nan_to_num": "{0} != {0} ? {1} : {0} > __FLT_MAX__ ? {2} : {0} < -__FLT_MAX__ ? {3} : {0}",
}
# These give booleans, from arguments of their common dtype.
_TESTS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_LOGICAL = {"logical_and": "{0} & {1}", "logical_or": "{0} | {1}", "logical_xor": "{0} ^ {1}", "logical_not": "{0} ^ 1"}
_POWERS: dict[float, str] = {1: "{0}", 2: "{0} * {0}", 3: "{0} * {0} * {0}"}
_SHIFTS = {"__rshift__": "{0} >> {1}", "__lshift__": "(unsigned long){0} << {1}"}
_FILLS = {"zeros": 0, "ones": 1, "empty": 0, "zero": 0}
_FILLED_WITH = ("full", "fill", "scalar_tensor")
_COPIES = {"clone": 0, "_to_copy": 0, "lift_fresh_copy": 0, "copy": 1}

Operand = Callable[[Any, torch.dtype], Expression]
"""Gives the expression of a tensor or number, as a dtype."""


def cast(x: Expression, dtype: torch.dtype) -> Expression:
    if x.dtype == dtype:
        return x
    if x.dtype == torch.bfloat16:
        return cast(Operation("from_bfloat16({0})", [x], torch.float32), dtype)
    if dtype == torch.bfloat16:
        return Operation("to_bfloat16({0})", [cast(x, torch.float32)], dtype, cost=4)
    if x.dtype.is_floating_point and not dtype.is_floating_point and dtype != torch.bool:
        through = "long" if dtype in (torch.int64, torch.uint8) else "int"  # As torch converts.
        return Operation(f"truncated<{through}>({{0}})", [x], dtype)
    return Operation("{0} != 0" if dtype == torch.bool else "{0}", [x], dtype, cost=0)


def formula(name: str, given: Mapping[str, Any], dtype: torch.dtype) -> Callable[[Operand], Expression] | None:
    """Return what builds an operation's expression, or None if it is not an elementwise one that is known here.

    Args:
        given: all its arguments in the order of its schema, with nodes for tensors.
        dtype: of its result.
    """
    values = list(given.values())
    plain = name.removeprefix("new_").removesuffix("_strided").removesuffix("_like")

    def operation(code: str, of: torch.dtype = dtype) -> Callable[[Operand], Expression]:
        used = [i for i in range(len(values)) if f"{{{i}}}" in code]
        code = code.format(*(f"{{{used.index(i)}}}" if i in used else "" for i in range(len(values))))
        # Or true + true would be 2.
        code = f"({code}) != 0" if dtype == torch.bool and name in ("add", "addcmul") else code
        cost = (
            COSTLY
            if any(call in code for call in ("_of(", "divide(", "powf("))
            else 4
            if "/" in code or "sqrt" in code
            else 1
        )
        types = [torch.bool if (name, i) in _CONDITIONS else of for i in used]
        return lambda operand: Operation(code, [*map(operand, [values[i] for i in used], types)], dtype, cost)

    wrapping = "" if dtype.is_floating_point else "(unsigned long)"
    if plain in _FILLS:
        return lambda operand: Constant(_FILLS[plain], dtype)
    if plain in _FILLED_WITH or name in _COPIES:
        source = values[_COPIES[name]] if name in _COPIES else given.get("fill_value", given.get("value", values[0]))
        return lambda operand: operand(source, dtype)
    if name in _TESTS:
        return operation(f"{{0}} {_TESTS[name]} {{1}}", of=torch.result_type(*map(_example, values)))
    if name in _LOGICAL:
        return operation(_LOGICAL[name], of=torch.bool)
    if name == "isnan":
        return operation("{0} != {0}", of=_example(values[0]).dtype)
    if name == "bitwise_not" and dtype == torch.bool:
        return operation("{0} ^ 1")
    if name == "clamp":
        low = "{0}" if values[1] is None else "maximum({0}, {1})"
        return operation(low if values[2] is None else f"minimum({low}, {{2}})")
    if name == "pow" and isinstance(values[1], int | float) and values[1] in _POWERS:
        return operation(wrapping + _POWERS[values[1]])
    if name == "pow" and dtype == torch.float32 and isinstance(values[1], float) and values[1] == 0.5:
        return operation(_FLOAT["sqrt"])
    if name == "pow" and dtype == torch.float32:
        return operation("__builtin_powf({0}, {1})")
    if name in _SHIFTS:
        small = isinstance(values[1], int) and 0 <= values[1] < 8 * dtype.itemsize
        return operation(_SHIFTS[name]) if small else None
    if name in _UNSCALED and given["alpha"] == 1:
        return operation(wrapping + _UNSCALED[name])
    if name == "logit" and values[1] is None and dtype == torch.float32:
        return operation("log_of({0} / (1 - {0}))")
    if "decimals" in given:
        return None
    if given.get("rounding_mode"):
        floor = given["rounding_mode"] == "floor" and not dtype.is_floating_point
        return operation(_INTEGER["floor_divide"]) if floor else None
    if name == "nan_to_num":
        limits = [0, torch.finfo(torch.float32).max, torch.finfo(torch.float32).min]
        values[1:] = [limit if x is None else x for x, limit in zip(values[1:], limits, strict=True)]
    known = _ANY | (_FLOAT if dtype == torch.float32 else {} if dtype.is_floating_point else _INTEGER)
    return operation(known[name]) if name in known else None


def _example(x: Any) -> Any:
    """Something with the same dtype, that is promoted in the same way."""
    if not isinstance(x, fx.Node):
        return x
    return torch.empty([1] * x.meta["example"].ndim, dtype=x.meta["example"].dtype, device="cpu")
