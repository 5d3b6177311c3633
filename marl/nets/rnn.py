"""GRU and LSTM cells whose parameters have a leading `member` dimension, one for each seed or unshared agent."""

import torch
from torch import Tensor, nn

from marl.kernels.recurrence import recur
from marl.nets.stacking import Linear
from marl.precision import in_bf16
from marl.randomness import Random


class RNNCell(nn.Module):
    """A GRU or LSTM cell. Its state is one tensor of `state_size` features; the first `size` are the output."""

    def __init__(self, rng: Random, n_in: int, size: int, cell: str) -> None:
        super().__init__()
        self.size = size
        self._lstm = cell == "lstm"
        self.state_size = 2 * size if self._lstm else size
        gates = (4 if self._lstm else 3) * size
        self.from_input = Linear(rng, n_in, gates)
        self.from_state = Linear(rng, size, gates)

    def forward(self, x: Tensor, state: Tensor) -> Tensor:
        """Return the next state, given an input `[member, ..., n_in]` and a state `[member, ..., state_size]`."""
        lead, members = torch.broadcast_shapes(x.shape[:-1], state.shape[:-1]), len(self.from_state.weight)
        inputs = self.from_input(x).expand(*lead, -1).reshape(members, -1, 1, 1, self.from_state.weight.shape[2])
        return self._recur(inputs, state.expand(*lead, -1).reshape(members, -1, 1, self.state_size)).view(*lead, -1)

    def unroll(self, x: Tensor, state: Tensor, is_init: Tensor) -> Tensor:
        """Return the state after each step of `x[member, env, time, agent, n_in]`, zeroing it first where `is_init`."""
        keep = (~is_init).float().expand(*x.shape[:-1], 1)[..., 0]
        return self._recur(self.from_input(x), state.expand(*x[:, :, 0].shape[:-1], -1), keep)

    def read(self, x: Tensor, present: Tensor | None) -> Tensor:
        """Encode a sequence `[member, ..., symbol, n_in]` and return the final output.

        `present` is a soft mask: it weights each symbol's update of the state, from 0 (skip) to 1.
        """
        shape = len(self.from_state.weight), -1, x.shape[-2], 1
        inputs = self.from_input(x)
        present = None if present is None else present.expand(x.shape[:-1]).reshape(shape)
        states = self._recur(inputs.view(*shape, inputs.shape[-1]), None, None, present)
        return states[:, :, -1, 0, : self.size].reshape(*x.shape[:-2], self.size)

    def _recur(self, inputs: Tensor, state: Tensor | None, *masks: Tensor | None) -> Tensor:
        weight, bias = self.from_state.weight, self.from_state.bias
        # A forget-gate bias of 1 makes an untrained cell keep its state (Jozefowicz et al. 2015).
        forgets = torch.arange(bias.shape[2], device=bias.device) // self.size == 1 if self._lstm else None
        return recur(
            inputs,
            state,
            weight.bfloat16() if in_bf16() else weight,
            bias if forgets is None else bias + forgets,
            *masks,
        )
