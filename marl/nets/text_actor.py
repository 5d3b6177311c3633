"""The actor of a `TextModel`. It hands each seed's network the prompts of the agents whose turn it is."""

import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from marl.data.tokens import tokens_of
from marl.errors import UserError
from marl.nets.actor import Actor, BaseActor
from marl.nets.distributions import CategoricalDistribution, CompositeDistribution, Style
from marl.nets.encoders import BaseEncoder, Batch, copies_of
from marl.nets.messages import sequence_entropy
from marl.nets.models import ModelConfig
from marl.nets.stacking import MemberLayer, fold, unfold
from marl.nets.text_model import TextModel, TextNetwork
from marl.randomness import Random
from marl.specs.contract import Group
from marl.specs.spaces import Space, sent
from marl.specs.text import from_bytes


def make_actor(rng: Random, group: Group, model: ModelConfig, style: Style) -> BaseActor:
    """Build a group's actor with new weights. `rng` has one row per seed."""
    return TextActor(rng, group, model, style) if isinstance(model, TextModel) else Actor(rng, group, model, style)


class _NoEncoder(BaseEncoder):
    def step(self, data: Batch) -> tuple[Any, Tensor | None]:
        return None, None

    def update_normaliser(self, batch: Batch) -> None:
        pass


class _Members(MemberLayer):
    """One network whose parameters are `[member, ...]`, and which runs with one member's at a time."""

    def __init__(self, networks: Sequence[TextNetwork]) -> None:
        super().__init__()
        self.network = networks[0]
        for weight, *others in zip(*(network.parameters() for network in networks), strict=True):
            weight.data = torch.stack([weight, *others]).detach()

    def forward(self, method: str, *arguments: Any) -> Any:
        return getattr(self.network, method)(*arguments)

    def call(self, member: int, method: str, *arguments: Any) -> Any:
        weights = {name: x[member] for name, x in self.named_parameters()}
        return torch.func.functional_call(self, weights, (method, *arguments))


class TextActor(BaseActor):
    """Speaks in answer to a `prompt`, or chooses among `candidates` by their likelihood after it."""

    model: TextModel
    has_base = True

    def __init__(self, rng: Random, group: Group, model: TextModel, style: Style) -> None:
        super().__init__(group, model, style)
        self._texts = {space.key[-1]: space for space in group.observations if space.text}
        self._space = space = group.actions[0].space
        wanted = {"prompt"} if space.vocabulary else {"prompt", "candidates"}
        if self._texts.keys() != wanted or len(group.inputs) > len(wanted) or len(group.actions) > 1:
            raise UserError(
                f"A language model reads only text, and '{group.name}' has other observations or actions. Use "
                "task=describe or a marl.TextGame, with no added channel."
            )
        self.encoder = _NoEncoder((group.name, "memory"), group, copies_of(group, model))
        symbols = tokens_of(space.vocabulary, model.files.name, model.files.revision) if space.vocabulary else None
        keys = rng.split(self.encoder.copies).keys.split(1)
        self.members = _Members([model.make_network(Random(key), symbols) for key in keys])

    def distribution(self, features: Any, data: Batch) -> CompositeDistribution:
        return self._distribution(data, base=False)

    def base_distribution(self, batch: Batch) -> CompositeDistribution:
        return self._distribution(batch, base=True)

    def export(self, member: int, folder: Path) -> None:
        self.members.call(member, "export", folder)

    def _distribution(self, data: Batch, base: bool) -> CompositeDistribution:
        if self._space.vocabulary:
            message = _Message(self._space, functools.partial(self._run, data), data, self.temperature, base)
            return CompositeDistribution([message])

        def score(call: Callable[..., Any], prompts: list[str], candidates: Tensor) -> list[Tensor]:
            return [call("score", prompts, [from_bytes(row) for row in candidates], base)]

        blank = torch.zeros(self._space.n)
        (logits,) = self._run(data, score, [blank], data[self._texts["candidates"].key])
        return CompositeDistribution([CategoricalDistribution(self._space, logits / self.temperature, None)])

    def _run(
        self, data: Batch, function: Callable[..., Sequence[Tensor]], blanks: Sequence[Tensor], *inputs: Tensor
    ) -> list[Tensor]:
        """Call `function(call, prompts, *rows)` for each member, on the rows of its agents who act.

        Inputs and results are `[stack, ..., agent, ...]`. The other agents get `blanks`, one for each result.
        """
        copies, active = self.encoder.copies, data[self.group.name, "active"]
        inputs = tuple(fold(x, copies, x.ndim - active.ndim) for x in (data[self._texts["prompt"].key], *inputs))
        active = fold(active, copies, 0)
        results = [blank.to(active.device).repeat(*active.shape, 1) for blank in blanks]
        if torch.is_grad_enabled():  # A loss needs a gradient even if nobody acts.
            nothing = 0 * next(self.parameters()).sum()
            results = [x + nothing if x.is_floating_point() else x for x in results]
        for member, acts in enumerate(active):
            if acts.any():
                prompts, *rows = (x[member][acts] for x in inputs)
                found = function(functools.partial(self.members.call, member), from_bytes(prompts), *rows)
                for result, x in zip(results, found, strict=True):
                    result[member][acts] = x
        return [unfold(result, copies) for result in results]


class _Message(CategoricalDistribution):
    """A message of a language model. It keeps a number for each symbol, and never a row over the vocabulary."""

    def __init__(self, space: Space, run: Callable[..., Any], data: Batch, temperature: float, base: bool) -> None:
        self.space, self._run, self._temperature, self._base = space, run, temperature, base
        self._blank, self._along = torch.zeros(space.components), data.get(space.key, None)
        self._log_probs: Tensor | None = None
        self._entropies: Tensor | None = None

    def __getattr__(self, name: str) -> Any:
        if name in ("scores", "raw"):
            raise UserError("A language model gives no scores over its whole vocabulary, which this loss needs.")
        raise AttributeError(name)

    @property
    def weights(self) -> Tensor:
        return sent(self.mode() if self._along is None else self._along).float()

    def mode(self) -> Tensor:
        return self._write()

    def sample(self, noise: Tensor, exploration: Tensor | None) -> Tensor:
        return self._write(noise)

    def log_prob(self, value: Tensor) -> Tensor:
        return self.token_log_probs(value).sum(-1)

    def token_log_probs(self, value: Tensor) -> Tensor:
        if value is not self._along or self._log_probs is None:
            return self._read(value)[0]
        return self._log_probs

    def entropy(self) -> Tensor:
        if self._entropies is None or self._log_probs is None:
            return sequence_entropy(*reversed(self._read(self.mode() if self._along is None else self._along)))
        return sequence_entropy(self._entropies, self._log_probs)

    def _write(self, *noise: Tensor) -> Tensor:
        def write(call: Callable[..., Any], prompts: list[str], uniform: Tensor | None = None) -> Any:
            return call("write", prompts, self.space.components, uniform, self._temperature)

        message, log_probs = self._run(write, [self._blank.long(), self._blank], *noise)
        self._along, self._entropies = message, None
        self._log_probs = None if torch.is_grad_enabled() else log_probs
        return message

    def _read(self, value: Tensor) -> tuple[Tensor, Tensor]:
        def read(call: Callable[..., Any], prompts: list[str], messages: Tensor) -> Any:
            return call("read", prompts, messages, self._temperature, self._base)

        log_probs, entropies = self._run(read, [self._blank] * 2, value)
        self._along, self._log_probs, self._entropies = value, log_probs, entropies
        return log_probs, entropies
