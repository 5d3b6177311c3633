"""Stacks the plain modules that an algorithm gives its `Learner`, so that every seed has its own."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from marl.algorithms.base import Algorithm, Learner
from marl.errors import UserError
from marl.nets.modules import members_in
from marl.nets.plain_rnns import use_plain_rnns
from marl.nets.policy import Policy
from marl.nets.stacking import Stacker, tensors_of
from marl.nets.views import policy_for_seed
from marl.randomness import Random, global_seed


def stacked_learner(algo: Algorithm, algos: Sequence[Algorithm], rng: Random, policy: Policy, num_envs: int) -> Learner:
    """Call `algo.make_learner`, and stack the networks whose size does not follow the number of seeds.

    Args:
        algos: each seed's own settings.
    """
    seeds = rng.fork("torch").seeds()

    def make(settings: Algorithm, stream: Random, players: Policy, seed: int) -> Learner:
        with global_seed(seed, rng.device):
            learner = settings.make_learner(stream, players, num_envs)
        for name, network in learner.networks.items():
            if name != "actor":
                network.to(rng.device)
        return learner

    @functools.cache
    def alone(i: int) -> nn.Module:
        return make(algos[i], Random(rng.keys[i : i + 1]), policy_for_seed(policy, i), seeds[i]).networks

    learner = make(algo, rng, policy, seeds[0])
    for name, network in learner.networks.items():
        if len(rng) > 1 and name != "actor" and set(network.parameters()) - members_in(network).keys():
            _stack_plain_parts(name, network, alone, len(rng))
    return learner


def _stack_plain_parts(path: str, module: nn.Module, alone: Callable[[int], nn.Module], stack: int) -> None:
    """Stack those parts of the module at `path` that are no larger than in `alone(0)`, the first seed's networks."""
    shapes = {name: x.shape for name, x in alone(0).get_submodule(path).named_parameters()}
    plain = {name for name, x in module.named_parameters() if x.shape == shapes.get(name)}
    if plain and plain == shapes.keys() and type(module).forward is not nn.Module.forward:
        return _stack(f"networks.{path}", module, [alone(i).get_submodule(path) for i in range(stack)])
    if loose := [name for name in plain if "." not in name]:
        raise UserError(
            f"All seeds would share networks.{path}.{loose[0]}. Put it in a module whose forward takes a batch, or "
            "give it a first dimension of len(rng), one row for each seed."
        )
    for name, child in module.named_children() if plain else ():
        _stack_plain_parts(f"{path}.{name}", child, alone, stack)


def _stack(place: str, module: nn.Module, alone: Sequence[nn.Module]) -> None:
    """Give a module the weights of all seeds in place, because the loss holds it, and perhaps its parameters."""
    first, stack, stacker = use_plain_rnns(alone[0]), len(alone), Stacker(place)
    members = [tensors_of(member) for member in alone]
    for name, tensor in tensors_of(module).items():
        tensor.data = torch.cat(torch.atleast_1d([member[name].detach() for member in members]))

    def split(x: Tensor) -> Tensor:
        if x.shape[:1] != (stack,):
            raise UserError(
                f"Each of the {stack} seeds has its own {place}, so its inputs must keep the seeds as their first "
                f"dimension; got shape {list(x.shape)}."
            )
        return x.unsqueeze(1)

    def forward(*args: Any, **kwargs: Any) -> Any:
        tensors = {name: (x, members[0][name].shape) for name, x in tensors_of(module).items()}
        if all(x.numel() == shape.numel() for x, shape in tensors.values()):  # Within `SeedBySeed`.
            weights = {name: x.view(shape) for name, (x, shape) in tensors.items()}
            return torch.func.functional_call(first, weights, args, kwargs)
        result = stacker.run(first, tensors, *tree_map_only(Tensor, split, (args, kwargs)))
        return tree_map_only(Tensor, lambda x: x.squeeze(1) if x.ndim > 1 else x, result)

    module.forward = forward
