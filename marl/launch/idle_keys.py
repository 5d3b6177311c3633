"""Names the keys that were given a value and have no effect on a run.

A key is judged by what was built from it. `NEEDS` says, for each key that can be idle, what must be there for it to
act. A test changes every key of every algorithm and model, and compares these notes with what happens to the run.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from marl.algorithms.base import Algorithm, Learner
from marl.algorithms.dial import DIAL
from marl.algorithms.q_learning import VDN
from marl.algorithms.reinforce import Reinforce
from marl.config.choices import choice_for
from marl.config.compose import compose
from marl.config.groups import ACTOR_KEYS, algo_of, model_of
from marl.config.schema import RunConfig, bare_task, describe_task
from marl.config.targets import describe
from marl.games.lever import Lever
from marl.games.matrix import Matrix
from marl.games.picking import Picking
from marl.games.signalling import Signalling
from marl.nets.actor import Actor, BaseActor
from marl.nets.attention import TransformerLayer
from marl.nets.critics import LocalCritics
from marl.nets.encoders import (
    BaseEncoder,
    CustomEncoder,
    Encoder,
    ImageEncoder,
    MessageEncoder,
    SetEncoder,
    VectorEncoder,
)
from marl.nets.messages import Speaker
from marl.nets.pointer import ItemEncoder
from marl.nets.policy import Policy
from marl.nets.stacking import MLP
from marl.nets.team_actor import TeamActor, TeamEncoder
from marl.notices import log
from marl.settings import parameters_of
from marl.specs.contract import Contract
from marl.training.live_keys import LiveKeys


@dataclass
class Built:
    """What was made with some settings: an actor or critics and, for an algorithm, the actors that it trains.

    Attributes:
        discounts: whether anything comes after an action that is valued, be it only a value at a time limit.
        bootstraps: whether an estimate stands in for some of that.
    """

    settings: Any
    networks: Sequence[nn.Module] = ()
    actors: Sequence[BaseActor] = ()
    discounts: bool = True
    bootstraps: bool = True

    def has(self, kinds: Any, test: Callable[[Any], Any] = lambda _: True) -> bool:
        return any(isinstance(part, kinds) and test(part) for network in self.networks for part in network.modules())

    def acts(self, test: Callable[[Any, Any], bool]) -> bool:
        return any(test(actor.group, action.space) for actor in self.actors for action in actor.group.actions)

    def offers(self, argument: str) -> bool:
        """Whether a speaker or a listener is built with this argument."""
        return self.has((Speaker, MessageEncoder), lambda part: argument in parameters_of(type(part.module)))


def _discrete(x: Built) -> bool:
    return x.acts(lambda _, space: space.discrete)


def _learns_from_rewards(x: Built) -> bool:
    taught = getattr(x.settings, "supervised_listener", False)
    return x.acts(lambda group, space: not (taught and space.key == group.answer))


def _speaks(x: Built) -> bool:
    return x.acts(lambda _, space: bool(space.message))


def _anneals(x: Built) -> bool:
    rates = [x.settings.lr, *[x.settings.critic_lr] * (x.settings.critic_lr is not None)]
    return any(not isinstance(rate, Tensor) for rate in rates) or bool(getattr(x.settings, "final_temperature", None))


def _points(x: Built) -> bool:
    return x.has(Actor, lambda actor: any(actor.points))


NEEDS: dict[str, tuple[str, Callable[[Built], Any]]] = {
    "algo.gamma": ("actions before an episode's last step", lambda x: x.discounts),
    "algo.gae_lambda": (
        "a discount above 0, and episodes and rollouts of more than one step",
        lambda x: x.bootstraps and x.settings.steps > 1 and _not_zero(x.settings.gamma),
    ),
    "algo.tau": (
        "a discount above 0, and episodes so long that target networks are used",
        lambda x: x.bootstraps and _not_zero(x.settings.gamma),
    ),
    "algo.clip": ("more than one gradient step on a rollout", lambda x: x.settings.epochs * x.settings.minibatches > 1),
    "algo.anneal_frames": ("a learning rate without a schedule", _anneals),
    "algo.entropy": (
        "actions that are learned from rewards and, in DDPG, are discrete",
        lambda x: _discrete(x) if x.settings.style == "deterministic" else _learns_from_rewards(x),
    ),
    "algo.baseline": ("actions that are learned from rewards", _learns_from_rewards),
    "algo.temperature": (
        "discrete actions or, in gumbel, a speaker that learns",
        lambda x: _speaks(x) if x.settings.needs_all_groups else _discrete(x),
    ),
    "algo.final_temperature": ("a speaker that learns", _speaks),
    "algo.target_entropy": ("discrete actions", _discrete),
    "algo.exploration_frames": ("algo.exploration below 1", lambda x: _not_zero(1 - x.settings.exploration)),
    "algo.burn_in": ("a network with memory", lambda x: x.has(BaseEncoder, lambda encoder: encoder.state_size)),
    "model.hidden": (
        "a built-in actor, or a built-in critic without model.critic_hidden",
        lambda x: x.has(Actor) or (x.has(Encoder) and x.settings.critic_hidden is None),
    ),
    "model.critic_hidden": ("a built-in critic or mixer", lambda x: x.has(Encoder) and not x.has(Actor)),
    "model.activation": (
        "a built-in network with a hidden layer",
        lambda x: x.has(MLP, lambda mlp: mlp.hidden) or x.has(TransformerLayer) or _points(x) or x.offers("activation"),
    ),
    "model.embedding": (
        "a built-in network for candidates, sets, items or images",
        lambda x: x.has((ItemEncoder, SetEncoder, ImageEncoder)) or _points(x),
    ),
    "model.attention_layers": ("items to pick from", lambda x: x.has(ItemEncoder)),
    "model.speaker": ("a built-in actor that speaks", lambda x: x.has(Speaker)),
    "model.listener": ("a built-in network that hears messages", lambda x: x.has(MessageEncoder)),
    "model.message_size": (
        "a model.speaker or model.listener other than mlp",
        lambda x: x.offers("size") or x.has(Speaker, lambda speaker: not hasattr(speaker.module, "context_size")),
    ),
    "model.share_parameters": (
        "a group of several agents who may share a network",
        lambda x: x.has(BaseActor, lambda actor: actor.group.n_agents > 1 and actor.group.shared),
    ),
    "model.agent_id": (
        "a built-in network for a group of several agents",
        lambda x: x.has(Encoder, lambda encoder: encoder.n_agents > 1),
    ),
    "model.normalise": (
        "observations that are vectors of numbers",
        lambda x: x.has(VectorEncoder, lambda encoder: encoder.moments is not None),
    ),
    "model.encoder": ("a built-in network that observes more than messages", lambda x: x.has(CustomEncoder)),
    "model.memory_size": (
        "a built-in network of an agent that may have memory, or a central critic",
        lambda x: x.has(Encoder, lambda encoder: encoder.state_size) or x.has(TeamEncoder),
    ),
    "model.recurrent": ("agents who may have memory", lambda x: x.has(TeamActor, lambda actor: actor.group.memory)),
    "population.imitation_lr": ("population.imitation_steps", lambda x: x.settings.imitation_steps),
    "population.imitation_examples": ("population.imitation_steps", lambda x: x.settings.imitation_steps),
    "logger.timeout": ("a server, and logger.mode is offline", lambda x: x.settings.mode != "offline"),
}
"""For a key, what it needs in words, and the test for that. Other keys act wherever they reach."""


def note_idle_keys(
    members: Sequence[RunConfig], live: LiveKeys, policy: Policy, learners: Mapping[str, Learner]
) -> None:
    """`learners` are by their groups' names, joined by +. One that trains all groups has no name."""
    config = members[0]
    for place, settings, name, uses in _keys(config, policy, learners):
        key, kind = f"{place}.{name}", place.rpartition(".")[2]
        words, test = NEEDS.get(f"{kind}.{name}", ("", None))
        # A user's class may use a key in a way of its own.
        if any(not test or not type(x.settings).__module__.startswith("marl.") or test(x) for x in uses):
            continue
        values = [getattr(member.algo if place == "algo" else settings, name) for member in members]
        if key in live.values or any(_chosen(config, kind, settings, name, value) for value in values):
            cause = f"it needs {words}" if uses else "every group that it could act on has its own"
            log(f"Note: {key} has no effect, because {cause}.")


