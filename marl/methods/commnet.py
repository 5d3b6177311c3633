"""CommNet (Sukhbaatar et al. 2016). In each round of a step:

    c_j = the mean of h_i over the other agents i
    h_j = GRU(x_j + C c_j, h_j)

The first round sends the state of the step before. Departure: the module is always a GRU, where the paper tries an MLP,
an RNN and an LSTM.
"""

from collections.abc import Callable

from torch import Tensor, nn

import marl
from marl.layers import Linear, RNNCell, weighted_sum


class CommNet(marl.TeamModel):
    """Each agent hears the mean of the others' states."""

    idle_keys = marl.TeamModel.idle_keys  # The cell reads none of the keys that can be idle.

    def make_cell(self, rng: marl.Random) -> nn.Module:
        return CommNetCell(rng, self.memory_size, self.rounds)


class CommNetCell(nn.Module):
    def __init__(self, rng: marl.Random, size: int, rounds: int) -> None:
        super().__init__()
        self.read = nn.ModuleList(Linear(rng, size, size) for _ in range(rounds))
        self.gru = RNNCell(rng, size, size, "gru")

    def forward(self, code: Tensor, state: Tensor, send: Callable[..., tuple[Tensor, Tensor]]) -> Tensor:
        for read in self.read:
            messages, reaches = send(state)
            mean = weighted_sum(reaches, messages) / reaches.sum(-1, keepdim=True).clamp_min(1)
            state = self.gru(code + read(mean), state)
        return state
