"""CUDA graphs give the eager result, or say why there is none. Without a GPU, a replay runs the recorded trace."""

import contextlib
import gc
import itertools
import time
import weakref
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import marl
from experiments.gpu import graphs
from marl.algorithms.ppo import MAPPO, PPOLearner
from marl.compile.capturing import Graph, Recorder
from marl.compile.compiler import Compiler
from marl.compile.errors import NotCompiled
from marl.compile.simplifying import simplified
from marl.compile.tracing import trace
from marl.errors import Miscompiled
from marl.games.spread import Spread
from marl.randomness import Random
from marl.runtime.stopwatch import Stopwatch
from marl.training.execution import Execution
from tests.compile.cases import CASES, Branching, Counting, Curriculum, Own, Scheduled
from tests.support import probes
from tests.support.shortcuts import assert_identical_runs, trainer

GRAPHS = Execution(cuda_graphs=True)
META = torch.device("meta")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request, monkeypatch):
    if request.param == "cuda":
        return "cuda:0"
    monkeypatch.setattr("marl.compile.compiler.Recorder", lambda device: graphs.record)
    monkeypatch.setattr("marl.launch.execution._cuda_graphs", lambda config, device: config.compile is not False)
    return "cpu"


def compiler_on(device):
    device = torch.device(device)
    return Compiler(device, Stopwatch(device), required=False, fused=False, cuda_graphs=True)


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_a_run_of_graphs_equals_an_eager_one(name, device):
    task, algo, model, config = CASES[name]
    eager = trainer(task, algo, model, (0, 1), device=device, **config)
    replayed = trainer(task, algo, model, (0, 1), device=device, execution=GRAPHS, **config)
    for _ in range(5):
        assert replayed.iterate() == eager.iterate()
    assert replayed.compiler.eager == {}
    torch.testing.assert_close(replayed.state_dict(), eager.state_dict(), rtol=0, atol=0)


@pytest.mark.slow
def test_a_short_run_takes_plain_graphs_which_need_no_compiler_and_resume_exactly(brief, device, monkeypatch, capsys):
    monkeypatch.setattr("marl.compile.compiler.Compiler.program", None)
    whole = brief(device=device, frames=128)
    assert "CUDA graphs: true" in capsys.readouterr().err
    assert [whole.summary[key] for key in ("cuda_graphs", "compile", "eager_parts")] == [True, False, {}]
    assert_identical_runs(whole, marl.resume(brief(device=device), frames=128))
    eager = brief(device=device, frames=128, compile=False)
    assert not eager.summary["cuda_graphs"]
    assert_identical_runs(whole, eager)


class Casual(probes.Constant):
    """Written as people write torch, with numbers and lists that start on the host."""

    def step(self, state, actions, rng):
        step = super().step(state, actions, rng)
        table = torch.tensor([1.0, 2.0, 3.0], device=rng.device) * rng.uniform(3)
        table[table > 2] = 0.5
        table[:, [0, 1]] = table[:, [2, 0]]
        table[torch.arange(len(rng), device=rng.device), rng.integers(3)] = 4.0
        table[:, 1] = 2.0
        return marl.Step(step.state, table.sum(1) * torch.tensor(0.5), step.terminated)


@pytest.mark.slow
def test_a_game_with_literals_and_masked_assignments_is_recorded(brief, device):
    replayed, eager = (brief(Casual(max_steps=2), device=device, compile=x) for x in ("auto", False))
    assert replayed.summary["eager_parts"] == {}
    assert replayed.metrics == eager.metrics


@pytest.mark.slow
@pytest.mark.parametrize(
    ("game", "learner", "part", "cause"),
    [
        (Branching, PPOLearner, "rollout", "it needs a tensor's value on the host (cases.py, line"),
        (probes.Constant, Counting, "gradient step", "it changes Counting.steps"),
        (probes.Constant, Scheduled, "gradient step", "it depends on Scheduled.decay"),
        (Curriculum, PPOLearner, "rollout", "it changes Curriculum.calls"),
    ],
)
def test_what_cannot_be_recorded_says_so_once_and_runs_eagerly(brief, device, capsys, game, learner, part, cause):
    replayed, eager = (
        brief(game(max_steps=2), Own(learner=learner, epochs=1), device=device, frames=160, compile=x)
        for x in ("auto", False)
    )
    assert capsys.readouterr().err.count(f"The {part} runs eagerly: {cause}") == 1
    assert list(replayed.summary["eager_parts"]) == [part]
    assert replayed.metrics == eager.metrics


