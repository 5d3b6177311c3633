"""Agents who leave, and whose slots others take within an episode: neither memory nor reward passes between them."""

import dataclasses
from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium.spaces import Discrete
from pettingzoo import ParallelEnv
from torch import nn
from torchrl.data import Categorical
from torchrl.envs.utils import check_env_specs

import marl
from marl.algorithms.dial import DIAL
from marl.envs.wrappers import WithChannel
from marl.games.traffic_junction import TrafficJunction
from marl.methods.commnet import CommNet
from marl.methods.gnn import GNN
from marl.nets.models import GRU, LSTM, MLP
from marl.runs.migrations.checkpoints import upgraded_checkpoint
from tests.support.shortcuts import always_output, collect, trainer

SMALL = {"memory_size": 4, "hidden": (4,)}


class Shifts(marl.Game):
    """Slot 0 changes hands after two steps, and slot 1 never does. Step t pays 10 ** t to each."""

    max_steps = 4

    def specs(self):
        return {"worker": marl.Agents(Categorical(5), Categorical(2), 2)}

    def reset(self, rng):
        return {"t": torch.zeros(len(rng), dtype=torch.int64, device=rng.device)}

    def step(self, state, actions, rng):
        return marl.Step({"t": state["t"] + 1}, 10.0 ** state["t"], terminated=state["t"] == 3)

    def observe(self, state):
        return {"worker": state["t"][:, None].expand(-1, 2)}

    def vacated(self, state):
        return {"worker": (state["t"][:, None] == 2) & torch.tensor([True, False])}


class Remembers(nn.Module):
    def __init__(self, outputs=2):
        super().__init__()
        self.cell, self.output = nn.GRUCell(1, 4), nn.Linear(4, outputs)

    def forward(self, observation, memory):
        memory = self.cell(observation.float().reshape(-1, 1), memory)
        return self.output(memory), memory


class RemembersValue(Remembers):
    def __init__(self):
        super().__init__(outputs=1)


def played(algo, model):
    run = trainer(Shifts(), algo, model, num_envs=2)
    return run, collect(run)


@pytest.mark.parametrize(
    "model",
    [GRU(**SMALL), LSTM(share_parameters=False, **SMALL), CommNet(**SMALL), GNN(**SMALL), MLP(network=Remembers)],
    ids=["gru", "unshared lstm", "commnet", "gnn", "network"],
)
def test_a_new_agent_starts_with_a_blank_memory_in_acting_and_in_learning(model):
    run, batch = played(marl.MAPPO(steps=4, minibatches=1), model)
    remembers = batch["worker", "memory"][0, 0].abs().sum(-1) > 0
    assert remembers.T.tolist() == [[False, True, False, True], [False, True, True, True]]
    torch.testing.assert_close(run.policy.actors[0](batch).log_prob(batch), batch["worker", "action_log_prob"])


@pytest.mark.parametrize(
    "model",
    [GRU(share_parameters=False, activation="tanh", **SMALL), MLP(critic=RemembersValue)],
    ids=["gru", "network"],
)
def test_a_critic_does_not_value_a_new_agent_by_what_the_last_one_saw(model):
    run, batch = played(marl.IPPO(steps=4, minibatches=1), model)
    critic, other = run.learner.critic, batch.clone()
    other["worker", "observation"][:, :, 0] = 4
    for steps in (batch, other):
        for encoder in critic.encoders:
            encoder.remember(steps, None)
    differs = critic(batch) != critic(other)
    assert differs[0, 0].T.tolist() == [[True, True, False, False], [True] * 4]
    torch.testing.assert_close(critic(batch, at_next=True)[:, :, :3], critic(batch)[:, :, 1:])


RETURNS = [[11, 10, 1100, 1000], [1111, 1110, 1100, 1000]]


def test_ppo_ends_a_return_where_the_agent_leaves():
    run, batch = played(marl.MAPPO(steps=4, minibatches=1, gamma=1, gae_lambda=1, normalise_values=False), MLP())
    always_output(run.learner.critic.body, 7.0)
    assert run.learner.with_targets(batch)["value_target"][0, 0].T.round().tolist() == RETURNS


def test_reinforce_ends_a_return_where_the_agent_leaves():
    run, batch = played(marl.Reinforce(steps=4, gamma=1, baseline="none"), MLP())
    assert run.learner.prepare(batch)["worker", "advantage"].view(2, 4, 2)[0].T.tolist() == RETURNS


