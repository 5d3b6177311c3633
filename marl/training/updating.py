"""Gradient steps: for each team of groups, compiled or not, in one process or in several."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor, nn

from marl.algorithms.auxiliary import StackedLoss
from marl.algorithms.base import Learner
from marl.algorithms.plain_networks import stacked_learner
from marl.config.effects import require_effect
from marl.config.groups import Team, teams_of
from marl.config.live_keys import LiveKeys
from marl.config.schema import RunConfig, bare_task
from marl.errors import UserError
from marl.nets.modules import verify_modules
from marl.nets.normalisers import RunningMoments
from marl.nets.own_critic import OwnCritic
from marl.nets.policy import Policy
from marl.notices import log
from marl.randomness import Random
from marl.ranks import ALONE, Ranks
from marl.training.optimiser import Optimiser

if TYPE_CHECKING:
    from marl.compile.compiler import BatchFunction, Compiler


def make_updaters(
    members: Sequence[RunConfig],
    live: LiveKeys,
    policy: Policy,
    rng: Random,
    ranks: Ranks = ALONE,
    compiler: "Compiler | None" = None,
) -> list["Updater"]:
    """One for each set of groups that share an algorithm and its settings."""
    config, actors = members[0], {actor.group.name: actor for actor in policy.actors}
    require_effect(members, live, policy)
    learners = [name for name, actor in actors.items() if not actor.frozen or config.teacher_in_checkpoint]
    algos = {name: [live.algo(member, name) for member in members] for name in learners}
    teams = teams_of(algos, {name: a.model for name, a in actors.items()}, [live.algo(member) for member in members])
    updaters = []
    for team in teams:
        if all(actors[name].frozen for name in team.groups):
            continue
        algo = team.algos[0].for_stack(team.algos, rng.device)
        algo.divide(ranks.size)
        if algo.ignores_rewards() and getattr(bare_task(config.task), "reward", None):
            raise UserError(
                f"task.reward is set, but with these keys {type(algo).__name__} learns from the game's right answers "
                "instead. Use mappo or plain reinforce, or set algo.ignore_reward=true."
            )
        own = policy if algo.needs_all_groups else policy.for_groups(*team.groups)
        stream = rng.fork(*[team.name] * (len(teams) > 1))
        learner = stacked_learner(algo, team.algos, stream, own, config.num_envs // ranks.size)
        learner.keeps_next = bool(config.losses)
        if len(teams) == 1:
            policy.repeats, policy.first_is_greedy = own.repeats, own.first_is_greedy
        _require_sound(learner, policy)
        terms = [(name, StackedLoss(term, own)) for name, term in algo.auxiliary_losses()]
        terms += [
            (name, StackedLoss(live.apply(replace(x), f"losses.{name}"), policy)) for name, x in config.losses.items()
        ]
        optimiser = _optimiser(team, learner, rng.device)
        updaters.append(Updater(learner, optimiser, ranks, compiler, terms, team.name * (len(teams) > 1)))
    if len(teams) > 1 or type(teams[0].algos[0]) is not type(config.algo):
        log("Learners: " + "; ".join(f"{type(team.algos[0]).__name__} for {team.name}" for team in teams))
    return updaters


def _require_sound(learner: Learner, policy: Policy) -> None:
    name, own = type(learner.algo).__name__, learner.policy
    verify_modules(learner.networks)
    if own.repeats != policy.repeats:
        raise UserError("This algo.baseline plays each episode several times, so all groups must share its algorithm.")
    if own.critic_model.critic and not any(isinstance(part, OwnCritic) for part in learner.networks.modules()):
        raise UserError(f"A critic of your own is set, but with these settings {name} has no critic. Leave it out.")


def _optimiser(team: Team, learner: Learner, device: torch.device) -> Optimiser:
    # Of groups that are the same, one stands for all.
    distinct = {id(next(a.parameters(), a)): a for a in reversed(learner.policy.actors) if a.group.name in team.groups}
    actors = {actor.group.name: actor for actor in reversed(distinct.values())}
    networks: dict[str, nn.Module] = dict(learner.networks.items())
    networks["actor"] = nn.ModuleList(actor for name, actor in actors.items() if name not in team.apart)
    networks |= {f"actor/{name}": actors[name] for name in team.apart if name in actors}
    return Optimiser(networks, team.algos, device, {f"actor/{name}": own for name, own in team.apart.items()})


class Updater:
    """Takes one learner's gradient steps.

    Args:
        auxiliary: further terms of the loss, with their names.
        name: that of its team, if there are several.
    """

    def __init__(
        self,
        learner: Learner,
        optimiser: Optimiser,
        ranks: Ranks,
        compiler: "Compiler | None",
        auxiliary: Sequence[tuple[str, StackedLoss]] = (),
        name: str = "",
    ) -> None:
        self.learner, self.optimiser, self.ranks, self.auxiliary, self.name = learner, optimiser, ranks, auxiliary, name
        for module in learner.networks.modules():
            if isinstance(module, RunningMoments):
                module.ranks = ranks
        # A whole step is one program, unless ranks must exchange their gradients or the optimiser is torch's.
        self._whole = ranks.size == 1 and optimiser.traceable
        self._local: BatchFunction = self.whole_step if self._whole else self._differentiate
        if compiler:
            part = "gradient step" + f" of {name}" * bool(name)
            self._local = compiler.on_batches(part, self._local, optimiser.gradients_by_weight)
            learner.compile(compiler)
            if not optimiser.traceable:
                compiler.leave_eager("optimiser" + f" of {name}" * bool(name), "only the built-in Adam is compiled")

    def __call__(self, batch: TensorDict, rng: Random) -> dict[str, Tensor]:
        """One gradient step for each minibatch. Returns the mean of each term of the loss."""
        history, prefix = defaultdict(list), "update/" + f"{self.name}/" * bool(self.name)
        if self.learner.normalises_first:
            self.learner.update_normaliser(batch)
        for drawn in self.learner.minibatches(batch, rng.fork(self.name) if self.name else rng):
            terms = self._local(drawn)
            if not self._whole:
                terms = self._apply(self._averaged(terms))
            for name, value in terms.items():
                history[name].append(value)
        # Only now, so that the update starts from the very policy that collected the batch.
        if not self.learner.normalises_first:
            self.learner.update_normaliser(batch)
        return {prefix + name: torch.stack(values).mean(0) for name, values in history.items()}

    def whole_step(self, drawn: TensorDictBase) -> dict[str, Tensor]:
        return self._apply(self._differentiate(drawn))

    def state_dict(self) -> dict[str, Any]:
        state = {"learner": self.learner.state_dict(), "optimiser": self.optimiser.state_dict()}
        return {f"{key} of {self.name}": own for key, own in state.items()} if self.name else state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        suffix = f" of {self.name}" * bool(self.name)
        self.learner.load_state_dict(state[f"learner{suffix}"])
        self.optimiser.load_state_dict(state[f"optimiser{suffix}"])

    def _terms(self, drawn: TensorDictBase) -> dict[str, Tensor]:
        minibatch, stack = self.learner.fetch(drawn), self.learner.policy.stack
        terms = dict(self.learner.loss(minibatch).items())
        if not any(name.startswith("loss") for name in terms) or any(x.shape != (stack,) for x in terms.values()):
            shapes = {name: list(value.shape) for name, value in terms.items()}
            raise UserError(
                f"A loss must give entries named loss_*, and every entry shape [stack] = [{stack}]; got {shapes}."
            )
        for name, term in self.auxiliary:
            if f"loss_{name}" in terms and name != "bias":
                raise UserError(f"The algorithm has a term loss_{name} itself. Give losses.{name} another name.")
            terms[f"loss_{name}"] = terms.get(f"loss_{name}", 0) + term(minibatch)
        return terms

    def _differentiate(self, drawn: TensorDictBase) -> dict[str, Tensor]:
        terms = self._terms(drawn)
        total = torch.stack([value for name, value in terms.items() if name.startswith("loss")]).sum(0)
        self.optimiser.differentiate(total)
        return {name: value.detach() for name, value in terms.items()}

    def _averaged(self, terms: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Average the terms and the gradients over the ranks, in one exchange."""
        gradients = self.optimiser.gradients
        means = self.ranks.mean([*terms.values(), *gradients])
        torch._foreach_copy_(gradients, means[len(terms) :])
        return dict(zip(terms, means, strict=False))

    def _apply(self, terms: Mapping[str, Tensor]) -> dict[str, Tensor]:
        norms = self.optimiser.step()
        self.learner.after_step()
        return dict(terms) | norms
