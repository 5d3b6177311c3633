"""Runs the module of `model.network` or `model.critic`: turns a batch into its rows, and its results into a batch."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from tensordict.nn import TensorDictModuleBase
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map, tree_unflatten
from torchrl.data import Composite

from marl.errors import UserError
from marl.nets.encoders import BaseEncoder, Batch, Observations, copies_of, nested
from marl.nets.messages import logits_and_carry, symbol_inputs
from marl.nets.models import ModelConfig
from marl.nets.modules import PROBE_ROWS, Stacked, alike, require_constructor
from marl.nets.stacking import fold, unfold
from marl.nets.torchrl_networks import TensorDictNetwork
from marl.randomness import Random
from marl.settings import parameters_of
from marl.specs.blocks import pooled, pooled_observations
from marl.specs.contract import Group
from marl.specs.spaces import Data, Key, Space, dotted

_NAMED = ("state", "action", "actions", "previous", "previous_action", "rng")
"""Inputs that only some networks can get. A first argument of such a name is not taken for the observation."""
Inputs = dict[str, Any]
"""By the names of `forward`'s arguments: tensors `[stack, ..., agent, ...]`, or dicts of them."""


def noise_key(group: Group) -> Key:
    """Return where a batch records the number `[..., agent, 1]` that seeds the `rng` of a group's network at a step."""
    return (group.name, "noise_seed")


def noise_input(module: Any, group: Group, data: Batch) -> Inputs:
    """Return the seeds `[stack, ..., agent]` as the input `rng`, if the module draws."""
    if not module.draws:
        return {}
    if (seeds := data.get(noise_key(group), None)) is None:
        raise UserError(
            f"{module.label} takes `rng`, and there is no noise to give it here. Such a network cannot be exported; "
            "play it with the policy from marl.load."
        )
    return {"rng": seeds.squeeze(-1).long()}


def spec_of(spaces: Sequence[Space], skip: int = 2) -> Any:
    """Return the TorchRL spec of one agent's leaves."""
    specs = nested(spaces, [space.spec() for space in spaces], skip)
    return Composite(specs) if isinstance(specs, dict) else specs


