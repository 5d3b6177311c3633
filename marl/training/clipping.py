"""Limits the norm of a gradient: of a whole network, or of each independent learner in it."""

import itertools
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor, nn

from marl.nets.actor import BaseActor
from marl.nets.critics import Critic


def clip_factor(norm: Tensor, limit: Tensor) -> Tensor:
    # A NaN stays in the weights that it came from, which tells the group at fault.
    return (limit / (norm + 1e-12)).clamp_max(1).nan_to_num()


def clipping_apart(
    network: nn.Module, weights: Sequence[nn.Parameter], stack: int
) -> Callable[[Tensor, Tensor], Tensor] | None:
    """Return a function that clips the gradient `[stack, weight]` of each learner in `network`, if it has several.

    One independent learner's large gradient must not shrink another's.
    """
    owners = {weight: (group, copies) for group, copies, part in _learners(network) for weight in part}
    pieces: list[tuple[int, int, int]] = []
    for (group, copies), run in itertools.groupby(weights, lambda weight: owners.get(weight, (-1, 1))):
        sizes = [weight.numel() // stack for weight in run]
        # Unshared agents lie side by side within each weight.
        pieces += [(group, copies, size) for size in (sizes if copies > 1 else [sum(sizes)])]
    if len(pieces) == 1 and pieces[0][1] == 1:
        return None

    def clip(gradient: Tensor, limit: Tensor) -> Tensor:
        shares = zip(pieces, gradient.split([size for _, _, size in pieces], 1), strict=True)
        parts = [(group, x.unflatten(1, (copies, -1))) for (group, copies, _), x in shares]
        factors = {
            group: clip_factor(torch.cat([x for owner, x in parts if owner == group], 2).norm(dim=2), limit)
            for group in dict.fromkeys(group for group, _ in parts)
        }
        return torch.cat([(x * factors[group].unsqueeze(2)).flatten(1) for group, x in parts], 1)

    return clip


def _learners(module: nn.Module) -> Iterator[tuple[int, int, list[nn.Parameter]]]:
    """Yield a group's index, its number of unshared agents, and some of its weights."""
    if isinstance(module, nn.ParameterList):  # SAC's entropy weights.
        yield from ((i, 1, [weight]) for i, weight in enumerate(module))
    elif isinstance(module, Critic):
        for i, encoder in enumerate(() if module.central else module.encoders):
            parts = [encoder, *module.bodies[i : i + 1]]
            yield i, encoder.copies, [weight for part in parts for weight in part.parameters()]
    else:
        for i, child in enumerate(module.children()):
            if isinstance(child, BaseActor):
                yield i, child.encoder.copies, list(child.parameters())
            else:
                yield from _learners(child)
