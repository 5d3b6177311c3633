"""A network that takes `rng` draws the same numbers in acting and in learning."""

import pytest
import torch
from torch import nn
from torchrl.data import Categorical

import marl
from marl.games.referential import Referential
from marl.games.spread import Spread
from marl.methods.vq_vib import VQVIBSpeaker
from marl.nets.models import MLP
from tests.support.shortcuts import assert_identical_runs, collect, trainer


class Noisy(nn.Module):
    def __init__(self, action):
        super().__init__()
        self.shape = (*action.shape, action.n)
        self.latent, self.logits = nn.LazyLinear(8), nn.Linear(8, action.shape.numel() * action.n)

    def forward(self, observation, rng):
        return self.logits(self.latent(observation) + 3 * rng.normal(8)).unflatten(1, self.shape)


class NoisyGroup(Noisy):
    def forward(self, observation, active, rng):
        return self.logits(self.latent(observation) + 3 * rng.normal(active.shape[1], 8))


class NoisyMemory(Noisy):
    def forward(self, observation, memory, rng):
        state = (self.latent(observation) + rng.normal(8) + (0 if memory is None else memory)).tanh()
        return self.logits(state), state


class NoisyBody(nn.Module):
    def __init__(self, n_in, n_out):
        super().__init__()
        self.layer = nn.Linear(n_in, n_out)

    def forward(self, features, rng):
        return self.layer(features) + rng.normal(1) * rng.uniform(self.layer.out_features)


class NoisySpeller(nn.Module):
    def __init__(self, action, size):
        super().__init__()
        self.layer = nn.Linear(size, action.n)

    def forward(self, context, previous, rng):
        return self.layer(context) + rng.normal(previous.shape[1]), None


@pytest.mark.parametrize(
    ("task", "model"),
    [
        (Spread(), MLP(network=Noisy)),
        (Spread(), MLP(network=Noisy, share_parameters=False)),
        (Spread(), MLP(network=NoisyGroup)),
        (Spread(), MLP(network=NoisyMemory)),
        (Spread(), MLP(body=NoisyBody, share_parameters=False)),
        (Referential(), MLP(speaker=NoisySpeller)),
    ],
)
def test_the_first_ratio_is_1_in_shuffled_minibatches_and_only_with_the_recorded_noise(task, model):
    run = trainer(task, marl.MAPPO(steps=4), model, seeds=[0, 1])
    minibatch = run.learner.fetch(next(run.learner.minibatches(collect(run), run.rng)))
    assert run.learner.loss(minibatch)["kl"].abs().max() < 1e-9
    minibatch[run.policy.actors[0].group.name, "noise_seed"] += 1
    assert run.learner.loss(minibatch)["kl"].min() > 1e-3


class OnlyNoise(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(()))

    def forward(self, observation, rng):
        return self.scale * rng.normal(5)


def test_each_agent_env_step_and_seed_has_its_own_normal_noise_whatever_the_stack():
    def noise(seeds):
        run = trainer(Spread(), marl.MAPPO(steps=8), MLP(network=OnlyNoise), seeds, num_envs=32)
        return run.policy.actors[0](collect(run)).heads[0].raw.detach()

    both = noise([0, 1])
    assert len(both.flatten(0, -2).unique(dim=0)) == 2 * 32 * 8 * 3 and noise([1]).equal(both[1:])
    assert abs(both.mean()) < 0.04 and abs(both.std() - 1) < 0.03


@pytest.mark.sampled(every=2)
@pytest.mark.parametrize("algo", ["gumbel", "mappo", "maddpg", "qmix", "dial", "pqn"])
def test_a_reparameterised_speaker_trains_resumes_and_evaluates_the_same_again(brief, algo):
    keys = {"groups": {"speaker": {"network": Noisy}}}
    run = marl.resume(brief(algo=algo, **keys), frames=128)
    assert_identical_runs(run, brief(algo=algo, frames=128, **keys))
    assert marl.evaluate(marl.load(run)) == run.summary["eval"]


def test_such_a_speaker_can_be_asked_for_samples(brief):
    policy, things = marl.load(brief(groups={"speaker": {"network": Noisy}})), [(0, 0, 0)] * 20
    assert len(marl.speak(policy, things).unique(dim=0)) > 5
    assert marl.speak(policy, things).equal(marl.speak(policy, things))


def test_exporting_it_is_refused_with_the_cause(brief):
    with pytest.raises(marl.UserError, match="takes `rng`"):
        marl.export_policy(brief("spread", model={"network": Noisy}), "exported")


@pytest.mark.parametrize("name", ["fork", "draw"])
def test_the_operations_that_a_gpu_draws_with_can_be_stacked(name):
    operation, keys, counter = getattr(torch.ops.marl, name), torch.arange(6).view(2, 3, 1), torch.arange(4)
    assert torch.vmap(operation, (0, None))(keys, counter).equal(operation(keys, counter))
    assert torch.vmap(operation, (None, 0))(keys, counter).equal(operation(keys, counter.view(4, 1, 1, 1)))


def test_the_loss_of_vq_vib_by_hand():
    speaker = VQVIBSpeaker(Categorical(3, (1,)), beta=0.5, code_size=2, commitment=0.25, weight=0.1)
    speaker.codebook.data = torch.tensor([[0.0, 0], [9, 0], [0, 9]])
    mean, deviation = torch.tensor([[8.0, 1]]), torch.tensor([[0.5, 0.25]])
    context = torch.cat([mean, deviation.log() + 2], 1)
    symbol, _, loss = speaker(context, None, 0, marl.Random.from_seeds([0]))
    vector = mean + deviation * marl.Random.from_seeds([0]).normal(2)
    normal = torch.distributions.Normal
    kl = torch.distributions.kl_divergence(normal(mean, deviation), normal(0, 1)).sum()
    assert symbol.tolist() == [[0, 1, 0]]
    assert loss.item() == pytest.approx(0.5 * kl + 0.1 * 1.25 * (vector - torch.tensor([9, 0])).square().sum())


@pytest.mark.slow
def test_vq_vib_learns_to_signal_unless_complexity_costs_too_much():
    def success(beta):
        keys = {"model.speaker": "vq_vib", "model.speaker.beta": beta, "eval.episodes": 500}
        run = marl.train("referential", "gumbel", frames=120_000, progress=False, device="cpu", compile=False, **keys)
        return run.summary["eval"]["success"]

    assert success(0.001) > 0.6 and success(10) < 0.3  # Chance is 0.2.
