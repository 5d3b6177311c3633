import math

import pytest
import torch
from torchrl.data import Categorical, Unbounded

import marl
from marl import Agents, Game, Step
from marl.algorithms.reinforce import Reinforce
from marl.games.referential import Referential
from marl.games.task_and_talk import TaskAndTalk
from marl.methods.communication_losses import TARGET_WEIGHT, PositiveSignalling, listening, signalling
from tests.support.probes import Constant, Relay, Walk
from tests.support.shortcuts import always_output, assert_identical_runs, collect, trainer


def prepared(run):
    return next(run.learner.minibatches(collect(run), run.rng))


def test_each_log_probability_meets_its_own_advantage():
    run = trainer(Constant(), Reinforce(steps=1, entropy=0), num_envs=2)
    always_output(run.policy.actors[0].body, [-1, -2, math.log(1 - math.exp(-1) - math.exp(-2))])
    batch = prepared(run)
    batch["agent", "action"] = torch.tensor([0, 1]).view(1, 2, 1, 1)
    batch["agent", "advantage"] = torch.tensor([1.0, -1]).view(1, 2, 1, 1)
    assert run.learner.loss(batch)["loss_policy"].item() == pytest.approx(-0.5)


def test_returns_stop_at_an_ending_and_unfinished_episodes_do_not_count_yet():
    batch = prepared(trainer(Constant(max_steps=2), Reinforce(steps=5, gamma=0.5, baseline="none")))["agent"][0, :5]
    assert batch["advantage"][:4].flatten().tolist() == [1.5, 1, 1.5, 1]
    assert batch["counts"].flatten().tolist() == [True] * 4 + [False]


class Detour(Game):
    """The first action decides whether an episode has one step or three. Either way, its last step pays 1."""

    def specs(self):
        return {"agent": Agents(Unbounded(1), Categorical(2))}

    def reset(self, rng):
        return {"t": torch.zeros(len(rng))}

    def step(self, state, actions, rng):
        ends = (state["t"] == 2) | ((state["t"] == 0) & (actions["agent"][:, 0] == 0))
        return Step({"t": state["t"] + 1}, ends.float(), terminated=ends)

    def observe(self, state):
        return {"agent": state["t"][:, None, None]}


def next_minibatch(run, i):
    batch = run.rollout.collect(run.rng.fork("test", i))
    run.learner.check(batch)
    return run.learner.fetch(next(run.learner.minibatches(batch, run.rng)))


def test_a_choice_between_a_short_and_a_long_way_to_the_same_return_gets_no_gradient():
    run = trainer(Detour(), Reinforce(steps=3, gamma=1, entropy=0, baseline="none"), num_envs=4096)
    body = run.policy.actors[0].body
    always_output(body, 0.0)
    minibatches = [next_minibatch(run, i) for i in range(5)]
    # With unfinished episodes dropped, this is 0.03, towards the short way.
    gradients = [torch.autograd.grad(run.learner.loss(own)["loss_policy"].sum(), body.last.bias) for own in minibatches]
    assert torch.cat([x for (x,) in gradients[1:]]).mean(0).abs().max() < 0.01


def test_each_step_counts_once_with_its_whole_return():
    run = trainer(Constant(max_steps=3), Reinforce(steps=4, gamma=0.5, baseline="none"), num_envs=1)
    counted = []
    for minibatch in (next_minibatch(run, i) for i in range(3)):
        for part in (minibatch.get("earlier rollout", minibatch[:, :0]), minibatch):
            counted += part["agent", "advantage"][part["agent", "counts"]].tolist()
    assert counted == [1.75, 1.5, 1] * 4


def test_waiting_steps_are_not_credited_with_another_episodes_rewards():
    run = trainer(Walk(), Reinforce(steps=6), num_envs=32)
    next_minibatch(run, 0)
    run.extra_batch()
    assert not next_minibatch(run, 1)["earlier rollout", "agent", "counts"].any()
    assert next_minibatch(run, 2)["earlier rollout", "agent", "counts"].any()


@pytest.mark.parametrize(("baseline", "model"), [("critic", "gru"), ("moving_average", "mlp")])
@pytest.mark.sampled(every=2)
def test_waiting_steps_are_saved_and_a_seed_does_not_depend_on_its_stack(brief, baseline, model):
    config = {"algo.baseline": baseline, "model": model, "algo.steps": 4, "num_envs": 1}
    whole = brief(Detour(), "reinforce", frames=24, seeds=[0, 1], **config)[1]
    brief(Detour(), "reinforce", frames=12, seeds=[0, 1], run_dir="cut", **config)
    assert_identical_runs(marl.resume("cut", frames=24)[1], whole)
    alone = brief(Detour(), "reinforce", frames=24, seed=1, **config)
    assert alone.metrics[5] == pytest.approx(whole.metrics[5], rel=1e-3, abs=1e-5)


