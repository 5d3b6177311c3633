"""Listening in on an evaluation: who said what, about which meaning."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.envs import EnvBase

from marl.envs.contract import Action, Contract, Group
from marl.envs.game_env import GameEnv
from marl.envs.spaces import EOS, Key, Space, dotted, dtype_name
from marl.errors import UserError
from marl.language.arrays import Array, Messages
from marl.language.lexicon import Lexicon, meaning_metrics, message_metrics

LOGGED_FRAMES = 65_536
"""Training measures the language on at most this many frames of each seed's validation."""
LOGGED_TOPSIM_ROWS = 200


@dataclass(frozen=True)
class Speaker:
    """One agent's discrete message. Agents are kept apart, since each may have a language of its own."""

    name: str
    group: Group
    agent: int
    action: Action


def speakers_of(contract: Contract) -> list[Speaker]:
    found = []
    for group in contract.groups:
        channels = [a for a in group.actions if a.space.key in contract.messages and a.space.discrete]
        for action in channels:
            for agent in range(group.n_agents):
                name = group.name + f"_{agent}" * (group.n_agents > 1)
                found.append(Speaker(dotted((name, *action.space.key[2:] * (len(channels) > 1))), group, agent, action))
    return found


def action_values(step: TensorDictBase, group: Group, space: Space) -> Tensor:
    """`[env, agent, component]`. A one-hot row is its index."""
    value = step[space.env_key].reshape(-1, group.n_agents, *space.shape)
    return space.to_index(value) if space.kind == "one_hot" else value.reshape(*value.shape[:2], -1)


class Transcript:
    """A watcher for `Evaluator` that keeps the messages and meanings of its first `max_frames` frames per seed.

    Attributes:
        complete: whether that was all of them.
        eos: the symbol that ends a message, if messages vary in length.
    """

    def __init__(self, env: EnvBase, max_frames: int, all_actions: bool = False) -> None:
        self.env = env
        self.contract: Contract = env.contract
        self.speakers = speakers_of(self.contract)
        game = env.game if isinstance(env, GameEnv) else None
        self.attributes: Mapping[str, Sequence[str]] = game.attributes() if game else {}
        self.eos: int | None = EOS if any(link.eos for link in self.contract.links) else None
        self.complete = True
        self._max_frames = max_frames
        self._kept = [(g, a.space) for g, a in self.contract.actions() if all_actions or a.space.key in self._said]
        self._steps: dict[Key, list[Tensor]] = defaultdict(list)
        self._arrays: dict[Key, Array] = {}

    def __call__(self, step: TensorDictBase, counts: Tensor) -> None:
        if (len(self._steps["counts",]) + 1) * counts.shape[1] > self._max_frames:
            self.complete = False
            return
        seen: dict[Key, Tensor] = {("counts",): counts.flatten(), ("is_init",): step["is_init"].flatten()}
        for group, space in self._kept:
            shape = (counts.numel(), group.n_agents)
            seen[space.key] = action_values(step, group, space)
            active = step[group.active_key] if group.active_key else counts.new_ones(shape)
            seen[group.name, "active"] = active.reshape(shape).bool()
        if (meaning := self._meaning()) is not None:
            seen["meaning",] = meaning
        for key, value in seen.items():
            self._steps[key].append(value.unflatten(0, counts.shape).clone())

    def __getitem__(self, key: Key) -> Array:
        """`[stack, env, time, ...]`, once the evaluation is over."""
        if key not in self._arrays:
            self._arrays[key] = torch.stack(self._steps[key], 2).cpu().numpy()
        return self._arrays[key]

    def spoke(self, speaker: Speaker) -> Array:
        """`[stack, env, time]`: false for the placeholders of an agent that waits."""
        return self["counts",] & self[speaker.group.name, "active"][..., speaker.agent]

    def utterances(self, speaker: Speaker, seed: int) -> tuple[Array | None, Array]:
        """Meanings `[row, attribute]`, if the game has them, and messages `[row, position]`."""
        rows = self.spoke(speaker)[seed]
        messages = self[speaker.action.space.key][seed, :, :, speaker.agent][rows].astype(int)
        if not self.attributes:
            return None, messages
        meanings = self["meaning",][seed][rows]
        meanings = meanings[:, speaker.agent] if meanings.ndim == 3 else meanings
        for (name, values), column in zip(self.attributes.items(), meanings.T, strict=True):
            if len(bad := column[(column < 0) | (column >= len(values))]):
                raise UserError(
                    f"meaning gave {bad[0]} for {name!r}, but attributes names {len(values)} values. Return "
                    f"indices in 0..{len(values) - 1}."
                )
        return meanings, messages

    def metrics(self, seed: int) -> dict[str, float]:
        """The cheap metrics that are defined. With several speakers, each name starts with the speaker's."""
        row: dict[str, float] = {}
        for speaker in self.speakers:
            meanings, messages = self.utterances(speaker, seed)
            if not len(messages):
                continue
            said = Messages.read(messages, self.eos)
            own = message_metrics(said)
            if meanings is not None:
                pairings = meaning_metrics(meanings, said, Lexicon.of(meanings, said), LOGGED_TOPSIM_ROWS)
                own |= {name: metric(values, paired) for name, metric, values, paired in pairings}
            prefix = f"{speaker.name}/" * (len(self.speakers) > 1)
            row |= {prefix + name: value for name, value in own.items() if not math.isnan(value)}
        return row

    @property
    def _said(self) -> set[Key]:
        return {speaker.action.space.key for speaker in self.speakers}

    def _meaning(self) -> Tensor | None:
        if not isinstance(self.env, GameEnv):
            return None
        meaning, n = self.env.game.meaning(self.env.state), len(self.attributes)
        if not n and (meaning is None or not meaning.numel()):
            return None
        envs, sizes = self.env.batch_size[0], {speaker.group.n_agents for speaker in self.speakers}
        shapes = [(envs, n)] + [(envs, size, n) for size in sizes if len(sizes) == 1]
        if not isinstance(meaning, Tensor) or meaning.is_floating_point() or meaning.shape not in shapes:
            got = f"{dtype_name(meaning.dtype)} {list(meaning.shape)}" if isinstance(meaning, Tensor) else meaning
            raise UserError(
                f"attributes names {n} attributes, so meaning must give integers [env, attribute] = {[envs, n]}, or "
                f"[env, agent, attribute] if each speaker has its own; got {got}. Write both methods, or neither."
            )
        return meaning.long()