def _keys(
    config: RunConfig, policy: Policy, learners: Mapping[str, Learner]
) -> Iterator[tuple[str, Any, str, list[Built]]]:
    """Yield each key as its section's path, that section and its name, with all that was built from it."""
    actors = {actor.group.name: actor for actor in policy.actors}
    algos: dict[str, Built] = {}
    models = {name: [Built(actor.model, [actor])] for name, actor in actors.items()}
    shared: list[tuple[Built, str]] = []
    for team, learner in learners.items():
        names = [name for name in (team.split("+") if team else actors) if not actors[name].frozen]
        critics = [net for name, net in learner.networks.items() if not name.endswith("actor")]
        horizon = _horizon(bare_task(config.task), policy.contract, learner.algo)
        for name in names:
            algos[name] = Built(learner.algo, [actors[name], *critics], [actors[name]], *horizon)
            if len(learner.policy.actors) == 1:
                models[name].append(Built(actors[name].model, critics))
        if len(learner.policy.actors) > 1:
            for critic in (part for net in critics for part in net.modules() if isinstance(part, LocalCritics)):
                for group, *parts in zip(critic.groups, critic.encoders, critic.bodies, strict=True):
                    models[group.name].append(Built(actors[group.name].model, parts))
            shared.append((Built(learner.policy.critic_model, critics), names[0]))

    def node(group: str, section: str) -> Mapping[str, Any]:
        return config.groups.get(group, {}).get(section) or {}

    for name in _fields(config.algo):
        uses = [x for group, x in algos.items() if not node(group, "algo").keys() & {name, "_target_"}]
        # A group's own rate is for its actor. The critic keeps the run's.
        with_critic = [x for group, x in algos.items() if node(group, "algo").keys() <= {*ACTOR_KEYS}]
        if name in ACTOR_KEYS and (name != "lr" or config.algo.critic_lr is None):
            uses += [x for x in with_critic if any(True for net in x.networks[1:] for _ in net.parameters())]
        if name != "steps":
            yield "algo", config.algo, name, uses
    for name in _fields(config.model):
        uses = [x for group, own in models.items() if name not in node(group, "model") for x in own]
        uses += [x for x, group in shared if name != "critic_hidden" or name not in node(group, "model")]
        yield "model", config.model, name, uses
    for group in config.groups:
        algo, model = algo_of(config.groups, group, config.algo), model_of(config.groups, group, config.model)
        for name in (name for name in _fields(algo) if name in node(group, "algo") and name not in ACTOR_KEYS):
            yield f"groups.{group}.algo", algo, name, [algos[group]]
        for name in (name for name in _fields(model) if name in node(group, "model")):
            # Another class of model is stored with all keys, the run's among them.
            if getattr(model, name) != getattr(config.model, name, None):
                uses = [x for x, _ in shared if name == "critic_hidden" and x.settings.critic_hidden]
                yield f"groups.{group}.model", model, name, models[group] + uses
    for section in ("population", "logger"):
        settings = getattr(config, section)
        yield from ((section, settings, name, [Built(settings)]) for name in _fields(settings))


