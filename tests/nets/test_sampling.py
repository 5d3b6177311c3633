"""No sampler takes a value of probability 0, in whatever order a device adds its sums."""

import pytest
import torch

import marl
from marl.nets.distributions import inverse_cdf
from tests.support import probes


@pytest.fixture(autouse=True)
def sums_that_round_otherwise(monkeypatch):
    """As on a GPU, each entry of a running sum has a rounding error of its own. Here it is a large one."""
    exact, generator = torch.Tensor.cumsum, torch.Generator().manual_seed(0)

    def cumsum(x, *arguments, **named):
        sums = exact(x, *arguments, **named)
        return sums * (1 + 0.05 * torch.randn(sums.shape, generator=generator)) if sums.is_floating_point() else sums

    monkeypatch.setattr(torch.Tensor, "cumsum", cumsum)
    monkeypatch.setattr(torch, "cumsum", cumsum)


def test_the_extremes_of_the_noise_take_values_that_have_weight():
    weights = torch.tensor([0, 0.2, 0, 0, 0.5, 0.3, 0, 0]).expand(3000, -1)
    noise = torch.tensor([2.0**-24, 0.2, 1 - 2.0**-24]).repeat(1000)
    assert inverse_cdf(weights, noise).unique().tolist() == [1, 4, 5]


JOBS = {
    "logits": (probes.Masked(), "mappo", {}),
    "action values": (probes.Masked(), "iql", {}),
    "exploring": (probes.Masked(), "maddpg", {}),
    "a pointer": ("tsp", "reinforce", {"task.n_items": 6, "model.attention_layers": 1, "algo.samples": 2}),
    "a random partner": ("hanabi", "mappo", {"callbacks": [marl.SelfPlay()]}),
    "a random picker": ("shopping", "mappo", {"groups.listener.policy": "random"}),
}


@pytest.mark.parametrize("name", JOBS)
def test_the_guard_finds_no_masked_action(name, brief):
    task, algo, config = JOBS[name]
    assert (
        brief(
            task,
            algo,
            num_envs=32,
            frames=256,
            **config,
            **{"algo.buffer_size": 256} if algo in ("iql", "maddpg") else {},
        ).summary["status"]
        == "finished"
    )