class Network(Stacked):
    """A plain module for one group. What its `forward` names decides what it gets.

    Args:
        rng: one row per seed.
        key: the config key that names it, for messages.
        specs: what its `__init__` may take.
        examples: for each input that it may take, a function from leading dimensions to such an input.
        may_draw: whether it may also take `rng`.

    Attributes:
        takes: the names of the inputs that it does take.
        draws: whether `rng` is among them.
        sees_group: whether a row is the whole group, not one agent.
        state_size: how many numbers of memory a batch holds for each agent.
    """

    def __init__(
        self,
        rng: Random,
        key: str,
        build: Any,
        group: Group,
        model: ModelConfig,
        specs: Mapping[str, Any],
        examples: Mapping[str, Callable[..., Any]],
        may_draw: bool = False,
    ) -> None:
        n = group.n_agents
        examples = {**examples, "active": _everyone, "agent": functools.partial(_some_agents, n)}
        if may_draw:
            examples["rng"] = lambda rows, *_: Random.from_seeds(range(rows))

        def example(module: nn.Module) -> tuple[Any, Inputs]:
            names = _input_names(module, [*examples, "memory", "carry", "position"])
            lead = (PROBE_ROWS, n) if "active" in names else (PROBE_ROWS,)
            inputs = {name: examples[name](*lead) for name in names.keys() & examples.keys()}
            inputs |= {"memory": None} if "memory" in names else {}
            inputs |= symbol_inputs(module, inputs["previous"], None, 0) if "previous" in names else {}
            return None, {names[name]: x for name, x in inputs.items()}

        def adapt(module: nn.Module) -> nn.Module:
            if isinstance(module, TensorDictModuleBase):
                return TensorDictNetwork(module, key, group.name, examples)
            return module

        require_constructor(key, build, [*specs, "n_agents"])
        copies = copies_of(group, model)
        super().__init__(rng.split(copies), build, {**specs, "n_agents": n}, example, adapt=adapt)
        self.copies, self.n_agents = copies, n
        self.takes = _input_names(self.module, [*examples, "memory", "carry", "position"])
        self.sees_group, self.draws, self.state_size = "active" in self.takes, "rng" in self.takes, 0
        if self.sees_group and copies > 1:
            raise UserError(
                f"{self.label} takes `active`, so it is one network for all of '{group.name}', but these agents must "
                "not share weights. Remove that argument, or set model.share_parameters=true."
            )
        if "memory" in self.takes:
            if not group.memory or "previous" in self.takes:
                cause = f"the game gives '{group.name}' none."
                if group.memory:
                    cause = "it also takes `previous`. For both, use model=gru with your module as model.speaker."
                raise UserError(f"{self.label} cannot take `memory`, because {cause}")
            self._find_memory_layout()

    def run(self, inputs: Inputs, active: Tensor, memory: Tensor | None = None) -> tuple[Any, Tensor | None]:
        """The outputs and the memory after them, `[stack, ..., agent, ...]` like `active`."""
        named, before = self.to_rows(inputs, active), None
        if memory is not None:
            before = self._rows(memory, active)
            named["memory"] = self._unpacked(before.flatten(2))
        outputs, after = self(None, **named), None
        if before is not None:
            outputs, after = outputs[0], self.from_rows(self._packed(outputs[1]).view_as(before), active)
        elif isinstance(outputs, tuple):
            raise UserError(f"{self.label} returned a tuple. To keep a state, its forward needs an argument `memory`.")
        return tree_map(lambda x: self.from_rows(x, active), outputs), after

    def next_symbol(self, rows: Inputs, active: Tensor, previous: Tensor, carry: Any, position: int) -> Any:
        """Return the logits of a message's next symbol and the carry. `rows` are from `to_rows`."""
        last = self._rows(previous, active)
        result = self(None, **rows | symbol_inputs(self.module, last, carry, position, rows.get("rng")))
        logits, carry = logits_and_carry(self.label, result, last)
        return self.from_rows(logits, active), carry

    def take_output(self, space: Space, outputs: Data, active: Tensor) -> Tensor:
        """Remove an action's entry from `outputs`, and return it as `[stack, ..., agent, component, number]`."""
        key = next((key for key in (space.key[1:], space.key[2:]) if key in outputs), None)
        if key is None:
            raise UserError(
                f"{self.label} must return a dict with an entry '{dotted(space.key[2:]) or 'action'}', got the entries "
                f"{[dotted(key) for key in outputs]}."
            )
        raw = outputs.pop(key).float()
        shapes = [(*space.choice_shape, space.n)] if space.discrete else [space.shape, (*space.shape, 2)]
        if _squeezed(got := raw.shape[active.ndim :]) not in map(_squeezed, shapes):
            wanted = " or ".join(str(["row", *shape]).replace("'", "") for shape in shapes)
            meaning = "a logit for each value" if space.discrete else "a mean, or a mean and a spread"
            raise UserError(
                f"For {dotted(space.key)}, {self.label} must give {meaning}: {wanted}. Each row has {list(got)}."
            )
        return raw.reshape(*active.shape, space.components, -1)

    def to_rows(self, inputs: Inputs, active: Tensor) -> Inputs:
        """The inputs that the module takes, `[member, row, ...]`, under its own names."""
        inputs = inputs | {"active": active}
        if "agent" in self.takes:
            inputs["agent"] = torch.arange(self.n_agents, device=active.device).expand(active.shape)
        rows = {
            self.takes[k]: tree_map(lambda x: self._rows(x, active), x) for k, x in inputs.items() if k in self.takes
        }
        if self.draws:  # A row that is a whole group has its first agent's seed.
            rows["rng"] = Random(rows["rng"][..., 0] if self.sees_group else rows["rng"], "network")
        return rows

    def from_rows(self, x: Any, active: Tensor) -> Tensor:
        """The inverse of `to_rows` for one tensor."""
        lead = self._rows(active, active).shape
        if not isinstance(x, Tensor) or x.shape[: len(lead)] != lead:
            got = list(x.shape[1:]) if isinstance(x, Tensor) else type(x).__name__
            names = "[row, agent, ...]" if self.sees_group else "[row, ...]"
            raise UserError(f"{self.label} must return tensors {names} that begin with {list(lead[1:])}, got {got}.")
        features = x.shape[len(lead) :]
        x = x.reshape(lead[0], *active.shape[1:-1], active.shape[-1] // self.copies, *features)
        return unfold(x, self.copies, len(features))

    def _rows(self, x: Tensor, active: Tensor) -> Tensor:
        x = fold(x, self.copies, x.ndim - active.ndim)
        return x.flatten(1, active.ndim - (2 if self.sees_group else 1))

    def _find_memory_layout(self) -> None:
        """Any tensors may be the memory, with the rows in any dimension: that whose size follows their number."""
        few, more = self.probe(slice(2)), self.probe(slice(3))
        if not (isinstance(few, tuple) and len(few) == 2 and few[1] is not None):
            raise UserError(f"{self.label} takes `memory`, so it must return (output, memory).")
        leaves, self._memory_structure = tree_flatten(few[1])
        self._memory_layout: list[tuple[int, torch.Size, torch.dtype]] = []
        for x, longer in zip(leaves, tree_leaves(more[1]), strict=True):
            dims = [d for d, size in enumerate(getattr(x, "shape", ())) if 3 * size == 2 * longer.shape[d]]
            if len(dims) != 1:
                raise UserError(
                    f"Each part of the memory of {self.label} must be a tensor with one dimension of rows. Give nn.GRU "
                    "and nn.LSTM sequences of one step: gru(x.unsqueeze(0), memory)."
                )
            self._memory_layout.append((dims[0], x.unflatten(dims[0], (2, -1)).movedim(dims[0], 1).shape[2:], x.dtype))
        self._memory_size = sum(shape.numel() for _, shape, _ in self._memory_layout)
        self.state_size = math.ceil(self._memory_size / (self.n_agents if self.sees_group else 1))

    def _packed(self, memory: Any) -> Tensor:
        parts = [
            x.unflatten(dim, (-1, shape[dim - 1])).movedim(dim, 1).flatten(2).float()
            for x, (dim, shape, _) in zip(tree_leaves(memory), self._memory_layout, strict=True)
        ]
        spare = self.state_size * (self.n_agents if self.sees_group else 1) - self._memory_size
        return nn.functional.pad(torch.cat(parts, -1), (0, spare)) if spare else torch.cat(parts, -1)

    def _unpacked(self, flat: Tensor) -> Any:
        parts = flat[..., : self._memory_size].split([shape.numel() for _, shape, _ in self._memory_layout], -1)
        leaves = [
            x.unflatten(-1, shape).movedim(1, dim).flatten(dim, dim + 1).to(dtype).contiguous()
            for x, (dim, shape, dtype) in zip(parts, self._memory_layout, strict=True)
        ]
        return tree_unflatten(leaves, self._memory_structure)

    def comparable(self, rows: slice) -> list[Tensor]:
        if not self.state_size:
            return super().comparable(rows)
        first, memory = self.probe(rows)
        from_zeros, _ = self.probe(rows, memory=tree_map(torch.zeros_like, memory))
        if not all(map(alike, tree_leaves(first), tree_leaves(from_zeros))):
            raise UserError(
                f"{self.label} gives another result for memory=None than for zeros, or at each call. An episode starts "
                "with zeros, so add a learned first state to the memory instead, and remove dropout."
            )
        second, memory = self.probe(rows, memory=memory)
        return [*tree_leaves((first, second)), self._packed(memory)]


class NetworkEncoder(BaseEncoder):
    """Carries the memory of a `Network` through a batch. Its features are that network's outputs.

    Args:
        key: the config key that names the module, which is `build`.
        specs, examples, may_draw: as for `Network`, but for the observation, which is added here.
    """

    group: Group

    def __init__(
        self,
        rng: Random,
        key: str,
        build: Any,
        group: Group,
        model: ModelConfig,
        memory_key: Key,
        specs: Mapping[str, Any],
        examples: Mapping[str, Callable[..., Any]],
        may_draw: bool = False,
    ) -> None:
        observations = Observations(rng, pooled(group).observations, model, copies=copies_of(group, model))
        specs = {"observation": spec_of(observations.spaces), **specs}
        examples = {"observation": observations.example, **examples}
        network = Network(rng, key, build, group, model, specs, examples, may_draw)
        super().__init__(memory_key, group, network.copies, network.state_size)
        self.network, self.observations = network, observations
        self.knows_agent, self.sees_group = "agent" in network.takes, network.sees_group

    def inputs(self, batch: Batch) -> Inputs:
        return {"observation": self.observations(*self._observed(batch))} | noise_input(self.network, self.group, batch)

    def step(self, data: Batch) -> tuple[Any, Tensor | None]:
        inputs = self.inputs(data)
        if "previous" in self.network.takes:  # A symbol-by-symbol network runs later, inside its distribution.
            return inputs, None
        memory = data[self.memory_key] if self.state_size else None
        return self.network.run(inputs, data[self.group.name, "active"], memory)

    def _unroll(self, batch: Batch) -> tuple[Any, Tensor]:
        inputs, active, steps = self.inputs(batch), batch[self.group.name, "active"], []
        memory: Any = batch[self.memory_key][:, :, 0]
        for t, fresh in enumerate(self.group.starts(batch).unbind(2)):
            steps.append(
                self.network.run(tree_map(lambda x, t=t: x[:, :, t], inputs), active[:, :, t], memory * ~fresh)
            )
            memory = steps[-1][1]
        return tree_map(lambda *xs: torch.stack(xs, 2), *steps)

    def update_normaliser(self, batch: Batch) -> None:
        self.observations.update_normaliser(*self._observed(batch))

    def _observed(self, batch: Batch) -> list[Tensor]:
        observed = pooled_observations(self.group, batch)
        return [observed[space.key] for space in self.group.observations]


def _squeezed(shape: Any) -> list[int]:
    return [size for size in shape if size != 1]


def _everyone(*lead: int) -> Tensor:
    return torch.ones(lead, dtype=torch.bool)


def _some_agents(n: int, *lead: int) -> Tensor:
    return torch.arange(math.prod(lead)).view(lead) % n


def _input_names(module: nn.Module, offered: Sequence[str]) -> dict[str, str]:
    """The name in `forward` of each input that it takes. A first argument of any other name is the observation."""
    if isinstance(module, TensorDictNetwork):
        return {name: name for name in module.takes}
    names = {}
    for i, (name, parameter) in enumerate(parameters_of(module.forward).items()):
        if name in offered or (i == 0 and name not in _NAMED and parameter.kind == parameter.POSITIONAL_OR_KEYWORD):
            names[name if name in offered else "observation"] = name
        elif parameter.default is parameter.empty and parameter.kind == parameter.POSITIONAL_OR_KEYWORD:
            raise UserError(
                f"The forward of {type(module).__name__} takes `{name}`, but here it can get only {', '.join(offered)}."
            )
    if not names:
        raise UserError(f"{type(module).__name__} needs a method forward(self, observation).")
    return names
