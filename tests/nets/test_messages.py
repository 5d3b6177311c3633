import itertools

import pytest
import torch

import marl
from marl.algorithms.gumbel import Gumbel
from marl.algorithms.ppo import MAPPO
from marl.config.choices import choices
from marl.config.schema import build_section
from marl.games.referential import Referential
from marl.nets.models import MLP
from marl.nets.stacking import split_state
from marl.partners.learners import make_policy
from marl.randomness import Random
from tests.support.shortcuts import collect, trainer

ARCHITECTURES = ["mlp", "gru", "lstm", "transformer"]
GAME = Referential(vocab_size=3, message_length=3, variable_length=True)
SAID, HEARD = ("speaker", "action"), ("listener", "observation", "message")


def prepared(architecture, num_envs, game=GAME):
    run = trainer(
        game, MAPPO(steps=2, minibatches=1), MLP(speaker=architecture, listener=architecture), num_envs=num_envs
    )
    batch = collect(run)[:, :, :1].clone()
    # The same situation in every env, and a policy that is far from uniform.
    batch = batch[:, :1].expand(1, num_envs, 1).clone()
    run.policy.actors[0].body.last.weight.data *= 8
    return run.policy.actors, batch


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_the_probabilities_of_all_messages_sum_to_one_and_samples_follow_them(architecture):
    messages = [m for m in itertools.product(range(3), repeat=3) if all(a or not b for a, b in itertools.pairwise(m))]
    (speaker, _), batch = prepared(architecture, len(messages))
    probs = speaker(batch).log_prob({SAID: torch.tensor(messages).view(1, -1, 1, 1, 3)}).exp().flatten()
    assert len(messages) == 15 and probs.sum().item() == pytest.approx(1, abs=1e-5)
    joint, rng = speaker(batch[:, :1].expand(1, 6000, 1)), Random.from_seeds([0])
    sampled = joint.sample(rng.uniform(6000, 1, 1, 3))[SAID].view(-1, 1, 3)
    assert joint.entropy.mean().item() == pytest.approx(-(probs * probs.log()).sum().item(), abs=0.05)
    for drawn in (sampled, joint.relaxed(rng).view(-1, 1, 3, 3).argmax(-1)):
        torch.testing.assert_close((drawn == torch.tensor(messages)).all(-1).float().mean(0), probs, atol=0.025, rtol=0)


@pytest.mark.parametrize("relaxed", [False, True])
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_the_entropys_gradient_is_on_average_that_of_the_entropy_over_all_messages(architecture, relaxed):
    messages = [m for m in itertools.product(range(3), repeat=3) if all(a or not b for a, b in itertools.pairwise(m))]
    (speaker, _), batch = prepared(architecture, len(messages))
    batch[SAID] = torch.tensor(messages).view(1, -1, 1, 1, 3)
    joint, log_probs = speaker(batch), speaker(batch).log_prob(batch)
    if relaxed:
        joint.heads[0].straight_through(batch[SAID])
    exact, estimate = -(log_probs.exp() * log_probs).sum(), (log_probs.exp().detach() * joint.entropy).sum()
    torch.testing.assert_close(estimate, exact)
    torch.testing.assert_close(*(torch.autograd.grad(x, list(speaker.parameters())) for x in (estimate, exact)))


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_symbols_after_the_end_reach_neither_the_listener_nor_the_loss(architecture):
    (speaker, listener), batch = prepared(architecture, 3)
    batch[SAID] = batch[HEARD] = torch.tensor([[1, 0, 2], [1, 0, 1], [2, 0, 1]]).view(1, 3, 1, 1, 3)
    joint = speaker(batch)
    for values in (joint.log_prob(batch)[0], listener(batch).heads[0].scores[0]):
        torch.testing.assert_close(values[0], values[1])
        assert not torch.allclose(values[0], values[2])
    torch.testing.assert_close(joint.entropy[0, 0], joint.entropy[0, 1])


@pytest.mark.parametrize("architecture", ARCHITECTURES[1:])
def test_a_symbol_depends_on_the_symbols_before_it_only(architecture):
    (speaker, _), batch = prepared(architecture, 2, Referential(message_length=3))
    scores = speaker(batch).heads[0].given(torch.tensor([[5, 1, 2], [5, 9, 2]]).view(1, 2, 1, 1, 3)).scores[0, :, 0, 0]
    torch.testing.assert_close(scores[0, :2], scores[1, :2])
    assert not torch.allclose(scores[0, 2], scores[1, 2])


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_a_seed_in_a_stack_is_that_seed_alone(architecture):
    model, game = MLP(speaker=architecture, listener=architecture), Referential(variable_length=True, noise=0.2)
    runs = [trainer(game, Gumbel(steps=2), model, seeds=seeds) for seeds in ((1, 2), (2,))]
    assert runs[0].iterate()[1] == pytest.approx(runs[1].iterate()[0], rel=1e-3, abs=1e-6)
    gradients = [{name: p.grad for name, p in run.policy.named_parameters()} for run in runs]
    torch.testing.assert_close(split_state(gradients[0], 1, 2), gradients[1], atol=1e-5, rtol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize("algo", choices("algo"))
def test_every_algorithm_trains_every_speaker_and_listener(brief, algo, architecture):
    config = {"model.speaker": architecture, "model.listener": architecture, "model.message_size": 8, "frames": 32}
    run = brief("referential", algo, **config, **{"task.variable_length": True, "task.length_cost": 0.01})
    policy = marl.load(run)
    fresh = make_policy(
        Random.from_seeds([0]).fork("policy"), policy.contract, build_section(run.config, "algo"), policy.model, {}
    )
    before = fresh.state_dict()
    unchanged = [name for name, p in policy.state_dict().items() if "weight" in name and torch.equal(p, before[name])]
    # In a group of one, MAT has no earlier action and no other agent to attend to.
    idle = ("embed_action", "coder.0.query") if algo == "mat" else ()
    assert [name for name in unchanged if not any(part in name for part in idle)] == []
    assert marl.evaluate(policy) == run.summary["eval"]
