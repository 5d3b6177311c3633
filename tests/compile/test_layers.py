"""The fused MLP, GRU and LSTM of both targets, against the torch operations that define them."""

import copy
import functools
import platform
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import marl
from experiments.gpu.simulation import SimulatedGpu
from marl.compile.cpu.loops import Native
from marl.compile.lowering.steps import KernelCall
from marl.compile.target import Target
from marl.kernels import toolchain
from marl.kernels.recurrence import recur
from marl.layers import MLP, RNNCell
from marl.nets.plain_rnns import use_plain_rnns
from marl.randomness import Random
from tests.support.programs import CPU, SIMULATED, compiled
from tests.support.shortcuts import assert_identical_runs

needs_compiler = pytest.mark.skipif(bool(toolchain.missing_compiler()), reason="needs a C++ compiler")
MLPS = [(1, 1, (1, 1, 1)), (3, 7, (5, 17, 3)), (2, 203, (18, 64, 64, 5)), (1, 311, (70, 33, 16, 100, 32))]
MLPS += [(1, 300, (12, 64, 32)), (2, 300, (51, 64, 2))]
RECURRENCES = [(1, 1, 1, 1, 1), (3, 7, 3, 2, 9), (2, 53, 4, 1, 64), (1, 10, 2, 3, 23)]


def normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def layer(kind, members, *arguments):
    built = kind(Random.from_seeds(range(members)), *arguments)
    for weight in built.parameters():
        weight.detach().add_(normal(*weight.shape[1:]), alpha=0.1)
    return built


def with_gradients(function, module):
    """The output, and the gradients of the inputs and the parameters."""

    def both(*inputs):
        inputs = [x.clone().requires_grad_() for x in inputs]
        y = function(module, *inputs)
        weights = torch.arange(y[0].numel(), device=y.device).sin().view(y.shape[1:]).expand_as(y).to(y.dtype)
        return [y.detach(), *torch.autograd.grad(y, [*inputs, *module.parameters()], weights, materialize_grads=True)]

    return both


def calls(program):
    if program.target.gpu:
        return [step.name for step in program.each_round if isinstance(step, KernelCall)]
    return [step.code for step in program.steps if isinstance(step, Native) and step.code.isidentifier()]


def assert_right(function, module, *inputs, target=CPU, device="cpu", expected=None):
    exact = with_gradients(function, copy.deepcopy(module).double())(*(x.double() for x in inputs))
    inputs = [x.contiguous().to(device) for x in inputs]
    program, error = compiled(with_gradients(function, module.to(device)), *inputs, target=target), 2e-5
    assert expected is None or calls(program) == expected
    for ours, theirs in zip(program(*inputs), exact, strict=True):
        if target.tf32:
            assert (ours.cpu() - theirs).norm() <= 3e-2 * theirs.norm()
        else:
            torch.testing.assert_close(ours.cpu(), theirs.float(), rtol=1e-4, atol=error * max(1, theirs.abs().max()))


def assert_all_right(target=CPU, device="cpu"):
    check = functools.partial(assert_right, target=target, device=device)
    for members, rows, sizes in MLPS:
        # TF32 flips a few ReLUs, which changes their gradients whole. Their code is the same in fp32.
        for activation in ("tanh",) if target.tf32 else ("relu", "tanh"):
            network, x = layer(MLP, members, sizes, activation), normal(members, rows, sizes[0])
            fits = not target.gpu or len(sizes) < 5
            check(MLP.forward, network, x, expected=["mlp", "mlp_backward"] if fits else None)
    if not target.gpu:  # Mostly zeros, but for one row, whose block takes the dense product.
        x = normal(2, 403, 141)
        x[:, 1:] *= x[:, 1:].abs() > 2
        check(MLP.forward, layer(MLP, 2, (141, 83, 3), "tanh"), x)
    for members, outer, steps, inner, size in RECURRENCES:
        for gates in (3, 4):
            lead, width = (members, outer, steps, inner), size * (gates - 2)
            weights = nn.ParameterList(
                [normal(members, size, gates * size) / size**0.5, normal(members, 1, gates * size)]
            )
            given, keep = normal(*lead, gates * size), (normal(*lead) > -1).float().to(device)

            def masked(weights, given, state, present, keep=keep):
                return recur(given, state, *weights, keep.to(given), present.sigmoid())

            expected = ["recur", "recur_backward"]
            check(lambda weights, given: recur(given, None, *weights), weights, given)
            inputs = given, normal(members, outer, inner, width), normal(*lead)
            check(masked, weights.cpu(), *inputs, expected=[*expected, "mlp_backward"] if size < 64 else None)


