"""Write a stacked MLP's forward or backward pass as the source of one Triton kernel.

The backward pass computes the hidden layers again, so none is ever stored, and keeps the weights' gradients in
registers. Each program writes sums of its own, which are then added in a fixed order.
"""

from collections.abc import Sequence

_HEAD = """import triton
import triton.language as tl


@triton.jit
def tile(base, i, j, n, m):
    return tl.load(base + i[:, None] * m + j[None, :], (i[:, None] < n) & (j[None, :] < m), 0.0)


@triton.jit
def put(base, i, j, n, m, x):
    tl.store(base + i[:, None] * m + j[None, :], x, (i[:, None] < n) & (j[None, :] < m))


"""
_FAST_TANH = 'tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [{0}], tl.float32, True, 1)'
"""One instruction, as exact as TF32."""
_TANH = "tl.where(tl.abs({0}) < 0.04, {0} - {0} * {0} * {0} / 3, 1 - 2 / (tl.exp(2 * {0}) + 1))"
_RELU = "tl.where({0} < 0, 0.0, {0})"
HELD = 8192
"""Up to so many weights stay in shared memory. More are loaded for each tile of rows."""


def padded(width: int) -> int:
    return max(16, 1 << (width - 1).bit_length())


def source(
    widths: Sequence[int],
    tanh: bool,
    tile_rows: int,
    precision: str,
    fast_tanh: bool,
    gradients: tuple[bool, bool] | None,
) -> str:
    """Return a module with `mlp(X, Y, DX, SUMS, rows, W0, B0, W1, ...)`, for a grid of programs and members.

    Args:
        widths: the input's and then each layer's.
        gradients: for a backward pass, whether it writes the input's gradient to DX, and the weights' to SUMS. It reads
            the output's gradient from Y, which a forward pass writes.
    """
    layers, (of_input, of_weights) = range(len(widths) - 1), gradients or (False, False)
    last, activation = len(widths) - 1, (_FAST_TANH if fast_tanh else _TANH) if tanh else _RELU

    def dot(a: str, b: str) -> str:
        return f'tl.dot({a}, {b}, input_precision="{precision}")'

    before = ["part, member = tl.program_id(0), tl.program_id(1).to(tl.int64)"]
    before += [f"c{i} = tl.arange(0, {padded(n)})" for i, n in enumerate(widths)]
    loads, inside, after = [], [f"r = first + tl.arange(0, {tile_rows})"], list[str]()
    for i in layers:
        n, m = widths[i : i + 2]
        loads.append(f"w{i} = tile(W{i} + member * {n * m}, c{i}, c{i + 1}, {n}, {m})")
        loads.append(f"b{i} = tl.load(B{i} + member * {m} + c{i + 1}, c{i + 1} < {m}, 0.0)")
    held = sum(padded(widths[i]) * padded(widths[i + 1]) for i in layers) <= HELD
    (before if held else inside).extend(loads)
    inside.append(f"h0 = tile(X + member * rows * {widths[0]}, r, c0, rows, {widths[0]})")
    for i in layers[: -1 if gradients else None]:
        inside.append(f"z{i + 1} = {dot(f'h{i}', f'w{i}')} + b{i}[None, :]")
        inside.append(f"h{i + 1} = " + (activation if i + 1 < last else "{0}").format(f"z{i + 1}"))
    output = f"Y + member * rows * {widths[last]}, r, c{last}, rows, {widths[last]}"
    inside.append(f"d{last} = tile({output})" if gradients else f"put({output}, h{last})")
    for i in reversed(layers) if gradients else ():
        if of_weights:
            before.append(f"g{i} = tl.zeros(({padded(widths[i])}, {padded(widths[i + 1])}), tl.float32)")
            before.append(f"s{i} = tl.zeros(({padded(widths[i + 1])},), tl.float32)")
            inside += [f"g{i} += {dot(f'tl.trans(h{i})', f'd{i + 1}')}", f"s{i} += tl.sum(d{i + 1}, 0)"]
        through = dot(f"d{i + 1}", f"tl.trans(w{i})")
        if i:
            inside.append(
                f"d{i} = {through} * (1 - h{i} * h{i})" if tanh else f"d{i} = tl.where(h{i} > 0, {through}, 0.0)"
            )
        elif of_input:
            inside.append(f"put(DX + member * rows * {widths[0]}, r, c0, rows, {widths[0]}, {through})")
    if of_weights:
        total = sum((widths[i] + 1) * widths[i + 1] for i in layers)
        after.append(f"out = SUMS + (member * tl.num_programs(0) + part) * {total}")
        for i in layers:
            n, m = widths[i : i + 2]
            after.append(f"put(out, c{i}, c{i + 1}, {n}, {m}, g{i})")
            after += [f"tl.store(out + {n * m} + c{i + 1}, s{i}, c{i + 1} < {m})", f"out += {(n + 1) * m}"]
    loop = f"for first in range(part * {tile_rows}, rows, tl.num_programs(0) * {tile_rows}):"
    lines = [*before, loop, *(f"    {line}" for line in inside), *after]
    parameters = ", ".join(f"W{i}, B{i}" for i in layers)
    return f"{_HEAD}@triton.jit\ndef mlp(X, Y, DX, SUMS, rows, {parameters}):\n" + "".join(
        f"    {line}\n" for line in lines
    )
