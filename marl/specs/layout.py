"""Build specs and TensorDicts in TorchRL's multi-agent layout."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from tensordict import TensorDict
from torchrl.data import Categorical, Composite, TensorSpec, Unbounded
from torchrl.envs import EnvBase

from marl.errors import UserError
from marl.specs.spaces import Data
from marl.specs.spec_moves import faithful_moves


def flag(*shape: int) -> TensorSpec:
    return Categorical(2, shape, dtype=torch.bool)


@faithful_moves()
def set_specs(env: EnvBase, sizes: Mapping[str, int], observed: Mapping[str, Any], actions: Mapping[str, Any]) -> None:
    """Set the env's observation, action, reward and done specs, given the specs of one agent in one env.

    Args:
        sizes: the number of agents in each group.
        observed: a dict of specs for each group. Entries that are not named after a group are per env.
        actions: a spec or a dict of specs for each group.
    """

    def batched(specs: Mapping[str, Any]) -> Composite:
        shapes = {name: (*env.batch_size, sizes[name]) if name in sizes else env.batch_size for name in specs}
        children = {name: _expand(spec, shapes[name], env.device) for name, spec in specs.items()}
        return Composite(children, shape=env.batch_size, device=env.device)

    env.observation_spec = batched(observed)
    env.action_spec = batched({name: {"action": spec} for name, spec in actions.items()})
    env.reward_spec = batched({name: {"reward": Unbounded(1)} for name in sizes})
    env.done_spec = batched(dict.fromkeys(("done", "terminated", "truncated"), flag(1)))


def to_tensordict(env: EnvBase, sizes: Mapping[str, int], data: Data) -> TensorDict:
    groups = {name: TensorDict(batch_size=(*env.batch_size, n), device=env.device) for name, n in sizes.items()}
    return TensorDict(groups, batch_size=env.batch_size, device=env.device).update(data)


def _expand(specs: Any, shape: Sequence[int], device: torch.device) -> TensorSpec:
    if isinstance(specs, Mapping | Composite):
        children = {name: _expand(child, shape, device) for name, child in specs.items()}
        return Composite(children, shape=shape, device=device)
    if not isinstance(specs, TensorSpec):
        raise UserError(f"Expected a TorchRL spec such as Categorical(5) or Unbounded(3), got {specs!r}.")
    return specs.to(device).expand(*shape, *specs.shape)
