"""Builds a run's policy from its config: the groups that learn, their first weights, and their partners."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from marl.config import targets
from marl.config.groups import algo_of, make_policy, require_known_groups
from marl.config.partners import make_partner, runs_in, spec_differences
from marl.config.schema import RunConfig
from marl.config.trust import names_of_outside_code
from marl.data.encoding import same_encoder
from marl.data.preparation import Preparation
from marl.data.records import has_preparation, same_data
from marl.envs.tasks import source_of
from marl.errors import UserError, unknown
from marl.nets.actor import BaseActor
from marl.nets.modules import with_frozen_matched
from marl.nets.policy import Policy
from marl.randomness import Random
from marl.runs.borrowed import read_actors
from marl.specs.contract import Contract


def borrow(config: RunConfig) -> dict[str, Any]:
    """Read the runs that one seed's config names, unless `config.borrowed` has them already."""
    wanted = [(f"The policy of '{name}'", run) for name, own in config.partners.items() for run in runs_in(own)]
    wanted += [("init_from", config.init_from)]
    wanted += [(f"groups.{name}.init_from", own.get("init_from")) for name, own in config.groups.items()]
    for key, run in wanted:
        if run and run not in config.borrowed and not config.teacher_in_checkpoint:
            try:
                config.borrowed[run] = read_actors(run, config.seed)
            except UserError as error:
                raise UserError(f"{key}: {error}") from None
    return config.borrowed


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
    _require_same_encoders(config)
    allowed = names_of_outside_code([config.groups, targets.describe(config.model)])
    styles = [algo.style for algo in algos if algo.needs_all_groups][:1]
    partners = {
        group.name: make_partner(rng.fork("actor", group.name), group, own, borrowed, allowed, styles)
        for group in contract.groups
        if (own := config.partners.get(group.name))
    }
    return make_policy(rng, contract, config.algo, config.model, config.groups, partners)


def _require_same_encoders(config: RunConfig) -> None:
    """Refuse a stored partner that learned on the features of another pretrained model, even of the same width."""
    stored = [(name, run) for name, own in config.partners.items() for run in runs_in(own)]
    ours = source_of(config.task).data_record() if stored and config.task else None
    for name, run in stored:
        records = [ours, config.borrowed[run]["data"]]
        made = [Preparation.from_dict(own["preparation"]) for own in records if own and has_preparation(own)]
        revisions = [own.of(name).revision for own in made]
        if len(made) == 2 and not same_encoder(*(own.of(name) for own in made)):
            raise UserError(
                f"The '{name}' of {run} was trained with another encoder, or another revision of it ({revisions[1]}, "
                f"but {revisions[0]} here). Give task.encoder a folder with that model."
            )


def warm_start(members: Sequence[RunConfig], policy: Policy) -> dict[str, dict[str, Any]]:
    """Load what fits of the runs that `init_from` names. Returns for each group its `run`, and the layers that were
    `taken` or are `new`."""
    config, report = members[0], {}
    for actor in policy.actors:
        own = config.groups.get(actor.group.name, {})
        if not (actor.frozen or own.get("same_as")) and (run := own.get("init_from") or config.init_from):
            report[actor.group.name] = _take_layers(actor, run, [borrow(member)[run] for member in members])
    actors = {actor.group.name: actor for actor in policy.actors}
    for name, own in config.groups.items():
        if own.get("same_as") in report:  # The other may now hold frozen weights that are not its constructor's.
            theirs = actors[own["same_as"]].state_dict(keep_vars=True)
            with_frozen_matched(actors[name], theirs)
            actors[name].load_state_dict(
                dict(zip(actors[name].state_dict(), theirs.values(), strict=True)), assign=True
            )
    unfit = [name for name, own in report.items() if not own["taken"]]
    for name in unfit:
        if len(unfit) == len(report) or config.groups.get(name, {}).get("init_from"):
            raise UserError(
                f"No weights of {report[name]['run']} fit '{name}': {report[name]['cause']}. Use the task and model "
                "keys in that run's config.yaml, or leave init_from out for this group."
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
    for key in (key for layer in taken for key in layers[layer]):
        for share, own in zip(state[key].detach().tensor_split(stack), weights, strict=True):
            share.copy_(own[key])
    return {"run": run, "taken": taken, "new": [layer for layer in layers if layer not in taken]}


def describe_start(report: Mapping[str, Mapping[str, Any]]) -> list[str]:
    """A line for each group of `warm_start`'s report."""

    def line(name: str, run: str, taken: list[str], new: list[str], cause: str = "") -> str:
        if not taken:
            return f"Warning: '{name}' has all new weights, since none of {run} fit: {cause}."
        return f"Start of '{name}' from {run}. Taken: {', '.join(taken)}. New: {', '.join(new) or 'none'}."

    lines = [line(name, **own) for name, own in report.items()]
    return lines + ["Critics and optimisers start anew."] * bool(lines)


def data_warnings(config: RunConfig) -> list[str]:
    """For each borrowed run that had other data or splits, why the test score may mislead."""
    ours = source_of(config.task).data_record()
    return [
        f"{run} was trained on other data or splits. It may have been trained on this run's test rows, and its "
        "features may have been scaled otherwise. For a held-out score, give both the same data and split keys."
        for run, record in config.borrowed.items()
        if ours is not None and not same_data(ours, record["data"])
    ]
