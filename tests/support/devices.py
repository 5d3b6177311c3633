"""Running one test on the stand-in device and on a CUDA GPU, and the jobs that cover what marl ships."""

import contextlib

import numpy as np
import pytest
import torch
from torch import nn
from torchrl.data import Bounded

import marl
from marl.runs.folder import RunFolder
from tests.support import stand_in
from tests.support.probes import Quiz
from tests.support.shortcuts import assert_identical_runs, leaves
from tests.workbench.networks import Attending, Spelling, TeamQ

STAND_IN, CUDA = str(stand_in.DEVICE), "cuda:0"
DEVICES = [pytest.param(STAND_IN, id="stand_in"), pytest.param(CUDA, id="cuda", marks=pytest.mark.cuda)]
on_both = pytest.mark.parametrize("device", DEVICES, indirect=True)


def on_both_for(name, values, quick=()):
    """Each value on both devices. On the stand-in, those that are not `quick` are slow tests."""
    cases = [pytest.param(CUDA, value, id=f"cuda-{value}", marks=pytest.mark.cuda) for value in values]
    for value in values:
        cases.append(
            pytest.param(STAND_IN, value, id=f"stand_in-{value}", marks=[pytest.mark.slow] * (value not in quick))
        )
    return pytest.mark.parametrize(("device", name), cases, indirect=["device"])


def placed(device):
    """The config keys of a run on `device`. The stand-in has no compiler, and CUDA keeps its default."""
    return {"device": device} | ({"compile": False} if device == STAND_IN else {})


@contextlib.contextmanager
def never_waiting(device):
    """Fails if the block reads from the device, or copies to it from the host."""
    if device == STAND_IN:
        with stand_in.counting() as counts:
            yield
        assert counts.operations and not counts.reads + counts.copies, f"reads {counts.reads}, copies {counts.copies}"
        return
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def assert_same_runs(first, second, device):
    """Exactly, but on CUDA, whose scatter-adds sum in any order."""
    if device == STAND_IN:
        return assert_identical_runs(first, second)
    for ours, theirs in zip(first.metrics, second.metrics, strict=True):
        assert ours == pytest.approx(theirs, rel=1e-3, abs=1e-4)
    assert first.summary["eval"] == pytest.approx(second.summary["eval"], rel=1e-3, abs=1e-4)
    ours, theirs = (
        {key: x for key, x in leaves(RunFolder(run).load("last")) if isinstance(x, torch.Tensor)}
        for run in (first, second)
    )
    torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=1e-4)


class Snapshots(Quiz):
    """An image of noise, which is brighter if the answer is 1."""

    def observation(self):
        return Bounded(0, 255, (8, 8, 3), dtype=torch.uint8)

    def observe(self, state):
        light = state["noise"][..., None, None] * 100 + state["answer"][..., None, None, None] * 100
        return {"agent": light.expand(-1, -1, 8, 8, 3).to(torch.uint8)}


class OwnEncoder(nn.Sequential):
    def __init__(self):
        super().__init__(nn.LazyLinear(8), nn.LayerNorm(8), nn.Tanh())


def sets_of_points():
    yield from np.random.default_rng(0).random((10, 5, 2))


def first_pick(items, indices):
    return items[..., 0].gather(1, indices[:, :1])[:, 0]


def _models(**keys):
    return {f"model.{key}": value for key, value in keys.items()}


SMALL = {"num_envs": 4, "eval.episodes": 4} | _models(hidden=[8], embedding=8, message_size=8, attention_layers=1)
_ENDS = {"vocab_size": 3, "message_length": 2, "variable_length": True, "noise": 0.1, "length_cost": 0.1}
_GENERATIONS = {"sizes": {"speaker": 2}, "reset": ["speaker", "listener"], "reset_every": 16, "imitation_steps": 1}
_POINTS = {"task.instances": f"{__name__}.sets_of_points", "task.reward": f"{__name__}.first_pick"}
_FALLING = marl.Schedule(frames=[0, 64], values=[0.1, 0.01])
_SHORT = {"task.max_steps": 3}
_KITCHEN = {"task.layout": "test_time_simple", "task.other_play": True}