def _horizon(task: Any, contract: Contract, algo: Algorithm) -> tuple[bool, bool]:
    """`Built.discounts` and `bootstraps`. Only of marl's own games is it known that no time limit ends them."""
    one_step = isinstance(task, Matrix | Lever | Picking) or (contract.one_step and isinstance(algo, Reinforce))
    # These two credit a speaker with the round's real rewards, and DIAL gives its message no value at all.
    signals = isinstance(task, Signalling)
    discounts = not (one_step or (signals and isinstance(algo, DIAL)))
    return discounts, discounts and not (signals and isinstance(algo, VDN))


def _fields(settings: Any) -> list[str]:
    return [field.name for field in dataclasses.fields(settings)]


def _not_zero(value: Tensor | float) -> bool:
    return isinstance(value, Tensor) or value != 0


def _chosen(config: RunConfig, kind: str, settings: Any, name: str, value: Any) -> bool:
    """Whether a value is neither its class's default nor the one that is tuned for the task."""
    if value == getattr(type(settings), name, None):
        return False
    algo = {"_target_": describe(settings if kind == "algo" else config.algo)["_target_"]}
    tuned = _tuned(choice_for("task", describe_task(config.task)), choice_for("algo", algo)).get(kind) or {}
    return name not in tuned or describe(value) != tuned[name]


@functools.cache
def _tuned(task: str, algo: str) -> dict[str, Any]:
    return compose([], {"task": task, "algo": algo})
