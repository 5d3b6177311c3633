"""The referential game (Lewis 1969; Lazaridou et al. 2017).

The speaker sees a target and sends a message. The listener sees the message and the candidates, in random
order, and points at one. Both get 1 if it is the target.
"""

import functools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

import torch
from pydantic import BeforeValidator, Field
from torch import Tensor
from torchrl.data import Categorical, Unbounded

from marl.data.candidates import Distractors, OnePerClass, make_draw
from marl.data.corpus import Corpus, file_corpus, format_of, grid_corpus
from marl.data.meanings import AttributeGrid, Meanings
from marl.data.splits import SplitBy, Splitting
from marl.data.tables import Columns
from marl.envs.game import Agents, ByGroup, Game, Specs, Split, State, Step
from marl.envs.spaces import one_hot
from marl.randomness import Random
from marl.settings import BadSetting

# The command line makes a number of a name such as 2024, and people leave the brackets off a list of one.
Name = Annotated[str, BeforeValidator(lambda name: str(name) if type(name) is int else name)]
Names = Annotated[tuple[Name, ...], BeforeValidator(lambda names: [names] if type(names) in (str, int) else names)]


class Discrimination(Game):
    """The rules. A subclass says what the candidates are."""

    vocab_size: Annotated[int, Field(ge=2, le=4096)] = 16
    message_length: Annotated[int, Field(ge=1, le=256)] = 2
    n_candidates: Annotated[int, Field(ge=2, le=256)] = 5
    distractors: Distractors = "random"
    """`other_class` gives every candidate a class of its own, and `hard` draws them from one neighbourhood."""
    speaker_sees: Literal["target", "same_class"] = "target"
    """With `same_class`, another example of the target's class."""
    zipf: Annotated[float, Field(ge=0, le=4)] = 0.0
    """The k-th thing, or class, is the target about in proportion to `k ** -zipf`."""

    turns = ("speaker", "listener")
    messages = ("speaker.action",)

    def validate(self) -> None:
        if self.speaker_sees == "same_class" and self.distractors != "other_class":
            raise BadSetting(
                "speaker_sees=same_class needs task.distractors=other_class, or two candidates could be of the "
                "speaker's class."
            )
        if self.zipf and self.distractors == "hard":
            raise BadSetting(
                "zipf does not combine with task.distractors=hard: among its neighbours, a frequent target could be "
                "found without the message. Drop one of them."
            )

    def load(self, device: torch.device, split: Split) -> Meanings:
        raise NotImplementedError

    def prepare(self, device: torch.device, split: Split) -> None:
        self.meanings = self.load(device, split)
        if self.n_candidates > self.meanings.count:
            raise BadSetting(
                f"task.n_candidates is {self.n_candidates}, but candidates are distinct and there are only "
                f"{self.meanings.count} things to choose from."
            )
        self._draw = make_draw(self.meanings, self.n_candidates, self.distractors, self.zipf, device)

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
        state = {
            "candidates": self._draw(rng),
            "position": position,
            "message": position.new_zeros(len(rng), self.message_length),
            "spoken": torch.zeros_like(position, dtype=torch.bool),
            "pick": torch.full_like(position, -1),
        }
        if self.speaker_sees == "same_class" and isinstance(self._draw, OnePerClass):
            state["example"] = self._draw.classmate(self._target(state), rng)
        return state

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
            "speaker": self.meanings.features(self._shown(state))[:, None],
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
            "target": self.meanings.features(self._shown(state)),
            "position": one_hot(state["position"], self.n_candidates) * spoken,
            "message": one_hot(state["message"], self.vocab_size).flatten(1) * spoken,
        }

    def attributes(self) -> Mapping[str, Sequence[str]]:
        return self.meanings.names

    def meaning(self, state: State) -> Tensor | None:
        return self.meanings.attributes(self._shown(state)) if self.meanings.names else None

    def describe(self, state: State) -> list[str]:
        name = self.meanings.name
        rounds = zip(*(state[key].tolist() for key in ("candidates", "position", "message", "pick")), strict=True)
        return [
            f"target {name(candidates[position])}  message {message}  pick {name(candidates[pick])}  "
            + ("right" if pick == position else "wrong")
            for candidates, position, message, pick in rounds
        ]

    def _shown(self, state: State) -> Tensor:
        """What the speaker sees."""
        return state["example"] if self.speaker_sees == "same_class" else self._target(state)

    def _target(self, state: State) -> Tensor:
        return state["candidates"].gather(1, state["position"][:, None])[:, 0]


