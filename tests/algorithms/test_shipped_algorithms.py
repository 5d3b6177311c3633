"""HAPPO, MAT, PQN and QPLEX."""

import functools
from pathlib import Path

import pytest
import torch
from torch import nn

import marl
from marl.games.matrix import Matrix
from marl.games.spread import Spread
from marl.methods.happo import HAPPO
from marl.methods.mat import MAT, EncoderDecoder
from marl.methods.pqn import PQN
from marl.methods.qplex import PACE, QPLEX
from marl.nets.models import MLP
from tests.support import probes
from tests.support.shortcuts import always_output, assert_identical_runs, collect, minibatch, trainer

UNSHARED = MLP(share_parameters=False)
IN_ORDER = MLP(body=EncoderDecoder, embedding=16, attention_layers=1)


def test_happo_weights_each_advantage_by_the_other_agents_ratios():
    ratio, advantage = torch.tensor([[1.1, 2.0, 1.0], [1.5, 0.5, 1.0]]), torch.tensor([[1.0, 1, 1], [1, -1, -1]])
    ratio.requires_grad_()
    gain = HAPPO(clip=0.2).surrogate(ratio, advantage)
    torch.testing.assert_close(gain, torch.tensor([[1.1 * 2, 1.2 * 1.1, 2.2], [1.2 * 0.5, -0.8 * 1.5, -0.75]]))
    assert torch.autograd.grad(gain[0, 0], ratio)[0][0].tolist() == pytest.approx([2, 0, 0])


def steps_of(run):
    """Yield for each gradient step of one update whose turn it was and whose weights changed, `[seed, agent]`."""
    run.updater.begin(run.rng, 0)

    def weights():
        return torch.cat([x.detach().reshape(run.policy.stack, 3, -1) for x in run.policy.parameters()], 2)

    for drawn in run.learner.minibatches(collect(run), run.rng.fork(run.optimiser.steps.item())):
        before = weights()
        run.updater.whole_step(drawn)
        yield run.optimiser.stepping.clone(), (weights() != before).any(2)


@pytest.mark.parametrize("optimiser", [None, functools.partial(torch.optim.AdamW, weight_decay=0.1)])
def test_in_happo_an_agents_weights_change_only_in_its_own_turn(optimiser):
    run = trainer(Spread(), HAPPO(steps=4, epochs=1, minibatches=2, optimiser=optimiser), UNSHARED, seeds=range(4))
    orders = set()
    for _ in range(2):  # In the second update, every agent has momentum.
        turns, changed = map(torch.stack, zip(*steps_of(run), strict=True))
        assert changed.equal(turns) and (turns.sum(2) == 1).all() and (turns.sum(0) == 2).all()
        orders |= set(map(tuple, turns[::2].float().argmax(2).T.tolist()))
    assert len(orders) > 2


def test_each_agent_of_happo_has_an_adam_of_its_own():
    runs = [
        trainer(Spread(), HAPPO(steps=4, epochs=2, minibatches=1, optimiser=optimiser), UNSHARED)
        for optimiser in (None, torch.optim.Adam)
    ]
    for run in runs * 2:
        run.iterate()
    torch.testing.assert_close(*(run.policy.state_dict() for run in runs), atol=1e-5, rtol=0)


def test_happo_has_unshared_weights_by_default_and_refuses_shared_ones(brief):
    assert brief("spread", "happo").config["model"]["share_parameters"] is False
    assert brief("tag", groups={"agent": {"algo": "happo"}}).config["groups"]["agent"]["model"] == {
        "share_parameters": False
    }
    with pytest.raises(marl.UserError, match="need weights of their own"):
        brief("spread", "happo", **{"model.share_parameters": True})
    with pytest.raises(marl.UserError, match="one after another"):
        marl.make_loss(marl.make_policy(marl.make_env("spread", 4), "happo"), "happo")


@pytest.mark.parametrize("algo", ["happo", "mat", "pqn", "qplex"])
def test_a_resumed_stack_with_memory_equals_an_unbroken_one(brief, algo):
    keys = {"model": "gru", "model.memory_size": 4, "task.max_steps": 5}
    assert_identical_runs(
        marl.resume(brief("spread", algo, **keys), frames=128), brief("spread", algo, frames=128, **keys)
    )


class Copy(nn.Module):
    """The first agent is uniform, and each other one takes the action before its own with probability 3/4."""

    def __init__(self):
        super().__init__()
        self.logit = nn.Parameter(torch.tensor(3.0).log())

    def forward(self, features, previous_action, active):
        return self.logit * previous_action


def test_mats_loss_by_hand():
    task = probes.Constant(n=3, action=probes.Categorical(2))
    run = trainer(task, MAT(steps=1, minibatches=1), MLP(body=Copy), num_envs=4096)
    batch = run.learner.prepare(collect(run))
    copied = (batch["agent", "action"].diff() == 0).float()
    assert copied.mean().item() == pytest.approx(0.75, abs=0.02)
    torch.testing.assert_close(batch["action_log_prob"].exp(), nn.functional.pad(0.25 + copied / 2, (1, 0), value=0.5))
    batch = batch[:, :1].clone()
    batch["agent", "action"][:] = torch.tensor([1, 1, 0])
    batch["action_log_prob"][:] = torch.tensor([0.5, 0.5, 0.25 / 0.9]).log()  # So the ratios are 1, 1.5 and 0.9.
    batch["advantage"][:] = 2
    assert run.learner.loss(batch)["loss_policy"].item() == pytest.approx(-2 * (1 + 1.2 + 0.9) / 3)


