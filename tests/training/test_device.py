from pathlib import Path

import pytest
import torch

import marl
from marl.algorithms.ddpg import MADDPG
from marl.algorithms.ppo import MAPPO
from marl.algorithms.q_learning import QMIX
from marl.algorithms.sac import MASAC
from marl.games.referential import Referential
from marl.games.spread import Spread
from marl.nets.models import GRU, MLP
from marl.training.device import choose_device
from tests.support.shortcuts import collect, leaves, trainer

cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
ALGOS = [MAPPO(steps=4), *(algo(steps=4, warmup_frames=0, updates=2) for algo in (MADDPG, MASAC, QMIX))]


@pytest.fixture
def gpus(monkeypatch):
    def pretend(count):
        monkeypatch.setattr(torch.cuda, "is_available", lambda: count > 0)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: count)
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda index: "Card")

    return pretend


def test_auto_says_what_it_chose_and_why(brief, capsys):
    summary = brief(device="auto").summary
    assert summary["device"] == ("cuda:0" if torch.cuda.is_available() else "cpu")
    assert f"Device: {summary['device']} ({summary['device_reason']})" in capsys.readouterr().err
    assert "CUDA" in summary["device_reason"]


def test_auto_takes_a_gpu_unless_the_task_cannot(gpus):
    gpus(2)
    assert choose_device("auto") == (torch.device("cuda:0"), "auto: the first of 2 CUDA GPUs, Card")
    assert choose_device("auto", "it is stuck") == (torch.device("cpu"), "auto: it is stuck")


@pytest.mark.parametrize(
    ("count", "device", "message"),
    [
        (0, "cuda", "device=cuda was asked for"),
        (2, "cuda:2", "cuda:0 to cuda:1"),
        (0, None, "auto, cpu, cuda"),
        (1, "gpu", "got 'gpu'"),
    ],
)
def test_an_absent_or_unnamed_device_is_an_error(brief, gpus, count, device, message):
    gpus(count)
    with pytest.raises(marl.UserError, match=message):
        brief(device=device)
    assert not list(Path().iterdir())


@pytest.mark.parametrize("algo", ALGOS, ids=str)
@pytest.mark.parametrize(
    ("task", "model"), [(Referential(), MLP()), (Spread(), GRU(normalise=True, agent_id=True))], ids=str
)
def test_every_tensor_is_made_on_the_runs_device(task, algo, model):
    """With `meta` as torch's default, a tensor made without naming the device cannot be used."""
    run = trainer(task, algo, model, seeds=(0, 1))
    with torch.device("meta"):
        run.iterate()
        run.validate(run.policy)
    assert {x.device.type for _, x in leaves(run.state_dict()) if isinstance(x, torch.Tensor)} == {"cpu"}


@cuda
@pytest.mark.parametrize("algo", ALGOS, ids=str)
def test_env_buffer_and_networks_live_on_the_gpu(algo):
    run = trainer(Referential(), algo, seeds=(0, 1), device="cuda:0")
    run.iterate()
    assert {x.device.type for _, x in leaves(run.state_dict()) if isinstance(x, torch.Tensor)} == {"cuda"}


@cuda
def test_a_seed_has_the_same_weights_and_episodes_on_the_gpu():
    batches = [
        collect(trainer(Spread(), MAPPO(steps=1), device=device)).cpu().to_dict() for device in ("cpu", "cuda:0")
    ]
    torch.testing.assert_close(*batches, atol=1e-4, rtol=1e-4)


@cuda
def test_a_rollout_on_the_gpu_never_waits_for_the_host():
    run = trainer(Spread(), MAPPO(steps=30), device="cuda:0")
    run.iterate()
    torch.cuda.set_sync_debug_mode("error")
    try:
        assert run.rollout.collect(run.rng).shape == (1, 8, 30)
    finally:
        torch.cuda.set_sync_debug_mode("default")


@cuda
@pytest.mark.parametrize("algo", ["mappo", "maddpg"])
@pytest.mark.parametrize(("first", "second"), [("cuda:0", "cpu"), ("cpu", "cuda:0")])
def test_checkpoints_move_between_devices(brief, algo, first, second):
    run = marl.resume(brief("speaker_listener", algo, device=first), frames=128, device=second)
    assert run.summary["device"] == second
    assert marl.evaluate(marl.load(run, device="cuda")) == pytest.approx(run.summary["eval"], rel=0.05)
