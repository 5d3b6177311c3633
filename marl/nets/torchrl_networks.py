"""Lets a TorchRL `TensorDictModule` or `ProbabilisticActor` be called like a plain module."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from tensordict import TensorDict
from tensordict.nn import ProbabilisticTensorDictModule, TensorDictParams, TensorDictSequential
from torch import nn
from torch.distributions import Categorical, OneHotCategorical
from torchrl.modules import TanhDelta, TanhModule, TanhNormal

from marl.errors import UserError
from marl.nets.distributions import spread_for
from marl.specs.spaces import Data, Key, nest, unnest

_PARAMETERS = ("action_value", "logits", "probs", "loc", "param")
"""TorchRL's names for what a distribution is made from."""


class TensorDictNetwork(nn.Module):
    """Runs a TorchRL module up to its distribution, which marl replaces with its own of the same kind.

    Args:
        key: the config key that names the module.
        group: the group's name. Keys that begin with it are `[row, agent, ...]`, as is TorchRL's convention.
        examples: for each input that it may take, a function from leading dimensions to such an input.

    Attributes:
        takes: the names of the inputs that it does take.
    """

    def __init__(self, module: Any, key: str, group: str, examples: Mapping[str, Callable[..., Any]]) -> None:
        super().__init__()
        self._group, self._is_critic = group, key.endswith("critic")
        self._renamed: dict[Key, Key] = {}
        if isinstance(module, TensorDictSequential) and isinstance(module[-1], ProbabilisticTensorDictModule):
            last: Any = module[-1]
            _require_known_distribution(key, last.distribution_class)
            pairs = zip(last.in_keys, last.dist_keys, strict=True)
            self._renamed = {self._plain(x): self._plain(name)[-1:] for x, name in pairs}
            module = TensorDictSequential(*module.module[:-1])
        for part in list(module.modules()):
            if isinstance(dict(part.named_children()).get("params"), TensorDictParams):
                _hold_plain_parameters(part)
            if isinstance(part, ProbabilisticTensorDictModule | TanhModule):
                raise UserError(f"marl samples and squashes the actions of {key}. Remove its {type(part).__name__}.")
        offered = [x for name in examples if name != "previous" for x in unnest(examples[name](1), (name,))]
        if unknown := [x for x in module.in_keys if self._plain(x) not in offered]:
            raise UserError(
                f"{key} reads {unknown[0]!r}, but its in_keys can only be "
                f"{', '.join(repr(x if len(x) > 1 else x[0]) for x in offered)}. For a memory, write a plain module."
            )
        self.module, self.vmap = module, getattr(module, "vmap", True)
        self.takes = [self._plain(x)[0] for x in module.in_keys]
        if any(x[0] == group for x in module.in_keys if isinstance(x, tuple)):
            self.takes.append("active")

    def forward(self, **inputs: Any) -> Any:
        given = unnest(inputs, ())
        rows = next(iter(given.values())).shape[:1]
        result = self.module(TensorDict({key: given[self._plain(key)] for key in self.module.in_keys}, rows))
        outputs: Data = {self._plain(key): result[key] for key in self.module.out_keys if key != "_"}
        if self._is_critic:
            return list(outputs.values())[-1]
        outputs = {self._renamed.get(key, key): x for key, x in outputs.items()}
        if name := next((name for name in _PARAMETERS if (name,) in outputs), None):
            raw = outputs.pop((name,))
            if name == "probs":
                raw = raw.clamp_min(1e-30).log()
            if name == "loc" and ("scale",) in outputs:
                raw = torch.stack([raw, spread_for(outputs.pop(("scale",)))], -1)
            outputs["action",] = raw
        return nest(outputs)

    def _plain(self, key: str | Key) -> Key:
        """Return the key as a tuple, without the group's name."""
        if isinstance(key, str):
            return (key,)
        return key[1:] if key[0] == self._group else key


def _hold_plain_parameters(layer: Any) -> None:
    """Move the weights of a layer such as `MultiAgentMLP` out of its `TensorDictParams`, which cannot be stacked."""
    weights, size = dict(layer.params.items(True, True)), layer.params.batch_size
    keys = list(weights)
    del layer.params
    layer.weights = nn.ParameterList(weights.values())

    def lend(layer: Any, *_: Any) -> None:
        layer.params = TensorDict(dict(zip(keys, layer.weights, strict=True)), size)

    layer.register_forward_pre_hook(lend)
    layer.register_forward_hook(lambda layer, *_: delattr(layer, "params"), always_call=True)


def _require_known_distribution(key: str, kind: Any) -> None:
    if not (isinstance(kind, type) and issubclass(kind, Categorical | OneHotCategorical | TanhNormal | TanhDelta)):
        raise UserError(
            f"The distribution of {key} must be a Categorical, a TanhNormal or a TanhDelta, since marl samples from "
            f"its own of that kind; got {getattr(kind, '__name__', kind)}. For a dict of actions, use a "
            "TensorDictModule with an out_key for each."
        )
