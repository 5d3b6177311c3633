"""How messages travel between the agents of a `TeamModel`: the bandwidth, symbols, gates, losses and interventions."""

import contextlib
from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map

from marl.errors import UserError
from marl.language.interventions import Intervention
from marl.nets.models import TeamModel
from marl.nets.stacking import Linear
from marl.randomness import Random
from marl.settings import parameters_of

Condition = Intervention | Literal["reliable"]
_CONDITION: ContextVar[Condition | None] = ContextVar("condition", default=None)


@contextlib.contextmanager
def team_messages(condition: Condition | None) -> Iterator[None]:
    """Within the block, messages are muted, shuffled between envs, or never dropped. None changes nothing."""
    token = _CONDITION.set(condition or _CONDITION.get())
    try:
        yield
    finally:
        _CONDITION.reset(token)


def intervening() -> bool:
    """Whether messages are being muted or shuffled."""
    return _CONDITION.get() in ("mute", "shuffle")


class Bottleneck(nn.Module):
    """Encodes a message as `bandwidth` numbers or symbols, and decodes it.

    A symbol is the one with the highest score, and the gradient passes straight through the softmax.
    """

    def __init__(self, rng: Random, size: int, bandwidth: int, vocab_size: int | None) -> None:
        super().__init__()
        self.vocab_size, width = vocab_size, bandwidth * (vocab_size or 1)
        self.encode, self.decode = Linear(rng, size, width, exact=True), Linear(rng, width, size)

    def forward(self, messages: Tensor) -> Tensor:
        code = self.encode(messages)
        if self.vocab_size:
            scores = code.unflatten(-1, (-1, self.vocab_size))
            symbols = scores.argmax(-1, keepdim=True) == torch.arange(self.vocab_size, device=code.device)
            soft = scores.softmax(-1)
            code = (symbols.float() + (soft - soft.detach())).flatten(-2)
        return self.decode(code)


class Send:
    """The `send` that a cell gets for one step.

    Args:
        delivered: `[row, receiver, round, sender]`, false for a message that is dropped.
        threshold: `[row, agent]`. A gate is open if its logit is above this.

    Attributes:
        gate: the logits that the cell gave, if it gave any.
    """

    def __init__(self, cell: "Unrolled", active: Tensor, delivered: Tensor | None, threshold: Tensor) -> None:
        self._cell, self._active, self._delivered, self._threshold = cell, active, delivered, threshold
        self.rounds = 0
        self.gate: Tensor | None = None

    def __call__(self, messages: Tensor, gate: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Return the messages as they arrive, and which of them reach whom, `[row, receiver, sender]`."""
        self._check(messages, gate)
        active, condition = self._active, _CONDITION.get()
        self.gate = self.gate if gate is None else gate
        talks = active if self.gate is None else active & (self.gate > self._threshold)
        messages = self._cell.bottleneck(messages)
        if condition == "shuffle":  # Envs are independent, so the neighbour is as good as a random one.
            messages, talks = messages.roll(1, 0), talks.roll(1, 0)
        elif condition == "mute":
            messages, talks = torch.zeros_like(messages), torch.zeros_like(talks)
        agents = torch.arange(active.shape[1], device=active.device)
        reaches = active.unsqueeze(2) & talks.unsqueeze(1) & (agents[:, None] != agents)
        if self._delivered is not None and condition != "reliable":
            reaches = reaches & self._delivered[:, :, self.rounds]
        self.rounds += 1
        return messages, reaches

    def _check(self, messages: Tensor, gate: Tensor | None) -> None:
        name, size, rounds = type(self._cell.cell).__name__, self._cell.message_size, self._cell.rounds
        if messages.shape != (*self._active.shape, size):
            raise UserError(
                f"{name} must send [row, agent, {size}], got {list(messages.shape)}. For messages of another width, "
                "give it an attribute `message_size`."
            )
        if self.rounds == rounds:
            raise UserError(f"{name} calls `send` more often in a step than model.rounds, which is {rounds}.")
        if gate is not None and (self.rounds or gate.shape != self._active.shape):
            raise UserError(f"{name} may give a gate only to the first `send` of a step, as logits [row, agent].")


class Unrolled(nn.Module):
    """The cell of a `TeamModel` over the steps of a sequence, for one seed. Tensors are `[row, time, agent, ...]`."""

    def __init__(self, rng: Random, model: TeamModel, offered: Mapping[str, Any]) -> None:
        super().__init__()
        offered = {**offered, "rng": rng}
        self.cell = model.make_cell(**{name: offered[name] for name in parameters_of(model.make_cell).keys() & offered})
        if not isinstance(self.cell, nn.Module):
            raise UserError(f"{type(model).__name__}.make_cell must return a torch.nn.Module.")
        self.rounds, self.message_size = model.rounds, int(getattr(self.cell, "message_size", model.memory_size))
        self.vmap = getattr(self.cell, "vmap", True)
        self.takes = parameters_of(self.cell.forward).keys() & {"active", "observation"}
        self.bottleneck: nn.Module = nn.Identity()
        if model.bandwidth or model.vocab_size:
            self.bottleneck = Bottleneck(rng, self.message_size, model.bandwidth or 1, model.vocab_size)

    def forward(self, steps: dict[str, Any], memory: Tensor | None = None) -> dict[str, Tensor]:
        """The `state` after each step, and the logits of any `gate`.

        `steps` holds `code`, `active` and `threshold`, and may hold `observation`, `delivered` and `starts`,
        which clears the memory.
        """
        outputs = []
        # Indexing would make each step's gradient as large as the whole sequence.
        for t, code in enumerate(steps["code"].unbind(1)):
            step = tree_map(lambda x, t=t: x[:, t], {name: x for name, x in steps.items() if name != "code"})
            state = code
            if memory is not None:
                memory = memory * ~step["starts"] if "starts" in step else memory
                # A blank memory has nothing to say, so an agent starts from its first observation.
                state = torch.where(memory.detach().abs().amax(-1, keepdim=True) > 0, memory, code)
            send = Send(self, step["active"], step.get("delivered"), step["threshold"])
            state = self.cell(code, state, send, **{name: step[name] for name in self.takes})
            if not isinstance(state, Tensor) or state.shape != code.shape or not send.rounds:
                raise UserError(
                    f"{type(self.cell).__name__} must call `send`, and return the next state, "
                    f"[row, agent, {code.shape[-1]}]."
                )
            memory = None if memory is None else state
            outputs.append({"state": state} | ({} if send.gate is None else {"gate": send.gate}))
        return tree_map(lambda *xs: torch.stack(xs, 1), *outputs)
