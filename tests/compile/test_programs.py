"""The code of both targets does what torch's own operations do."""

import functools
import itertools

import pytest
import torch
from torch.nn import functional

from marl.compile.cpu.loops import Native
from marl.compile.errors import Fault, NotCompiled
from marl.compile.lowering.steps import TorchCall
from marl.kernels.toolchain import missing_compiler
from tests.support import programs

pytestmark = pytest.mark.skipif(bool(missing_compiler()), reason="needs a C++ compiler")
EDGES = torch.tensor([0.0, -0.0, 1, -1, 0.5, 3, -7.5, 1e-42, 1e-20, 88, -95, 1e30, torch.inf, -torch.inf, torch.nan])


@pytest.fixture(params=[programs.CPU, programs.SIMULATED], ids=["cpu", "gpu"])
def compiled(request):
    return functools.partial(programs.compiled, target=request.param)


@pytest.fixture
def assert_same(compiled):
    def check(function, *inputs, rtol=1e-5, atol=1e-5, in_torch=()):
        """The results and the inputs afterwards, and that only the operations `in_torch` were left to torch."""
        program, ours, theirs = compiled(function, *inputs), [x.clone() for x in inputs], [x.clone() for x in inputs]
        got, wanted = [*program(*ours), *ours], [*function(*theirs), *theirs]
        torch.testing.assert_close(got, wanted, rtol=rtol, atol=atol, equal_nan=True)
        steps = program.each_round if program.target.gpu else program.steps
        left = {step.operation.overloadpacket.__name__ for step in steps if isinstance(step, TorchCall)}
        assert in_torch is None or left == set(in_torch)

    return check


def normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def test_functions_are_right_to_the_last_bits_and_at_the_edges(compiled):
    sizes = torch.logspace(-44, 38, 20_001)
    x = torch.cat([torch.linspace(-110, 110, 100_001), torch.linspace(-2, 2, 40_001), sizes, -sizes, EDGES])
    functions = [torch.exp, torch.expm1, torch.log, torch.log1p, torch.tanh, torch.sigmoid, torch.sqrt]
    results = compiled(lambda x: [f(x) for f in functions], x)(x)
    for f, y in zip(functions, results, strict=True):
        torch.testing.assert_close(y, f(x.double()).float(), rtol=6e-7, atol=3e-39, equal_nan=True, msg=f.__name__)
    assert results[4].nan_to_num().abs().max() == 1


@pytest.mark.slow
def test_arithmetic_on_reals_treats_nan_and_infinities_as_torch_does(assert_same):
    def function(a, b):
        results = [a + b, torch.add(a, b, alpha=2), torch.sub(a, 3, alpha=2), 2 - a, a * b, a / b, 1 / a, -a, a.abs()]
        results += [a.sign(), a.relu(), a.maximum(b), a.minimum(b), a.clamp(-1, 2), a.clamp(max=b), a.clamp_min(0.5)]
        results += [a.addcmul(a, b, value=3), a.where(a > b, 2), a.masked_fill(b < 0, -torch.inf), a.rsqrt(), a.floor()]
        results += [functional.silu(a), functional.softplus(a), a.nan_to_num(), a.nan_to_num(1, 2, 3), a**2, a**3]
        results += [0.9**a, a == b, a != 1, a <= b, a >= 0, a.isnan(), a.bool(), a.logical_and(b), a.logical_not()]
        return [*results, a.double() * 0.1, a.clamp(-9, 9).nan_to_num().lerp(b.nan_to_num(0, 0, 0).clamp(-9, 9), 0.7)]

    assert_same(function, *torch.cartesian_prod(EDGES, EDGES).T.contiguous(), atol=1e-37)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.int64, torch.int32, torch.uint8, torch.int8])
