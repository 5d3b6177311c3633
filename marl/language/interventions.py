"""Tampering with messages, to see whether the listener needs them."""

from typing import Literal

from torch import Tensor

Intervention = Literal["mute", "shuffle"]


def intervene(kind: Intervention, messages: Tensor, silence: Tensor) -> Tensor:
    """Replace `messages[env, ...]` with `silence`, or with those of another env.

    Envs are independent, so the neighbour's message is as good as a random one's. Unlike a fresh permutation
    at each step, it keeps a whole episode's messages together and never gives an env its own.
    """
    return silence.expand_as(messages).clone() if kind == "mute" else messages.roll(1, 0)
