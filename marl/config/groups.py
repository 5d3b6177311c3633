"""The `groups` section: the model and the algorithm of each group, and which groups share a learner."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from marl.algorithms.base import Algorithm, refusal_of
from marl.algorithms.off_policy import OffPolicy
from marl.config import targets
from marl.config.partners import checked_partner, run_path, runs_in, spec_differences
from marl.errors import UserError, unknown
from marl.nets.actor import BaseActor
from marl.nets.models import ModelConfig, TeamModel
from marl.nets.own_actor import make_actor
from marl.nets.policy import Policy
from marl.randomness import Random
from marl.runs import locating
from marl.settings import shown
from marl.specs.contract import Contract

Groups = Mapping[str, Mapping[str, Any]]
"""By group, the config nodes of its `KEYS`."""
KEYS = ("algo", "model", "network", "critic", "policy", "init_from", "same_as")
ACTOR_KEYS = ("lr", "max_grad_norm", "anneal_frames", "optimiser")
"""Set for one group, these act on its actor alone, and the group needs no learner of its own."""
_CRITIC_KEYS = ("critic", "critic_hidden")


def checked_groups(section: Any, algo: Algorithm, model: ModelConfig) -> dict[str, dict[str, Any]]:
    """The section as plain data. Another class of algorithm or model gets all its keys written out."""
    groups = {}
    for name, node in _section("groups", section, "groups.speaker.algo.lr=1e-4").items():
        given = dict(_section(f"groups.{name}", node, f"groups.{name}.algo.lr=1e-4"))
        for key, check in (("policy", checked_partner), ("init_from", run_path)):
            if given.get(key) is not None:
                given[key] = check(f"groups.{name}.{key}", given[key])
        groups[name] = own = targets.describe(given)
        if strangers := [key for key in own if key not in KEYS]:
            raise unknown("config key", f"groups.{name}.{strangers[0]}", [f"groups.{name}.{key}" for key in KEYS])
        _require_effect(name, own)
        for key, built in (("algo", algo_of(groups, name, algo)), ("model", model_of(groups, name, model))):
            if "_target_" in (own.get(key) or {}):
                shown_apart = {k: None for k in ("network", "critic") if k in own and key == "model"}
                own[key] = targets.describe(built) | shown_apart
    return groups


def _require_effect(name: str, own: Mapping[str, Any]) -> None:
    stored = bool(runs_in(own.get("policy")))
    for key, allowed in (("policy", ("model", "network") * stored), ("same_as", ())):
        if own.get(key) and (idle := [other for other, x in own.items() if x and other not in (key, *allowed)]):
            raise UserError(f"groups.{name}.{idle[0]} has no effect beside groups.{name}.{key}. Leave it out.")


def _own(groups: Groups, name: str) -> Mapping[str, Any]:
    """The group's section, or that of the group which it is the same as."""
    own = groups.get(name, {})
    return groups.get(str(own["same_as"]), {}) if own.get("same_as") else own


def algo_of(groups: Groups, name: str, algo: Algorithm) -> Algorithm:
    """The run's algorithm with the group's own keys, or the other algorithm that the group names."""
    place = f"groups.{name}.algo"
    node = _section(place, _own(groups, name).get("algo"), f"{place}.lr=1e-4")
    if not node:
        return algo
    inherited = {"steps": algo.steps} if "_target_" in node else targets.describe(algo)
    own = targets.build(inherited | dict(node), place)
    if not isinstance(own, Algorithm):
        raise UserError(f"{place}._target_ must name a marl.Algorithm, but is {node['_target_']}.")
    if own.steps != algo.steps:
        raise UserError(f"{place}.steps cannot differ from algo.steps ({algo.steps}): all groups share one rollout.")
    return own


def model_of(groups: Groups, name: str, model: ModelConfig) -> ModelConfig:
    """The run's model with the group's own keys."""
    place, own = f"groups.{name}.model", _own(groups, name)
    node = dict(_section(place, own.get("model"), f"{place}.hidden=[256]"))
    node |= {key: targets.revive(own[key], f"groups.{name}.{key}") for key in ("network", "critic") if own.get(key)}
    if not node:
        return model
    kind = locating.locate(node["_target_"]) if isinstance(node.get("_target_"), str) else type(model)
    if not (isinstance(kind, type) and issubclass(kind, ModelConfig)):
        raise UserError(f"{place} must be a model. Give your own nn.Module as groups.{name}.network._target_.")
    inherited = {f.name: getattr(model, f.name) for f in dataclasses.fields(kind) if hasattr(model, f.name)}
    node.pop("_target_", None)
    built: ModelConfig = targets.configure(kind, inherited | node, place)
    return built


def _section(place: str, node: Any, example: str) -> Mapping[str, Any]:
    if node is not None and not isinstance(node, Mapping):
        raise UserError(f"{place} is a section; set a key in it, as in {example}. Got {shown(node)}.")
    return node or {}


def require_known_groups(groups: Groups, contract: Contract) -> None:
    names = [group.name for group in contract.groups]
    if strangers := [name for name in groups if name not in names]:
        raise unknown("group in groups:", str(strangers[0]), names)


