"""Auxiliary losses: terms that any algorithm minimises beside its own."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor, nn

from marl.errors import UserError
from marl.nets.actor import BaseActor
from marl.nets.policy import Policy
from marl.nets.stacking import Stacker, tensors_of
from marl.nets.views import ActorView, for_seed
from marl.settings import NonNegative, Settings, in_effect, shown
from marl.specs.contract import Contract


class AuxiliaryLoss(Settings):
    """A term that is added to the algorithm's loss. Annotated class attributes are its config keys."""

    weight: NonNegative = 1.0

    def loss(self, batch: TensorDictBase, actors: Mapping[str, ActorView]) -> Tensor:
        """A scalar, from one run's minibatch `[sequence, time]` and its actors by group."""
        raise NotImplementedError


class _Term(nn.Module):
    """An auxiliary loss as a plain module, whose weights are those of the actors."""

    def __init__(self, term: AuxiliaryLoss, actors: Iterable[BaseActor], contract: Contract) -> None:
        super().__init__()
        self.term = term
        self.views = nn.ModuleList(ActorView(actor, contract) for actor in actors)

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
        self.term, self._stacker = term, Stacker(type(term).__name__)
        for name, x in (item for owner in (term, *type(term).__mro__) for item in vars(owner).items()):
            if isinstance(x, nn.Module) and any(weight.requires_grad for weight in x.parameters()):
                raise UserError(
                    f"{type(term).__name__}.{name} would not be trained. Put it in your own network, and return its "
                    "output beside the action."
                )
        self._first = _Term(term, (for_seed(actor, 0, policy.stack) for actor in policy.actors), policy.contract)
        shapes = {name: x.shape for name, x in tensors_of(self._first).items()}
        everyone = tensors_of(_Term(term, policy.actors, policy.contract))
        self._tensors = {name: (x, shapes[name]) for name, x in everyone.items() if x.shape != shapes[name]}

    def __call__(self, minibatch: TensorDictBase) -> Tensor:
        value = self._stacker.run(self._first, self._tensors, (minibatch.to_dict(), minibatch.batch_size[1:]), {})
        if torch.is_grad_enabled() and not value.requires_grad and in_effect(self.term.weight) and value.any():
            raise UserError(
                f"{type(self.term).__name__}.loss has no gradient, so it would change nothing. Compute it from "
                "actors[GROUP](batch), not from the batch's stored values. To log it only, set its weight to 0."
            )
        return self.term.weight * value
