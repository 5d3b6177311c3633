"""Every rollout and gradient step is one graph: static shapes, no read on the host, and the eager result."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import marl
from marl.algorithms.ppo import PPOLearner
from marl.compile import decompositions
from marl.training.execution import Execution
from tests.compile.cases import CASES, Branching, Counting, Curriculum, Own, Scheduled
from tests.support import probes
from tests.support.shortcuts import trainer


class HostReads(TorchDispatchMode):
    """The operations for which a GPU would have to wait."""

    def __init__(self):
        super().__init__()
        self.found = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        masked = operation is torch.ops.aten.index.Tensor and any(
            i is not None and i.dtype == torch.bool for i in args[1]
        )
        if masked or operation.__name__.split(".")[0] in ("_local_scalar_dense", "nonzero", "equal", "masked_select"):
            self.found.append(operation)
        return operation(*args, **kwargs or {})


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_a_compiled_run_equals_an_eager_one_and_never_waits_for_the_host(name):
    """Schedules move, episodes end and a listener is replaced within these iterations."""
    task, algo, model, config = CASES[name]
    eager = trainer(task, algo, model, (0, 1), **config)
    traced = trainer(task, algo, model, (0, 1), execution=Execution(compile=True), compile=True, **config)
    for _ in range(4):
        for ours, theirs in zip(traced.iterate(), eager.iterate(), strict=True):
            assert ours == pytest.approx(theirs, rel=2e-3, abs=1e-5)
    # Adam's steps are 1e-3 each.
    torch.testing.assert_close(traced.state_dict(), eager.state_dict(), rtol=1e-3, atol=2e-4)
    # With `meta` as torch's default, a tensor made without naming the device cannot be used.
    with HostReads() as reads, torch.device("meta"):
        traced.update(traced.rollout.collect(traced.rng, traced.learner.needs_actions), traced.rng)
    assert not reads.found


def test_host_reads_are_noticed():
    with HostReads() as reads:
        assert torch.ones(2).any()
    assert reads.found


class ThroughNumPy(probes.Constant):
    def step(self, state, actions, rng):
        return super().step({name: torch.from_numpy(x.numpy()) for name, x in state.items()}, actions, rng)


@pytest.mark.parametrize("game", [Branching(), ThroughNumPy()], ids=str)
def test_a_game_that_needs_the_host_is_an_error_if_compiling_was_asked_for(game, brief, interpreted):
    with pytest.raises(marl.UserError, match=r"rollout cannot be compiled.*(cases|test_tracing).py, line \d+"):
        brief(game, "reinforce", compile=True)


def test_under_auto_such_a_game_runs_eagerly_and_the_run_says_so(brief, interpreted, monkeypatch, capsys):
    monkeypatch.setattr("marl.launch.execution.STEPS_THAT_PAY", 1)
    summary = brief(Branching(max_steps=2), "reinforce").summary
    assert "The rollout runs eagerly" in capsys.readouterr().err
    assert (summary["compile"], list(summary["eager_parts"])) == (True, ["rollout"])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("game", "learner", "message"),
    [
        (Curriculum, PPOLearner, r"rollout cannot be compiled: it changes Curriculum.calls"),
        (probes.Constant, Counting, r"gradient step cannot be compiled: it changes Counting.steps"),
        (probes.Constant, Scheduled, r"gradient step cannot be compiled: it depends on Scheduled.decay"),
    ],
)
def test_a_python_value_that_compiled_code_would_freeze_is_an_error(brief, interpreted, game, learner, message):
    with pytest.raises(marl.UserError, match=message):
        brief(game(max_steps=2), Own(learner=learner, epochs=1), compile=True)


@pytest.mark.slow
def test_own_code_without_such_values_is_compiled(brief, interpreted):
    assert brief(probes.Constant(max_steps=2), "mappo", compile=True).summary["eager_parts"] == {}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bool, torch.int64])
@pytest.mark.parametrize("dim", [0, -1])
def test_a_one_hot_by_comparison_is_the_scatter_that_it_replaces(dim, dtype):
    x, index = torch.zeros(4, 4, dtype=dtype), torch.tensor([3, 0, 0, 2]).unsqueeze(dim)
    torch.testing.assert_close(decompositions.scatter(x, dim, index, 1), x.scatter(dim, index, 1))
    wide = index.expand(4, 4)
    torch.testing.assert_close(decompositions.scatter(x, dim, wide, 1), x.scatter(dim, wide, 1))


@pytest.mark.slow
def test_marl_check_compiles_if_that_is_asked_for(interpreted):
    assert "the rollout and the update compile" in marl.check(probes.Constant(max_steps=2), compile=True)
    with pytest.raises(marl.UserError, match=r"rollout cannot be compiled.*cases.py, line"):
        marl.check(Branching(max_steps=2), compile=True)
