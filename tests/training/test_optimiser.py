import torch
from torch import nn

from marl.algorithms.base import Algorithm
from marl.nets.stacking import MLP
from marl.randomness import Random
from marl.training.optimiser import Optimiser


def test_each_seed_takes_the_steps_of_torchs_adam_with_its_own_rate_and_limit():
    algos = [Algorithm(lr=0.01, max_grad_norm=0.1), Algorithm(lr=0.2, max_grad_norm=100)]
    x = Random.from_seeds([5]).normal(7, 3)
    stacked = MLP(Random.from_seeds([0, 1]), (3, 4, 2), "tanh")
    optimiser = Optimiser(nn.ModuleDict({"actor": stacked}), algos, x.device)
    for _ in range(5):
        optimiser.differentiate(stacked(x.expand(2, -1, -1)).square().sum((1, 2)))
        optimiser.step()
    for seed, algo in enumerate(algos):
        alone = MLP(Random.from_seeds([seed]), (3, 4, 2), "tanh")
        adam = torch.optim.Adam(alone.parameters(), algo.lr)
        for _ in range(5):
            adam.zero_grad()
            alone(x).square().sum().backward()
            nn.utils.clip_grad_norm_(alone.parameters(), algo.max_grad_norm)
            adam.step()
        for ours, theirs in zip(stacked.parameters(), alone.parameters(), strict=True):
            torch.testing.assert_close(ours[seed], theirs[0], rtol=1e-4, atol=1e-5)
