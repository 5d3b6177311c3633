"""Teams for an evaluation in which different agents are played by different policies."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from tensordict import TensorDictBase

from marl.config.names import partner_node
from marl.config.partners import checked_partner, make_partner, require_same_specs, runs_in
from marl.envs.statistics import require_same_statistics
from marl.errors import UserError, unknown
from marl.nets.policy import Policy
from marl.randomness import Random
from marl.runs.borrowed import read_actors
from marl.runs.folder import RunFolder
from marl.runs.trust import names_of_outside_code, trusted_config
from marl.settings import shown
from marl.specs.contract import Contract

Seats = Mapping[str, Sequence[int]]
"""By group, the indices of some of its agents."""


class Lineup:
    """Acts like `policy`, except that each of the `partners` plays its seats. Each keeps its own memory.

    Attributes:
        learners: for every agent, group by group, whether it is one of those that are being scored.
        trained: each trained partner's group, with the run that it is from, as `read_actors` describes one.
    """

    def __init__(
        self, policy: Policy, partners: Sequence[tuple[Policy, Seats]], learners: Sequence[bool] | None = None
    ) -> None:
        self.contract, self.actors, self.statistics = policy.contract, policy.actors, policy.statistics
        self._policies, self._seats = [policy, *(own for own, _ in partners)], [seats for _, seats in partners]
        self._memories: list[dict[Any, Any]] = [{} for _ in self._policies]
        self.trained: Sequence[tuple[str, Mapping[str, Any]]] = []
        free = [not any(i in own.get(g.name, ()) for own in self._seats) for g, i in self.contract.agents()]
        self.learners = [a and b for a, b in zip(learners or policy.learners, free, strict=True)]

    def reseed(self, rng: Random) -> None:
        for i, policy in enumerate(self._policies):
            policy.reseed(rng.fork(i) if i else rng)

    def __call__(self, step: TensorDictBase) -> TensorDictBase:
        played = [policy(step.copy().update(own)) for policy, own in zip(self._policies, self._memories, strict=True)]
        self._memories = [{key: own[key] for key in p.memories} for p, own in zip(self._policies, played, strict=True)]
        for group, action in self.contract.actions():
            space, shape = action.space, (step.numel(), group.n_agents, -1)
            agents = list(played[0][space.env_key].reshape(shape).unbind(1))
            for seats, own in zip(self._seats, played[1:], strict=True):
                for i in seats.get(group.name, ()):
                    agents[i] = own[space.env_key].reshape(shape)[:, i]
            self.contract.write_action(step, space, torch.stack(agents, 1))
        return step


def with_partners(policy: Policy, partners: Any, rng: Random, seeds: Sequence[int], trust_code: bool = False) -> Lineup:
    """`partners` maps a group, or one agent as `GROUP/INDEX`, to a loaded policy or a value of `groups.NAME.policy`."""
    if not isinstance(partners, Mapping):
        raise UserError(f"partners must be a dict by group, such as {{'guard': 'random'}}, got {shown(partners)}.")
    contract, seated, trained = policy.contract, [], []
    for key, given in partners.items():
        name, agents = _seats(contract, str(key))
        part = contract.only(name)
        if isinstance(given, Policy):
            require_same_specs(part.groups[0], given.contract, "the partner's policy")
            actor = next(actor for actor in given.actors if actor.group.name == name)
            trained.append((name, as_lender(given.whole, f"The partner '{key}'")))
        else:
            partner = checked_partner(f"partners.{key}", partner_node(given))
            borrowed = [{run: read_actors(run, seed) for run in runs_in(partner)} for seed in seeds]
            trained += [(name, record) for records in borrowed for record in records.values()]
            allowed = set[str]()
            for run, record in borrowed[0].items():
                if code := names_of_outside_code(record["groups"].get(name, {}).get("model")):
                    allowed |= code & names_of_outside_code(trusted_config(RunFolder.find(run)[0], trust_code))
            actor = make_partner(rng, part.groups[0], partner, borrowed, allowed)
        own = Policy(rng, part, actor.model, [actor])
        seated.append((own, {name: agents}))
    require_same_statistics({"The policy": policy.statistics} | {run["run"]: run["statistics"] for _, run in trained})
    lineup = Lineup(policy, seated)
    lineup.trained = trained
    if not any(lineup.learners):
        lineup.learners = Lineup(policy, seated, [True] * contract.n_agents).learners
    return lineup


def as_lender(policy: Policy, name: str) -> dict[str, Any]:
    """Describe the run of a loaded policy as `read_actors` does, without its weights."""
    data = {"task": (policy.origin or {}).get("task", {}), "data": policy.data_record, "earlier": policy.lenders}
    return {"run": name, "statistics": policy.statistics, **data}


def _seats(contract: Contract, key: str) -> tuple[str, list[int]]:
    sizes = {group.name: group.n_agents for group in contract.groups}
    if key in sizes:
        return key, list(range(sizes[key]))
    if (found := re.fullmatch(r"(.+)/(\d+)", key)) and int(found[2]) < sizes.get(found[1], 0):
        return found[1], [int(found[2])]
    raise unknown("group or agent in partners:", key, [*sizes, *(f"{g.name}/{i}" for g, i in contract.agents())])
