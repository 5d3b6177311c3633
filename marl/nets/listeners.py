"""Listeners: encoders for messages."""

import math

import torch
from torch import Tensor, nn

from marl.envs.spaces import Space
from marl.nets.attention import TransformerLayer
from marl.nets.memory import Memory
from marl.nets.models import MLP
from marl.nets.senses import Sense
from marl.nets.stacking import Linear
from marl.randomness import Random


class Listener(Sense):
    """The MLP listener: it passes the symbols on, one-hot. Each of several messages is encoded alone.

    A message is integers `[..., symbol]`, or from a loss that needs its gradient, floats
    `[..., symbol * vocab_size]`. Either way, positions after its end are rows of zeros.
    """

    def __init__(self, rng: Random, space: Space, model: MLP) -> None:
        super().__init__()
        self.spaces = (space,)
        self.label = f"{model.listener} listener"
        size = space.shape[-1] * space.n if model.listener == "mlp" else model.message_size
        self.n_out = math.prod(space.shape[:-1]) * size

    def forward(self, value: Tensor) -> Tensor:
        space = self.spaces[0]
        symbols = value.unflatten(-1, (-1, space.n)) if value.is_floating_point() else space.symbols(value)
        return self.encode(symbols).reshape(*value.shape[: value.ndim - len(space.shape)], self.n_out)

    def encode(self, symbols: Tensor) -> Tensor:
        return symbols


class RecurrentListener(Listener):
    def __init__(self, rng: Random, space: Space, model: MLP) -> None:
        super().__init__(rng, space, model)
        self.cell = Memory(rng, space.n, model.message_size, model.listener)

    def encode(self, symbols: Tensor) -> Tensor:
        return self.cell.read(symbols, symbols.sum(-1) if self.spaces[0].message == "eos" else None)


class TransformerListener(Listener):
    def __init__(self, rng: Random, space: Space, model: MLP) -> None:
        super().__init__(rng, space, model)
        self.positions = nn.Buffer(torch.eye(space.shape[-1], device=rng.device), persistent=False)
        self.embed = Linear(rng, space.n + space.shape[-1], model.message_size, gain=2)
        self.layer = TransformerLayer(rng, model.message_size, model.activation)

    def encode(self, symbols: Tensor) -> Tensor:
        present = symbols.sum(-1)
        tokens = self.embed(torch.cat([symbols, self.positions.expand(*symbols.shape[:-1], -1)], -1))
        pooled = (self.layer(tokens, tokens, present) * present.unsqueeze(-1)).sum(-2)
        return pooled / present.sum(-1, keepdim=True).clamp_min(1)


def listener_for(rng: Random, space: Space, model: MLP) -> Listener:
    return {"mlp": Listener, "transformer": TransformerListener}.get(model.listener, RecurrentListener)(
        rng, space, model
    )
