"""All that can be known of the CUDA target without a GPU. The tests marked `cuda` run the same on one."""

import functools
import json
import os
import sys
from pathlib import Path

import pytest
import torch

import marl
from experiments.gpu import simulation
from experiments.gpu.__main__ import main
from marl.compile.cuda import driver
from marl.compile.target import Target
from marl.launch import execution
from marl.training.execution import Execution
from tests.compile.cases import CASES, Own, Scheduled
from tests.compile.test_checks import OutOfRange
from tests.support import probes
from tests.support.devices import GAMES, first, job
from tests.support.programs import SIMULATED, compiled
from tests.support.shortcuts import assert_identical_runs, trainer

pytestmark = pytest.mark.slow


@pytest.fixture
def simulated(monkeypatch):
    """Runs on the CPU take the path of a GPU's."""
    monkeypatch.setattr(execution, "_cuda_graphs", lambda config, device: config.compile is not False)
    monkeypatch.setattr(execution, "has_tensor_cores", lambda device: True)
    with simulation.simulated():
        yield "cpu"


@pytest.fixture(params=["simulated", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request, monkeypatch):
    monkeypatch.setattr(execution, "STEPS_THAT_PAY", 0)
    return "cuda:0" if request.param == "cuda" else request.getfixturevalue("simulated")


@pytest.mark.parametrize("name", GAMES)
def test_every_job_gives_the_eager_result(brief, name, device, monkeypatch):
    monkeypatch.setattr("marl.compile.layers.FEW_ROWS", 8)
    config, frames = job(name)
    config |= {"frames": 4 * frames, "device": device, "precision": "fp32"}
    fused, eager = (first(brief(**config, compile=x)) for x in ("auto", False))
    assert fused.summary["compile"] and "plain_parts" not in fused.summary
    assert list(fused.summary["eager_parts"]) == ["rollout"] * (name == "pointing" and device == "cpu")
    assert fused.metrics[-2] == pytest.approx(eager.metrics[-2], rel=1e-2, abs=1e-4)


@pytest.mark.parametrize("name", ["mappo", "ippo", "gumbel", "reinforce", "dial"])
def test_an_iteration_is_one_graph_which_follows_schedules_and_passes_its_checks_in_tf32(name, device, monkeypatch):
    monkeypatch.setattr("marl.compile.layers.FEW_ROWS", 0)
    task, algo, model, config = CASES[name]
    make = functools.partial(trainer, task, algo, model, (0, 1), device=device, compile=True, **config)
    whole, apart = (make(execution=Execution(True, precision="tf32", cuda_graphs=True)) for _ in range(2))
    apart.iteration._has_graph = lambda acting: False
    for _ in range(6):
        assert whole.iterate() == apart.iterate()
    assert whole.iteration.graphs and not apart.iteration.graphs
    whole.check()
    torch.testing.assert_close(whole.state_dict(), apart.state_dict(), rtol=0, atol=0)


def test_a_run_repeats_bit_for_bit_resumes_exactly_and_a_sweep_builds_once(brief, device, monkeypatch):
    whole = brief(device=device, frames=256)
    assert [whole.summary[key] for key in ("compile", "cuda_graphs", "precision")] == [True, True, "tf32"]
    monkeypatch.setattr("marl.kernels.toolchain.subprocess", None)
    monkeypatch.setattr("marl.compile.cuda.driver.subprocess", None)
    assert_identical_runs(whole, marl.resume(brief(device=device, frames=128), frames=256))
    swept = {"algo.entropy": 0.2, "algo.gamma": 0.5, "algo.clip": 0.01, "algo.lr": 0.02, "seed": 3}
    assert brief(device=device, compile=True, **swept).summary["eager_parts"] == {}


class SpoiltLater(probes.Constant):
    def prepare(self, device, split):
        self.steps = torch.zeros((), device=device)

    def step(self, state, actions, rng):
        step = super().step(state, actions, rng)
        return marl.Step(step.state, step.reward / (self.steps.add_(1) < 45), step.terminated)


def test_the_checks_of_a_batch_are_acted_on_within_one_graph(brief, device):
    with pytest.raises(marl.UserError, match=r"next\..*reward is NaN or infinite after 160 frames"):
        brief(SpoiltLater(max_steps=2), device=device, frames=640)


def test_an_index_out_of_range_is_an_error(brief, device):
    with pytest.raises(marl.UserError, match="index out of range"):
        brief(OutOfRange(), "reinforce", compile=True, frames=640, device=device, **{"algo.steps": 40})


class ScheduledLater(Scheduled):
    change = 0

    def before_collecting(self, frames):
        self.decay = 1.0 if frames < self.change else 0.9


@pytest.mark.parametrize("frames", [64, 128], ids=["as it is recorded", "later"])
def test_a_python_value_that_changes_ends_the_whole_graph(brief, device, monkeypatch, frames):
    monkeypatch.setattr(ScheduledLater, "change", frames)
    fused, eager = (
        brief(probes.Constant(max_steps=2), Own(learner=ScheduledLater), device=device, frames=224, compile=x)
        for x in ("auto", False)
    )
    assert list(fused.summary["eager_parts"]) == ["gradient step"]
    assert fused.metrics[-2] == pytest.approx(eager.metrics[-2], rel=1e-2, abs=1e-4)


def failing(*_):
    raise RuntimeError("no kernel image")


@pytest.mark.parametrize(
    ("method", "replacement", "cause"),
    [
        ("build", failing, "the compiler failed (no kernel image)"),
        ("load", lambda *_: failing, "the compiler failed (no kernel image)"),
        ("load", lambda *_: lambda arguments: None, "the compiled code differs from eager code"),
    ],
    ids=["build", "launch", "check"],
)
def test_a_part_that_fails_falls_back_to_plain_graphs(
    brief, simulated, monkeypatch, capsys, method, replacement, cause
):
    monkeypatch.setattr(execution, "STEPS_THAT_PAY", 0)
    monkeypatch.setattr(simulation.SimulatedGpu, method, replacement)
    run = brief(precision="fp32", frames=128)
    assert (
        f"The rollout runs as a CUDA graph of torch's operations, which is slower: {cause}" in capsys.readouterr().err
    )
    assert run.summary["eager_parts"] == {} and "gradient step" in run.summary["plain_parts"]
    assert_identical_runs(run, brief(precision="fp32", frames=128, compile=False))
    with pytest.raises(marl.UserError, match="rollout cannot be compiled"):
        brief(compile=True)


def test_after_a_fault_on_the_device_the_same_command_and_a_resume_take_plain_graphs(brief, simulated, monkeypatch):
    def crashing(arguments):
        raise RuntimeError("The CUDA driver returned CUDA_ERROR_ILLEGAL_ADDRESS")

    monkeypatch.setattr(execution, "STEPS_THAT_PAY", 0)
    monkeypatch.setattr(simulation.SimulatedGpu, "load", lambda *_: crashing)
    with pytest.raises(RuntimeError, match="ILLEGAL_ADDRESS"):
        brief(run_dir="crashed")
    for summary in (marl.resume("crashed").summary, brief().summary):
        assert [summary[key] for key in ("status", "compile", "cuda_graphs")] == ["finished", False, True]
        assert "GPU" in summary["compile_reason"]


def test_a_crash_of_nvrtc_is_survived_with_smaller_kernels(monkeypatch):
    def build(self, sources, real=simulation.SimulatedGpu.build):
        if any(len(source.kernel.cuts) > 3 for source in sources):
            raise driver.CompilerCrashed
        return real(self, sources)

    def function(x):
        return [functools.reduce(lambda y, _: y.softmax(1), range(4), x)]

    monkeypatch.setattr(simulation.SimulatedGpu, "build", build)
    program = compiled(function, x := torch.rand(8, 5), target=SIMULATED)
    assert len(program.each_round) > 2
    torch.testing.assert_close(program(x), function(x))


def test_a_child_process_that_is_killed_counts_as_a_crash(monkeypatch):
    pytest.importorskip("cuda.bindings")
    Path("killed").write_text("#!/bin/sh\nkill -SEGV $$\n")
    Path("killed").chmod(0o755)
    monkeypatch.setattr(sys, "executable", os.path.abspath("killed"))
    with pytest.raises(driver.CompilerCrashed, match="signal 11"):
        driver.cubins(["// crashes"], "sm_90")


@pytest.mark.parametrize(
    ("function", "independent"),
    [
        (lambda y: y.softmax(1).cumsum(1) + y.flip(1), True),
        (lambda y: y.gather(1, y.argsort(dim=1, stable=True)).sum(1), True),
        (lambda y: y - y.mean(0), False),
        (lambda y: y.sum(1).flip(0), False),
        (lambda y: y.sum(1)[y.argmax(1)], False),
        (lambda y: y.cumsum(1).T.reshape(y.shape) + y, False),
    ],
)
def test_only_rows_that_keep_to_themselves_share_a_kernel(function, independent):
    x = torch.rand(2**17, 6, generator=torch.Generator().manual_seed(0))
    program = compiled(lambda x: [function(x.exp())], x, target=Target(True, rows=len(x), acting=True))
    launches = len(program.each_round)
    assert (launches == 1) == independent
    torch.testing.assert_close(program(x)[0], function(x.exp()))


def test_the_command_counts_the_launches_of_the_wide_workload(capsys):
    assert main(["--launches", "experiment=bench_wide"]) == 0
    counts = json.loads(capsys.readouterr().out)
    assert counts["rollout"] <= 2 and counts["gradient_step"] <= 13
    assert 16 * counts["gradient_step"] < counts["iteration"] <= 400
