"""Builds a run's policy from its config: the groups that learn, their first weights, and their partners."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from torchrl.envs import EnvBase

from marl.config import targets
from marl.config.groups import GroupConfig, algo_of, model_of, require_known_groups
from marl.config.held_out import require_same_features, require_unseen
from marl.config.learners import make_policy
from marl.config.partners import make_partner, runs_in, spec_differences
from marl.config.schema import RunConfig
from marl.envs.statistics import normalisers, require_same_statistics, start_from
from marl.errors import UserError, unknown
from marl.nets.actor import BaseActor
from marl.nets.modules import with_frozen_matched
from marl.nets.policy import Policy
from marl.randomness import Random
from marl.runs.borrowed import lineage, read_actors
from marl.runs.trust import names_of_outside_code
from marl.specs.contract import Contract


def borrow(config: RunConfig) -> dict[str, Any]:
    """Read the runs that one seed's config names and check their data, unless `config.borrowed` has them already."""
    partners = [(name, run) for name, partner in config.partners.items() for run in runs_in(partner)]
    wanted: list[tuple[str, str | None]] = [(f"The policy of '{name}'", run) for name, run in partners]
    wanted += [("init_from", config.init_from)]
    wanted += [(f"groups.{name}.init_from", group.init_from) for name, group in config.groups.items()]
    read = {}
    for key, run in wanted:
        if run and run not in config.borrowed and run not in read and not config.teacher_in_checkpoint:
            try:
                read[run] = read_actors(run, config.seed)
            except UserError as error:
                raise UserError(f"{key}: {error}") from None
    if config.task:
        require_unseen(config.task, lineage(read.values()), bool(config.eval.allow_seen))
        for name, run in partners:
            if run in read:
                require_same_features(config.task, read[run], name)
    config.borrowed.update(read)
    return config.borrowed


def take_statistics(config: RunConfig, env: EnvBase) -> None:
    """Give the env's normalising transforms the statistics that the borrowed weights were trained behind.

    They stay fixed for a frozen partner, and go on being fitted after a warm start.
    """
    records = list(borrow(config).values())
    if not records:
        return
    if not records[0].get("kept"):
        require_same_statistics({record["run"]: record["statistics"] for record in records})
        if not records[0]["statistics"] and (transforms := list(normalisers(env))):
            raise UserError(
                f"{records[0]['run']} was trained without normalising transforms, so its weights would misread what "
                f"this env's {', '.join(transforms)} gives. Use the task that it was trained on."
            )
    if records[0]["statistics"]:
        frozen = any(runs_in(partner) for partner in config.partners.values())
        start_from(env, records[0]["statistics"], keep_fitting=not frozen)


def policy_of(members: Sequence[RunConfig], rng: Random, contract: Contract) -> Policy:
    """For a stack of seeds, with new weights for the groups that learn."""
    config, names = members[0], [group.name for group in contract.groups]
    require_known_groups(config.groups, contract)
    if strangers := [name for name in config.population.frozen if name not in names]:
        raise unknown("group in population:", strangers[0], names)
    if not (learners := [name for name in names if name not in config.partners]):
        raise UserError("Every group has a policy or is frozen, so nobody would learn. Use `marl eval` instead.")
    if config.teacher_in_checkpoint:
        policy = make_policy(rng, contract, config.algo, config.model, config.groups)
        for actor in (actor for actor in policy.actors if actor.group.name not in learners):
            actor.requires_grad_(False).frozen = True
        return policy
    borrowed, algos = list(map(borrow, members)), [algo_of(config.groups, name, config.algo) for name in learners]
    _keep_normalisers(config, learners)
    groups = [group.to_dict() for group in config.groups.values()]
    allowed = names_of_outside_code([groups, targets.describe(config.model)])
    styles = [algo.style for algo in algos if algo.needs_all_groups][:1]
    partners = {
        group.name: make_partner(rng.fork("actor", group.name), group, own, borrowed, allowed, styles)
        for group in contract.groups
        if (own := config.partners.get(group.name))
    }
    policy = make_policy(rng, contract, config.algo, config.model, config.groups, partners)
    policy.lenders = lineage(record for copies in borrowed for record in copies.values())
    return policy


def _keep_normalisers(config: RunConfig, learners: Sequence[str]) -> None:
    """Turn `model.normalise` on for the groups that start from weights which were trained with it.

    The config's sections change in place, as all seeds share them, and the run stores them so.
    """
    normalised = []
    for name in (name for name in learners if not config.group(name).same_as):
        record = config.borrowed.get(config.group(name).init_from or config.init_from or "", {})
        if record.get("kept") or name not in record.get("groups", ()):
            continue
        if record["groups"][name]["model"].get("normalise"):
            normalised.append(name)
        elif model_of(config.groups, name, config.model).normalise:
            raise UserError(
                f"'{name}' was trained on raw observations in {record['run']}, so its weights would misread "
                "standardised ones. Set model.normalise=false."
            )
    if len(normalised) == len(learners):
        config.model.normalise = True
    for name in normalised:
        if not model_of(config.groups, name, config.model).normalise:
            config.groups.setdefault(name, GroupConfig()).model["normalise"] = True


