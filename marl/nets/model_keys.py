"""Find the keys of a model that took effect in the networks which were built from it."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import nn

from marl.nets.actor import Actor, BaseActor
from marl.nets.body import Body
from marl.nets.encoders import (
    CustomEncoder,
    Encoder,
    ImageEncoder,
    MessageEncoder,
    SetEncoder,
    TextEncoder,
    VectorEncoder,
)
from marl.nets.layers import TransformerLayer
from marl.nets.messages import Speaker
from marl.nets.models import ModelConfig
from marl.nets.pointer import ItemEncoder
from marl.nets.stacking import MLP
from marl.nets.team import TeamEncoder
from marl.settings import parameters_of


def keys_used_by(model: ModelConfig, networks: Sequence[nn.Module]) -> set[str]:
    """Return those of the keys in `model.needs` that act on an actor, or on critics."""
    parts = [part for network in networks for part in network.modules()]

    def has(kinds: Any, test: Callable[[Any], Any] = lambda part: True) -> bool:
        return any(isinstance(part, kinds) and test(part) for part in parts)

    def messages_take(argument: str) -> bool:
        return has((Speaker, MessageEncoder), lambda part: argument in parameters_of(type(part.module)))

    has_layers = has(Actor, lambda actor: actor.model.network is None)
    points = has(Actor, lambda actor: any(actor.points))
    has_hidden_layer = has(MLP, lambda mlp: mlp.hidden) or has(TransformerLayer)
    used = {
        "hidden": (has_layers and not has(Body)) or (has(Encoder) and not has_layers and model.critic_hidden is None),
        "critic_hidden": has(Encoder) and not has_layers,
        "activation": has_hidden_layer or points or messages_take("activation"),
        "embedding": has((ItemEncoder, SetEncoder, ImageEncoder, TextEncoder)) or points,
        "attention_layers": has(ItemEncoder),
        "speaker": has(Speaker),
        "listener": has(MessageEncoder),
        "message_size": messages_take("size") or has(Speaker, lambda part: not hasattr(part.module, "context_size")),
        "share_parameters": has(BaseActor, lambda actor: actor.group.n_agents > 1 and actor.group.shared),
        "agent_id": has(Encoder, lambda encoder: encoder.n_agents > 1),
        "normalise": has(VectorEncoder, lambda encoder: encoder.moments is not None),
        "encoder": has(CustomEncoder),
        "memory_size": has(Encoder, lambda encoder: encoder.state_size) or has(TeamEncoder),
        "recurrent": has(TeamEncoder, lambda encoder: encoder.group.memory),
    }
    of_bodies = {key for part in parts if isinstance(part, Body) for key in parameters_of(type(part.module))}
    return {key for key, acts in used.items() if acts or key in of_bodies}
