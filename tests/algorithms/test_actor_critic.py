import math

import pytest
import torch
from torchrl.data import Bounded, Categorical

from marl.algorithms.ddpg import IDDPG, MADDPG
from marl.algorithms.off_policy import ReplayBuffer
from marl.algorithms.sac import ISAC, MASAC
from marl.games.referential import Referential
from marl.games.speaker_listener import SpeakerListener
from marl.nets.models import MLP
from tests.support.probes import Constant, Relay
from tests.support.shortcuts import always_output, collect, minibatch, trainer

PLAIN = {"entropy": 0, "output_penalty": 0}
LINEAR_CRITIC = MLP(critic_hidden=())


def bodies(critic):
    return getattr(critic, "bodies", None) or [critic.body]


def fix_values(critics, *values):
    for critic, value in zip(critics, values, strict=True):
        for body in bodies(critic):
            always_output(body, value)


@pytest.mark.parametrize("algo", [MADDPG, IDDPG])
@pytest.mark.parametrize(("terminates", "target"), [(False, 5.5), (True, 1.0)])
def test_ddpg_losses_by_hand(algo, terminates, target):
    run = trainer(Constant(terminates=terminates), algo(gamma=0.9, **PLAIN))
    loss = run.learner.loss
    fix_values(run.learner.critics, 2.0)
    fix_values(run.learner.target_critics, 5.0)
    terms = loss(minibatch(run))
    assert (terms["loss_critic"].item(), terms["loss_policy"].item()) == pytest.approx(((target - 2) ** 2, -2))


@pytest.mark.parametrize("algo", [MASAC, ISAC])
@pytest.mark.parametrize("terminates", [False, True])
def test_sac_losses_by_hand(algo, terminates):
    run = trainer(Constant(terminates=terminates), algo(gamma=0.9, alpha=0.5, target_entropy=0.25))
    loss, entropy = run.learner.loss, math.log(3)
    always_output(run.policy.actors[0].body, 0.0)
    fix_values(run.learner.critics, 2.0, 3.0)
    fix_values(run.learner.target_critics, 7.0, 5.0)
    terms = loss(minibatch(run))
    target = 1 if terminates else 1 + 0.9 * (5 + 0.5 * entropy)
    assert terms["loss_critic"].item() == pytest.approx(((target - 2) ** 2 + (target - 3) ** 2) / 2)
    assert terms["loss_policy"].item() == pytest.approx(-2 - 0.5 * entropy)
    assert terms["loss_alpha"].item() == pytest.approx(math.log(0.5) * 0.75 * entropy)


def test_sacs_target_entropy_counts_the_symbols_that_are_sent():
    game = Referential(vocab_size=3, message_length=3, variable_length=True)
    run = trainer(game, MASAC(steps=2, target_entropy=1.0), num_envs=64)
    for actor in run.policy.actors:
        always_output(actor.body, 0.0)
    # Uniform choices have the most entropy, and so are on a target of 1.
    assert run.learner.loss(minibatch(run))["loss_alpha"].item() == pytest.approx(0, abs=1e-5)


def test_sacs_target_entropy_leaves_out_a_component_that_cannot_vary():
    spaces = Bounded(-1.0, 1.0, (1,)), Bounded(torch.tensor([-1.0, 2]), torch.tensor([1.0, 2]), (2,))
    losses = []
    for run in (trainer(Constant(action=space), MASAC()) for space in spaces):
        always_output(run.policy.actors[0].body, 0.0)
        losses.append(run.learner.loss(minibatch(run))["loss_alpha"].item())
    assert losses[0] == pytest.approx(losses[1])