@pytest.mark.slow
def test_an_outside_env_runs_eagerly_beside_recorded_updates(brief, device, capsys):
    options = {"task.scenario": "navigation", "task.max_steps": 4}
    replayed, eager = (brief("vmas", device=device, compile=x, **options) for x in ("auto", False))
    assert capsys.readouterr().err.count("The rollout runs eagerly") == 1
    assert list(replayed.summary["eager_parts"]) == ["rollout"]
    assert replayed.metrics == eager.metrics


class Spoilt(probes.Constant):
    def step(self, state, actions, rng):
        step = super().step(state, actions, rng)
        return marl.Step(step.state, step.reward / 0, step.terminated)


def test_a_fault_in_a_batch_is_named_though_the_host_ran_ahead(brief, device):
    with pytest.raises(marl.UserError, match=r"next\..*reward is NaN or infinite after 0 frames"):
        brief(Spoilt(max_steps=2), device=device)


def test_a_graph_that_differs_from_its_code_is_refused_and_leaves_all_as_it_was(device):
    total, compiler = torch.zeros(3, device=device), compiler_on(device)
    assert not compiler.compile("sum", lambda: [total.add_(time.time_ns() % 10**6).clone()]).is_compiled()
    assert "changes in Python, such as the time" in compiler.eager["sum"]
    assert not total.any()


def test_a_graph_keeps_the_constants_that_it_reads(device):
    def function(x):
        return [x + torch.arange(3, device=device).cos()]

    x = torch.ones(3, device=device)
    replayed = compiler_on(device).compile("sum", function, [x])
    gc.collect()
    spoilt = [torch.full((3,), torch.nan, device=device) for _ in range(100)]
    assert replayed.is_compiled() and replayed(x)[0].equal(function(x)[0]) and spoilt


def test_no_graph_of_a_run_is_destroyed_before_the_others(monkeypatch):
    cuda, graphs = mock.MagicMock(), weakref.WeakSet()
    cuda.CUDAGraph = lambda: graphs.add(graph := type("Graph", (), {"replay": None})()) or graph
    cuda.graph = lambda *_, **__: contextlib.nullcontext()
    monkeypatch.setattr(torch, "cuda", cuda)
    recorder = Recorder(torch.device("cpu"))
    recorder(list), recorder(list)
    assert len(graphs) == 2


def test_a_freed_constant_is_noticed_by_the_stand_in():
    constants, x = [torch.arange(3)], torch.ones(3)
    graph = Graph(graphs.record, lambda x: [x + constants[0]], [x], [0])
    assert graph(2 * x)[0].tolist() == [2, 3, 4]
    constants.clear()
    with pytest.raises(graphs.FreedMemory):
        graph(x)


def test_a_constant_that_was_overwritten_since_the_recording_is_noticed_before_a_checkpoint(device):
    x, compiler = torch.ones(3, device=device), compiler_on(device)
    part = compiler.compile("sum", lambda x: [x + torch.arange(3, device=device).cos()], [x])
    compiler.check()
    part._once.captured[0].fill_(7)
    with pytest.raises(Miscompiled, match="gives 8 for"):
        compiler.check()


def test_a_graph_takes_new_inputs_and_gives_results_that_last(device):
    total, x = torch.zeros(3, device=device), torch.ones(3, device=device)
    add = compiler_on(device).compile("sum", lambda x: [total.add_(x).clone(), x > 1], [x])
    assert not total.any()
    first, second = add(x), add(3 * x)
    assert [own.tolist() for own in (*first, *second)] == [[1] * 3, [False] * 3, [4] * 3, [True] * 3]


def test_a_graph_draws_from_torchs_generator_as_its_code_does(device):
    def noise():
        return [torch.rand(4, device=device)]

    draws = []
    for function in (noise, compiler_on(device).compile("noise", noise)):
        torch.manual_seed(0)
        draws.append([function()[0].tolist() for _ in range(2)])
    assert draws[0] == draws[1]
    assert draws[0][0] != draws[0][1]


def operations(traced):
    return [node.target.__name__.split(".")[0] for node in traced.graph.nodes if node.op == "call_function"]


def test_constants_and_repeats_are_dropped_unless_something_writes_to_them():
    def function(x):
        count, copy = torch.zeros(3), x.clone()
        before = copy[0].exp()
        copy[0].add_(1)
        return [x.sin() + x.sin() * torch.arange(3).cos(), count.add_(x), before, copy[0].exp()]

    x = torch.rand(3)
    traced = simplified(trace(function, [x], x.device))
    assert [operations(traced).count(name) for name in ("sin", "cos", "zeros", "exp")] == [1, 0, 1, 2]
    for _ in range(2):
        torch.testing.assert_close(list(traced(x)), function(x))


