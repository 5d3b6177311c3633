# mypy: disable-error-code="no-untyped-def"
"""A GRU or an LSTM over a whole sequence, forward and backward, as Triton kernels. `layer_ops.py` says what they give.

A program takes 16 sequences through all steps, with their state in registers. A tensor that is left out is None.
"""

import triton
import triton.language as tl

ROWS = tl.constexpr(16)


@triton.jit
def _sigmoid(x):
    return 1 / (1 + tl.exp(-x))


@triton.jit
def _tanh(x):
    return tl.where(tl.abs(x) < 0.04, x - x * x * x / 3, 1 - 2 / (tl.exp(2 * x) + 1))


@triton.jit
def _get(base, at, j, fits, width, part, SIZE: tl.constexpr):
    """Load one of the parts of `SIZE` numbers that rows of this `width` consist of."""
    return tl.load(base + at[:, None] * width + part * SIZE + j[None, :], fits, 0.0)


@triton.jit
def _put(base, at, j, fits, width, part, SIZE: tl.constexpr, x):
    tl.store(base + at[:, None] * width + part * SIZE + j[None, :], x, fits)


@triton.jit
def _recalled(output, W, B, j, gate, SIZE: tl.constexpr, GATES: tl.constexpr, PRECISION: tl.constexpr):
    weight = _get(W, j, j, (j[:, None] < SIZE) & (j[None, :] < SIZE), GATES * SIZE, gate, SIZE)
    return tl.dot(output, weight, input_precision=PRECISION) + tl.load(B + gate * SIZE + j, j < SIZE, 0.0)[None, :]


@triton.jit
def _through(gradient, W, j, gate, SIZE: tl.constexpr, GATES: tl.constexpr, PRECISION: tl.constexpr):
    weight = _get(W, j, j, (j[:, None] < SIZE) & (j[None, :] < SIZE), GATES * SIZE, gate, SIZE)
    return tl.dot(gradient, tl.trans(weight), input_precision=PRECISION)


