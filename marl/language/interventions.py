"""Tampering with messages, to see whether the listener needs them."""

from typing import Literal

from torch import Tensor

Intervention = Literal["mute", "shuffle"]


def intervene(kind: Intervention, messages: Tensor, active: Tensor, silence: Tensor) -> Tensor:
    """Replace `messages[env, agent, ...]` with `silence`, or with what that agent says in another env.

    Envs are independent, so the neighbour's message is as good as a random one's. Unlike a fresh permutation
    at each step, it keeps a whole episode's messages together. Only envs in which the agent is `active` take
    part, as the others hold placeholders.
    """
    if kind == "mute":
        return silence.expand_as(messages).clone()
    shuffled = messages.clone()
    for agent, speaks in enumerate(active.unbind(1)):
        shuffled[speaks, agent] = messages[speaks, agent].roll(1, 0)
    return shuffled