def test_literals_move_to_the_device_once_but_a_tensor_kept_on_the_host_is_refused():
    x, kept = torch.ones(2, device=META), torch.tensor(2.0)
    literal = trace(lambda x: [torch.tensor([1.0, 2.0]).to(META).add_(x)], [x], META)
    assert not any(node.meta.get("on_host") and node.users for node in simplified(literal).graph.nodes)
    with pytest.raises(NotCompiled, match="a tensor on the CPU"):
        simplified(trace(lambda x: [x * kept], [x], META))


class Waits(TorchDispatchMode):
    """The operations that CUDA would give a tensor on the host, other than as a number in a kernel's arguments."""

    def __init__(self):
        super().__init__()
        self.found = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        name, tensors = operation.__name__.split(".")[0], [x for x in tree_leaves(args) if torch.is_tensor(x)]
        if any(x.is_cpu and (x.ndim or name not in ("mul", "add", "div")) for x in tensors):
            self.found.append(name)
        return operation(*args, **kwargs or {})


def test_no_literal_is_copied_to_the_device_by_a_graph():
    def function(x, i):
        four, columns = torch.tensor(4.0), torch.tensor([0, 1])  # On the host, as CUDA's indexing makes them.
        x.index_put_((x > 2,), four)
        x.index_put_((i, i), four)
        x[:, columns] = x[:, columns + 1]
        x[0].copy_(four)
        x[1].fill_(four)
        return [x.where(x > 0, four) * four]

    inputs = torch.ones(3, 3, device=META), torch.ones(2, dtype=torch.int64, device=META)
    traced = simplified(trace(function, inputs, META))
    with Waits() as waits:
        traced(*inputs)
    assert waits.found == []
    with Waits() as waits:
        inputs[0].where(inputs[0] > 0, torch.tensor(4.0))
    assert "where" in waits.found


class Spoiling(TorchDispatchMode):
    """As after a device-side assert, every operation fails once one has."""

    spoilt = False

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if self.spoilt:
            raise RuntimeError("CUDA error: a later call failed")
        return operation(*args, **kwargs or {})


@pytest.mark.parametrize("replays", [0, 12], ids=["while it is checked", "in training"])
def test_the_first_error_of_a_device_is_the_one_that_is_raised_and_recorded(brief, monkeypatch, replays):
    def record(call):
        replay, results = graphs.record(call)

        def failing():
            device.spoilt = next(count) >= replays
            if device.spoilt:
                raise RuntimeError("CUDA error: device-side assert triggered")
            replay()

        return failing, results

    count, device = itertools.count(), Spoiling()
    monkeypatch.setattr("marl.compile.compiler.Recorder", lambda device: record)
    monkeypatch.setattr("marl.launch.execution._cuda_graphs", lambda config, device: True)
    with device, pytest.raises(RuntimeError, match="device-side assert"):
        brief("matrix", "reinforce", frames=640, run_dir="run")
    assert "device-side assert" in marl.Run("run").summary["error"]


@pytest.mark.cuda
def test_a_wait_for_the_host_that_tracing_cannot_see_leaves_the_gpu_usable():
    x, compiler = torch.ones(4, device="cuda"), compiler_on("cuda:0")
    assert compiler.compile("sum", lambda: [x.clone().index_put_((x > 0,), x[:1])]).is_compiled() is False
    assert torch.rand(2, device="cuda").isfinite().all()
    assert compiler.compile("double", lambda: [x * 2])()[0].tolist() == [2] * 4


@pytest.mark.cuda
def test_the_gpu_draws_the_cpus_numbers():
    def draws(device):
        rng = Random.from_seeds([0, 1, 2**31 - 1], device)
        rng = rng.fork("name", 2**40, torch.tensor([-1, 0, 5], device=device), torch.tensor(3)).split(50)
        return [x.cpu() for x in (rng.bits(7), rng.uniform(3, 2, low=-1, high=3), rng.integers(7), rng.distinct(9, 4))]

    torch.testing.assert_close(draws("cuda"), draws("cpu"), rtol=0, atol=0)


@pytest.mark.cuda
def test_an_iteration_waits_for_the_gpu_once():
    run = trainer(Spread(), MAPPO(steps=30), device="cuda:0", execution=GRAPHS)
    run.iterate()
    with pytest.warns(UserWarning, match="synchronizing") as waits:
        torch.cuda.set_sync_debug_mode("warn")
        try:
            run.iterate()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert len([wait for wait in waits if "called a synchronizing" in str(wait.message)]) == 1