class Referential(Discrimination):
    """Name an object, made of attributes or read from your file, so that a listener can pick it out.

    A key that is None does not apply, or gets the default that fits the data.
    """

    n_attributes: Annotated[int, Field(ge=1, le=48)] | None = None
    n_values: Annotated[int, Field(ge=2, le=4096)] | None = None

    path: Path | None = None
    """A CSV or TSV table, a .npy or .npz file, or a folder of images, instead of the grid of attributes."""
    id_column: Name | None = None
    label_column: Name | None = None
    ignore_columns: Names | None = None
    continuous_columns: Names | None = None
    """If given, all other columns are categories."""
    image_size: Annotated[int, Field(ge=1, le=64)] | None = None

    split_by: SplitBy | None = None
    split_share: Annotated[float, Field(gt=0, lt=0.5)] | None = None
    """Of the rows, for validation and again for test."""
    split_seed: Annotated[int, Field(ge=0, lt=2**63)] | None = None
    """Apart from the run's seed, so that all seeds share the splits."""
    split_attribute: Name | None = None
    """The attribute whose values `split_by=values` holds out."""

    def validate(self) -> None:
        super().validate()
        self.path = self.path and self.path.expanduser().absolute()
        source = format_of(self.path) if self.path else "grid"
        self.split_by = self.split_by or ("random" if self.path else "none")
        columns = dict.fromkeys(("id_column", "label_column", "ignore_columns", "continuous_columns"))
        self._settle(source == "grid", "without task.path", n_attributes=3, n_values=4)
        self._settle(source == "table", "when task.path is a table", **columns)
        self._settle(source == "images", "when task.path is a folder of images", image_size=32)
        self._settle(self.split_by != "none", "with a task.split_by other than none", split_share=0.15, split_seed=0)
        self._settle(self.split_by == "values", "with task.split_by=values", split_attribute=None)
        if self.n_values and self.n_attributes and self.n_values**self.n_attributes > 2**48:
            raise BadSetting("n_attributes and n_values give more than 2**48 objects. Lower one of them.")
        if source == "grid" and self.distractors == "other_class":
            raise BadSetting("distractors=other_class needs labels, and the grid of attributes has none. Try hard.")

    def load(self, device: torch.device, split: Split) -> Meanings:
        return self._corpus.meanings(device, split) if self._corpus else AttributeGrid(*self._grid, device)

    def data_account(self) -> str | None:
        return self._corpus.account if self._corpus else None

    def data_record(self) -> Mapping[str, Any] | None:
        return self._corpus.record() if self._corpus else None

    def _settle(self, applies: bool, when: str, **defaults: Any) -> None:
        """Give the keys their defaults if they apply, and refuse them if not."""
        for key, default in defaults.items():
            if getattr(self, key) is None:
                setattr(self, key, default if applies else None)
            elif not applies:
                raise BadSetting(f"{key} applies only {when}. Leave it out.")

    @property
    def _grid(self) -> tuple[int, int]:
        assert self.n_attributes and self.n_values
        return self.n_attributes, self.n_values

    @functools.cached_property
    def _corpus(self) -> Corpus | None:
        """Kept, so that a run ends on the data that it began with even if the file is edited meanwhile."""
        splitting = Splitting(
            by=self.split_by or "none",
            share=self.split_share or 0.0,
            seed=self.split_seed or 0,
            attribute=self.split_attribute,
            need=self.n_candidates,
            by_class=self.distractors == "other_class",
        )
        if self.path is None:
            return None if splitting.by == "none" else grid_corpus(*self._grid, splitting)
        columns = Columns(self.id_column, self.label_column, self.ignore_columns or (), self.continuous_columns)
        return file_corpus(self.path, columns, self.image_size or 0, splitting, self.speaker_sees == "same_class")