@pytest.fixture
def at_any_size(monkeypatch):
    monkeypatch.setattr("marl.compile.layers.FEW_ROWS", 0)


@needs_compiler
@pytest.mark.slow
def test_values_and_gradients_are_torchs_on_odd_shapes():
    assert_all_right()


@needs_compiler
@pytest.mark.slow
@pytest.mark.skipif(not torch.cpu.get_capabilities().get("avx2") or platform.system() != "Linux", reason="needs AVX2")
@pytest.mark.parametrize("processor", ["x86-64", "haswell"])
def test_so_they_are_with_narrower_vectors(processor, monkeypatch):
    monkeypatch.setattr(toolchain, "PROCESSOR", [f"-march={processor}"])
    monkeypatch.setattr(toolchain, "kernels", functools.cache(toolchain.kernels.__wrapped__))
    assert_all_right()


@needs_compiler
@pytest.mark.slow
def test_so_they_are_in_tritons_interpreter(monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setenv("TRITON_INTERPRET", "1")  # Triton reads it when it is imported.
    code = "from tests.compile.test_layers import interpret; interpret()"
    done = subprocess.run([sys.executable, "-c", code], cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]


def interpret():
    marl.compile.layers.FEW_ROWS, SimulatedGpu.interpreted = 0, True
    assert_all_right(SIMULATED)


@needs_compiler
@pytest.mark.slow
def test_so_they_are_in_simulated_tf32(at_any_size):
    assert_all_right(Target(gpu=True, rows=8, tf32=True))


@pytest.mark.cuda
@pytest.mark.parametrize("tf32", [False, True])
def test_so_they_are_on_a_gpu(at_any_size, tf32):
    assert_all_right(Target(gpu=True, rows=8, tf32=tf32), "cuda")


class Plain(nn.Module):
    def __init__(self, cell):
        super().__init__()
        self.first = nn.Sequential(nn.Linear(5, 24), nn.Tanh(), nn.Linear(24, 24), nn.Tanh(), nn.Linear(24, 8))
        self.cell = cell(8, 12, batch_first=True)

    def forward(self, x):
        return self.cell(self.first(x).sin())[0]


@needs_compiler
@pytest.mark.parametrize("target", [CPU, SIMULATED], ids=["cpu", "gpu"])
@pytest.mark.parametrize("cell", [nn.GRU, nn.LSTM])
def test_torchs_own_layers_get_the_kernels(cell, target, at_any_size):
    torch.manual_seed(0)
    expected = ["mlp", "mlp", "recur", "recur_backward", "mlp_backward", "mlp_backward", "mlp_backward"]
    assert_right(Plain.forward, use_plain_rnns(Plain(cell)), normal(7, 4, 5), target=target, expected=expected)


@needs_compiler
@pytest.mark.slow
@pytest.mark.parametrize("target", [CPU, SIMULATED], ids=["cpu", "gpu"])
def test_a_hidden_layer_that_is_read_or_weights_that_change_keep_layers_apart(target, at_any_size):
    def peeking(network, x):
        hidden = network[0](x).tanh()
        return network[1](hidden) + hidden

    network = nn.ModuleList([nn.Linear(4, 6), nn.Linear(6, 6)])
    assert_right(peeking, network, normal(9, 4), target=target, expected=["mlp"] * 2 + ["mlp_backward"] * 2)

    @torch.no_grad()
    def changing(x):
        hidden = network[0](x).relu()
        network[0].weight.neg_()
        return [network[1](hidden)]

    (got,) = compiled(changing, x := normal(9, 4), target=target)(x)
    network[0].weight.detach().neg_()
    torch.testing.assert_close(got, *changing(x))


@needs_compiler
@pytest.mark.slow
def test_wide_layers_reach_cublas_in_multiples_of_eight(at_any_size):
    network, x = layer(MLP, 1, (658, 510, 21), "relu"), normal(1, 2000, 658)
    assert_right(MLP.forward, network, x, target=SIMULATED)
    launches = compiled(with_gradients(MLP.forward, network), x, target=SIMULATED).each_round
    products = [step.arguments for step in launches if getattr(step, "operation", None) is torch.ops.aten.bmm.default]
    assert products and all(size % 8 == 0 for factors in products for x in factors for size in x.shape[1:])


@needs_compiler
@pytest.mark.slow
@pytest.mark.parametrize(("kind", "arguments"), [(MLP, ((9, 40, 3), "tanh")), (RNNCell, (9, 24, "gru"))])
def test_a_members_bits_depend_neither_on_its_stack_nor_on_the_threads(kind, arguments):
    def results(members, *inputs):
        return compiled(with_gradients(kind.forward, layer(kind, members, *arguments)), *inputs)(*inputs)

    inputs = [normal(3, 2000, 9), normal(3, 2000, 24)][: 1 + (kind is RNNCell)]
    torch.set_num_threads(3)
    try:
        together = results(3, *inputs)
    finally:
        torch.set_num_threads(1)
    torch.testing.assert_close([x[:1] for x in together], results(1, *(x[:1] for x in inputs)), rtol=0, atol=0)


@needs_compiler
@pytest.mark.slow
def test_the_kernels_run_under_vmap_and_give_second_derivatives():
    network, cell = layer(MLP, 1, (4, 8, 4), "tanh"), layer(RNNCell, 1, 4, 4, "gru")
    both = torch.nn.ModuleList([network, cell])

    def function(x):
        hidden = network(x)
        return cell(hidden, hidden.sin())

    def derivatives(x):
        x = x.clone().requires_grad_()
        (slope,) = torch.autograd.grad(torch.vmap(function)(x).sum(), x, create_graph=True)
        found = torch.autograd.grad(slope.square().sum(), [x, *both.parameters()])
        return [*found, torch.func.jacrev(function)(x[0]).detach()]

    program = compiled(derivatives, x := normal(3, 5, 4))
    assert "recur" in calls(program)
    torch.testing.assert_close(program(x), derivatives(x))


@needs_compiler
def test_an_lstms_states_can_be_viewed_and_updated_in_place_as_torchs_can():
    plain, x = use_plain_rnns(copy.deepcopy(theirs := nn.LSTM(3, 4))), normal(2, 5, 3)
    results = [[state.relu_().view(-1) for state in lstm(x)[1]] for lstm in (plain, theirs)]
    torch.testing.assert_close(*results)


@needs_compiler
def test_skipping_the_zeros_of_an_input_changes_no_bit():
    network, x = layer(MLP, 1, (141, 83, 3), "tanh"), normal(1, 50, 141)
    sparse = x * (x.abs() > 2)
    program = compiled(lambda x: [network(x)], x)
    skipped = program(sparse)[0].clone()
    # A full first row makes the whole block take the dense product.
    assert torch.equal(program(torch.cat([x[:, :1], sparse[:, 1:]], 1))[0][:, 1:], skipped[:, 1:])


def test_nan_passes_through():
    network, x = layer(MLP, 1, (4, 8, 2), "relu"), torch.tensor([[0, 1, 2, torch.nan], [0, 1, 2, 3]])
    assert compiled(lambda x: [network(x)], x)(x)[0].isnan().any(1).tolist() == [True, False]


@pytest.mark.parametrize(("compiler", "cause"), [("absent++", "no C++ compiler (absent++)"), ("false", "status 1")])
def test_without_a_working_compiler_a_run_says_so_and_stays_eager(brief, monkeypatch, capsys, compiler, cause):
    monkeypatch.setenv("CXX", compiler)
    monkeypatch.setattr("marl.launch.execution.STEPS_THAT_PAY", 0)
    for name in ("kernels", "why_no_kernels"):
        monkeypatch.setattr(toolchain, name, getattr(toolchain, name).__wrapped__)
    whole, half = brief(frames=128), brief()
    assert not whole.summary["compile"] and cause in capsys.readouterr().err
    monkeypatch.delenv("CXX")
    assert_identical_runs(whole, marl.resume(half, frames=128))
