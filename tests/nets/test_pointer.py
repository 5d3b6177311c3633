import itertools
import math

import pytest
import torch
from torchrl.envs import TransformedEnv

import marl
from marl.algorithms.reinforce import Reinforce
from marl.compile.tracing import trace
from marl.envs.game_env import GameEnv
from marl.errors import IllegalAction
from marl.games.knapsack import Knapsack
from marl.nets.models import MLP
from tests.support.picking import TINY, Busy, Shelf, rising
from tests.support.shortcuts import collect, trainer

ACTION, ITEMS = ("agent", "action"), ("agent", "observation", "items")
ORDERS = list(itertools.permutations(range(4)))
SMALL = MLP(embedding=8, attention_layers=1, hidden=())


def opinionated(game, num_envs=8, **algo):
    """A trainer whose policy is far from uniform."""
    run = trainer(game, Reinforce(steps=1, **algo), SMALL, num_envs=num_envs)
    picker = run.policy.actors[0].pickers[0]
    picker.keys_and_queries.weight.data *= 3
    picker.nearness.weight.data += torch.linspace(-0.05, 0.05, 24).view(8, 3)
    return run


def log_probs(run, sequences):
    batch = collect(run)[:, :1].expand(1, len(sequences), 1)
    return run.policy.actors[0](batch).log_prob({ACTION: torch.tensor(sequences)[None, :, None, None]}).flatten()


def gradient(run, value):
    parts = torch.autograd.grad(value, list(run.policy.actors[0].pickers.parameters()))
    return torch.cat([part.flatten() for part in parts])


@pytest.mark.parametrize(
    ("game", "sequences"),
    [
        (Shelf(), ORDERS),
        (Shelf(k=2), list(itertools.permutations(range(4), 2))),
        (Shelf(padding=2), [(0, 1, -1, -1), (1, 0, -1, -1)]),
        (Shelf(k=2, padding=1, banned=0), [(1, 2), (2, 1)]),
        (Shelf(k=3, padding=1, pick_mask=rising), [(0, 1, 2), (0, 2, -1), (1, 2, -1), (2, -1, -1)]),
    ],
)
def test_the_legal_sequences_have_all_the_probability_and_are_sampled_with_it(game, sequences):
    run = opinionated(game, num_envs=4000)
    probs = log_probs(run, sequences).exp().detach()
    assert probs.sum().item() == pytest.approx(1, abs=1e-5)
    batch = collect(run)
    drawn = torch.tensor([sequences.index(tuple(row)) for row in batch[ACTION].flatten(0, -2).tolist()])
    assert (drawn.bincount(minlength=len(probs)) / 4000 - probs).abs().max() < 0.025
    assert torch.allclose(batch["agent", "action_log_prob"].flatten().exp(), probs[drawn], atol=1e-5)


@pytest.mark.parametrize("baseline", ["batch", "moving_average", "critic", "samples", "greedy", "none"])
def test_the_sampled_gradient_matches_the_exact_one(baseline):
    run = opinionated(Shelf(), num_envs=8000, baseline=baseline, entropy=0)
    probs = log_probs(run, ORDERS).exp()
    assert probs.max() > 2 * probs.min()
    exact = gradient(run, probs @ torch.tensor([float(order[0]) for order in ORDERS]))
    sampled = -gradient(run, run.learner.loss(next(run.learner.minibatches(collect(run), run.rng)))["loss_policy"])
    assert (sampled - exact).norm() < 0.15 * exact.norm()


def test_the_entropy_is_the_whole_sequences_in_value_and_gradient():
    run = opinionated(Shelf())
    joint = run.policy.actors[0](collect(run)[:, :1].expand(1, 24, 1))
    probs = joint.log_prob({ACTION: torch.tensor(ORDERS)[None, :, None, None]}).flatten().exp().detach()
    estimate, logs = probs @ joint.entropy.flatten(), log_probs(run, ORDERS)
    exact = -logs.exp() @ logs
    assert estimate.item() == pytest.approx(exact.item(), abs=1e-5) and exact < math.log(24) - 0.01
    assert torch.allclose(gradient(run, estimate), gradient(run, exact), atol=1e-5)


def test_neither_the_order_of_the_items_nor_what_pads_them_matters():
    run = opinionated(Shelf(k=2, padding=1))
    batch = collect(run)
    other = batch.clone()
    other[ITEMS] = batch[ITEMS][..., [1, 2, 0, 3], :].index_fill(-2, torch.tensor(3), 1e6)
    other[ACTION] = (batch[ACTION] + 2) % 3
    actor = run.policy.actors[0]
    assert torch.allclose(actor(batch).log_prob(batch), actor(other).log_prob(other), atol=1e-5)


def test_a_pull_of_the_last_pick_alone_goes_to_the_nearest_neighbour():
    run = trainer(Shelf(banned=3, k=3), Reinforce(steps=1), SMALL, num_envs=64)
    picker = run.policy.actors[0].pickers[0]
    picker.keys_and_queries.weight.data.zero_()
    picker.nearness.weight.data[0, 0] = 100
    # Item 0 is 0.92 from item 1 and 0.78 from item 2, which are 1.22 apart.
    assert set(map(tuple, collect(run)[ACTION].flatten(0, -2).tolist())) == {(0, 2, 1), (1, 0, 2), (2, 0, 1)}