def test_integers_wrap_round_down_and_are_promoted_as_in_torch(assert_same, dtype):
    def function(a, b):
        flag = a > b
        results = [a * b * 77, a - b, a // b, a % b, a % 3, a.div(b, rounding_mode="floor"), a / b, a * 0.5, a < 0.5]
        results += [a >> 2, a << 3, a & b, a | 5, a ^ b, ~a, a.abs(), a.sign(), a.clamp(1, 4), a.float(), a == 44]
        results += [~flag, flag + (a > 0), flag * flag, flag & True, flag.sum(), a + flag, a.amax(), a.amin(), a.sum()]
        return [*results, a.cumsum(0), (a * 0.7).to(dtype), torch.full_like(a, 9), a.any(0), a.argmin(0), flag.all(0)]

    pairs = torch.cartesian_prod(torch.tensor([-128, -9, -1, 0, 1, 44, 127, 2**62 + 3]), torch.tensor([-7, 1, 2, 100]))
    assert_same(function, *pairs.to(dtype).T.contiguous())


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(3, 1, 5), (37, 21, 2), (2, 300, 70)])
def test_reductions_along_any_dimensions(assert_same, shape):
    def function(x):
        sets = [dims for n in (1, 2, 3) for dims in itertools.combinations(range(3), n)]
        results = [x.sum(dims) for dims in sets] + [x.permute(2, 0, 1).exp().mean((0, 2), keepdim=True), x.norm(dim=1)]
        tied = (2 * x).floor().masked_fill(x > 2, torch.nan)
        for dim in range(3):
            results += [tied.amax(dim), tied.argmax(dim), tied.argmin(dim), x.cumsum(dim), (x > 1).any(dim)]
        return [*results, x.softmax(0), x.log_softmax(-1)]

    assert_same(function, normal(*shape), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("rows", [4096, 2**21])
def test_a_long_sum_loses_no_more_than_torchs(assert_same, rows):
    x = torch.full((rows, 2), 0.1)
    assert_same(lambda x: [x.sum(), x.sum(0)], x, rtol=1e-6)


def test_ties_of_a_sort_that_need_not_be_stable_fall_as_in_torch(assert_same):
    assert_same(lambda x: [x.argsort(), x[:, :16].argsort()], torch.zeros(2, 20), in_torch=["sort"])


@pytest.mark.slow
def test_indexing_reads_and_writes_what_torchs_does(assert_same):
    def function(x, i, j):
        each = j[:, None, :].expand(2, 5, 3)
        reads = [x[i], x[:, j], x[i, :, i], x[:, i[:, None], i], x[-1 - i], x.index_select(2, i), x.gather(1, each)]
        reads += [functional.embedding(j, x[0]), (x * 2).mT[:, j].sum(1), functional.one_hot(j, 5)]
        writes = [
            x.scatter_add(1, each, x),
            x.index_add(2, i, x[..., :3]),
            x.index_put((i, i), x[0, 0], accumulate=True),
        ]
        writes += [x.scatter(2, j[:1, None, :2], x), x.scatter(2, j[:1, None, :2], 7.0)]
        x[:, j[0, :2]] = x[:, 3:].clone()  # It reads what it writes.
        x.index_copy_(0, i[:1], x[:1] + 1)
        x[x > 2] = 0
        return reads + writes

    assert_same(function, normal(4, 5, 6), torch.tensor([3, 0, 3]), torch.tensor([[4, 3, 1], [0, 0, 2]]), in_torch=None)


@pytest.mark.parametrize("index", [4, -5, 2**40])
def test_an_index_out_of_range_and_a_division_by_zero_are_errors(compiled, index):
    x, fine = normal(4, 3), torch.tensor([1, -4])
    program = compiled(lambda x, i, j, k: [x[i], x.index_put((j,), x[0]), 7 % k], x, fine, fine, fine)
    for place, bad in enumerate([index, index, 0]):
        with pytest.raises(Fault, match="index out of range"):
            program(x, *(torch.tensor([1, bad]) if i == place else fine for i in range(3)))
    assert program(x, fine, fine, fine)[2].tolist() == [0, -1]


@pytest.mark.slow
def test_matrix_products_of_odd_shapes_and_any_strides(assert_same):
    sizes = [
        (1, 1, 9, 17),
        (2, 11, 5, 33),
        (1, 101, 600, 7),
        (3, 97, 19, 64),
        (1, 500, 64, 80),
        (50, 3, 4, 5),
        (2, 9, 70, 1),
    ]
    inputs = [x for m, r, k, n in sizes for x in (normal(m, r, k), normal(m, k, n))]

    def function(*xs):
        pairs = list(zip(xs[::2], xs[1::2], strict=True))
        return [y for a, b in pairs for y in (a @ b, b.mT @ a.mT, a[:, ::2] @ b[:1].expand_as(b))]

    assert_same(function, *inputs, atol=1e-4)


@pytest.mark.slow
def test_torchs_layers_and_their_gradients(assert_same):
    torch.manual_seed(0)
    attention = torch.nn.TransformerEncoderLayer(8, 2, 16, dropout=0, activation="gelu", batch_first=True)
    layers = torch.nn.Sequential(
        torch.nn.Embedding(9, 8), attention, torch.nn.Conv1d(5, 4, 3), torch.nn.GroupNorm(2, 4)
    )

    def function(symbols):
        y = functional.pad(layers(symbols), (1, 2, 0, 1), value=3).repeat(2, 1, 1)
        loss = y[:, 1, ::2].log_softmax(-1).square().mean() + y.softmax(1).max(1).values.sum()
        return [loss.detach(), *torch.autograd.grad(loss, list(layers.parameters()))]

    assert_same(function, torch.arange(30).view(6, 5) % 9, atol=1e-4, in_torch=None)


def test_other_operations_and_dtypes_are_left_to_torch(assert_same):
    def function(x):
        low, order = (x * 2).half(), x.mT.topk(2).indices
        return [
            torch.cat([low, low]).mT.reshape(-1).float() + 1,
            order + 1,
            x.clone().tan_().sum(0),
            x.view(torch.int32),
        ]

    assert_same(function, normal(3, 4), in_torch=["_to_copy", "cat", "clone", "topk", "tan_"])


@pytest.mark.slow
def test_rearrangements_and_searches_are_loops(assert_same):
    def function(x, i):
        tied = (2 * x).round().masked_fill(x > 1.5, torch.nan)
        results = [
            x.flip(0, 2),
            x.roll((1, -7), (1, 2)),
            *tied.sort(dim=1, stable=True),
            *i.sort(descending=True, stable=True),
            *x.max(1),
        ]
        results += [
            *tied.sort(dim=2, descending=True, stable=True),
            torch.searchsorted(i.sort(stable=True).values, i - 1),
            x.tril(1),
        ]
        results += [functional.pad(x, (2, -1, -1, 0)), x.var(1), x.std(), (x > 0).any(), (x[:0] > 0).all(), x.sin()]
        return [*results, x.atan2(x.cos()), x.erf(), (x / 9).erfinv(), x % 0.3, x.bfloat16(), i.float().cumsum(1)]

    assert_same(function, normal(4, 5, 6), torch.tensor([[4, 3, 1, 9], [0, 7, 2, 5]]))


def test_a_view_that_is_updated_in_place_is_differentiated(assert_same):
    def function(x):
        y = x.requires_grad_() * 2
        y[:, 1].tanh_()
        return torch.autograd.grad(y.square().sum(), x)

    assert_same(lambda x: function(x.clone()), normal(4, 3))


def test_a_view_by_raw_strides_is_refused(compiled):
    with pytest.raises(NotCompiled, match="as_strided"):
        compiled(lambda x: [(x.mT + 1).as_strided((2, 2), (1, 1))], normal(3, 3))


def test_a_captured_tensor_is_followed_through_its_other_views_and_after_its_memory_has_moved(compiled):
    whole = torch.zeros(4)
    half = whole[2:]

    def function():
        before = half * 2
        whole.add_(1)
        return [before, half * 2]

    program = compiled(function)
    assert [x.tolist() for x in program()] == [[0, 0], [2, 2]]
    whole.share_memory_()
    assert [x.tolist() for x in program()] == [[2, 2], [4, 4]]
    assert whole.tolist() == [2] * 4


def test_other_real_numbers_give_the_same_source_and_their_own_results():
    def function(rate, x):
        return [(x * rate).clamp(max=1 + rate)]

    x = torch.tensor([1.0, 100.0])
    first, second = (programs.compiled(functools.partial(function, rate), x) for rate in (0.5, 0.25))
    assert [step.code for step in first.steps] == [step.code for step in second.steps]
    assert [first(x)[0].tolist(), second(x)[0].tolist()] == [[0.5, 1.5], [0.25, 1.25]]


def test_no_result_depends_on_the_number_of_threads():
    x, results = normal(1001, 333), []
    program = programs.compiled(lambda x: [x.tanh(), x.sum(1), x.sum(0), x.sum(), x[:, :90] @ x[:90, :50]], x)
    assert any(isinstance(step, Native) and step.length for step in program.steps)
    for threads in (3, 1):
        torch.set_num_threads(threads)
        results.append(program(x))
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_writes_through_out_and_through_undeclared_views_are_kept(assert_same):
    def function(x, y):
        torch.mul(x * 2, 3, out=y)
        y.add_(1)
        whole = x + 1
        whole.unsafe_chunk(2)[1].mul_(5)
        return [whole, functional.embedding(torch.zeros(0, dtype=torch.int64), x)]

    assert_same(function, normal(4, 3), torch.zeros(4, 3), in_torch=None)


def test_what_a_copy_would_get_wrong_is_refused(compiled):
    kept = torch.ones(4)
    with pytest.raises(NotCompiled, match="also its input"):
        compiled(lambda x: [kept.add_(1) * x], kept[:])
    with pytest.raises(NotCompiled, match="as another dtype"):
        compiled(lambda x: [x[::2].view(torch.int32).add_(1)], kept)
    with pytest.raises(NotCompiled, match="conjugate"):
        compiled(lambda x: [torch.complex(x, x).conj().imag * 1], kept)


FAULTY = {
    "one_hot": lambda x, i: functional.one_hot(i, 4),
    "scatter of a number": lambda x, i: x.scatter(0, i[:, None].expand(-1, 3)[-1:], 1.0),
    "scatter in place": lambda x, i: x.clone().scatter_(0, i[-1:, None].expand(-1, 3), 1.0),
    "assertion": lambda x, i: torch._assert_async((i < 4).all()) or x,
    "a row that is sliced off": lambda x, i: x[i][:1] + 1,
    "a piece that is dropped": lambda x, i: (x[i] * 2).unbind()[0],
    "a result that is not used": lambda x, i: [x.gather(0, i[:, None]), x][1],
    "only its shape is used": lambda x, i: torch.zeros_like(x[i]),
    "a write that is not used": lambda x, i: [x.index_add(0, i, x[:2]), x][1],
    "a division that is not used": lambda x, i: [7 // (i - 4), x][1],
}


@pytest.mark.parametrize("name", FAULTY)
def test_what_raises_an_error_in_torch_is_a_fault_even_if_no_result_shows_it(compiled, name):
    x, fine, bad = normal(4, 3), torch.tensor([1, 3]), torch.tensor([1, 4])
    with pytest.raises((IndexError, RuntimeError)):
        FAULTY[name](x, bad)
    program = compiled(lambda x, i: [FAULTY[name](x, i)], x, fine)
    assert program(x, fine)[0].equal(FAULTY[name](x, fine))
    with pytest.raises(Fault):
        program(x, bad)


def test_a_lookup_by_a_condition_reads_the_table(assert_same):
    table = torch.tensor([-9.0, 1.0, 5.0])[1:]
    assert_same(lambda x: [table[(x < 0.5).long()], table[(x > 0).int()] * 2], normal(1000))


def test_reals_become_small_integers_as_in_torch(assert_same):
    x = torch.tensor([-1.0, 300.0, -129.5, 70_000.0, 255.9]).repeat(20)
    assert_same(lambda x: [x.to(dtype) for dtype in (torch.uint8, torch.int8, torch.int16, torch.int32)], x)


def test_a_recurrent_layer_of_torchs_own_is_differentiated(assert_same):
    layer = torch.nn.LSTM(3, 16)
    assert_same(
        lambda x: torch.autograd.grad(layer(x)[0].sum(), list(layer.parameters())), normal(2, 5, 3), in_torch=None
    )