def test_dial_does_not_look_ahead_to_the_next_agent():
    game = WithChannel(inner=Shifts(), channel=marl.Channel(vocab_size=2, message_length=1))
    batch = collect(run := trainer(game, DIAL(steps=4, gamma=1)))
    beyond_reward = run.learner.targets(batch)["worker"] - batch["next", "worker", "reward"].squeeze(-1)
    assert (beyond_reward[0, 0] != 0).T.tolist() == [[True, False, True, False], [True, True, True, False]]


def test_the_env_shows_who_has_left_and_is_not_reset_for_it():
    env = marl.make_env(Shifts(), num_envs=2)
    check_env_specs(env)
    steps = env.rollout(4)[0]
    assert steps["next", "worker", "left"][..., 0].T.tolist() == [[False, True, False, False], [False] * 4]


@pytest.mark.parametrize(
    ("vacated", "message"),
    [
        (lambda t: t == 2, "must return a dict"),
        (lambda t: {"boss": t == 2}, "among the groups"),
        (lambda t: {"worker": t == 2}, r"vacated\['worker'\]: expected bool \[3, 2\]"),
    ],
)
def test_slots_in_another_form_are_refused(monkeypatch, vacated, message):
    monkeypatch.setattr(Shifts, "vacated", lambda self, state: vacated(state["t"]))
    with pytest.raises(marl.UserError, match=message):
        marl.make_env(Shifts(), num_envs=3)


class Respawn(ParallelEnv):
    """`worker_0` first sees `first`. It is terminated by the first step, and is back after the second."""

    metadata = {"name": "respawn"}  # noqa: RUF012
    possible_agents = ("worker_0", "worker_1")

    def __init__(self, first):
        self.first = first

    def observation_space(self, agent):
        return Discrete(3)

    def action_space(self, agent):
        return Discrete(2)

    def reset(self, seed=None, options=None):
        self.t, self.agents = 0, list(self.possible_agents)
        return dict.fromkeys(self.agents, np.int64(self.first)), {agent: {} for agent in self.agents}

    def step(self, actions):
        self.t += 1
        everyone = self.possible_agents
        self.agents = {1: ["worker_1"], 2: list(everyone), 3: []}[self.t]
        terminated = {"worker_0": self.t != 2, "worker_1": self.t == 3}
        nothing = (dict.fromkeys(everyone, value) for value in (np.int64(0), 0.0))
        return *nothing, terminated, dict.fromkeys(everyone, False), {agent: {} for agent in everyone}


def test_a_pettingzoo_agent_that_is_back_remembers_nothing_of_its_last_life():
    memories = []
    for first in (1, 2):
        task = marl.PettingZoo(env=Respawn, options={"first": first})
        run = trainer(task, marl.MAPPO(steps=3, minibatches=1), GRU(**SMALL), num_envs=1)
        memories.append(collect(run)["worker", "memory"][0, 0, 2])
    assert (memories[0] != memories[1]).any(-1).tolist() == [False, True]


def test_a_stored_policy_keeps_its_memory_as_it_was_trained():
    contract = marl.make_env(Shifts(), num_envs=1).contract
    stored = contract.to_dict()
    del stored["groups"][0]["clears_slots"]
    stored = upgraded_checkpoint({"contract": stored, "validation": {"return": 0}}, {})["contract"]
    resumed = contract.resumed_from(type(contract).from_dict(stored))
    assert resumed.groups == (dataclasses.replace(contract.groups[0], clears_slots=False),)
    assert contract.resumed_from(contract).groups[0].clears_slots


@pytest.mark.slow
def test_an_export_is_checked_with_a_blank_memory_for_each_car(brief, cli):
    run = brief(TrafficJunction(arrival_rate=0.8), model=GRU(**SMALL))
    assert cli(f"export {run.dir} --out exported")[0] == 0


def test_a_stored_junction_keeps_one_agent_for_each_slot():
    stored = marl.Run(Path(__file__).parent.parent / "stored/v1-7a578a9/tarmac")
    assert stored.config["task"]["agent"] == "slot"
    assert not marl.make_env(TrafficJunction(agent="slot"), num_envs=1).contract.groups[0].terminated_key
