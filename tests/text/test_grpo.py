import types

import pytest
import torch
from tensordict import TensorDict
from torchrl.envs import set_exploration_type
from torchrl.objectives.llm import GRPOLoss

import marl
from marl import parts
from marl.methods.grpo import GRPO, group_advantage


def test_advantages_compare_the_plays_of_one_episode_in_which_the_agent_had_that_turn():
    returns = torch.tensor([1.0, 2, 3, 9, 0.1, 0.1, 0.1, 0.1]).view(1, 8, 1, 1)
    active = torch.tensor([True] * 3 + [False] + [True] * 4).view(1, 8, 1, 1)
    found = group_advantage(2 * returns, active, GRPO(samples=4)).flatten()
    assert found[:4].tolist() == pytest.approx([-1, 0, 1, 0], abs=1e-4) and not found[4:].any()
    unscaled = group_advantage(2 * returns, active, GRPO(samples=4, scale_advantages=False))
    assert unscaled.flatten()[:4].tolist() == [-2, 0, 2, 0]


def test_a_turn_gets_the_rewards_from_it_to_the_end_of_its_episode():
    reward, done = torch.tensor([1.0, 2, 4, 8]).view(1, 1, 4, 1), torch.tensor([0, 1, 0, 1]).bool().view(1, 1, 4, 1)
    assert parts.returns_to_go(reward, done, 0.5).flatten().tolist() == [2, 2, 8, 8]


def test_the_loss_and_its_gradient_are_those_of_torchrl(talk):
    run = talk("speaker", frames=0, **{"task.words": ["red", "cat"], "groups.listener.policy": "random"})
    policy, rng = marl.load(run), marl.Random.from_seeds([0])
    with torch.no_grad(), set_exploration_type("random"):
        played = marl.make_env(run.config["task"], num_envs=16).rollout(2, policy)
    batch, speaker = policy.contract.read_batch(played, policy.extras), policy.for_groups("speaker")
    tokens = parts.Tokens(policy, "speaker", batch)
    old, base = (tokens.log_prob.detach() + 0.3 * rng.normal(16, 2, 1, 3) for _ in range(2))
    advantage = rng.normal(16, 2, 1)
    batch.update({"advantage of speaker": advantage, "old of speaker": old, "base of speaker": base})
    ours = GRPO(steps=2, kl=0.3, epochs=2).make_learner(rng, speaker, 16).loss(batch)

    def turn(x):
        return x[0, :, 0, 0]

    mask = turn(tokens.counts)
    dist = types.SimpleNamespace(mask=mask, log_prob=lambda _: turn(tokens.log_prob))
    actor = torch.nn.Linear(1, 1)
    actor._get_sft_dist = actor.get_dist = lambda *_, **__: dist
    given = {
        ("tokens", "full"): turn(batch["speaker", "action"]),
        ("log_probs", "full"): turn(old),
        ("next", "ref_log_probs", "full"): turn(base),
        "advantage": turn(advantage).view(16, 1, 1),
    }
    theirs = GRPOLoss(actor, entropy_bonus=False, kl_to_ref_coeff=0.3)(TensorDict(given, [16]))
    assert 0 < ours["clip_fraction"] < 1 and 16 < mask.sum() < 48
    kl = theirs.loss_kl_to_ref / mask.float().mean()  # TorchRL counts padding in this mean.
    for name, expected in (("loss_policy", theirs.loss_objective), ("loss_kl", kl)):
        torch.testing.assert_close(ours[name][0], expected)
        gradients = (
            torch.autograd.grad(x, list(speaker.parameters()), retain_graph=True) for x in (ours[name], expected)
        )
        torch.testing.assert_close(*gradients)


def test_skipping_the_turns_without_an_advantage_changes_no_gradient(talk):
    # So small a bonus changes nothing, but has every turn read.
    norms = [talk("speaker", frames=16, **{"algo.entropy": x}).metrics[0]["update/grad_norm_actor"] for x in (0, 1e-12)]
    assert norms[0] == pytest.approx(norms[1], rel=1e-4) and norms[0] > 0


@pytest.mark.parametrize("variable_length", [False, True])
def test_the_temperature_divides_the_logits_in_acting_and_in_the_loss(brief, variable_length):
    class Compare(marl.Callback):
        def on_batch(self, training, batch):
            policy, batch = training.policy, batch.unsqueeze(0)
            for actor in policy.actors:
                name = actor.group.name
                found = parts.Tokens(policy, name, batch).log_prob.sum(-1)
                torch.testing.assert_close(found, batch[name, "action_log_prob"])
                cold = actor(batch).heads[0].scores[:, :, :, :, 0]
                actor.temperature = 1
                torch.testing.assert_close(cold, actor(batch).heads[0].scores[:, :, :, :, 0] * 4)
                actor.temperature = 0.25
            training.log(compared=1)

    keys = {"algo.samples": 2, "algo.temperature": 0.25, "task.variable_length": variable_length}
    assert brief(algo="grpo", callbacks=[Compare()], **keys).metrics[0]["compared"]


def test_small_networks_learn_the_default_game():
    keys = {"frames": 150_000, "eval.episodes": 500, "progress": False, "compile": False, "device": "cpu"}
    assert marl.train("referential", "grpo", **keys).summary["eval"]["success"] > 0.6  # Chance is 0.2.


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"algo.samples": 3}, "num_envs must be a multiple"),
        ({"task": "spread", "task.max_steps": 5}, "equally long and end with the rollout"),
        ({"task": "spread", "task.continuous_actions": True, "algo.temperature": 2}, "no temperature"),
    ],
)
def test_what_it_cannot_do_is_refused(brief, keys, message):
    with pytest.raises(marl.UserError, match=message):
        brief(algo="grpo", **{"algo.samples": 2} | keys)