@triton.jit
def recur(
    INPUTS, STATE, KEEP, PRESENT, STATES, SAVED, W, B, outer, steps, inner,
    SIZE: tl.constexpr, PADDED: tl.constexpr, GATES: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    member, row, j = tl.program_id(1).to(tl.int64), tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.arange(0, PADDED)
    exists = row < outer * inner
    fits = exists[:, None] & (j[None, :] < SIZE)
    first, sequence = (member * outer + row // inner) * steps * inner + row % inner, member * outer * inner + row
    W, B = W + member * SIZE * GATES * SIZE, B + member * GATES * SIZE
    WIDTH: tl.constexpr = SIZE * (GATES - 2)
    output, cell = tl.zeros((ROWS, PADDED), tl.float32), tl.zeros((ROWS, PADDED), tl.float32)
    if STATE is not None:
        output = _get(STATE, sequence, j, fits, WIDTH, 0, SIZE)
        if GATES == 4:
            cell = _get(STATE, sequence, j, fits, WIDTH, 1, SIZE)
    for t in range(steps):
        at = first + t * inner
        if KEEP is not None:
            keep = tl.load(KEEP + at, exists, 0.0)[:, None]
            output, cell = output * keep, cell * keep
        recalled = _recalled(output, W, B, j, 0, SIZE, GATES, PRECISION)
        a = _get(INPUTS, at, j, fits, GATES * SIZE, 0, SIZE)
        b = _sigmoid(
            _get(INPUTS, at, j, fits, GATES * SIZE, 1, SIZE) + _recalled(output, W, B, j, 1, SIZE, GATES, PRECISION)
        )
        c = _get(INPUTS, at, j, fits, GATES * SIZE, 2, SIZE) + _recalled(output, W, B, j, 2, SIZE, GATES, PRECISION)
        if GATES == 3:  # Content, reset, update, and what was recalled of the content.
            a, c, d = _tanh(a + b * recalled), _sigmoid(c), recalled
            new_output, new_cell = a + c * (output - a), cell
        else:  # Write, forget, content and read.
            d = _get(INPUTS, at, j, fits, GATES * SIZE, 3, SIZE) + _recalled(output, W, B, j, 3, SIZE, GATES, PRECISION)
            a, c, d = _sigmoid(a + recalled), _tanh(c), _sigmoid(d)
            new_cell = b * cell + a * c
            new_output = d * _tanh(new_cell)
        if PRESENT is not None:
            share = tl.load(PRESENT + at, exists, 0.0)[:, None]
            new_output, new_cell = output + share * (new_output - output), cell + share * (new_cell - cell)
        output, cell = new_output, new_cell
        _put(STATES, at, j, fits, WIDTH, 0, SIZE, output)
        if GATES == 4:
            _put(STATES, at, j, fits, WIDTH, 1, SIZE, cell)
        if SAVED is not None:
            _put(SAVED, at, j, fits, 4 * SIZE, 0, SIZE, a)
            _put(SAVED, at, j, fits, 4 * SIZE, 1, SIZE, b)
            _put(SAVED, at, j, fits, 4 * SIZE, 2, SIZE, c)
            _put(SAVED, at, j, fits, 4 * SIZE, 3, SIZE, d)


@triton.jit
def recur_backward(
    GRADIENT, BEFORE, SAVED, KEEP, PRESENT, OF_INPUTS, OF_RECALLED, OF_STATE, OF_PRESENT, W, outer, steps, inner,
    SIZE: tl.constexpr, PADDED: tl.constexpr, GATES: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    member, row, j = tl.program_id(1).to(tl.int64), tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.arange(0, PADDED)
    exists = row < outer * inner
    fits = exists[:, None] & (j[None, :] < SIZE)
    first, sequence = (member * outer + row // inner) * steps * inner + row % inner, member * outer * inner + row
    W = W + member * SIZE * GATES * SIZE
    WIDTH: tl.constexpr = SIZE * (GATES - 2)
    of_output, of_cell = tl.zeros((ROWS, PADDED), tl.float32), tl.zeros((ROWS, PADDED), tl.float32)
    for back in range(steps):
        at = first + (steps - 1 - back) * inner
        a, b = _get(SAVED, at, j, fits, 4 * SIZE, 0, SIZE), _get(SAVED, at, j, fits, 4 * SIZE, 1, SIZE)
        c, d = _get(SAVED, at, j, fits, 4 * SIZE, 2, SIZE), _get(SAVED, at, j, fits, 4 * SIZE, 3, SIZE)
        output = _get(BEFORE, at, j, fits, WIDTH, 0, SIZE)
        of_output += _get(GRADIENT, at, j, fits, WIDTH, 0, SIZE)
        share = tl.full((ROWS, 1), 1.0, tl.float32)
        if PRESENT is not None:
            share = tl.load(PRESENT + at, exists, 0.0)[:, None]
        own = of_output * share
        if GATES == 3:
            moved = of_output * (a + c * (output - a) - output)
            of_a = own * (1 - c) * (1 - a * a)
            of_b, of_c, of_first = of_a * d * b * (1 - b), own * (output - a) * c * (1 - c), of_a * b
            _put(OF_RECALLED, at, j, fits, 3 * SIZE, 0, SIZE, of_first)
            _put(OF_RECALLED, at, j, fits, 3 * SIZE, 1, SIZE, of_b)
            _put(OF_RECALLED, at, j, fits, 3 * SIZE, 2, SIZE, of_c)
            of_output = of_output - own + own * c
        else:
            cell = _get(BEFORE, at, j, fits, WIDTH, 1, SIZE)
            of_cell += _get(GRADIENT, at, j, fits, WIDTH, 1, SIZE)
            new_cell = b * cell + a * c
            shown = _tanh(new_cell)
            moved = of_output * (d * shown - output) + of_cell * (new_cell - cell)
            inside = of_cell * share + own * d * (1 - shown * shown)
            of_a, of_b, of_c = inside * c * a * (1 - a), inside * cell * b * (1 - b), inside * a * (1 - c * c)
            of_d, of_first = own * shown * d * (1 - d), of_a
            _put(OF_INPUTS, at, j, fits, 4 * SIZE, 3, SIZE, of_d)
            of_output = of_output - own + _through(of_d, W, j, 3, SIZE, GATES, PRECISION)
            of_cell = of_cell * (1 - share) + inside * b
        _put(OF_INPUTS, at, j, fits, GATES * SIZE, 0, SIZE, of_a)
        _put(OF_INPUTS, at, j, fits, GATES * SIZE, 1, SIZE, of_b)
        _put(OF_INPUTS, at, j, fits, GATES * SIZE, 2, SIZE, of_c)
        if OF_PRESENT is not None:
            tl.store(OF_PRESENT + at, tl.sum(moved, 1), exists)
        of_output += _through(of_first, W, j, 0, SIZE, GATES, PRECISION)
        of_output += _through(of_b, W, j, 1, SIZE, GATES, PRECISION)
        of_output += _through(of_c, W, j, 2, SIZE, GATES, PRECISION)
        if KEEP is not None:
            keep = tl.load(KEEP + at, exists, 0.0)[:, None]
            of_output, of_cell = of_output * keep, of_cell * keep
    if OF_STATE is not None:
        _put(OF_STATE, sequence, j, fits, WIDTH, 0, SIZE, of_output)
        if GATES == 4:
            _put(OF_STATE, sequence, j, fits, WIDTH, 1, SIZE, of_cell)