@pytest.mark.parametrize("task", [Spread(), probes.Hybrid(), probes.Relay()], ids=str)
def test_mat_scores_its_actions_in_one_pass_as_it_chose_them_in_many(task):
    run = trainer(task, MAT(steps=4), IN_ORDER, seeds=[0, 1])
    run.iterate()
    assert run.learner.loss(run.learner.prepare(collect(run)))["kl"].abs().max() < 1e-9


@pytest.mark.slow
@pytest.mark.parametrize("algo", ["mat", "pqn"])
def test_their_networks_can_be_exported(brief, algo):
    marl.export_policy(brief("spread", algo, model="gru"), "exported")  # It compares the file with the policy.
    assert list(Path("exported").glob("*.onnx"))


class Peeking(Copy):
    def forward(self, features, previous_action, active):
        return self.logit * previous_action.roll(-1, 1)


@pytest.mark.parametrize(
    ("algo", "keys", "message"),
    [
        ("mat", {"model.body": Peeking}, "not known when that agent acts"),
        ("mat", {"model.body": None}, "MAT needs a model.body"),
        ("mat", {"model": "commnet"}, "bypass the messages"),
        ("masac", {"model.body": Copy}, "MASAC cannot train"),
    ],
)
def test_what_cannot_choose_in_order_is_refused(brief, algo, keys, message):
    with pytest.raises(marl.UserError, match=message):
        brief("spread", algo, **keys)


@pytest.mark.parametrize(("terminates", "returns"), [(True, [1, 1, 1]), (False, [5.5, 4, 4])])
def test_pqns_returns_and_loss_by_hand(terminates, returns):
    """The team's best next value is 3 + 3. A time limit comes after two steps, and the batch ends after three."""
    algo = PQN(steps=3, minibatches=1, gamma=0.5, td_lambda=0.25)
    run = trainer(probes.Constant(n=2, terminates=terminates, max_steps=2), algo, num_envs=1)
    always_output(run.policy.actors[0].body, [1.0, 3, 2])
    batch = collect(run)
    if not terminates:
        batch["next", "agent", "reward"][0, 0, 0] = 2.75  # 2.75 + 0.5 * (0.75 * 6 + 0.25 * 4) = 5.5
    batch = run.learner.prepare(batch)
    batch["agent", "action"].zero_()
    assert batch["return"].flatten().tolist() == pytest.approx(returns)
    assert run.learner.loss(batch)["loss_q"].item() == pytest.approx(sum((x - 2) ** 2 for x in returns) / 3)


def test_qplexs_loss_by_hand():
    run = trainer(probes.Constant(n=2), QPLEX(gamma=0.5))
    networks = run.learner.networks
    always_output(run.policy.actors[0].body, [1.0, 3, 2])
    always_output(networks["target_actor"][0].body, [0.0, 5, 9])
    for name, weight, bias, importance in (
        ("mixer", [2, 1], [0.5, 0], [3, 0.5]),
        ("target_mixer", [1, 1], [1, 0], [2, 1]),
    ):
        always_output(networks[name].weight.body, (torch.tensor(weight) - 1) / PACE)
        always_output(networks[name].bias.body, torch.tensor(bias) / PACE)
        always_output(networks[name].importance.body, torch.tensor(importance).log())
    batch = minibatch(run)
    batch["agent", "action"].zero_()
    # The sum of w * max q + b + lambda * w * (q - max q). The next action is 1, which the trained network prefers.
    q = (2 * 3 + 0.5 + 3 * 2 * -2) + (3 + 0.5 * -2)
    next_q = (9 + 1 + 2 * -4) + (9 - 4)
    assert run.learner.loss(batch)["loss_q"].item() == pytest.approx((1 + 0.5 * next_q - q) ** 2, rel=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(("algo", "best"), [(QPLEX, 8), (marl.QMIX, 0)])
def test_qplex_finds_the_optimum_that_a_monotonic_mixer_misses(algo, best):
    game = Matrix(payoffs=[[8, -12, -12], [-12, 0, 0], [-12, 0, 0]])
    run = trainer(game, algo(steps=1, exploration=1, warmup_frames=0, batch_size=64), num_envs=64)
    for _ in range(60):
        run.iterate()
    assert run.validate(run.policy)[0]["return"] == best


@pytest.mark.parametrize("algo", [HAPPO, MAT, PQN, QPLEX])
def test_a_seed_learns_the_same_alone_and_in_a_stack(algo):
    keys = {"warmup_frames": 0, "updates": 2} if algo is QPLEX else {"epochs": 1, "minibatches": 2}
    model = MLP(hidden=(8,), embedding=8, **algo.model_defaults)
    alone, stacked = (trainer(Spread(), algo(steps=4, **keys), model, seeds) for seeds in ([5], [4, 5]))
    for _ in range(2):
        (wanted,), (_, got) = alone.iterate(), stacked.iterate()
        assert got == pytest.approx(wanted, rel=1e-3, abs=1e-5)
