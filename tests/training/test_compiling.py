import json
from pathlib import Path

import pytest
import torch

import marl
from marl.algorithms.ppo import MAPPO
from marl.config.compose import compose
from marl.config.schema import RunConfig
from marl.games.spread import Spread
from marl.launch.execution import Execution, choose_execution
from marl.runs.folder import RunFolder
from tests.support.shortcuts import assert_identical_runs, trainer


@pytest.mark.parametrize(
    ("line", "compiled"),
    [
        ("", True),
        ("frames=100000", False),
        ("frames=100000 seeds=[0,1,2,3,4,5,6,7,8,9]", False),
        ("experiment=bench_wide frames=100000", False),
        ("experiment=bench_wide", True),
        ("experiment=bench_words", True),
        ("task=traffic_junction model=tarmac", True),
    ],
)
def test_auto_compiles_long_runs_and_keeps_fp32_where_there_is_bf16(line, compiled, monkeypatch):
    monkeypatch.setattr("marl.launch.execution.has_bf16", lambda device: True)
    monkeypatch.setattr("marl.launch.execution._obstacle", lambda device: None)
    execution = choose_execution(RunConfig.from_dict(compose(line.split())), torch.device("cpu"))
    assert (execution.compile, execution.precision) == (compiled, "fp32")


def test_without_a_compiler_auto_says_so_and_true_is_an_error(brief, monkeypatch, capsys):
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(marl.UserError, match=r"compile=true was asked for, but there is no C\+\+ compiler"):
        brief(compile=True)
    assert not list(Path().iterdir())
    assert brief().summary["compile_reason"] == "auto: there is no C++ compiler (no-such-compiler)"
    assert "Compile: false (auto: there is no C++ compiler" in capsys.readouterr().err


@pytest.mark.parametrize(("key", "value"), [("compile", "graphs"), ("precision", "tf32")])
def test_what_only_a_gpu_has_is_refused_on_a_cpu(brief, key, value):
    with pytest.raises(marl.UserError, match=f"{key}={value} needs a CUDA GPU"):
        brief(**{key: value})
    assert not list(Path().iterdir())


def test_a_resumed_run_keeps_its_choices(brief, monkeypatch):
    whole, half = brief(frames=128), brief()
    monkeypatch.setattr("marl.launch.execution.STEPS_THAT_PAY", 1)
    assert_identical_runs(whole, marl.resume(half, frames=128))
    assert (half.summary["compile"], half.summary["precision"]) == (False, "fp32")


def test_bf16_rounds_the_hidden_layers_but_not_the_game_or_the_evaluation():
    rough, exact = (trainer(Spread(), MAPPO(steps=2), execution=Execution(precision=p)) for p in ("bf16", "fp32"))
    assert rough.validate(rough.policy) == exact.validate(exact.policy)
    (ours,), (theirs,) = rough.iterate(), exact.iterate()
    assert ours != theirs
    assert ours["update/loss_critic"] == pytest.approx(theirs["update/loss_critic"], rel=0.02)
    torch.testing.assert_close(rough.rollout.state_dict(), exact.rollout.state_dict(), rtol=0, atol=0)
    assert {x.dtype for x in rough.learner.networks.state_dict().values()} == {torch.float32}


@pytest.mark.parametrize("task", ["referential", "vmas"])
def test_a_run_reports_where_its_time_went(brief, task, capsys):
    options = {"task.scenario": "navigation", "task.max_steps": 4} if task == "vmas" else {}
    seconds = brief(task, progress=True, **options).summary["seconds"]
    assert all(seconds[part] > 0 for part in ("start_up", "env", "policy", "update", "evaluation"))
    assert seconds["compile"] == 0
    assert "Seconds: start-up" in capsys.readouterr().err


def test_devices_times_the_job_at_several_env_counts_and_writes_nothing(cli):
    status, out, _ = cli("devices task=matrix algo.steps=1 num_envs=8 device=cpu compile=false --seconds 0.01 --json")
    result = json.loads(out)
    assert (status, result["device"], [row["num_envs"] for row in result["timings"]]) == (0, "cpu", [2, 8, 32])
    too_small, own, _ = result["timings"]
    assert "algo.minibatches" in too_small["error"]
    assert own["frames_per_second"] > 0
    assert sum(own["shares"].values()) == pytest.approx(1, abs=0.01)
    assert not list(Path().iterdir())
    assert "--envs should" in cli("devices --envs 0")[2]


def test_seeds_that_began_in_other_precisions_keep_them_and_stand_apart(brief):
    _, second = brief("matrix", seeds=[0, 1], run_dir="r")
    RunFolder(second).update_summary(precision="bf16")
    assert [run.summary["precision"] for run in marl.resume("r", frames=96)] == ["fp32", "bf16"]
    assert marl.load_results("r")["configuration"].nunique() == 2


def test_the_time_of_a_resumed_run_adds_up(brief):
    run = RunFolder(brief("matrix"))
    run.update_summary(seconds=run.summary["seconds"] | {"update": 1000.0})
    assert marl.resume(run, frames=96).summary["seconds"]["update"] > 1000