def test_samples_that_share_an_encoding_score_as_they_would_alone():
    run = trainer(Knapsack(n_items=6, capacity=1), Reinforce(steps=2, baseline="samples", samples=4), SMALL, (0, 1))
    batch = collect(run)
    assert torch.allclose(run.policy.actors[0](batch).log_prob(batch), batch["agent", "action_log_prob"], atol=1e-5)


def test_a_seed_learns_the_same_in_a_stack():
    algo, model = Reinforce(steps=1, baseline="samples", samples=4), MLP(embedding=8, share_parameters=False)
    stacked, alone = (trainer(Shelf(n=2), algo, model, seeds) for seeds in ((0, 1), (1,)))
    ours, theirs = ([run.iterate()[-1] for _ in range(3)] for run in (stacked, alone))
    assert ours[-1] == pytest.approx(theirs[-1], rel=1e-3)


@pytest.mark.parametrize(
    ("algo", "config"),
    [
        ("mappo", {"model": "gru"}),
        ("ippo", {"model.share_parameters": False, "model.normalise": True}),
        ("reinforce", {"channel.vocab_size": 3, "algo.baseline": "samples", "algo.positive_listening": 0.1}),
    ],
)
def test_picks_train_beside_other_actions(brief, algo, config):
    run = brief(Busy(), algo, **TINY | config)
    assert run.metrics[0]["update/grad_norm_actor"] > 0
    assert marl.evaluate(marl.load(run, "last")) == run.summary["eval"]


def test_ppo_learns_short_tours(brief):
    config = {"task.n_items": 8, "num_envs": 128, "algo.steps": 1, "algo.lr": 5e-3, "eval.episodes": 200}
    run = brief("tsp", "mappo", **TINY | config | {"frames": 2560})
    # Two uniform points are 0.52 apart on average, so a random tour is 4.17 long.
    assert run.summary["eval"]["return"] > -3.1


def test_picks_train_in_any_torchrl_env(brief):
    run = brief(lambda num_envs: TransformedEnv(GameEnv(Shelf(pick_mask=rising), num_envs)), "mappo", **TINY)
    assert run.metrics[0]["update/grad_norm_actor"] > 0


@pytest.mark.slow
def test_a_step_of_a_built_in_task_reads_no_value_on_the_host():
    run = trainer(Knapsack(n_items=2), Reinforce(steps=1, baseline="greedy"), SMALL)
    minibatch, noise = next(run.learner.minibatches(collect(run), run.rng)), run.policy.draw_noise(1, 8)[0][:, 0]

    def play():
        seen = {key: x[None] for key, x in run.env.observe().items()}
        acted = run.policy.act(seen, [noise])[ACTION][0]
        step = run.env.game.step(run.env.game.reset(run.rng.split(8)), {"agent": acted}, None)
        return [step.reward, run.learner.loss(minibatch)["loss_policy"]]

    traced = trace(play, (), run.rng.device)
    assert all(map(torch.allclose, traced(), play()))


def stepped(guard, picks, **options):
    env = marl.make_env(Shelf(k=3, **options), guard=guard)
    return env.guard.admit(env.observe() | {ACTION: torch.tensor([[picks]])})[ACTION].flatten().tolist()


@pytest.mark.parametrize(
    ("picks", "options", "message", "nearest"),
    [
        ([0, 0, 3], {}, r"pick 1 must be one of \[1, 2, 3\]", [0, 1, 3]),
        ([1, 0, -1], {}, r"pick 2 must be one of \[2, 3\]", [1, 0, 2]),
        ([9, 0, 1], {}, "pick 0 must", [3, 0, 1]),
        ([0, 1, 3], {"padding": 2}, r"pick 2 must be one of \[-1\]", [0, 1, -1]),
        ([0, 2, 3], {"banned": 0}, "pick 0 must", [1, 2, 3]),
        ([2, 1, 0], {"pick_mask": rising}, r"pick 1 must be one of \[3\]", [2, 3, -1]),
    ],
)
def test_the_guard_refuses_or_mends_illegal_picks(picks, options, message, nearest):
    with pytest.raises(IllegalAction, match=message):
        stepped("strict", picks, **options)
    assert stepped("project", picks, **options) == stepped("strict", nearest, **options) == nearest


class Blind(Shelf):
    def specs(self):
        return {"agent": marl.Agents(super().specs()["agent"].observation, marl.picks(3))}


def counts(items, indices):
    return indices


@pytest.mark.parametrize(
    ("game", "message"),
    [
        (Blind(), r"'items' of shape \[3, feature\]"),
        (Shelf(k=5), "k <= n"),
        (Shelf(pick_mask=lambda items, indices: None), "by import path"),
        (Shelf(pick_mask=counts), r"must give bool \[8, 4\], got int64"),
    ],
)
def test_what_cannot_be_picked_from_is_refused(brief, game, message):
    with pytest.raises(marl.UserError, match=message):
        brief(game, "reinforce", **TINY)