def test_a_discrete_actor_gets_a_gradient_from_exactly_one_hot_actions():
    run = trainer(Constant(), MADDPG(**PLAIN), LINEAR_CRITIC)
    (critic,), (actor,), batch = run.learner.critics, run.policy.actors, minibatch(run)
    always_output(actor.body, [1.0, 0, 0])
    always_output(critic.body, 0.0)
    critic.body.last.weight.data[0, -3:, 0] = torch.tensor([0.0, 1, 0])
    seen = []
    critic.body.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0][..., -3:]))
    optimiser = torch.optim.SGD([actor.body.last.bias], 1.0)
    for _ in range(10):
        optimiser.zero_grad()
        run.learner.loss(batch)["loss_policy"].sum().backward()
        assert actor.body.last.bias.grad[0, 0, 1] < 0 and critic.body.last.weight.grad is None
        optimiser.step()
    assert all(x.unique().tolist() == [0, 1] and (x.sum(-1) == 1).all() for x in seen)
    assert actor(batch).mode()["agent", "action"].unique().tolist() == [1]


def test_an_agent_climbs_only_its_own_value():
    run = trainer(
        Constant(action=Bounded(-1.0, 1.0, (1,)), n=2), MADDPG(**PLAIN), MLP(critic_hidden=(), share_parameters=False)
    )
    (critic,), body = run.learner.critics, run.policy.actors[0].body
    always_output(body, 0.0)
    always_output(critic.body, 0.0)
    # Rows are actions and columns are agents: each gains a little from its own action, which costs the other a lot.
    critic.body.last.weight.data[0, -2:] = torch.tensor([[1.0, -9], [-9, 3]])
    run.learner.loss(minibatch(run))["loss_policy"].sum().backward()
    assert body.last.bias.grad.flatten().tolist() == pytest.approx([-1 / 2, -3 / 2])


@pytest.mark.parametrize("algo", [IDDPG, ISAC])
def test_an_independent_speaker_is_credited_for_the_reward_after_its_turn(algo):
    run = trainer(Relay(), algo(steps=2, gamma=0.5), num_envs=32)
    batch = minibatch(run)
    reward = batch["next", "speaker", "reward"][0, :, 1, 0, 0]
    assert reward.any()
    torch.testing.assert_close(run.learner.target(batch, run.rng)[0, :, 0, 0], 0.5 * reward)


def test_the_action_of_an_agent_whose_turn_it_is_not_changes_no_loss():
    run = trainer(Relay(), MADDPG(steps=2))
    batch = minibatch(run)
    before = run.learner.loss(batch)
    batch["speaker", "action"][:, :, 1] = 5
    batch["listener", "action"][:, :, 0] = 1
    assert run.learner.loss(batch) == before


@pytest.mark.parametrize("algo", [MADDPG, MASAC])
def test_one_update_changes_both_of_two_unlike_groups(algo):
    run = trainer(SpeakerListener(), algo(warmup_frames=0, updates=1))
    before = [p.clone() for p in run.policy.parameters()]
    run.iterate()
    assert not any(map(torch.equal, before, run.policy.parameters()))


def test_targets_move_by_tau():
    run = trainer(Constant(action=Categorical(2)), MADDPG(tau=0.25))
    for source, target in (
        (run.learner.critics[0], run.learner.target_critics[0]),
        (run.policy.actors[0], run.learner.next_actors[0]),
    ):
        always_output(source.body, 8.0)
        always_output(target.body, 4.0)
        run.learner.after_step()
        assert target.body.last.bias.unique().item() == 5


def test_the_replay_buffer_keeps_the_newest_and_never_mixes_seeds():
    batch = collect(trainer(Constant(), MADDPG(steps=1), seeds=(0, 1), num_envs=3))
    replay = ReplayBuffer(capacity=5)
    for i in range(3):
        replay.extend(batch.set("id", (torch.arange(3) + 3 * i + torch.tensor([[0], [100]]))[..., None]))
    ids = replay[torch.arange(len(replay)).expand(2, -1)]["id"]
    assert [own.unique().tolist() for own in ids] == [[4, 5, 6, 7, 8], [104, 105, 106, 107, 108]]