def make_policy(
    rng: Random,
    contract: Contract,
    algo: Algorithm,
    model: ModelConfig,
    groups: Groups,
    partners: Mapping[str, BaseActor] | None = None,
) -> Policy:
    """Each group's actor, with its own model and the outputs that its algorithm needs, unless it is a partner."""
    require_known_groups(groups, contract)
    actors = dict(partners or {})
    learners = [group for group in contract.groups if group.name not in actors]
    models = {group.name: model_of(groups, group.name, model) for group in learners}
    discrete = any(action.space.message for _, action in contract.actions())
    if not discrete and any((own.speaker, own.listener) != ("mlp", "mlp") for own in (model, *models.values())):
        raise UserError(
            "model.speaker and model.listener are for symbols on a channel, and this task has none. Add one "
            "with channel.vocab_size=N, or use model=gru for memory."
        )
    algos = {name: algo_of(groups, name, algo) for name in models}
    _require_team(contract, models, algos)
    for team in teams_of({name: [own] for name, own in algos.items()}, models, [algo]):
        team.require_trainable(contract, algos, actors)
    actors |= {g.name: make_actor(rng.fork("actor", g.name), g, models[g.name], algos[g.name].style) for g in learners}
    for name, other in ((name, own["same_as"]) for name, own in groups.items() if own.get("same_as")):
        if other not in (firsts := [own for own in models if not groups.get(own, {}).get("same_as")]):
            raise unknown(f"group that learns, in groups.{name}.same_as:", str(other), firsts)
        _share_weights(actors[name], actors[other])
    return Policy(rng, contract, model, [actors[group.name] for group in contract.groups])


def _require_team(contract: Contract, models: Mapping[str, ModelConfig], algos: Mapping[str, Algorithm]) -> None:
    """Refuse a `TeamModel` whose agents would have nobody to talk to, or could not learn to."""
    teams = {name: model for name, model in models.items() if isinstance(model, TeamModel) and model.network is None}
    for name, model in teams.items():
        if isinstance(algos[name], OffPolicy) or algos[name].needs_all_groups:
            raise UserError(
                f"{type(algos[name]).__name__} cannot train {type(model).__name__}, which needs an on-policy policy "
                "gradient. Use algo=mappo, ippo or reinforce."
            )
        if all(group.n_agents == 1 for group in contract.groups if group.name in teams):
            raise UserError(
                f"{type(model).__name__} passes messages among the agents of one group, and '{name}' has only one. "
                "Use model=mlp or gru. For messages between groups, add a channel with channel.vocab_size=N."
            )


def _share_weights(actor: BaseActor, other: BaseActor) -> None:
    differences = spec_differences(actor.group, other.group)
    theirs = other.state_dict(keep_vars=True)
    if differences or [x.shape for x in actor.state_dict().values()] != [x.shape for x in theirs.values()]:
        cause = differences[0] if differences else "they differ in agents or memory"
        raise UserError(f"'{actor.group.name}' cannot have the network of '{other.group.name}': {cause}.")
    actor.load_state_dict(dict(zip(actor.state_dict(), theirs.values(), strict=True)), assign=True)


@dataclass
class Team:
    """Groups that one learner trains.

    Attributes:
        algos: that learner's settings, for each seed.
        apart: the groups whose actors have `ACTOR_KEYS` of their own, with those settings for each seed.
    """

    groups: list[str]
    algos: Sequence[Algorithm]
    apart: dict[str, Sequence[Algorithm]]

    @property
    def name(self) -> str:
        return "+".join(self.groups)

    def require_trainable(
        self, contract: Contract, algos: Mapping[str, Algorithm], partners: Mapping[str, BaseActor]
    ) -> None:
        algo, everyone = self.algos[0], len(self.groups) == len(contract.groups)
        own = tuple(group for group in contract.groups if algo.needs_all_groups or group.name in self.groups)
        reason = refusal_of(algo, contract if everyone else dataclasses.replace(contract, groups=own))
        if algo.needs_all_groups and (others := [name for name, x in algos.items() if x.style != algo.style]):
            reason = reason or f"it also runs the actor of '{others[0]}', whose algorithm gives other outputs."
        for name, actor in partners.items() if algo.needs_all_groups else ():
            if actor.draws and (algo.style != "stochastic" or any(s.message for s in actor.group.observations)):
                reason = reason or f"its gradients pass through '{name}', whose policy must then be one stored run."
        if reason:
            raise UserError(f"{type(algo).__name__} cannot train {'this task' if everyone else self.name}: {reason}")


def teams_of(
    algos: Mapping[str, Sequence[Algorithm]], models: Mapping[str, ModelConfig], defaults: Sequence[Algorithm]
) -> list[Team]:
    """Groups share a learner if they differ only in `ACTOR_KEYS` and in their actors' models.

    Args:
        algos: by group, for each seed.
        defaults: the run's own algorithm, for each seed.
    """

    def values(own: Sequence[Algorithm], wanted: Callable[[str], bool]) -> list[Any]:
        keys = [f.name for f in dataclasses.fields(own[0]) if wanted(f.name)]
        return [type(own[0]), *(_comparable(getattr(algo, key)) for algo in own for key in keys)]

    def shared(own: Sequence[Algorithm]) -> list[Any]:
        return values(own, lambda key: key not in ACTOR_KEYS)

    teams: dict[str, Team] = {}
    for name, own in algos.items():
        kind = repr([*shared(own), *(_comparable(getattr(models[name], key)) for key in _CRITIC_KEYS)])
        team = teams.setdefault(kind, Team([], defaults if shared(own) == shared(defaults) else own, {}))
        team.groups.append(name)
        if values(own, ACTOR_KEYS.__contains__) != values(team.algos, ACTOR_KEYS.__contains__):
            team.apart[name] = own
    return list(teams.values())


def _comparable(value: Any) -> Any:
    """A key that changes during training is a tensor, which equals only itself."""
    return ("tensor", id(value)) if isinstance(value, Tensor) else targets.describe(value)
