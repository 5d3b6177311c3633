"""Seeded random tensor programs, compiled and compared with eager torch.

    python -m tests.compile.random_programs FIRST COUNT

A program is built by running it, one random operation at a time, so it is valid. Results must agree bit for bit, unless
they come from a sum that rounds or a function such as `exp`. Those feed only operations that keep an error small.
"""

import math
import operator
import random
import sys

import torch
from torch.nn import functional

from marl.compile.target import Target
from tests.support.programs import compiled

DTYPES = [torch.float32] * 6 + [torch.int64] * 3 + [torch.bool] * 2
DTYPES += [torch.uint8, torch.int8, torch.int16, torch.int32, torch.float64]
SIZES = [1, 1, 2, 2, 3, 3, 4, 5, 7, 8, 9, 15, 16, 17, 31, 32, 33, 64, 100, 256, 257, 1000]
EDGES = [math.nan, math.inf, -math.inf, -0.0, 300.0, -1.0, 1e10]
MOST = 400_000
"""Elements of a tensor. Loops get threads from about a tenth of that."""
AT_ONCE = 10
"""Programs that are traced and built as one."""


class RandomProgram:
    """Call it with copies of `inputs`. It returns some of the tensors that it made, and may change its inputs."""

    def __init__(self, seed):
        self.seed, self.rng, self.generator = seed, random.Random(seed), torch.Generator().manual_seed(seed)
        self.inputs, self.steps, self.pool, self.errors = [], [], [], {}
        limit = self.rng.choice([50, 2_000, 2_000, 20_000, MOST])
        while math.prod(shape := self.rng.choices(SIZES, k=self.rng.randint(1, 4))) > limit:
            pass
        self.new_input(shape)
        kinds = [getattr(self, name) for name in sorted(vars(RandomProgram)) if name.startswith("try_")]
        length = self.rng.randint(4, 12)
        while len(self.steps) - len(self.inputs) < length:
            try:
                self.rng.choice(kinds)(self.rng.choice(self.pool[-3:] if self.rng.random() < 0.7 else self.pool))
            except (RuntimeError, IndexError, ValueError, TypeError):
                continue  # Torch refuses it, so try another.
        self.results = sorted({len(self.pool) - 1, *self.rng.choices(range(len(self.pool)), k=2)})
        given = [x for x, (function, _) in zip(self.pool, self.steps, strict=True) if function is None]
        self.tolerances = [self.error(x) for x in (*(self.pool[i] for i in self.results), *given)]
        del self.pool

    def __call__(self, *inputs):
        pool, given = [], iter(inputs)
        for function, operands in self.steps:
            pool.append(next(given) if function is None else function(*(pool[i] for i in operands)))
        return [pool[i] for i in self.results]

    def new_input(self, shape, dtype=None, low=-9, high=9):
        dtype = dtype or self.rng.choice(DTYPES)
        x = torch.randint(
            0 if dtype == torch.bool else low,
            2 if dtype == torch.bool else high,
            tuple(shape),
            generator=self.generator,
        )
        x = (x / 4 if dtype.is_floating_point else x).to(dtype)
        if dtype.is_floating_point and x.numel() and self.rng.random() < 0.15:
            x.view(-1)[self.rng.randrange(x.numel()) :: 7] = self.rng.choice(EDGES)
        self.inputs.append(x.clone())
        self.steps.append((None, ()))
        self.pool.append(x)
        return x

    def error(self, x):
        """How far a compiled value may be from this one."""
        return self.errors.get(x.untyped_storage()._cdata, 0.0)

    def add(self, function, *operands, smooth=False, rounds=0.0, gain=1.0):
        """Run a step and keep it. Only a `smooth` one takes operands with errors, which it multiplies by `gain`."""
        error = sum(map(self.error, operands))
        if (error and not smooth) or ((error or rounds) and not all(largest(x) < 1e4 for x in operands)):
            raise ValueError
        trial = function(*(x.clone() if x is operands[0] else x for x in operands))
        if not isinstance(trial, torch.Tensor) or trial.numel() > MOST or (error and not trial.is_floating_point()):
            raise ValueError
        result = function(*operands)
        self.steps.append((function, [next(i for i, y in enumerate(self.pool) if y is x) for x in operands]))
        self.pool.append(result)
        if error or rounds:
            floor = 1e-6 * largest(result.nan_to_num(0, 0, 0))
            self.errors[result.untyped_storage()._cdata] = max(self.error(result), error * gain + rounds + floor)
        return result

    def partner(self, x, dtype=None):
        """A tensor that broadcasts to `x`."""
        fitting = [y for y in self.pool if y.ndim <= x.ndim and dtype in (None, y.dtype)]
        fitting = [y for y in fitting if all(m in (1, n) for m, n in zip(y.shape[::-1], x.shape[::-1], strict=False))]
        if fitting and self.rng.random() < 0.7:
            return self.rng.choice(fitting)
        shape = [n if self.rng.random() < 0.8 else 1 for n in x.shape]
        return self.new_input(shape[self.rng.randint(0, x.ndim) * (self.rng.random() < 0.2) :], dtype)

    def indices(self, shape, size):
        """Indices below `size`: given, or worked out from a condition or other integers."""
        kind, half = self.rng.randrange(5), size // 2
        if kind < 2 or size < 2:
            return self.new_input(shape, torch.int64, 0, size)
        rule = [lambda y: (y < 0.5).long(), lambda y: (y > 0).long() * half, lambda y: y.long() % size][kind - 2]
        return self.add(rule, self.new_input(shape))

    def dim(self, x):
        return self.rng.randrange(-x.ndim, x.ndim)

    def try_view(self, x):
        a, b, rng = self.dim(x), self.dim(x), self.rng
        start, step, n = rng.randrange(x.shape[a] + 1), rng.randint(1, 3), rng.choice([2, 3, 4, 16])
        part = (slice(None),) * (a % x.ndim)
        views = [lambda x: x.transpose(a, b), lambda x: x.unsqueeze(a), lambda x: x.movedim(a, b), torch.squeeze]
        views += [lambda x: x[(*part, slice(start // 2, None, step))], lambda x: x.select(a, start - 1), torch.flatten]
        views += [lambda x: x.reshape(-1, n), lambda x: x.unflatten(a, (n, -1)), lambda x: x.chunk(n, a)[-1]]
        views += [lambda x: x.unbind(a)[-1] if x.shape[a] < 9 else None, lambda x: x.diagonal(0, a, b)]
        views += [lambda x: x.unfold(a, n, step) * 1, lambda x: x.unsqueeze(0).expand(n, *x.shape) * 1]
        self.add(rng.choice(views), x, smooth=True)

    def try_rearranging(self, x):
        a, n = self.dim(x), self.rng.randint(-3, 3)
        moves = [torch.clone, lambda x: x.contiguous(), lambda x: x.flip(a), lambda x: x.roll(n, a)]
        moves += [lambda x: x.repeat(2, *[1] * x.ndim), lambda x: functional.pad(x, (abs(n), 1), value=1)]
        moves += [lambda x: x.repeat_interleave(2, a), lambda x: x.tril(n), lambda x: x.triu(n)]
        self.add(self.rng.choice(moves), x, smooth=True)

    def try_joining(self, x):
        a, join = self.dim(x), self.rng.choice([torch.cat, torch.stack])
        y = self.partner(x)
        self.add(lambda x, y: join([x, y.expand_as(x), x], a), x, y, smooth=True)

    def try_cast(self, x):
        dtype = self.rng.choice(DTYPES)
        self.add(lambda x: x.to(dtype), x)

    def try_unary(self, x):
        k = self.rng.choice([1, 2, 3, -2, 0.5, 7])
        exact = [torch.neg, torch.abs, torch.sign, torch.relu, torch.floor, torch.ceil, torch.round, torch.trunc]
        exact += [torch.isnan, torch.logical_not, torch.bitwise_not, torch.square, torch.nan_to_num, torch.zeros_like]
        exact += [lambda x: x.clamp(-1, k), lambda x: x * k, lambda x: k - x, lambda x: x / k, lambda x: x // k]
        exact += [lambda x: x % k, lambda x: x.int() >> 2, lambda x: x.byte() << 1, lambda x: x < k, lambda x: x == k]
        self.add(self.rng.choice(exact), x)

    def try_function(self, x):
        functions = [torch.tanh, torch.sigmoid, functional.silu, functional.softplus, torch.sin, torch.erf]
        functions += [lambda x: x.clamp(-9, 0).exp(), lambda x: (x.abs() + 1).log(), lambda x: x.abs().log1p()]
        functions += [lambda x: (x.abs() + 1).sqrt(), lambda x: (x.abs() + 1).rsqrt(), lambda x: x.clamp(-1, 0).expm1()]
        functions += [lambda x: x.softmax(-1), lambda x: x.log_softmax(0)]
        self.add(self.rng.choice(functions), x, smooth=True, rounds=2e-6 * (1 + largest(x)), gain=2)

    def try_binary(self, x):
        names = ["add", "sub", "mul", "div", "maximum", "minimum", "eq", "ne", "lt", "le", "gt", "ge", "logical_and"]
        names += ["logical_or", "logical_xor", "bitwise_and", "bitwise_or", "bitwise_xor", "floor_divide", "remainder"]
        name = self.rng.choice(names)
        self.add(getattr(torch, name), x, self.partner(x), smooth=name in ("add", "sub", "maximum", "minimum"))

    def try_choice(self, x):
        condition, y = self.partner(x, torch.bool), self.partner(x)
        choices = [lambda x, c, y: x.where(c, y), lambda x, c, y: x.masked_fill(c, 1), lambda x, c, y: x.where(~c, 0)]
        self.add(self.rng.choice(choices), x, condition, y, smooth=True)

    def try_reduction(self, x):
        a, keep = self.dim(x), self.rng.random() < 0.5
        dims = self.rng.sample(range(x.ndim), self.rng.randint(1, x.ndim))
        exact = [lambda x: x.amax(dims, keep), lambda x: x.amin(dims, keep), lambda x: x.argmax(a, keep), torch.any]
        exact += [lambda x: x.argmin(a), lambda x: x.any(a), lambda x: x.all(a, keep), torch.max, torch.argmax]
        exact += [lambda x: x.max(a).indices, lambda x: x.min(a, keep).values, lambda x: x.sort(dim=a, stable=True)[1]]
        sums = [lambda x: x.sum(dims, keep), lambda x: x.cumsum(a), torch.sum, lambda x: x.mean(dims, keep)]
        if self.rng.random() < 0.5:
            self.add(self.rng.choice(exact), x)
        else:
            function, n = self.rng.choice(sums), x.numel()
            rounds = x.is_floating_point() and (function is sums[-1] or not sums_exactly(x))
            self.add(function, x, smooth=True, rounds=rounds and 1e-5 * largest(function(x.abs())) + 1e-30, gain=n)

    def try_product(self, x):
        y = self.new_input((*x.shape[:-2][-1:], x.shape[-1], self.rng.choice(SIZES[:-1])), torch.float32)
        if x.shape[-1] * x.numel() > 100 * MOST:
            raise ValueError
        rounds = 0 if sums_exactly(x) and largest(x) < 16 > largest(y) else 1e-5 * largest(x.abs() @ y.abs()) + 1e-30
        self.add(operator.matmul, x, y, smooth=True, rounds=rounds, gain=3 * x.shape[-1])

    def try_lookup(self, x):
        a, rng = self.dim(x) % x.ndim, self.rng
        shape, before = rng.choices(SIZES, k=rng.randint(1, 2)), (slice(None),) * a
        if math.prod(shape) * x.numel() // max(1, x.shape[a]) > MOST:
            raise ValueError
        match rng.randrange(5):
            case 0:
                self.add(lambda x, i: x[(*before, i)], x, self.indices(shape, x.shape[a]), smooth=True)
            case 1:
                self.add(lambda x, i: x.index_select(a, i), x, self.indices(shape[:1], x.shape[a]), smooth=True)
            case 2:
                index = self.indices((*x.shape[:a], shape[0], *x.shape[a + 1 :]), x.shape[a])
                self.add(lambda x, i: x.gather(a, i), x, index, smooth=True)
            case 3:
                i, j = self.indices(shape, x.shape[0]), self.indices(shape[-1:], x.shape[-1])
                self.add(lambda x, i, j: x[i, ..., -1 - j], x, i, j, smooth=True)
            case 4:
                table = self.new_input([rng.randint(2, 5)])
                self.add(lambda table, x: table[(x < 0.5).long()], table, x)

    def try_one_hot(self, x):
        n = self.rng.randint(1, 9)
        self.add(lambda i: functional.one_hot(i, n), self.indices(x.shape, n))

    def try_scatter(self, x):
        a, n = self.dim(x) % x.ndim, self.rng.choice([1, 1, 2, 5])
        if not sums_exactly(x):
            raise ValueError
        shape = (*x.shape[:a], n, *x.shape[a + 1 :])
        index, source = self.indices(shape, x.shape[a]), self.new_input(shape, x.dtype)
        rows, before = self.indices([n], x.shape[a]), (slice(None),) * a
        writes = [lambda x, i, r, y: x.scatter(a, i, 1), lambda x, i, r, y: x.scatter_(a, i, 0)]
        writes += [lambda x, i, r, y: x.index_fill(a, r, 1), lambda x, i, r, y: assign(x, (*before, r), 1)]
        if sums_exactly(source):
            writes += [lambda x, i, r, y: x.scatter_add(a, i, y), lambda x, i, r, y: x.index_add_(a, r, y)]
        if n == 1:  # Which of two writes to one place wins is not defined.
            writes += [lambda x, i, r, y: x.scatter(a, i, y), lambda x, i, r, y: x.index_copy_(a, r, y)]
            writes += [lambda x, i, r, y: assign(x, (*before, r), y)]
        self.add(self.rng.choice(writes), x, index, rows, source)

    def try_update(self, x):
        y, a = self.partner(x), self.dim(x)
        updates = [lambda x, y: x.add_(y + 0), lambda x, y: x.mul_(y * 1), lambda x, y: x.copy_(y.clone())]
        updates += [lambda x, y: x.clamp_(0, 2), lambda x, y: x.zero_(), lambda x, y: x.select(a, 0).fill_(1)]
        updates += [lambda x, y: x.masked_fill_(y > 0, 1), lambda x, y: x.add_(x), lambda x, y: x.copy_(x.flip(a))]
        updates += [lambda x, y: x.logical_or_(y > 0), lambda x, y: torch.sub(y.expand_as(x) * 2, 1, out=x)]
        self.add(self.rng.choice(updates), x, y)

    def try_masked(self, x):
        mask = self.new_input(x.shape[: self.rng.randint(1, x.ndim)], torch.bool)
        last, column = self.new_input(x.shape[-1:], torch.bool), self.indices(x.shape[:1], x.shape[-1])
        y, rows = self.new_input(x.shape, x.dtype), len(x)

        def at(mask, column):
            return torch.arange(rows)[mask], ..., column[mask]

        uses = [lambda x, y, m, n, c: assign(x, m, 1), lambda x, y, m, n, c: assign(x, m, x[m] + 1)]
        uses += [lambda x, y, m, n, c: assign(x, m, 2 * y[m].abs()), lambda x, y, m, n, c: assign(x, (..., n), 0)]
        uses += [lambda x, y, m, n, c: assign(x, (..., n), y[..., n]), lambda x, y, m, n, c: assign(x, (m, 0), 1)]
        uses += [lambda x, y, m, n, c: assign(x, y > 0, y[y > 0] - x[y > 0]), lambda x, y, m, n, c: (x[m] > 0).sum()]
        uses += [lambda x, y, m, n, c: assign(x, at(m, c), y[at(m, c)]), lambda x, y, m, n, c: (x[m] > 0).any(0)]
        uses += [lambda x, y, m, n, c: assign(x, torch.where(m), 1), lambda x, y, m, n, c: assign(x, (m, c[m]), 1)]
        use = self.rng.choice(uses)
        if mask.ndim > 1 and use in (uses[8], uses[11]):
            raise ValueError
        self.add(use, x, y, mask, last, column)


def assign(x, index, value):
    x[index] = value
    return x


def largest(x):
    return float(x.double().abs().nan_to_num(math.inf).max()) if x.numel() else 0.0


def sums_exactly(x):
    """Whether its sums are the same in any order."""
    return not x.is_floating_point() or (bool((x * 4 == (x * 4).round()).all()) and largest(x) * x.numel() < 2**21)


def compile_for_the_cpu(function, inputs):
    return compiled(function, *inputs)


def compile_for_a_gpu(function, inputs):
    """The sizes are drawn too. They only divide the work, so any must give the same results."""
    rng = random.Random(sum(x.numel() for x in inputs))
    target = Target(True, rng.choice([1, 1, 2, 3]), rng.choice([2, 4, 6, 16]), acting=rng.random() < 0.5)
    return compiled(function, *inputs, target=target)


def disagreements(seeds, compile=compile_for_the_cpu):
    """Yield the seed of each program that differs from eager torch, with how."""
    programs = [RandomProgram(seed) for seed in seeds]

    def together(*inputs):
        given = iter(inputs)
        return [y for program in programs for y in program(*(next(given) for _ in program.inputs))]

    def outcomes(function):
        inputs = [x.clone() for program in programs for x in program.inputs]
        results, inputs = iter(function(*inputs)), iter(inputs)
        return [[*(next(results) for _ in own.results), *(next(inputs) for _ in own.inputs)] for own in programs]

    try:
        got = outcomes(compile(together, [x for program in programs for x in program.inputs]))
    except Exception as error:
        if len(programs) == 1:
            yield seeds[0], repr(error)
            return
        alone = [found for seed in seeds for found in disagreements([seed], compile)]
        yield from alone or [(seeds[0], f"with the next programs: {error!r}")]
        return
    for program, ours, theirs in zip(programs, got, outcomes(together), strict=True):
        try:
            for x, y, tolerance in zip(ours, theirs, program.tolerances, strict=True):
                torch.testing.assert_close(x, y, rtol=0, atol=tolerance, equal_nan=True)
        except AssertionError as error:
            yield program.seed, " ".join(str(error).split())


def failures(first, count, compile=compile_for_the_cpu):
    seeds, threads = range(first, first + count), torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        for start in range(0, count, AT_ONCE):
            yield from disagreements(seeds[start : start + AT_ONCE], compile)
    finally:
        torch.set_num_threads(threads)


if __name__ == "__main__":
    first, count = map(int, sys.argv[1:3])
    compile = compile_for_a_gpu if sys.argv[3:] == ["gpu"] else compile_for_the_cpu
    failed = [print(*failure, flush=True) for failure in failures(first, count, compile)]
    print(f"{count - len(failed)} of {count} programs agree with eager torch.")
    sys.exit(bool(failed))