@pytest.mark.slow
def test_compiled_code_learns_from_waiting_steps_too(brief, interpreted):
    traced, eager = (brief(Detour(), "reinforce", compile=x, frames=128) for x in (True, False))
    assert traced.metrics[3] == pytest.approx(eager.metrics[3], rel=1e-3, abs=1e-5)


def test_an_episode_longer_than_a_rollout_is_refused_unless_cutting_it_is_asked_for(brief):
    config = {"num_envs": 32, "frames": 256, "algo.steps": 1}
    with pytest.raises(marl.UserError, match=r"longer than algo\.steps = 1"):
        brief(Detour(), "reinforce", **config)
    assert brief(Detour(), "reinforce", **config, **{"algo.truncate_episodes": True}).summary["frames"] == 256


def test_the_baseline_is_the_mean_of_the_other_envs():
    run = trainer(Constant(), Reinforce(steps=1), num_envs=3)
    batch = collect(run).set(("next", "agent", "reward"), torch.tensor([0.0, 2, 10]).view(1, 3, 1, 1, 1))
    assert next(run.learner.minibatches(batch, run.rng))["agent", "advantage"].flatten().tolist() == [-6, -3, 9]


def test_a_supervised_listener_has_the_cross_entropy_and_no_policy_gradient():
    run = trainer(Referential(), Reinforce(steps=2, entropy=0, supervised_listener=True))
    always_output(run.policy.actors[1].body, 0.0)
    batch = prepared(run)
    batch["speaker", "advantage"].zero_()
    batch["listener", "advantage"].fill_(100)
    assert run.learner.loss(batch)["loss_policy"].item() == pytest.approx(math.log(5) / 2)


def head(*probs):
    """`[sequence, time, agent, position, symbol]`"""
    return torch.tensor(probs).clamp_min(1e-20).log().view(len(probs), 1, 1, 1, -1)


def test_positive_signalling_by_hand():
    sent = torch.ones(2, 1, 1, 1)
    # Each of two situations has its own pair of the four symbols: an entropy of ln 2, the target, and ln 4 overall.
    assert signalling(head([0.5, 0.5, 0, 0], [0, 0, 0.5, 0.5]), sent).item() == pytest.approx(-math.log(4))
    constant = signalling(head([1.0, 0, 0, 0], [1.0, 0, 0, 0]), sent)
    assert constant.item() == pytest.approx(TARGET_WEIGHT * math.log(2) ** 2)


def test_a_symbol_that_depends_only_on_the_turn_is_no_signal(monkeypatch):
    """In Task & Talk, each turn has its own pair of symbols, whatever the task and the object."""
    run = trainer(TaskAndTalk(), Reinforce(steps=5, positive_signalling=1))
    batch, answerer = prepared(run)[0], run.callbacks.trainings[0].actors[run.policy.actors[1].group.name]
    scores = torch.zeros(8, 5, 1, 1, 4)
    scores[:, 1, ..., :2] = scores[:, 3, ..., 2:] = -50
    monkeypatch.setattr(marl.Outputs, "log_probs", lambda *_: scores.log_softmax(-1))
    assert PositiveSignalling().loss(batch, {answerer.name: answerer}).item() == pytest.approx(-math.log(2))


def test_positive_listening_by_hand():
    deaf = head([0.5, 0.5], [0.5, 0.5])
    assert listening(head([1.0, 0], [0, 1.0]), deaf).mean().item() == pytest.approx(math.log(2) - 1)
    assert listening(deaf, deaf).mean().item() == pytest.approx(math.log(2))


@pytest.mark.slow
@pytest.mark.parametrize("algo", ["reinforce", "mappo"])
@pytest.mark.parametrize("bias", ["positive_signalling", "positive_listening"])
def test_a_bias_changes_the_agent_that_it_is_for(brief, algo, bias):
    config = {"frames": 32, "algo.max_grad_norm": 1e6} | ({"algo.minibatches": 1} if algo == "mappo" else {})
    plain, biased = (marl.load(brief("referential", algo, **config, **{f"algo.{bias}": w})).actors for w in (0, 1))
    changed = [not all(map(torch.equal, a.parameters(), b.parameters())) for a, b in zip(plain, biased, strict=True)]
    assert changed == [bias == "positive_signalling", bias == "positive_listening"]


@pytest.mark.parametrize(
    ("task", "config", "message"),
    [
        (Constant(max_steps=20), {}, "none ended within"),
        (Relay(), {"algo.supervised_listener": True}, "right `answers`"),
        (Walk(), {"algo.positive_signalling": 1}, "needs discrete messages"),
        (Relay(), {"algo.positive_listening": 1}, "hears a discrete channel"),
    ],
)
def test_what_cannot_work_is_refused(brief, task, config, message):
    with pytest.raises(marl.UserError, match=message):
        brief(task, "reinforce", **config)