def warm_start(members: Sequence[RunConfig], policy: Policy) -> dict[str, dict[str, Any]]:
    """Load what fits of the runs that `init_from` names. Returns for each group its `run`, and the layers that were
    `taken` or are `new`."""
    config, report = members[0], {}
    for actor in policy.actors:
        own = config.group(actor.group.name)
        if not (actor.frozen or own.same_as) and (run := own.init_from or config.init_from):
            report[actor.group.name] = _take_layers(actor, run, [borrow(member)[run] for member in members])
    actors = {actor.group.name: actor for actor in policy.actors}
    for name, own in config.groups.items():
        if own.same_as in report:  # The other may now hold frozen weights that are not its constructor's.
            theirs = actors[own.same_as].state_dict(keep_vars=True)
            with_frozen_matched(actors[name], theirs)
            actors[name].load_state_dict(
                dict(zip(actors[name].state_dict(), theirs.values(), strict=True)), assign=True
            )
    unfit = [name for name, own in report.items() if not own["taken"]]
    for name in unfit:
        record = config.borrowed[report[name]["run"]]
        expected = name in record["groups"] and not record.get("kept")
        if expected or len(unfit) == len(report) or config.group(name).init_from:
            raise UserError(
                f"No weights of {report[name]['run']} fit '{name}': {report[name]['cause']}. Use the task and model "
                "keys in that run's config.yaml, or start only the other groups from it, with groups.NAME.init_from."
            )
    return report


def _take_layers(actor: BaseActor, run: str, records: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """A layer is taken whole or not at all. Hidden layers alone are not: they mean nothing between new ends."""
    name, stack = actor.group.name, len(records)
    stored = [record["groups"][name] for record in records if name in record["groups"]]
    try:
        for own in stored:  # Any seed's weights can change which tensors the actor stores, so all are shown first.
            with_frozen_matched(actor, own["weights"], strict=False)
    except UserError as error:
        raise UserError(f"'{name}' cannot start from {run}. {error}") from None
    weights = [with_frozen_matched(actor, own["weights"], strict=False) for own in stored]
    state = {key: x for key, x in actor.state_dict(keep_vars=True).items() if not key.endswith(".frozen_hash")}
    layers = defaultdict(list)
    for key in state:
        layers[key.rpartition(".")[0]].append(key)
    nothing = {"run": run, "taken": [], "new": list(layers)}
    if any(name not in record["groups"] for record in records):
        return nothing | {"cause": f"it has networks only for {list(records[0]['groups'])}"}
    if not actor.model.network and (then := stored[0]["model"]["activation"]) != actor.model.activation:
        return nothing | {"cause": f"model.activation is {then} there, but {actor.model.activation} here"}

    def fits(key: str) -> bool:
        # One shared network can start each of several unshared agents.
        shapes = [(n, *state[key].shape[1:]) for n in (len(state[key]) // stack, int(actor.encoder.copies > 1))]
        return all(key in own and own[key].shape in shapes for own in weights)

    taken = [layer for layer, keys in layers.items() if all(map(fits, keys))]
    learned = [layer for layer, keys in layers.items() if any(state[key].requires_grad for key in keys)]
    ends = [layer for layer in learned if layer in (learned[0], learned[-1], "body.hidden.0", "body.last")]
    if not set(ends) & set(taken):
        theirs = next(group for group in Contract.from_dict(records[0]["contract"]).groups if group.name == name)
        return nothing | {"cause": "; ".join(spec_differences(actor.group, theirs)) or "its model has other sizes"}
    theirs_only = sorted({key.rpartition(".")[0] for key in weights[0] if not key.endswith(".frozen_hash")} - {*layers})
    if theirs_only and len(taken) == len(layers) and not records[0].get("kept"):
        return nothing | {"cause": f"its model also has {', '.join(theirs_only)}, without which the rest means nothing"}
    for key in (key for layer in taken for key in layers[layer]):
        for share, own in zip(state[key].detach().tensor_split(stack), weights, strict=True):
            share.copy_(own[key])
    return {"run": run, "taken": taken, "new": [layer for layer in layers if layer not in taken]}


def describe_start(report: Mapping[str, Mapping[str, Any]]) -> list[str]:
    """A line for each group of `warm_start`'s report."""

    def line(name: str, run: str, taken: list[str], new: list[str], cause: str = "") -> str:
        if not taken:
            return f"Start of '{name}' from new weights, as {run} has none for it: {cause}."
        return f"Start of '{name}' from {run}. Taken: {', '.join(taken)}. New: {', '.join(new) or 'none'}."

    lines = [line(name, **own) for name, own in report.items()]
    return lines + ["Critics and optimisers start anew."] * bool(lines)
