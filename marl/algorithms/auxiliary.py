"""Auxiliary losses: terms that any algorithm minimises beside its own."""

from collections.abc import Mapping
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor, nn

from marl.errors import UserError
from marl.nets.modules import MemberMap, tensors_of
from marl.nets.policy import Policy
from marl.nets.views import ActorView, for_seed
from marl.settings import NonNegative, Settings, in_effect, shown


class AuxiliaryLoss(Settings):
    """A term that is added to the algorithm's loss. Annotated class attributes are its config keys."""

    weight: NonNegative = 1.0

    def loss(self, batch: TensorDictBase, actors: Mapping[str, ActorView]) -> Tensor:
        """A scalar, from one run's minibatch `[sequence, time]` and its actors by group."""
        raise NotImplementedError


class _OneSeed(nn.Module):
    def __init__(self, term: AuxiliaryLoss, policy: Policy) -> None:
        super().__init__()
        self.term = term
        self.views = nn.ModuleList(ActorView(for_seed(a, 0, policy.stack), policy.contract) for a in policy.actors)

    def forward(self, entries: dict[str, Any], size: torch.Size) -> Tensor:
        views: Any = self.views
        label = type(self.term).__name__
        value = self.term.loss(TensorDict(entries, size), {view.name: view for view in views})
        if not isinstance(value, Tensor) or value.ndim:
            got = f"shape {list(value.shape)}" if isinstance(value, Tensor) else shown(value)
            raise UserError(f"{label}.loss must return a scalar tensor, such as a mean; got {got}.")
        return value


class StackedLoss:
    """Computes an auxiliary loss for every seed of a stack, `[stack]`."""

    def __init__(self, term: AuxiliaryLoss, policy: Policy) -> None:
        self.term, self._stack = term, policy.stack
        for name, x in (item for owner in (term, *type(term).__mro__) for item in vars(owner).items()):
            if isinstance(x, nn.Module) and any(weight.requires_grad for weight in x.parameters()):
                raise UserError(
                    f"{type(term).__name__}.{name} would not be trained. Put it in your own network, and return its "
                    "output beside the action."
                )
        self._one, self._map = _OneSeed(term, policy), MemberMap(type(term).__name__)
        everyone = nn.ModuleList(ActorView(actor, policy.contract) for actor in policy.actors)
        own = tensors_of(self._one.views)
        self._weights = {
            f"views.{name}": (x, own[name].shape)
            for name, x in tensors_of(everyone).items()
            if x.shape != own[name].shape
        }

    def __call__(self, minibatch: TensorDictBase) -> Tensor:
        def one(weights: dict[str, Tensor], entries: dict[str, Any]) -> Tensor:
            arguments = entries, minibatch.batch_size[1:]
            return torch.func.functional_call(self._one, weights, arguments) if weights else self._one(*arguments)

        weights = {name: x.view(self._stack, *shape) for name, (x, shape) in self._weights.items()}
        value = self._map(one, weights, minibatch.to_dict())
        if torch.is_grad_enabled() and not value.requires_grad and in_effect(self.term.weight) and value.any():
            raise UserError(
                f"{type(self.term).__name__}.loss has no gradient, so it would change nothing. Compute it from "
                "actors[GROUP](batch), not from the batch's stored values. To log it only, set its weight to 0."
            )
        return self.term.weight * value
