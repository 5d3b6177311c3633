"""For pretrained parts of a plain module: their mode, their learning rates, and a hash of their frozen weights."""

import hashlib
import math
from collections.abc import Iterable
from typing import TypeVar

import torch
from torch import Tensor, nn

from marl.errors import UserError

Part = TypeVar("Part", bound=nn.Module)
_FACTOR = "_marl_lr_factor"


def scale_lr(part: Part, factor: float) -> Part:
    """Make this part of a network learn at `factor` times the learning rate, and return it. Nested factors multiply."""
    if isinstance(factor, bool) or not isinstance(factor, int | float) or not 0 < factor < math.inf:
        raise UserError(
            f"A learning rate's scale must be a positive number, got {factor!r}. To freeze a part, use "
            "requires_grad_(False)."
        )
    vars(part)[_FACTOR] = float(factor)
    return part


def lr_factors(module: nn.Module) -> dict[Tensor, float]:
    """Return the factor of each parameter that `scale_lr` applies to."""
    factors: dict[Tensor, float] = {}
    for part in module.modules():
        for weight in part.parameters() if _FACTOR in vars(part) else ():
            factors[weight] = factors.get(weight, 1.0) * vars(part)[_FACTOR]
    return factors


def differs_in_training(layer: nn.Module) -> bool:
    """Whether the layer, in its present mode, normalises over the batch or drops values at random."""
    kind, keys = type(layer).__name__, vars(layer)
    drops = ("Dropout" in kind and keys.get("p")) or (kind == "DropPath" and keys.get("drop_prob"))
    return layer.training and bool("BatchNorm" in kind or drops)


def eval_frozen_parts(module: nn.Module) -> None:
    """Switch each part whose parameters are all frozen to evaluation mode, if it has BatchNorm or dropout."""
    weights = list(module.parameters())
    if any(weight.requires_grad for weight in weights):
        for child in module.children():
            eval_frozen_parts(child)
    elif weights and any(map(differs_in_training, module.modules())):
        module.eval()


def fingerprint(tensors: Iterable[Tensor]) -> Tensor:
    """Return a chained SHA-256 of the tensors' bytes, as uint8 `[32]`."""
    digest = b""
    for tensor in tensors:
        link = hashlib.sha256(digest)
        link.update(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
        digest = link.digest()
    return torch.tensor(list(digest), dtype=torch.uint8, device="cpu")
