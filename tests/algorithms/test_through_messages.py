"""Gumbel and DIAL."""

import math

import pytest
import torch

from marl.algorithms.dial import DIAL
from marl.algorithms.gumbel import Gumbel, garble
from marl.algorithms.unroll import differentiable_unroll
from marl.envs.channel import Channel
from marl.envs.wrappers import Population, WithChannel
from marl.errors import UserError
from marl.games.referential import Referential
from marl.games.speaker_listener import SpeakerListener
from marl.games.switch_riddle import SwitchRiddle
from marl.games.task_and_talk import TaskAndTalk
from marl.nets.distributions import features
from marl.nets.models import GRU, MLP
from marl.randomness import Random
from marl.specs.contract import Link
from marl.specs.spaces import one_hot
from tests.support.probes import Walk
from tests.support.shortcuts import always_output, collect, trainer


def prepared(run):
    return next(run.learner.minibatches(collect(run), run.rng))


@pytest.mark.parametrize(
    "task",
    [
        Referential(variable_length=True),
        SwitchRiddle(),
        TaskAndTalk(answerer_memory=False),
        Population(inner=Referential(), sizes={"speaker": 3, "listener": 2}),
        WithChannel(inner=Walk(), channel=Channel()),
    ],
    ids=lambda task: type(task).__name__,
)
@pytest.mark.parametrize("model", [MLP, GRU])
def test_replaying_the_recorded_messages_gives_the_recorded_policy(task, model):
    """So each message is routed to just those who heard it in the game."""
    run = trainer(task, DIAL(steps=10), model())
    collect(run)
    batch = collect(run)
    steps = batch.copy().set("t", torch.arange(10).expand(1, 8, 10))
    routed = 0
    for actor, joint, data in differentiable_unroll(
        run.policy, steps, lambda link, actor, head, data: features(head.space, data[head.space.key]), False
    ):
        active, t = data[actor.group.name, "active"], data["t",][0, 0]
        torch.testing.assert_close(joint.log_prob(data)[active], actor(batch).log_prob(batch)[:, :, t][active])
        routed += any(data[space.key].is_floating_point() for space in actor.group.observations if space.message)
    assert routed >= 4


def speaker_learned(run):
    new = trainer(run.config.task, run.config.algo, run.config.model).policy.actors[0]
    return not any(map(torch.equal, run.policy.actors[0].parameters(), new.parameters()))


def test_the_gumbel_loss_by_hand():
    run = trainer(Referential(message_length=3, variable_length=True, length_cost=0.1, vocab_size=2), Gumbel(steps=4))
    always_output(run.policy.actors[0].body, [-50.0, 50, 50, -50, 0, 0])  # Says [1, 0].
    always_output(run.policy.actors[1].body, 0.0)
    terms = run.learner.loss(prepared(run))
    assert (terms["loss_answer"].item(), terms["loss_length"].item()) == pytest.approx((math.log(5), 0.2))


@pytest.mark.parametrize("straight_through", [True, False])
def test_the_listener_learns_on_hard_or_relaxed_symbols_and_plays_on_integers(straight_through):
    run = trainer(Referential(), Gumbel(steps=2, straight_through=straight_through))
    heard = []
    run.policy.actors[1].encoder.senses[0].register_forward_pre_hook(lambda _, inputs: heard.append(inputs[0]))
    run.iterate()
    assert heard[0].dtype == torch.int64 and (heard[1].unique().tolist() == [0, 1]) == straight_through
    assert speaker_learned(run)


def test_the_temperature_falls_geometrically():
    run = trainer(Referential(), Gumbel(steps=2, temperature=4, final_temperature=1, anneal_frames=32))
    assert [(run.iterate(), run.learner.loss.temperature.item())[1] for _ in range(4)] == [4, 2, 1, 1]


def test_noise_in_the_loss_is_the_channels():
    symbols = (one_hot(torch.tensor([2, 0, 0]), 5) * torch.tensor([[1], [1], [0]])).expand(1, 20_000, 3, 5)
    shares = garble(Link((), (), eos=True, noise=0.4), symbols, Random.from_seeds([0])).mean((0, 1))
    expected = torch.tensor([[0, 0.1, 0.7, 0.1, 0.1], [1, 0, 0, 0, 0], [0, 0, 0, 0, 0]])
    torch.testing.assert_close(shares, expected, atol=0.012, rtol=0)


@pytest.mark.parametrize(("max_steps", "tell", "target"), [(1, 0, 0.9 * 5), (None, 1, -1)])
def test_the_dial_loss_by_hand(max_steps, tell, target):
    """On the first day, waiting meets a time limit and still has a future, while telling ends the game wrongly."""
    run = trainer(SwitchRiddle(max_steps=max_steps), DIAL(steps=2, gamma=0.9, exploration=0))
    always_output(run.policy.actors[0].body, [0.0, 0, 2 - 2 * tell, 2 * tell])  # The switch, then wait and tell.
    always_output(run.learner.target_actors[0].body, [9.0, 9, 3, 5])
    assert run.learner.loss(prepared(run))["loss_q"].item() == pytest.approx((target - 2) ** 2)


