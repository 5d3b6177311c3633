"""Short seeded runs on games with known answers. Where a feature can be switched off, they fail without it."""

import dataclasses

import pytest
import torch
from torchrl.data import Categorical, Unbounded

from marl import Agents, Game, Step
from marl.algorithms.ddpg import IDDPG, MADDPG
from marl.algorithms.off_policy import OffPolicy
from marl.algorithms.ppo import IPPO, MAPPO
from marl.algorithms.q_learning import IQL, QMIX, VDN
from marl.algorithms.reinforce import Reinforce
from marl.algorithms.sac import ISAC, MASAC
from marl.methods.happo import HAPPO
from marl.methods.mat import MAT
from marl.methods.pqn import PQN
from marl.methods.qplex import QPLEX
from marl.nets.models import GRU, LSTM, MLP
from marl.parts import OnPolicy, QLearning
from tests.support import probes
from tests.support.shortcuts import trainer

SHIPPED = [HAPPO, MAT, PQN, QPLEX]
SMALL = {"hidden": (32,), "embedding": 16}


def score(task, algo, model=None, iterations=40, **settings):
    settings = {"steps": 8, "lr": 5e-3, "gamma": 0.9} | settings
    if issubclass(algo, OffPolicy):
        settings |= {"warmup_frames": 0, "batch_size": 128, "buffer_size": 4000, "tau": 0.1, "updates": 8}
    settings |= {"exploration_frames": 5000} if issubclass(algo, QLearning) else {}
    settings |= {"epochs": 2, "minibatches": 2} if issubclass(algo, OnPolicy) else {}
    model = dataclasses.replace(model or MLP(**SMALL), **algo.model_defaults)
    run = trainer(task, algo(**settings), model, num_envs=32)
    for _ in range(iterations):
        run.iterate()
    return run.validate(run.policy)[0]["return"]


@pytest.mark.parametrize("algo", [MAPPO, IPPO, MADDPG, IDDPG, MASAC, ISAC, IQL, VDN, QMIX, Reinforce, *SHIPPED])
def test_every_algorithm_learns_to_signal(algo):
    settings = {Reinforce: {"iterations": 80, "lr": 2e-2}, MAT: {"lr": 1e-3}}.get(algo, {})
    assert score(probes.Relay(), algo, **settings) == 1


class TwoStep(Game):
    """Rashid et al. 2018. The first agent picks a sure 7, or a game that pays 0, 1 or 8 for 0, 1 or 2 ones."""

    def specs(self):
        return {"agent": Agents(Categorical(3), Categorical(2), n=2)}

    def reset(self, rng):
        return {"stage": torch.zeros(len(rng), dtype=torch.int64)}

    def step(self, state, actions, rng):
        stage, played = state["stage"], actions["agent"]
        reward = 7 * (stage == 1) + (stage == 2) * torch.tensor([0.0, 1, 8])[played.sum(1)]
        return Step({"stage": torch.where(stage == 0, 1 + played[:, 0], stage)}, reward, terminated=stage > 0)

    def observe(self, state):
        return {"agent": state["stage"][:, None].expand(-1, 2)}


@pytest.mark.slow
@pytest.mark.parametrize(("algo", "best"), [(QMIX, 8), (VDN, 7)])
def test_the_two_step_game_needs_more_than_a_sum(algo, best):
    assert score(TwoStep(), algo, MLP(agent_id=True, **SMALL), iterations=25, exploration=1.0, gamma=0.99) == best


@pytest.mark.slow
@pytest.mark.parametrize("algo", [MAPPO, MADDPG, MASAC, QMIX])
@pytest.mark.parametrize("model", [GRU, LSTM])
def test_memory_recalls_a_cue(algo, model):
    assert score(probes.Recall(), algo, model(memory_size=16, **SMALL)) == 1


@pytest.mark.slow
@pytest.mark.parametrize("algo", SHIPPED)
def test_a_shipped_algorithm_recalls_it_too(algo):
    assert score(probes.Recall(), algo, GRU(memory_size=16, **SMALL)) == 1


def test_without_memory_the_cue_is_lost():
    assert score(probes.Recall(), MAPPO) < 0.6


@pytest.mark.parametrize("algo", [MAPPO, MADDPG, MASAC, IQL, *SHIPPED])
def test_a_mask_is_kept_from_the_first_step(algo):
    assert score(probes.Masked(), algo, iterations=1) == 1


@pytest.mark.slow
@pytest.mark.parametrize("algo", [MAPPO, MADDPG, MASAC])
def test_a_boolean_and_two_vectors_are_learned_together(algo):
    # The right boolean alone gets 0.5.
    assert score(probes.Hybrid(), algo, iterations=80) > 0.9


@pytest.mark.slow
@pytest.mark.parametrize("task", [probes.Nested(), probes.Picture(), probes.Crowd()], ids=str)
def test_dicts_images_and_sets_are_understood(task):
    assert score(task, MAPPO, lr=1e-3 if isinstance(task, probes.Picture) else 5e-3) == 1


@pytest.mark.parametrize("normalise", [False, True])
def test_a_tiny_signal_on_a_large_offset_needs_normalising(normalise):
    assert (score(probes.FarFromZero(), MAPPO, MLP(normalise=normalise, **SMALL), iterations=15) == 1) == normalise


@pytest.mark.parametrize(("options", "best"), [({}, 0), ({"agent_id": True}, 1), ({"share_parameters": False}, 1)])
def test_agents_take_roles_only_if_they_can_differ(options, best):
    assert score(probes.Roles(), MAPPO, MLP(**SMALL, **options), iterations=20) == best


@pytest.mark.parametrize("algo", [HAPPO, MAT])
def test_agents_that_step_or_choose_in_order_take_roles(algo):
    assert score(probes.Roles(), algo, iterations=20) == 1


@pytest.mark.slow
@pytest.mark.parametrize("algo", [MAPPO, MADDPG, MASAC, IQL, QMIX])
@pytest.mark.parametrize(("gamma", "first_reward"), [(0.9, 1), (0.0, 2)])
def test_waiting_wins_only_by_looking_past_the_time_limit(algo, gamma, first_reward):
    # The critic must first learn that waiting has a future, so the actor is kept slow.
    slow = {"lr": 1e-3, "critic_lr": 2e-2} if algo is not IQL and algo is not QMIX else {}
    assert score(probes.CashOut(), algo, gamma=gamma, **slow) == first_reward


def test_the_central_critic_sees_the_global_state_and_the_actor_does_not():
    class Secret(probes.Quiz):
        def observation(self):
            return Unbounded(8)

        def observe(self, state):
            return {"agent": state["noise"]}

        def step(self, state, actions, rng):
            return dataclasses.replace(super().step(state, actions, rng), reward=state["answer"].float())

        def global_spec(self):
            return Unbounded(1)

        def global_state(self, state):
            return state["answer"].to(torch.float32)

    errors = {}
    for algo in (MAPPO, IPPO):
        run = trainer(Secret(), algo(steps=8, lr=5e-3), num_envs=32)
        errors[algo] = [run.iterate() for _ in range(8)][-1][0]["update/loss_critic"]
    assert errors[MAPPO] < 0.05 and errors[IPPO] > 0.8
