"""Asks a trained speaker about things of the user's choice, and a trained listener about messages."""

import contextlib
import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from marl.data.cells import tidy
from marl.data.corpus import CPU
from marl.data.dataset import CHUNK, listed
from marl.data.meanings import digests
from marl.data.seen import SEEN, digests_of
from marl.data.things import as_list, could_be_one, is_name, thing_features
from marl.envs.game import vouches
from marl.errors import UserError
from marl.evaluation.conditions import adapted
from marl.evaluation.other_data import TrainingData
from marl.evaluation.task_keys import task_class
from marl.nets.policy import Policy
from marl.randomness import Random
from marl.runtime.precision import products_in
from marl.settings import checked, shown
from marl.specs.contract import Contract, Group
from marl.specs.spaces import EOS, Data, Space, sent

MESSAGE, CANDIDATES = ("listener", "observation", "message"), ("listener", "observation", "candidates")


def speak(policy: Policy, things: Any, *, agent: int | None = None) -> Tensor:
    """The speaker's greedy message for each thing, before any noise: integers `[n, position]`, 0 after an end.

    A network that takes `rng` gets other noise for each thing, and the same at each call.

    Args:
        things: as in the run's data: rows of an array; rows of a table as dicts, tuples or a DataFrame; tuples of
            attribute values for the grid; paths of images; texts; or ids.
        agent: which speaker of a population.
    """
    reader = _Things(policy, "speaker")
    group = _group(policy.contract, "speaker")
    agent, things = _member(group, agent), as_list("things", things)
    if any(link.given for link in policy.contract.links):
        return reader.given_messages(things)
    said = _act(policy, group, agent, [{group.observations[0].key: reader.features("things", things)}])
    return torch.where(sent(said), said, EOS) if policy.contract.links[0].eos else said


