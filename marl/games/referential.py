"""The referential game (Lewis 1969; Lazaridou et al. 2017).

The speaker sees a target and sends a message. The listener sees the message and the candidates, in random
order, and points at one. Both get 1 if it is the target.
"""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any

import torch
from pydantic import Field
from torch import Tensor
from torchrl.data import Categorical, Unbounded

from marl.data.meanings import AttributeGrid, Meanings
from marl.envs.game import Agents, ByGroup, Game, Specs, Split, State, Step
from marl.envs.spaces import one_hot
from marl.randomness import Random
from marl.settings import BadSetting


class Discrimination(Game):
    """The rules. A subclass says what the candidates are."""

    vocab_size: Annotated[int, Field(ge=2, le=4096)] = 16
    message_length: Annotated[int, Field(ge=1, le=256)] = 2
    n_candidates: Annotated[int, Field(ge=2, le=256)] = 5

    turns = ("speaker", "listener")
    messages = ("speaker.action",)

    def load(self, device: torch.device, split: Split) -> Meanings:
        raise NotImplementedError

    def prepare(self, device: torch.device, split: Split) -> None:
        self.meanings = self.load(device, split)
        if self.n_candidates > self.meanings.count:
            raise BadSetting(
                f"task.n_candidates is {self.n_candidates}, but candidates are distinct and there are only "
                f"{self.meanings.count} things to choose from."
            )

    def specs(self) -> dict[str, Agents]:
        n_features = self.meanings.n_features
        message = Categorical(self.vocab_size, (self.message_length,))
        return {
            "speaker": Agents(observation=Unbounded(n_features), action=message),
            "listener": Agents(
                observation={"message": message, "candidates": Unbounded((self.n_candidates, n_features))},
                action=Categorical(self.n_candidates),
            ),
        }

    def reset(self, rng: Random) -> State:
        position = rng.integers(self.n_candidates)
        return {
            "candidates": rng.distinct(self.meanings.count, self.n_candidates),
            "position": position,
            "message": position.new_zeros(len(rng), self.message_length),
            "spoken": torch.zeros_like(position, dtype=torch.bool),
            "pick": torch.full_like(position, -1),
        }

    def step(self, state: State, actions: ByGroup, rng: Random) -> Step:
        listening = state["spoken"]
        after = {
            **state,
            "message": torch.where(listening[:, None], state["message"], actions["speaker"][:, 0]),
            "spoken": torch.ones_like(listening),
            "pick": torch.where(listening, actions["listener"][:, 0], -1),
        }
        return Step(after, reward=self.success(after), terminated=listening)

    def observe(self, state: State) -> ByGroup:
        return {
            "speaker": self.meanings.features(self._target(state))[:, None],
            "listener": {
                "message": state["message"][:, None],
                "candidates": self.meanings.features(state["candidates"])[:, None],
            },
        }

    def success(self, state: State) -> Tensor:
        return state["pick"] == state["position"]

    def global_spec(self) -> Specs:
        return {
            "target": Unbounded(self.meanings.n_features),
            "position": Unbounded(self.n_candidates),
            "message": Unbounded(self.message_length * self.vocab_size),
        }

    def global_state(self, state: State) -> Any:
        # Before the message, the target's position is only noise to a critic.
        spoken = state["spoken"][:, None]
        return {
            "target": self.meanings.features(self._target(state)),
            "position": one_hot(state["position"], self.n_candidates) * spoken,
            "message": one_hot(state["message"], self.vocab_size).flatten(1) * spoken,
        }

    def attributes(self) -> Mapping[str, Sequence[str]]:
        return self.meanings.names

    def meaning(self, state: State) -> Tensor:
        return self.meanings.attributes(self._target(state))

    def describe(self, state: State) -> list[str]:
        name = self.meanings.name
        rounds = zip(*(state[key].tolist() for key in ("candidates", "position", "message", "pick")), strict=True)
        return [
            f"target {name(candidates[position])}  message {message}  pick {name(candidates[pick])}  "
            + ("right" if pick == position else "wrong")
            for candidates, position, message, pick in rounds
        ]

    def _target(self, state: State) -> Tensor:
        return state["candidates"].gather(1, state["position"][:, None])[:, 0]


class Referential(Discrimination):
    """Name an object, made of attributes, so that a listener can pick it out."""

    n_attributes: Annotated[int, Field(ge=1, le=48)] = 3
    n_values: Annotated[int, Field(ge=2, le=4096)] = 4

    def validate(self) -> None:
        if self.n_values**self.n_attributes > 2**48:
            raise BadSetting("n_attributes and n_values give more than 2**48 objects. Lower one of them.")

    def load(self, device: torch.device, split: Split) -> Meanings:
        return AttributeGrid(self.n_attributes, self.n_values, device)
