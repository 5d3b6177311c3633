"""The contract between an env and everything else: what each group sees and does, read from the specs.

It also maps any env's own keys and shapes onto the one batch format, so that no env needs rewriting:

    (group, "observation", ...)   [stack, env, time, agent, ...]
    (group, "action", ...)        [stack, env, time, agent, ...]
    (group, "action_mask", ...)   [stack, env, time, agent, ..., value]    if the env has one
    (group, "active")             [stack, env, time, agent]
    ("state", ...)                [stack, env, time, ...]                  if the env has one
    "is_init"                     [stack, env, time, 1]
    ("next", ...)                 the above without actions, before any reset, and:
    ("next", group, "reward")     [stack, env, time, agent, 1]
    ("next", "done" | "terminated" | "truncated" | "success")   [stack, env, time, 1]
"""

import dataclasses
import functools
import inspect
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from pydantic import TypeAdapter
from tensordict import TensorDict, TensorDictBase
from torch import Tensor
from torchrl.data import Composite, MultiOneHot
from torchrl.envs import EnvBase, TransformedEnv

from marl.envs.spaces import Data, Key, Space, dotted
from marl.errors import UserError

UNGROUPED = "agent"
"""The name of the one group of an env whose actions are not in groups."""
MAX_CHOICES = 65_536
"""The most values one component of a discrete action may have."""

RESERVED = {
    "next",
    "state",
    "success",
    "done",
    "terminated",
    "truncated",
    "is_init",
    "reward",
    "critic_memory",
}
"""Keys at the root of a batch, which no group can be called."""

_NOT_OBSERVED = {
    "left",
    "info",
    "state",
    "active",
    "mask",
    "success",
    "is_init",
    "step_count",
    "episode_reward",
}


@dataclass(frozen=True)
class Action:
    space: Space
    mask: Space | None = None

    def legal(self, data: Data | TensorDictBase) -> Tensor | None:
        """The mask as `[..., agent, component, value]`."""
        if self.mask is None:
            return None
        mask = data[self.mask.key]
        lead = mask.shape[: mask.ndim - len(self.mask.shape)]
        return mask.reshape(*lead, self.space.components, self.space.n).bool()


@dataclass(frozen=True)
class Group:
    """Agents that share their specs. The `_key` fields are places in the env."""

    name: str
    n_agents: int
    observations: tuple[Space, ...]
    actions: tuple[Action, ...]
    reward_key: Key
    active_key: Key | None = None
    terminated_key: Key | None = None

    @property
    def inputs(self) -> tuple[Space, ...]:
        return self.observations + tuple(action.mask for action in self.actions if action.mask)