def listen(policy: Policy, messages: Any, candidates: Any = None, *, agent: int | None = None) -> Tensor:
    """The index of the candidate that the listener picks for each message, `[n]`.

    In `reconstruction` it takes no candidates, and gives indices into each attribute's values, `[n, attribute]`.

    Args:
        messages: integers `[n, position]`. If their length is variable, they may be shorter.
        candidates: things as for `speak`, of any number: one list for all messages, or a list for each.
        agent: which listener of a population.
    """
    reader = _Things(policy, "listener")
    group = _group(policy.contract, "listener")
    spaces, agent = {space.key: space for space in group.observations}, _member(group, agent)
    heard = _messages(messages, spaces[MESSAGE], policy.contract.links[0].eos)
    if (candidates is None) == (CANDIDATES in spaces):
        has = (
            "picks among candidates. Give them" if candidates is None else "names attributes. Leave the candidates out"
        )
        raise UserError(f"This run's listener {has}.")

    def answer(resized: Policy, rows: Tensor, seen: Data) -> Tensor:
        steps = [seen | {MESSAGE: heard[rows]}]
        if resized.recurrent:  # It has also seen the speaker's turn, with no message yet.
            steps.insert(0, seen | {MESSAGE: torch.zeros_like(heard[rows])})
        return _act(resized, _group(resized.contract, "listener"), agent, steps)

    if candidates is None:
        return answer(policy, torch.arange(len(heard)), {})
    lineups = reader.lineups(candidates, len(heard))
    sizes, picks = torch.tensor([len(lineup) for lineup in lineups]), torch.zeros(len(heard), dtype=torch.int64)
    for size in sizes[sizes > 1].unique().tolist():
        resized = adapted(policy, _with_candidates(policy.contract, size))
        for rows in (sizes == size).nonzero()[:, 0].split(max(1, 2**24 // lineups[0][0].numel() // size)):
            picks[rows] = answer(resized, rows, {CANDIDATES: torch.stack([lineups[row] for row in rows.tolist()])})
    return picks


class _Things:
    """Reads things as the run read those that one group saw, but without augmentation."""

    def __init__(self, policy: Policy, group: str) -> None:
        if getattr(policy, "origin", None) is None:
            raise UserError(f"Expected a policy from marl.load(run), got {type(policy).__name__}.")
        self._data, kind = TrainingData(policy.origin, policy.data_record), task_class(policy.origin)
        kind = kind or type(self._data.game)
        readable = vouches(kind, "observes_features", ("load", "observe", "specs"))
        if not readable or (like := self._data.preparation) is None:
            raise UserError(
                "speak and listen work on referential, reconstruction and digits, in which marl knows how a thing "
                f"becomes an observation. This run's task is {policy.origin['task']['_target_']}. Call the policy on "
                "a TensorDict of observations, or use `marl language`."
            )
        prefix = "listener_" if group == "listener" and like.listener else ""
        task, own = policy.origin["task"], like.of(group)
        # The config says where a local model is now.
        self._like = dataclasses.replace(own, encoder=task.get(f"{prefix}encoder")) if own.encoder else own
        self._group, self._folder = group, Path(path) if (path := task.get(f"{prefix}path")) else None

    def features(self, what: str, things: list[Any]) -> Tensor:
        return torch.from_numpy(thing_features(what, things, self._like, self._by_id, self._folder))

    def lineups(self, candidates: Any, n: int) -> list[Tensor]:
        """For each of `n` messages, its candidates' features."""
        entries = as_list("candidates", candidates)
        shared = all(could_be_one(entry, self._like) for entry in entries)
        if (
            shared
            and len(entries) == n
            and self._like.id is not None
            and not self._like.encoder
            and all(map(self._are_ids, entries))
        ):
            shared = False
        if shared:
            return [self.features("candidates", entries)] * n
        if len(entries) != n:
            raise UserError(
                f"candidates must be one list of things, or a list of things for each of the {n} messages. Got "
                f"{len(entries)} entries such as {shown(entries[0])}."
            )
        lists = [as_list(f"candidates[{i}]", entry) for i, entry in enumerate(entries)]
        features = self.features("candidates", [thing for own in lists for thing in own])
        return list(features.split([len(own) for own in lists]))

    def given_messages(self, things: list[Any]) -> Tensor:
        """From the table of task.language. A meaning is read off the one-hot features, or else is a row's label."""
        frozen = dataclasses.replace(self._like, input_shape=())
        features = torch.from_numpy(thing_features("things", things, frozen, self._by_id, self._folder))
        game, names = self._data.game, [(name, values) for name, values in self._like.columns if values]
        splits = [game.load(CPU, split) for split in (*SEEN, "test")]
        if [name for name, _ in names] == list(splits[0].names) and not self._like.encoder:
            widths = [len(values) for _, values in names]
            meanings = np.stack([own.argmax(1) for own in features[:, : sum(widths)].split(widths, 1)], 1)
        else:
            known = {
                digest: meaning
                for own in splits
                for digest, meaning in zip(
                    digests(own).tolist(), own.attributes(torch.arange(own.count)).tolist(), strict=True
                )
            }
            found = [known.get(digest) for digest in digests_of(features.numpy()).tolist()]
            if None in found:
                raise UserError(
                    f"task.language has a message for each label, but things[{found.index(None)}] is not in the run's "
                    "data, so its label is unknown. Look the message up in that table."
                )
            meanings = np.array(found)
        return torch.from_numpy(game.given_language.messages(meanings))

    def _are_ids(self, entry: Any) -> bool:
        """A list of ids can look like a row of a table. It is refused if it can be both."""
        if is_name(entry) or hasattr(entry, "items") or not all(map(is_name, entry)):
            return False
        if not all(self._data.game.with_id([tidy(str(name)) for name in entry], self._group)[1]):
            return False
        try:
            self.features("candidates", [entry])
        except UserError:
            return True
        raise UserError(f"{shown(entry)} could be a row or a list of ids. Give candidates as dicts or a DataFrame.")

    def _by_id(self, ids: Sequence[str]) -> np.ndarray:
        game = self._data.game
        if not hasattr(game, "with_id") or "ids" not in (self._data.record or {}):
            raise UserError(f"The run's data have no ids, so each thing must be a whole row. Got {listed(ids)}.")
        features, rows = game.with_id(ids, self._group)
        for name, own in zip(ids, rows, strict=True):
            if not own:
                raise UserError(f"No row of {game.path} has the id '{name}'. Correct it, or give the whole row.")
            if len(own) > 1 and len(features(torch.tensor(own)).unique(dim=0)) > 1:
                raise UserError(
                    f"Several rows of {game.path} have the id '{name}', and they differ. Give the whole row."
                )
        return features(torch.tensor([own[0] for own in rows])).numpy()


def _group(contract: Contract, name: str) -> Group:
    return next(group for group in contract.groups if group.name == name)


def _member(group: Group, agent: int | None) -> int:
    agent = checked("agent", agent, int | None)
    if agent not in range(group.n_agents) and (agent is not None or group.n_agents > 1):
        raise UserError(
            f"This run has {group.n_agents} of '{group.name}'. Choose one with agent=0 to {group.n_agents - 1}."
        )
    return agent or 0


def _messages(messages: Any, space: Space, ends: bool) -> Tensor:
    if not space.discrete:
        return _continuous_messages(as_list("messages", messages), space)
    (length,), rows = space.shape, as_list("messages", messages)
    heard = np.zeros((len(rows), length), dtype=np.int64)
    for i, row in enumerate(rows):
        symbols = list(row) if isinstance(row, list | tuple) or getattr(row, "ndim", 0) == 1 else None
        fits = symbols is not None and (len(symbols) == length or (ends and len(symbols) < length))
        if symbols is None or not fits or not all(np.ndim(x) == 0 and x in range(space.n) for x in symbols):
            raise UserError(
                f"Each message must be a list of {'at most ' * ends}{length} integers in 0..{space.n - 1}, but "
                f"messages[{i}] is {shown(row)}."
            )
        heard[i, : len(symbols)] = symbols
    result = torch.from_numpy(heard)
    return torch.where(sent(result), result, EOS) if ends else result


def _continuous_messages(rows: list[Any], space: Space) -> Tensor:
    with contextlib.suppress(TypeError, ValueError):
        heard = torch.from_numpy(np.array(rows, dtype=np.float32))
        if heard.shape[1:] == space.shape and heard.isfinite().all():
            return heard
    raise UserError(f"Each message must be finite numbers of shape {list(space.shape)}, got {shown(rows[0])}.")


def _with_candidates(contract: Contract, n: int) -> Contract:
    group = _group(contract, "listener")
    spaces = tuple(
        dataclasses.replace(s, shape=(n, *s.shape[1:]), env_shape=(group.n_agents, n, *s.shape[1:]))
        if s.key == CANDIDATES
        else s
        for s in group.observations
    )
    action = dataclasses.replace(group.actions[0], space=dataclasses.replace(group.actions[0].space, high=(n - 1,)))
    listener = dataclasses.replace(group, observations=spaces, actions=(action,), block=1)
    return dataclasses.replace(contract, groups=tuple(listener if own is group else own for own in contract.groups))


def _act(policy: Policy, group: Group, agent: int, steps: Sequence[Data]) -> Tensor:
    """One agent's greedy action at the last of an episode's first `steps`, each `[n, ...]`. It waits at the others."""
    own, device = policy.for_groups(group.name), next(policy.parameters()).device
    actions = []
    for rows in torch.arange(len(next(iter(steps[0].values())))).split(CHUNK):
        out: Data = {}
        lead = (1, len(rows), group.n_agents)
        for t, step in enumerate(steps):
            data = {key: x[rows].to(device)[None, :, None].expand(*lead, *x.shape[1:]) for key, x in step.items()}
            acts = (torch.arange(group.n_agents, device=device) == agent) & (t == len(steps) - 1)
            data |= {(group.name, "active"): acts.expand(lead), ("is_init",): acts.new_full((*lead[:2], 1), t == 0)}
            noise = own.noise_at(Random.from_seeds([int(rows[0])], device), rows.new_tensor(t).to(device), len(rows))
            with products_in("fp32"):
                data |= {key: out[key] for key in own.memories if key in out}
                out = own.act(data, None if own.actors[0].draws else noise, greedy=True)
        actions.append(out[group.actions[0].space.key][0, :, agent].cpu())
    return torch.cat(actions)