def test_dial_credits_an_agent_with_what_happens_while_it_waits_not_with_what_others_expect():
    """All expect 5. The game ends with 0 after six days, which whoever does not visit again must see in the target."""
    run = trainer(SwitchRiddle(), DIAL(steps=6, gamma=0.5, exploration=0))
    always_output(run.policy.actors[0].body, [0.0, 0, 1, 0])
    always_output(run.learner.target_actors[0].body, [0.0, 0, 5, 3])
    batch = prepared(run)
    active = batch["prisoner", "active"]
    visitors = active[0].int().argmax(-1).tolist()
    expected = [
        5 * 0.5 ** (days.index(who, day + 1) - day) if who in days[day + 1 :] else 0
        for days in visitors
        for day, who in enumerate(days)
    ]
    assert run.learner.targets(batch)["prisoner"][active].tolist() == expected


@pytest.mark.parametrize("speaker", ["mlp", "gru"])
def test_dial_explores_actions_at_random_and_leaves_messages_as_they_are_sampled(speaker):
    def played(exploration):
        task = WithChannel(inner=SpeakerListener(), channel=Channel())
        run = trainer(task, DIAL(steps=1, exploration=exploration), MLP(speaker=speaker), num_envs=64)
        for weights in run.policy.actors[0].parameters():
            weights.data *= 5  # Far from uniform, which random symbols are.
        run.learner.before_collecting(0)
        batch = collect(run)
        return batch["speaker", "action", "say"], batch["listener", "action", "act"]

    (said, moves), (said_exploring, moves_exploring) = played(0), played(1)
    assert torch.equal(said, said_exploring) and not torch.equal(moves, moves_exploring)


def test_a_later_agents_error_reaches_an_earlier_agents_message():
    run = trainer(SwitchRiddle(), DIAL(steps=2), MLP(share_parameters=False), num_envs=16)
    body = run.policy.actors[0].body
    body.last.bias.data[..., 2] = 5  # Wait.
    batch = prepared(run)
    first, second = batch["prisoner", "active"][0].int().argmax(-1).unbind(1)
    env = int(((first != second) & ~batch["is_init"][0, :, 1, 0]).nonzero()[0])
    run.learner.loss(batch[:, env : env + 1])["loss_q"].sum().backward()
    assert body.last.bias.grad[:, 0, :2].any(1).tolist() == [agent == first[env] for agent in range(3)]


@pytest.mark.slow
@pytest.mark.parametrize(
    "algo",
    [
        Gumbel(steps=2, lr=1e-2),
        Gumbel(steps=2, lr=1e-2, straight_through=False),
        DIAL(steps=2, lr=1e-2, exploration=0.3),
    ],
    ids=str,
)
def test_gradients_through_messages_teach_the_referential_game(algo):
    run = trainer(
        Referential(n_attributes=1, n_values=6, n_candidates=3), algo, MLP(hidden=(32,), embedding=16), num_envs=128
    )
    for _ in range(250):
        run.iterate()
    assert run.validate(run.policy)[0]["success"] > 0.75  # Chance is 1/3.


class NoPromisedTurns(Referential):
    turns = ()

    def active(self, state):
        return {"speaker": ~state["spoken"][:, None], "listener": state["spoken"][:, None]}


@pytest.mark.parametrize("algo", [Gumbel, DIAL])
def test_the_speaker_learns_without_fixed_turns_or_the_run_says_why_not(algo):
    run = trainer(NoPromisedTurns(), algo(steps=2))
    run.iterate()
    assert speaker_learned(run)
    with pytest.raises(UserError, match="no speaker would learn"):
        trainer(NoPromisedTurns(), algo(steps=1)).iterate()


def test_gumbel_learns_the_same_from_rollouts_that_run_no_network():
    task = Referential(variable_length=True, noise=0.1, length_cost=0.1)
    quick, played = (trainer(task, Gumbel(steps=4)) for _ in range(2))
    assert not quick.learner.needs_actions
    played.learner.needs_actions = True
    assert [("train/success" in quick.iterate()[0], bool(played.iterate()))[0] for _ in range(3)] == [
        True,
        False,
        False,
    ]
    torch.testing.assert_close(quick.policy.state_dict(), played.policy.state_dict(), rtol=0, atol=0)


def pays_for_the_first_candidate(items, indices):
    return (indices[:, 1] == 0).float()


@pytest.mark.parametrize(("algo", "keys"), [("gumbel", {}), ("reinforce", {"algo.supervised_listener": True})])
def test_learning_from_the_right_answers_refuses_a_reward_that_it_would_ignore(brief, algo, keys):
    task = Referential(reward=pays_for_the_first_candidate, reward_form="torch")
    with pytest.raises(UserError, match=r"task\.reward is set.*algo\.ignore_reward=true"):
        brief(task, algo, **keys)
    assert brief(task, algo, **keys, **{"algo.ignore_reward": True}).summary["status"] == "finished"


@pytest.mark.parametrize("method", ["critic_loss", "td_target"])
def test_a_subclass_of_dial_changes_a_term(method):
    variant = type("Variant", (DIAL,), {method: lambda self, *inputs: getattr(DIAL, method)(self, *inputs) + 1})
    runs = [trainer(Referential(), kind(steps=2)) for kind in (DIAL, variant)]
    plain, changed = (run.learner.loss(run.learner.prepare(collect(run)))["loss_q"].item() for run in runs)
    assert changed == pytest.approx(plain + 1) if method == "critic_loss" else changed > plain + 0.9