@dataclass(frozen=True)
class Contract:
    """Attributes:
    state: what the critic sees, if the env says.
    turns: the group that acts at each step of a round, if the env promises a fixed order.
    waits: whether an agent can be inactive and still have a future.
    messages: the batch keys of the actions that are messages, for interventions.
    """

    groups: tuple[Group, ...]
    state: tuple[Space, ...] = ()
    has_success: bool = False
    turns: tuple[str, ...] = ()
    messages: tuple[Key, ...] = ()
    waits: bool = False

    @classmethod
    def of(cls, env: EnvBase) -> "Contract":
        observed = env.full_observation_spec
        acted = env.full_action_spec
        if "done" not in env.full_done_spec:
            raise UserError("The env has no 'done' at the root of its done spec. Add one that ends the episode.")
        names = [name for name, spec in acted.items() if isinstance(spec, Composite) and name in observed]
        if names and len(names) < len(acted.keys()):
            raise UserError(
                f"The actions {sorted(set(acted.keys()) - set(names))} belong to no group, while {names} are "
                "groups. Give every group a Composite of the same name in the action and observation specs."
            )
        batch_dims = len(env.batch_size)
        contract = cls(
            groups=tuple(_read_group(env, root) for root in [(name,) for name in names] or [()]),
            state=tuple(
                Space.from_spec(spec, key, key, batch_dims) for key, spec in _leaves(observed) if key[0] == "state"
            ),
            has_success="success" in observed,
            turns=tuple(_declared(env, "turns", ())),
        )
        waits = _declared(env, "waits", any(group.active_key for group in contract.groups))
        return dataclasses.replace(contract, messages=contract._find(_declared(env, "messages", ())), waits=waits)

    def _find(self, messages: Sequence[str]) -> tuple[Key, ...]:
        keys = {dotted(action.space.key): action.space.key for _, action in self.actions()}
        for name in messages:
            if name not in keys:
                raise UserError(f"messages names '{name}', which is no action. The actions are {list(keys)}.")
        return tuple(keys[name] for name in messages)

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> "Contract":
        return TypeAdapter(cls).validate_python(stored)

    def to_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    @functools.cached_property
    def n_agents(self) -> int:
        return sum(group.n_agents for group in self.groups)

    def actions(self) -> Iterator[tuple[Group, Action]]:
        return ((group, action) for group in self.groups for action in group.actions)

    def require_match(self, trained: "Contract") -> None:
        """Refuse weights that were trained on other inputs or actions. The number of envs does not matter."""
        ours, theirs = (
            {space.key: space for group in c.groups for space in (*group.inputs, *(a.space for a in group.actions))}
            for c in (self, trained)
        )
        for key in sorted(ours.keys() | theirs.keys()):
            if ours.get(key) != theirs.get(key):
                now, then = (
                    f"{s[key].allowed()} with shape {list(s[key].env_shape)}" if key in s else "absent"
                    for s in (ours, theirs)
                )
                raise UserError(
                    f"{dotted(key)} was {then} when the policy was trained, but is {now} in this env. Use the "
                    "task, and the version of its code, that the run was trained on."
                )

    def team(self, batch: TensorDictBase, *key: str) -> Tensor:
        """The entry `key` of every group side by side, `[..., agent]`."""
        lead = batch.batch_size
        return torch.cat([batch[group.name, *key].reshape(*lead, group.n_agents) for group in self.groups], -1)

    def terminated(self, batch: TensorDictBase) -> Tensor:
        """Whether each agent has no future after the step, `[..., agent]`."""
        after = batch["next"]
        ended = after["terminated"]
        columns = [
            ended | after[group.name, "terminated"].squeeze(-1)
            if group.terminated_key
            else ended.expand(*batch.batch_size, group.n_agents)
            for group in self.groups
        ]
        return torch.cat(columns, -1)

    def read_inputs(self, step: TensorDictBase, lead: Sequence[int]) -> Data:
        """What a policy needs from an env's TensorDict, with its batch dimensions reshaped to `lead`."""
        data: Data = {}
        for group in self.groups:
            for space in group.inputs:
                data[space.key] = value = _read(step, space, (*lead, group.n_agents))
            data[group.name, "active"] = (
                step[group.active_key].reshape(*lead, group.n_agents).bool()
                if group.active_key
                else value.new_ones((*lead, group.n_agents), dtype=torch.bool)
            )
        if "is_init" in step:
            data["is_init",] = step["is_init"].reshape(*lead, 1)
        return data

    def read_outcome(self, after: TensorDictBase, lead: Sequence[int]) -> Data:
        """Rewards and endings from the `next` entry of an env's TensorDict."""
        data: Data = {(name,): after[name].reshape(*lead, 1) for name in ("done", "terminated")}
        data["truncated",] = data["done",] & ~data["terminated",]
        if self.has_success:
            data["success",] = after["success"].reshape(*lead, 1).float()
        for group in self.groups:
            shape = (*lead, group.n_agents, 1)
            data[group.name, "reward"] = after[group.reward_key].reshape(*lead, -1, 1).float().expand(shape)
            if group.terminated_key:
                data[group.name, "terminated"] = after[group.terminated_key].reshape(*lead, -1, 1).expand(shape)
        return data

    def read_batch(self, rollout: TensorDictBase, extras: Sequence[Key] = ()) -> TensorDict:
        """An env's rollout `[*env, time]` as a batch `[1, env, time]`. `extras` are the policy's own keys."""
        lead = (1, math.prod(rollout.batch_size[:-1]), rollout.batch_size[-1])
        data: Data = {}
        for prefix, step in (((), rollout), (("next",), rollout["next"])):
            seen = self.read_inputs(step, lead) | {space.key: _read(step, space, lead) for space in self.state}
            data |= {(*prefix, *key): value for key, value in seen.items()}
        data |= {("next", *key): value for key, value in self.read_outcome(rollout["next"], lead).items()}
        for group, action in self.actions():
            data[action.space.key] = _read(rollout, action.space, (*lead, group.n_agents))
        for key in extras:
            data[key] = rollout[key].reshape(*lead, *rollout[key].shape[rollout.ndim :])
        return TensorDict({key: value.contiguous() for key, value in data.items()}, batch_size=lead)


def _declared(env: EnvBase, name: str, default: Any) -> Any:
    """An attribute of the env. Plain `getattr` on a batched env would be passed on to its workers."""
    inner = _declared(env.base_env, name, default) if isinstance(env, TransformedEnv) else default
    return inspect.getattr_static(env, name, inner)


def _read(step: TensorDictBase, space: Space, lead: Sequence[int]) -> Tensor:
    value = step.get(space.env_key, None)
    expected = (*step.batch_size, *space.env_shape)
    if value is None or value.shape != expected:
        got = "nothing" if value is None else list(value.shape)
        raise UserError(
            f"{dotted(space.env_key)} should have shape {list(expected)}, got {got}. The env must give what "
            "the specs that the policy was built from promise."
        )
    return value.reshape((*lead, *space.shape))


