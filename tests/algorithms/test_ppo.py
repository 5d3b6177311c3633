import math

import pytest
import torch
from torchrl.data import Categorical
from torchrl.objectives.value.functional import generalized_advantage_estimate

from marl.algorithms.batches import standardise
from marl.algorithms.ppo import IPPO, MAPPO
from marl.games.referential import Referential
from marl.games.speaker_listener import SpeakerListener
from marl.games.spread import Spread
from tests.support.probes import Constant, Relay
from tests.support.shortcuts import always_output, collect, trainer


def prepared(run):
    return run.learner.sequences(run.learner.with_targets(collect(run)))


@pytest.mark.parametrize("algo", [MAPPO, IPPO])
@pytest.mark.parametrize(("terminates", "target"), [(False, 5.5), (True, 1.0)])
def test_a_time_limit_looks_ahead_and_an_ending_does_not(algo, terminates, target):
    run = trainer(Constant(terminates=terminates), algo(steps=2, gamma=0.9, normalise_values=False))
    critic = run.learner.critic
    always_output(critic.body if algo is MAPPO else critic.bodies[0], 5.0)
    batch = prepared(run)
    assert batch["value_target"].unique().item() == pytest.approx(target)
    assert run.learner.loss(batch)["loss_critic"].item() == pytest.approx((target - 5) ** 2)


def with_ratios(action, ratios, advantages, entropy=0.0):
    """The loss for a uniform policy, one env for each ratio."""
    run = trainer(Constant(action=action), MAPPO(steps=1, minibatches=1, entropy=entropy), num_envs=len(ratios))
    always_output(run.policy.actors[0].body, 0.0)
    batch = prepared(run)
    batch["action_log_prob"] -= torch.tensor(ratios).log().view(1, -1, 1, 1)
    batch["advantage"] = torch.tensor(advantages).view(1, -1, 1, 1)
    return run.learner.loss(batch)


def test_the_objective_pairs_each_ratio_with_its_own_advantage_and_clips_pessimistically():
    terms = with_ratios(Categorical(3), [1.1, 0.9, 1.5, 1.5, 0.5], [1.0, -1.0, 1.0, -1.0, -1.0], entropy=0.5)
    assert terms["loss_policy"].item() == pytest.approx(-(1.1 - 0.9 + 1.2 - 1.5 - 0.8) / 5)
    assert terms["loss_entropy"].item() == pytest.approx(-0.5 * math.log(3))


def test_a_composite_action_is_clipped_as_one():
    terms = with_ratios({"move": Categorical(3), "say": Categorical(2)}, [1.15 * 1.15], [1.0])
    assert terms["loss_policy"].item() == pytest.approx(-1.2)
    assert terms["entropy"].item() == pytest.approx(math.log(6))


def test_advantages_are_standardised_for_each_agent_and_seed_over_active_steps():
    advantage = torch.tensor([[10.0, 1], [30, 3], [999, 999]]).view(1, 3, 1, 2) * torch.tensor([1, 7]).view(2, 1, 1, 1)
    result = standardise(advantage, (torch.arange(3) < 2).view(1, 3, 1, 1).expand(2, 3, 1, 2))
    torch.testing.assert_close(result[:, :2, 0], torch.tensor([[-1.0, -1], [1, 1]]).expand(2, 2, 2))


def test_values_are_learned_in_standard_units_and_used_in_real_ones():
    run = trainer(Constant(), MAPPO(steps=2, gamma=0.9))
    returns = run.learner.returns
    returns.decay = 1.0
    returns.count.fill_(1e12), returns.mean.fill_(3), returns.variance.fill_(4)
    always_output(run.learner.critic.body, 1.0)  # A value of 3 + 1 * 2.
    assert prepared(run)["value_target"].unique().item() == pytest.approx((5.5 - 3) / 2)


def test_the_speaker_is_credited_for_the_reward_after_its_turn():
    run = trainer(Relay(), MAPPO(steps=2, gamma=0.5, gae_lambda=1, normalise_values=False), num_envs=32)
    batch = collect(run)
    reward = batch["next", "speaker", "reward"][0, :, 1, 0, 0]
    assert reward.any()
    torch.testing.assert_close(run.learner.with_targets(batch)["value_target"][0, :, 0, 0], 0.5 * reward)


def test_an_agent_whose_turn_it_is_not_adds_nothing_to_the_policy_loss():
    run = trainer(Relay(), MAPPO(steps=2))
    run.policy.turns = ()  # Run both actors at both steps, as a recurrent model does.
    batch = prepared(run)
    before = run.learner.loss(batch)
    batch["advantage"] = torch.where(batch["active"], batch["advantage"], 1e6)
    batch["speaker", "action"][:, :, 1] = 5
    after = run.learner.loss(batch)
    assert all(after[name] == before[name] for name in ("loss_policy", "loss_entropy", "kl"))


@pytest.mark.parametrize("task", [SpeakerListener(), Referential()], ids=str)
def test_one_update_changes_both_of_two_unlike_groups(task):
    run = trainer(task, MAPPO(steps=4, entropy=0), num_envs=32)
    before = [p.clone() for p in run.policy.parameters()]
    run.iterate()
    assert not any(map(torch.equal, before, run.policy.parameters()))


@pytest.mark.parametrize("steps", [1, 2, 7, 16, 33])
def test_value_targets_are_those_of_torchrls_gae(steps):
    algo = MAPPO(steps=steps, minibatches=1, gamma=0.9, gae_lambda=0.8, normalise_values=False)
    run = trainer(Spread(max_steps=5), algo, seeds=(0, 1))
    batch, critic = collect(run), run.learner.critic
    ended = torch.rand(batch["next", "done"].shape, generator=torch.Generator().manual_seed(steps)) < 0.1
    batch["next", "terminated"] |= ended
    batch["next", "done"] |= ended
    value, following = critic(batch), critic(batch, at_next=True)
    flags = {key: batch["next", key].expand_as(value) for key in ("done", "terminated")}
    reward = run.env.contract.team(batch["next"], "reward")
    _, wanted = generalized_advantage_estimate(0.9, 0.8, value, following, reward, **flags)
    torch.testing.assert_close(run.learner.with_targets(batch)["value_target"], wanted)