GAMES = {
    "referential": ("referential", "mappo", {"seeds": [0, 1], "task.distractors": "hard"}),
    "population": ("referential", "gumbel", {"population": _GENERATIONS, "task.zipf": 1.0}),
    "digits": ("digits", "maddpg", _models(normalise=True)),
    "reconstruction": ("reconstruction", "reinforce", _models(speaker="transformer", listener="gru")),
    "task_and_talk": ("task_and_talk", "iql", {"algo.steps": 5} | _models(speaker="lstm", listener="transformer")),
    "switch_riddle": ("switch_riddle", "dial", {"model": "gru"} | _models(speaker="gru", listener="lstm")),
    "lever": ("lever", "vdn", {}),
    "matrix": ("matrix", "qmix", {"model": "lstm"}),
    "reference": ("reference", "isac", _SHORT | _models(share_parameters=False)),
    "speaker_listener": ("speaker_listener", "iddpg", _SHORT | {"task.continuous_actions": True}),
    "spread": ("spread", "masac", _SHORT | {"task.continuous_actions": True, "channel": _ENDS}),
    "hummingbird": ("hummingbird", "ippo", _SHORT | {"model": "gru"} | _models(agent_id=True, normalise=True)),
    "tsp": ("tsp", "reinforce", {"task.n_items": 4, "algo.baseline": "greedy", "algo.samples": 2, "algo.steps": 1}),
    "knapsack": (
        "knapsack",
        "reinforce",
        {"task.n_items": 4, "task.capacity": 1.0, "algo.samples": 2, "algo.steps": 1},
    ),
    "shopping": ("shopping", "mappo", {}),
    "pointing": ("pointing", "ippo", _POINTS | {"task.reward_form": "torch", "task.n_picks": 2, "algo.steps": 2}),
    "own_networks": ("spread", "maddpg", _SHORT | {"seeds": [0, 1]} | _models(network=Attending, critic=TeamQ)),
    "workbench": (
        "referential",
        "mappo",
        {
            "seeds": [0, 1],
            "groups.speaker.network": Spelling,
            "groups.speaker.algo.lr": 0.01,
            "algo.positive_listening": 0.1,
        }
        | {"schedules": {"task.noise": _FALLING, "algo.entropy": _FALLING}},
    ),
    "traffic_junction": ("traffic_junction", "mappo", _SHORT | _models(memory_size=4, drop=0.2) | {"model": "tarmac"}),
    "predator_prey": ("predator_prey", "ippo", _SHORT | _models(memory_size=4, vocab_size=3) | {"model": "ic3net"}),
    "levers": ("levers", "reinforce", {"model": "commnet", "task.pool": 9} | _models(memory_size=4, bandwidth=2)),
    "foraging": ("foraging", "mappo", _SHORT | _models(memory_size=4, radius=3.0, position=[6, 7]) | {"model": "gnn"}),
    "overcooked": ("overcooked", "mappo", _SHORT | _KITCHEN | _models(memory_size=4) | {"model": "commnet"}),
    "rware": ("rware", "ippo", _SHORT | {"task.n_agents": 3, "channel": _ENDS}),
    "smax": ("smax", "mappo", _SHORT | {"task.scenario": "smacv2_5_units"}),
    "tag": ("tag", "happo", _SHORT | {"seeds": [0, 1]}),
    "hanabi": ("hanabi", "pqn", {"seeds": [0, 1]}),
    "negotiation": ("negotiation", "mappo", {}),
    "grpo": ("referential", "grpo", {"algo.epochs": 2, "algo.temperature": 2}),
    "images": (Snapshots(), "mappo", {}),
    "mat": ("foraging", "mat", _SHORT | {"seeds": [0, 1], "model": "gru"} | _models(memory_size=4)),
    "qplex": ("spread", "qplex", _SHORT | {"seeds": [0, 1], "model": "gru"} | _models(memory_size=4)),
    "noise": ("referential", "gumbel", {"seeds": [0, 1]} | _models(speaker="vq_vib")),
    "own_encoder": ("spread", "mappo", _SHORT | _models(encoder=OwnEncoder)),
}
"""A task, an algorithm and config keys. Together they have every native game, algorithm and kind of network."""
OTHER_ENVS = {
    "vmas": ("vmas", "maddpg", _SHORT | {"task.options": {"n_agents": 2}, "task.scenario": "dispersion"}),
    "pettingzoo": (
        "pettingzoo",
        "mappo",
        {"task.env": "mpe2.simple_spread_v4", "task.options": {"max_cycles": 3}, "channel": _ENDS},
    ),
    "gymnasium": ("gymnasium", "ippo", {"task.env": "CartPole-v1", "model": "gru"}),
}
JOBS = GAMES | OTHER_ENVS
_NEEDS = {"digits": ["sklearn"], "vmas": ["vmas"], "pettingzoo": ["pettingzoo", "mpe2"], "gymnasium": ["gymnasium"]}


def job(name):
    """The arguments of `brief` for one of `JOBS`, and the frames of its rollout."""
    for package in _NEEDS.get(name, ()):
        pytest.importorskip(package)
    task, algo, config = JOBS[name]
    config = {"task": task, "algo": algo, "algo.steps": 4} | SMALL | config
    return config, config["num_envs"] * config["algo.steps"]


def first(runs):
    return runs if isinstance(runs, marl.Run) else runs[0]
