"""Whole runs off the CPU."""

from typing import get_args

import pytest
import torch

import marl
from marl.algorithms.ppo import MAPPO
from marl.config.choices import choices
from marl.games.spread import Spread
from marl.nets.models import Architecture
from tests.support.devices import (
    CUDA,
    GAMES,
    JOBS,
    SMALL,
    assert_same_runs,
    first,
    first_pick,
    job,
    on_both,
    on_both_for,
    placed,
    sets_of_points,
)
from tests.support.rivals import Vault
from tests.support.shortcuts import collect, trainer


def test_the_jobs_have_every_task_algorithm_and_model():
    def used(key):
        return {config.get(key, "mlp") for _, _, config in GAMES.values()}

    assert {task for task, _, _ in JOBS.values() if isinstance(task, str)} == set(choices("task")) - {
        "unity",
        "describe",
    }
    assert {algo for _, algo, _ in GAMES.values()} == set(choices("algo"))
    assert used("model") == set(choices("model")) - {"lm"}  # Text is read on the host.
    assert used("model.speaker") - {"vq_vib"} == used("model.listener") == set(get_args(Architecture))


@on_both_for("name", JOBS, quick=("knapsack", "vmas"))
def test_a_job_trains_evaluates_and_resumes_as_if_unbroken(brief, device, name):
    config, frames = job(name)
    config |= placed(device)
    brief(**config, frames=frames, run_dir="cut")
    resumed, whole = first(marl.resume("cut", frames=2 * frames)), first(brief(**config, frames=2 * frames))
    assert (resumed.summary["device"], resumed.summary["eval_device"]) == (device, "cpu")
    assert any(key.startswith("update/loss") for key in resumed.metrics[-2])
    assert_same_runs(resumed, whole, device)
    scores, on_the_cpu = marl.evaluate(marl.load(resumed, device=device)), resumed.summary["eval"]
    if device == CUDA and name == "vmas":  # It draws its episodes from the device's own generator.
        assert scores.keys() == on_the_cpu.keys()
    else:
        assert scores == pytest.approx(on_the_cpu, rel=1e-3, abs=1e-4)


@on_both_for("name", JOBS)
def test_a_job_trained_off_the_cpu_exports(brief, device, name):
    for package in ("onnx", "onnxscript", "onnxruntime"):
        pytest.importorskip(package)
    config, frames = job(name)
    run = first(brief(**config | placed(device), frames=frames))
    if name == "noise":
        with pytest.raises(marl.UserError, match="cannot be exported"):
            marl.export_policy(run, "out")
        return
    exported = marl.export_policy(run, "out")
    assert list(exported) == [group.name for group in marl.load(run).contract.groups]
    assert all(about["verified"]["decisions"] >= 4 for about in exported.values())


@on_both_for("name", ["referential", "speaker_listener", "gymnasium"], quick=["speaker_listener"])
def test_a_checkpoint_moves_to_the_device_and_back(brief, device, name):
    config, frames = job(name)
    config |= placed(device) | {"device": "cpu"}
    brief(**config, frames=frames, run_dir="moved")
    for rollouts, place in ((2, device), (3, "cpu")):
        moved = first(marl.resume("moved", frames=rollouts * frames, device=place))
        assert (moved.summary["device"], moved.summary["frames"]) == (place, rollouts * frames)
    stayed = first(brief(**config, frames=3 * frames))
    for ours, theirs in zip(moved.metrics, stayed.metrics, strict=True):
        assert ours == pytest.approx(theirs, rel=1e-2, abs=1e-3)


@on_both
def test_a_seed_has_the_same_weights_and_episodes_as_on_the_cpu(device):
    batches = [collect(trainer(Spread(), MAPPO(steps=1), device=own)).cpu().to_dict() for own in ("cpu", device)]
    torch.testing.assert_close(*batches, atol=1e-4, rtol=1e-4)


@on_both
def test_a_policy_solves_instances_as_on_the_cpu(brief, device):
    config, frames = job("pointing")
    run, instances = brief(**config, frames=frames), list(sets_of_points())[:3]
    policy = marl.load(run, device=device)
    assert marl.solve(policy, instances, best_of=4) == marl.solve(marl.load(run), instances, best_of=4)
    broken = marl.Pointing(instances=instances, reward=lambda *both: first_pick(*both) / 0, reward_form="torch")
    with pytest.raises(marl.UserError, match="NaN or infinite"):
        marl.solve(policy, instances, best_of=4, task=broken)
    with pytest.raises(marl.UserError, match="reward is NaN or infinite"):
        brief(**config | placed(device) | {"task.reward": broken.reward}, frames=frames)


@on_both
def test_a_pupil_learns_from_a_teacher_of_the_cpu(brief, device):
    config = SMALL | {"algo.steps": 2, "frames": 8}
    teacher = brief(seed=5, **config)
    pupil = brief(population={"teacher": str(teacher.dir), "frozen": ["speaker"]}, **config | placed(device))
    torch.testing.assert_close(*(marl.load(run).actors[0].state_dict() for run in (teacher, pupil)), atol=0, rtol=0)


@pytest.mark.slow
@on_both
@pytest.mark.parametrize(
    "partners",
    [{"groups.guard.policy": ["random", "run_0"]}, {"callbacks": [marl.SelfPlay(2, 8, one_network=False)]}],
    ids=["pool", "self_play"],
)
def test_a_run_with_partners_resumes_as_if_unbroken(brief, device, partners):
    config = SMALL | {"algo.steps": 2, "eval.every": 8}
    brief(Vault(), frames=8, **config)
    config |= partners | placed(device)
    half, whole = (brief(Vault(), frames=frames, **config) for frames in (16, 32))
    assert_same_runs(marl.resume(half, frames=32), whole, device)


@pytest.mark.slow
@on_both
def test_marl_check_passes(device):
    report = marl.check("shopping", **{"task.n_items": 3} | placed(device))
    assert "2 picks of 3 items" in report and "takes only legal actions" in report