def _leaves(spec: Composite) -> list[tuple[Key, Any]]:
    """Sorted, so that a network's inputs do not depend on the order in which an env lists them."""
    found: list[tuple[Key, Any]] = []
    for name, child in sorted(spec.items(), key=lambda item: item[0]):
        below = _leaves(child) if isinstance(child, Composite) else [((), child)]
        found += [((name, *key), leaf) for key, leaf in below]
    return found


def _read_group(env: EnvBase, root: Key) -> Group:
    name = root[0] if root else UNGROUPED
    acted, observed = (spec[root] if root else spec for spec in (env.full_action_spec, env.full_observation_spec))
    batch_dims = len(env.batch_size)
    agent_shape = acted.shape[batch_dims:] if root else ()
    n_agents = math.prod(agent_shape)

    def spaces(leaves: list[tuple[Key, Any]], heading: str) -> dict[Key, Space]:
        nested = () if all(key[0] == heading for key, _ in leaves) else (heading,)
        for key, spec in leaves:
            if spec.shape[batch_dims : batch_dims + len(agent_shape)] != agent_shape:
                raise UserError(
                    f"{dotted((*root, *key))} has shape {list(spec.shape)}, but its group acts with shape "
                    f"{list(acted.shape)}. Start each of the group's specs with that shape."
                )
        return {
            key: Space.from_spec(spec, (name, *nested, *key), (*root, *key), batch_dims, len(agent_shape))
            for key, spec in leaves
        }

    seen = dict(_leaves(observed))
    mask_names = {f"{key}_mask" for key in list(acted.keys())} | {"action_mask"}
    observations = spaces(
        [(key, spec) for key, spec in seen.items() if key[0] not in _NOT_OBSERVED | mask_names], "observation"
    )
    if not observations:
        raise UserError(f"The group '{name}' observes nothing. Add {(*root, 'observation')} to the specs.")
    masks = spaces([(key, spec) for key, spec in seen.items() if key[0] in mask_names], "action_mask")
    actions = [
        _checked(Action(space, masks.pop((f"{key[0]}_mask", *key[1:]), None)), acted[key])
        for key, space in spaces(_leaves(acted), "action").items()
    ]
    if masks:
        raise UserError(
            f"{dotted((*root, *next(iter(masks))))} matches no action, so it would be ignored. The mask of "
            "'action' is 'action_mask', and that of ('action', 'move') is ('action_mask', 'move')."
        )

    rewards = env.full_reward_spec
    reward_key = next((key for key in ((*root, "reward"), ("reward",)) if key in rewards.keys(True, True)), None)
    if reward_key is None or math.prod(rewards[reward_key].shape[batch_dims:]) not in (1, n_agents):
        raise UserError(
            f"The group '{name}' needs a reward at {(*root, 'reward')} or at the root, with one value per env "
            f"or one for each of its {n_agents} agents. The reward spec has {env.reward_keys}."
        )
    # TorchRL resets an env when any entry of its done spec is true, so an agent's exit can be `left` instead.
    exits = [(*root, "left")] * (("left",) in seen)
    exits += [key for key in env.full_done_spec.keys(True) if root and key == (*root, "terminated")]
    return Group(
        name,
        n_agents,
        tuple(observations.values()),
        tuple(actions),
        reward_key,
        active_key=next(((*root, key) for key in ("active", "mask") if (key,) in seen), None),
        terminated_key=next(iter(exits), None),
    )


def _checked(action: Action, spec: Any) -> Action:
    space = action.space
    name = dotted(space.env_key)
    if isinstance(spec, MultiOneHot):
        raise UserError(f"{name} is a MultiOneHot. Use MultiCategorical, or one OneHot per choice.")
    if space.kind != "one_hot" and not space.bounded:
        raise UserError(f"{name} has no finite bounds. Use Bounded(low, high), or Categorical(n).")
    if space.kind == "integer" and space.dtype.is_floating_point:
        raise UserError(
            f"{name} is a discrete Bounded with dtype {space.dtype_name}, so it samples and accepts fractions "
            f"such as {space.high[0] - 0.02:g}. Pass dtype=torch.int64, or use Categorical({space.n}): Bounded "
            f"includes its high, so this spec has {space.n} values."
        )
    if space.discrete and space.n > MAX_CHOICES:
        raise UserError(f"{name} has {space.n:,} values; the limit is {MAX_CHOICES:,}. Split it into components.")
    if action.mask and (not space.discrete or math.prod(action.mask.shape) != space.components * space.n):
        needed = f"shape {[*space.choice_shape, space.n]} for each agent" if space.discrete else "a discrete action"
        raise UserError(f"{dotted(action.mask.env_key)} has shape {list(action.mask.shape)}, but needs {needed}.")
    return action
