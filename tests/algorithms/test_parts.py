"""The public parts, and an algorithm written on them for one run."""

import pytest
import torch
from torch import nn
from torchrl.objectives.value.functional import td_lambda_return_estimate

import marl
from marl import parts
from marl.games.spread import Spread
from marl.nets.models import GRU, MLP
from tests.support import probes
from tests.support.shortcuts import always_output, assert_identical_runs, collect, trainer


class A2C(parts.OnPolicy):
    epochs = minibatches = 1

    def make_learner(self, rng, policy, num_envs):
        return A2CLearner(self, policy, num_envs, {"critic": parts.Critic(rng, policy), "scale": nn.Linear(1, 1)})


class A2CLearner(parts.OnPolicyLearner):
    """It takes means over whole tensors, and calls a plain module, as if there were no stack."""

    def targets(self, batch):
        critic = self.networks["critic"]
        value = critic(batch)
        advantage = parts.advantages(self.policy, batch, value, critic(batch, at_next=True), self.algo.gamma, 0.9)
        return {"advantage": (advantage - advantage.mean()) / (advantage.std() + 1e-6), "return": advantage + value}

    def losses(self, minibatch):
        assert minibatch.ndim == 2
        log_prob, _ = parts.log_probs(self.policy, minibatch)
        active = parts.by_agent(self.policy, minibatch, "active")
        error = self.networks["critic"](minibatch) - minibatch["return"]
        return {
            "loss_policy": -parts.masked_mean(log_prob * minibatch["advantage"], active),
            "loss_critic": error.square().mean(),
            "loss_scale": self.networks["scale"](error.detach().reshape(-1, 1)).square().mean(),
        }


@pytest.mark.parametrize("model", [MLP(normalise=True), GRU(memory_size=4, share_parameters=False)], ids=["mlp", "gru"])
def test_code_for_one_run_gives_a_seed_the_same_weights_in_a_stack(model):
    alone, stacked = (trainer(Spread(max_steps=3), A2C(steps=4), model, seeds) for seeds in ([5], [4, 5]))
    for _ in range(2):
        alone.iterate(), stacked.iterate()
    for name, x in stacked.learner.networks.state_dict().items():
        torch.testing.assert_close(x.chunk(2)[1], alone.learner.networks.state_dict()[name], atol=2e-5, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("task", [probes.Nested(), probes.Crowd(), probes.Recall()], ids=str)
def test_it_learns_from_dicts_sets_and_memory(task):
    run = trainer(task, A2C(steps=8, lr=1e-2), GRU(memory_size=16, hidden=(32,), embedding=16), num_envs=64)
    for _ in range(150):
        run.iterate()
    assert run.validate(run.policy)[0]["return"] == 1


def test_it_resumes_exactly_with_a_critics_memory_and_a_normaliser(brief):
    keys = {"model": "gru", "model.normalise": True, "task.max_steps": 5}
    halted = brief("spread", A2C, **keys)
    assert_identical_runs(marl.resume(halted, frames=128), brief("spread", A2C, frames=128, **keys))


@pytest.mark.parametrize("td_lambda", [0.0, 0.6, 1.0])
def test_lambda_returns_are_torchrls(td_lambda):
    run = trainer(Spread(max_steps=5), A2C(steps=13))
    batch, generator = collect(run)[0], torch.Generator().manual_seed(0)
    ended = torch.rand(batch["next", "done"].shape, generator=generator) < 0.1
    batch["next", "terminated"] |= ended
    batch["next", "done"] |= ended
    reward = parts.by_agent(run.policy, batch["next"], "reward")
    value = torch.randn(reward.shape, generator=generator)
    for ours, rewards, values in (
        (parts.lambda_returns(run.policy, batch, value, 0.9, td_lambda), reward, value),
        (
            parts.lambda_returns(run.policy, batch, value[..., :1], 0.9, td_lambda, team=True),
            reward.mean(-1, True),
            value[..., :1],
        ),
    ):
        flags = {key: batch["next", key].expand_as(values) for key in ("done", "terminated")}
        torch.testing.assert_close(ours, td_lambda_return_estimate(0.9, td_lambda, values, rewards, **flags))


def test_a_return_follows_the_real_rewards_while_its_agent_waits():
    run = trainer(probes.Relay(), A2C(steps=2), num_envs=32)
    batch = collect(run)[0]
    won = batch["next", "speaker", "reward"][:, 1, 0]
    returns = parts.lambda_returns(run.policy, batch, torch.full((32, 2, 1), 9.0), 0.5, 0, team=True)
    assert won.any() and returns[..., 0].equal(torch.cat([0.5 * won, won], 1))


def test_action_values_keep_to_the_mask_and_are_0_for_an_agent_who_waits():
    run = trainer(probes.Masked(), marl.IQL())
    always_output(run.policy.actors[0].body, [0.0, 1, 2, 3, 4])
    batch = collect(run)[0]
    legal, q = batch["agent", "action_mask"].float().argmax(-1), parts.QValues(run.policy, batch)
    assert q.greedy()["agent", "action"].equal(legal) and q.best().equal(legal.float())
    run = trainer(probes.Relay(), marl.IQL(steps=2))
    for actor in run.policy.actors:
        always_output(actor.body, 3.0)
    batch = collect(run)[0]
    assert parts.QValues(run.policy, batch).of(batch)[0].tolist() == [[3, 0], [0, 3]]


def with_learner(make):
    return type("Mine", (A2C,), {"make_learner": lambda self, rng, policy, n: make(self, rng, policy, n)})(steps=4)


@pytest.mark.parametrize("seeds", [[0], [0, 1]])
@pytest.mark.parametrize(
    ("networks", "message"),
    [
        (lambda rng, policy: {"critic": nn.Sequential(nn.LazyLinear(1))}, r"networks\.critic\.0 is a lazy layer"),
        (lambda rng, policy: {name: parts.Critic(rng, policy) for name in "ab"}, "number=1"),
    ],
)
def test_networks_that_cannot_work_are_refused(networks, message, seeds):
    algo = with_learner(lambda algo, rng, policy, n: A2CLearner(algo, policy, n, networks(rng, policy)))
    with pytest.raises(marl.UserError, match=message):
        trainer(Spread(), algo, seeds=seeds)


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"losses": lambda self, minibatch: {"loss": minibatch["advantage"]}}, "must give scalar tensors"),
        ({"targets": lambda self, batch: {"mean": batch["is_init"].float().mean()}}, r"begin with \[env, time\]"),
        ({"minibatches": lambda self, batch, rng: [self.for_agents(batch, None)]}, "agents_take_turns = True"),
    ],
)
def test_a_method_that_breaks_its_contract_is_named(members, message):
    learner = type("Broken", (parts.PPOLearner,), members)
    algo = type("Mine", (marl.MAPPO,), {"make_learner": lambda *given: learner(*given)})(steps=4)
    with pytest.raises(marl.UserError, match=message):
        trainer(Spread(), algo).iterate()
