"""Builds the groups that do not learn, from `groups.NAME.policy`: at random, stored, scripted, or a pool of those."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator

from marl.config import targets
from marl.errors import UserError
from marl.nets.actor import BaseActor
from marl.nets.distributions import Style
from marl.nets.modules import with_frozen_matched
from marl.nets.own_actor import make_actor
from marl.nets.players import Pool, RandomPlayer, ScriptedPlayer
from marl.nets.stacking import join_states
from marl.randomness import Random
from marl.runs.trust import names_of_outside_code
from marl.settings import checked, nameable, shown
from marl.specs.contract import Contract, Group
from marl.specs.counts import but_for_counts
from marl.specs.spaces import Space, dotted

RANDOM = "random"
MAX_POOL = 64
Borrowed = Sequence[Mapping[str, Any]]
"""For each seed, what `read_actors` gave for each path."""


def run_path(key: str, value: Any) -> str:
    """A run folder as a config stores it."""
    name = os.fspath(value) if isinstance(value, os.PathLike) else str(value) if type(value) is int else value
    if not isinstance(name, str) or not name:
        raise UserError(f"{key} must be a run folder, got {shown(value)}.")
    return str(Path(checked(key, name, Annotated[str, AfterValidator(nameable)])).expanduser().absolute())


def checked_partner(key: str, value: Any, in_pool: bool = False) -> Any:
    """As a config stores it: `random`, a path, a function's node, or a list of those."""
    if isinstance(value, list | tuple) and not in_pool:
        if not 1 <= len(value) <= MAX_POOL:
            raise UserError(f"{key} must list from 1 to {MAX_POOL} partners, got {len(value)}.")
        return [checked_partner(key, own, True) for own in value]
    if isinstance(value, str | int | os.PathLike) and not isinstance(value, bool):
        return RANDOM if value == RANDOM else run_path(key, value)
    if hasattr(value, "actors") or not (callable(value) or (isinstance(value, Mapping) and "_target_" in value)):
        got = "a loaded policy" if hasattr(value, "actors") else shown(value)
        raise UserError(f"{key} must be random, a run folder, file.py:function, or a list of those. Got {got}.")
    return targets.describe(value)


def runs_in(partner: Any) -> list[str]:
    """The run folders that a checked partner names."""
    return [own for own in (partner if isinstance(partner, list) else [partner]) if _is_run(own)]


def _is_run(partner: Any) -> bool:
    return isinstance(partner, str) and partner != RANDOM


def make_partner(
    rng: Random, group: Group, partner: Any, borrowed: Borrowed, allowed: set[str], styles: Sequence[Style] = ()
) -> BaseActor:
    """The actor for a checked partner.

    Args:
        allowed: the names of the outside code that a stored actor may use.
        styles: the outputs that a stored actor must have, if a loss runs it.
    """
    if isinstance(partner, list):
        return Pool(group, [make_partner(rng, group, own, borrowed, allowed) for own in partner])
    if partner == RANDOM:
        return RandomPlayer(group)
    if not _is_run(partner):
        return ScriptedPlayer(group, targets.build(partner, f"groups.{group.name}.policy"))
    return _stored_actor(rng, group, partner, [own[partner] for own in borrowed], allowed, styles)


def _stored_actor(
    rng: Random, group: Group, run: str, records: Borrowed, allowed: set[str], styles: Sequence[Style]
) -> BaseActor:
    name = group.name
    for record in records:
        require_same_specs(group, Contract.from_dict(record["contract"]), run, counts=False)
        if name not in record["groups"]:
            raise UserError(f"'{name}' had no network in {run}. Give it the policy that it had there.")
    node, *others = (record["groups"][name]["model"] for record in records)
    if any(other != node for other in others):
        raise UserError(f"The seeds in {run} differ in the model of '{name}', so they cannot be stacked. Name one run.")
    if code := sorted(names_of_outside_code(node) - allowed):
        raise UserError(
            f"The '{name}' of {run} uses code from outside marl: {', '.join(code)}. If you trust it, name it in this "
            f"run too, as in groups.{name}.network=FILE.py:Class, or under the same key of groups.{name}.model."
        )
    model = targets.build(node, f"the model of '{name}' in {run}")
    weights = join_states([record["groups"][name]["weights"] for record in records])
    (trained,) = Contract.from_dict(records[0]["contract"]).only(name).groups
    group = dataclasses.replace(group, clears_slots=group.clears_slots and trained.clears_slots)
    # Only a continuous action's head depends on the style, and the greedy action does not.
    for style in styles or ("stochastic", "deterministic"):
        actor = make_actor(rng, group, model, style)
        own = with_frozen_matched(actor, weights)
        if {key: x.shape for key, x in actor.state_dict().items()} == {key: x.shape for key, x in own.items()}:
            actor.load_state_dict(own)
            actor.requires_grad_(False).frozen = True
            return actor
    require_same_specs(group, Contract.from_dict(records[0]["contract"]), run)
    raise UserError(
        f"The weights of '{name}' in {run} do not fit its model here. Use an algorithm of the same kind as that run's, "
        "and the version of your network that it was trained with."
    )


def require_same_specs(group: Group, theirs: Contract, run: str, counts: bool = True) -> None:
    """Refuse a run whose group of this name is missing, or sees or does something else.

    Without `counts`, the numbers of candidates and the like may differ.
    """
    known = {own.name: own for own in theirs.groups}
    if group.name not in known:
        raise UserError(f"{run} has no group '{group.name}', only {list(known)}. Use a run of this task.")
    now, then = ([(own, own.message) for own in but_for_counts(g, set())] for g in (group, known[group.name]))
    if (counts or now != then) and (differences := spec_differences(group, known[group.name])):
        raise UserError(
            f"The '{group.name}' of {run} does not fit this task: {differences[0]}. Use the task keys that it was "
            "trained with, which are in its config.yaml, or train on from it with init_from."
        )


def spec_differences(ours: Group, theirs: Group) -> list[str]:
    """A phrase for each input or action whose spec differs."""
    now, then = ({s.key[1:]: _spec(s) for s in (*g.inputs, *(a.space for a in g.actions))} for g in (ours, theirs))
    return [
        f"{dotted((ours.name, *key))} is {then.get(key, 'absent')} there, but {now.get(key, 'absent')} here"
        for key in now | then
        if now.get(key) != then.get(key)
    ]


def _spec(space: Space) -> str:
    length = {"": "", "fixed": ", a message of fixed length", "eos": ", a message of variable length"}[space.message]
    return f"{space.allowed()} with shape {list(space.shape)}{length}"
