"""What an algorithm supplies to the training loop: a loss, and how to draw minibatches for it."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor, nn

from marl.algorithms.auxiliary import AuxiliaryLoss
from marl.errors import UserError
from marl.nets.actor import BaseActor
from marl.nets.distributions import Style
from marl.nets.encoders import BaseEncoder
from marl.nets.models import Class
from marl.nets.policy import Policy
from marl.randomness import Random
from marl.settings import BadSetting, Count, Fraction, NonNegative, Positive, Settings, Steps, in_effect
from marl.shipped import shipped
from marl.specs.contract import Contract, Group
from marl.specs.spaces import dotted


@dataclass(frozen=True)
class Problem:
    """What one group has to learn, as far as that decides which keys of its algorithm have an effect.

    Attributes:
        has_memory: whether its actor or a critic has memory.
        one_step: whether the game is known to end after one step, and never by a time limit.
        one_round: whether the game is known to end after one message and one answer.
    """

    group: Group
    contract: Contract
    has_memory: bool
    one_step: bool
    one_round: bool

    @property
    def has_discrete_actions(self) -> bool:
        return any(action.space.discrete for action in self.group.actions)


NEEDS_LATER_STEPS = "actions before an episode's last step"
NEEDS_TARGETS = "a discount above 0, and episodes so long that target networks are used"


class Algorithm(Settings):
    """An algorithm's settings. Annotated class attributes are its config keys."""

    steps: Steps = 32
    """Steps of every env between updates. The default is rounded up to whole rounds of a game with turns."""
    gamma: Fraction = 0.99
    lr: Positive = 1e-3
    critic_lr: Positive | None = None
    """By default the same as `lr`."""
    max_grad_norm: Positive = 1.0
    """For each seed, and for its actors apart from its critic. Independent learners are clipped one by one."""
    anneal_frames: Count | None = None
    """Learning rates fall linearly to a tenth over this many frames. No schedule depends on `frames`, so a
    run that is resumed for longer equals one that was long from the start."""
    optimiser: Class | None = None
    """A class of `torch.optim`, or one like it. By default a built-in Adam, which is compiled and faster."""

    style: ClassVar[Style] = "stochastic"

    unused: ClassVar[tuple[str, ...]] = ()
    """Those of the keys above that never have an effect on this algorithm, and are refused. See also `idle_keys`."""

    stackable: ClassVar[tuple[str, ...]] = ("lr", "critic_lr", "max_grad_norm")
    """The keys that may differ within a stack. A loss must read any further ones with `per_seed`."""

    schedulable: ClassVar[tuple[str, ...]] = ("lr", "critic_lr", "max_grad_norm")
    """The keys that may change during training. They are then tensors, so code must not branch on them. Keys that a
    subclass adds may change too, unless it states this anew."""

    independent: ClassVar[bool] = False
    """Whether each group, and each agent with weights of its own, learns alone, and so is clipped alone."""

    needs_all_groups: ClassVar[bool] = False
    """Whether its loss runs every group's actor, even if it trains only some."""

    needs_whole_episodes: ClassVar[bool] = False
    """Whether a rollout must cover an episode. The default of `steps` is then at least the game's `max_steps`."""

    keeps_blocks: ClassVar[bool] = False
    """Whether its minibatches keep each `contract.block` envs together and in order, as shared candidates need."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._varied: dict[str, Tensor] = {}
        for name in self.unused:
            if getattr(self, name) != getattr(Algorithm, name):
                raise BadSetting(f"{name} has no effect on {type(self).__name__}. Leave it out.")

    def for_stack(self, algos: Sequence["Algorithm"], device: torch.device) -> Self:
        """Return one algorithm for many seeds. Keys that differ between seeds are None; read them with `per_seed`."""
        stacked = copy.copy(self)
        stacked._varied = {}
        for name in self.stackable:
            if len(set(values := [getattr(algo, name) for algo in algos])) > 1:
                stacked._varied[name] = torch.tensor([value or 0.0 for value in values], device=device)
                setattr(stacked, name, None)
        return stacked

    def divide(self, ranks: int) -> None:
        """Make the keys that count frames those of one of `ranks` processes."""

    def per_seed(self, name: str) -> Tensor | float:
        """The value of a `stackable` key: `[stack]`, or a number if all seeds have the same."""
        return self._varied[name] if name in self._varied else getattr(self, name)

    def workload(self, num_envs: int) -> tuple[int, int]:
        """How many gradient steps follow a rollout, and on how many frames each."""
        return 1, num_envs * self.steps

    def refusal(self, contract: Contract) -> str | None:
        """Why this algorithm cannot train such an env, if it cannot."""
        return None

    def idle_keys(self, problem: Problem) -> dict[str, str]:
        """Return the keys that have no effect on how a group learns, each with what it would need.

        A subclass that adds methods is taken to use all its keys, unless it defines this too.
        """
        idle = {}
        if problem.one_step:
            idle["gamma"] = NEEDS_LATER_STEPS
        if all(isinstance(rate, Tensor) for rate in (self.lr, self.lr if self.critic_lr is None else self.critic_lr)):
            idle["anneal_frames"] = "a learning rate without a schedule"
        return idle

    def auxiliary_losses(self) -> list[tuple[str, AuxiliaryLoss]]:
        """Those that this algorithm's keys switch on, each with the name under which it is logged."""
        return []

    def ignores_rewards(self) -> bool:
        """Whether some agents learn from the game's right answers instead, and that has not been agreed to."""
        return False

    def make_learner(self, rng: Random, policy: Policy, num_envs: int) -> "Learner":
        raise NotImplementedError

    def explore(self, policy: Policy, frames: int) -> None:
        """Set `policy.exploration` for the rollout after this many frames."""

    def lr_scale(self, frames: int) -> float:
        return 1 - 0.9 * min(1, frames / self.anneal_frames) if self.anneal_frames else 1.0


class PolicyGradient(Algorithm):
    """The keys that PPO and REINFORCE share."""

    entropy: NonNegative = 0.01
    """The weight of the entropy bonus."""
    positive_signalling: NonNegative = 0.0
    """The weight of a loss that makes symbols vary between situations, and less so within one."""
    positive_listening: NonNegative = 0.0
    """The weight of a loss that makes discrete actions depend on the message that is heard."""

    keeps_blocks = True
    stackable = (*Algorithm.stackable, "entropy")
    schedulable = (*Algorithm.schedulable, "entropy", "positive_signalling", "positive_listening", "gamma")

    def refusal(self, contract: Contract) -> str | None:
        discrete = {action.space.key for _, action in contract.actions() if action.space.discrete}
        if in_effect(self.positive_signalling) and not discrete & set(contract.messages):
            return "positive_signalling needs discrete messages, and it names none."
        hearing = {key[0] for key in discrete} & {
            g.name for g in contract.groups if any(s.message for s in g.observations)
        }
        if in_effect(self.positive_listening) and not hearing:
            return "positive_listening needs an agent that hears a discrete channel and has a discrete action."
        return None

    def auxiliary_losses(self) -> list[tuple[str, AuxiliaryLoss]]:
        terms = []
        for key in ("positive_signalling", "positive_listening"):
            if in_effect(weight := getattr(self, key)):
                term = shipped("loss", key)()
                term.weight = weight  # After the check of its type, since a schedule makes it a tensor.
                terms.append(("bias", term))
        return terms


def refusal_of(algo: Algorithm, contract: Contract) -> str | None:
    """Return why an algorithm cannot train such an env, if it cannot."""
    if contract.block > 1 and not algo.keeps_blocks:
        return (
            "it draws each env's steps apart, but with task.distractors=batch the envs share their candidates. Use "
            "gumbel, reinforce, mappo or ippo."
        )
    return algo.refusal(contract)


def require_team_rewards(algo: Any, contract: Contract, batch: TensorDictBase) -> None:
    """Refuse unequal rewards, for an algorithm that learns one value for the team."""
    if algo.unequal_rewards or contract.cooperative:
        return
    rewards = contract.team(batch["next"], "reward")
    if not rewards.allclose(rewards[..., :1], equal_nan=True):
        raise UserError(
            f"The agents' rewards differ, but {type(algo).__name__} has all of them work for the team, so it would "
            "solve another game. Use iql, mappo or maddpg, or set algo.unequal_rewards=true."
        )


def no_picks(contract: Contract) -> str | None:
    """The refusal of an algorithm that learns the values of actions."""
    picks = [dotted(action.space.key) for _, action in contract.actions() if action.among]
    return (
        f"it values whole actions, and {picks[0]} is a sequence of picks. Use reinforce, mappo or ippo."
        if picks
        else None
    )


class Learner:
    """An algorithm at work on a stack of seeds.

    Attributes:
        loss: a `LossModule` from a minibatch to a TensorDict `[stack]`. The loop minimises the entries whose
            names start with `loss_`, and logs them all.
        networks: everything to save. The loop trains `actor` at `lr` and whatever else requires a gradient
            at `critic_lr`. A plain module is stacked for you; give it inputs that begin with the stack.
    """

    needs_actions = True
    """If not, most rollouts run no network, and only one in a few is played, for the training scores."""
    keeps_next = False
    """Whether minibatches must hold `next`, for auxiliary losses."""

    draws_at_once = False
    """Whether `minibatches` can be compiled, and run to its end before the first gradient step. It must then change
    tensors only in place. A subclass that writes its own `minibatches` has to say so anew."""

    normalises_first = False
    """Whether a new batch counts into the statistics of `model.normalise` before its gradient steps, or after them."""
    unsaved: ClassVar[tuple[str, ...]] = ("algo", "policy", "contract", "networks", "_memories")
    """The attributes that `state_dict` covers, or that each batch makes anew. All others are saved unasked."""

    trains_quantisers = False
    """Whether it can train a speaker that never samples, such as `model.speaker=vq`."""

    def __init_subclass__(cls) -> None:
        if "minibatches" in vars(cls) and "draws_at_once" not in vars(cls):
            cls.draws_at_once = False

    def __init__(
        self,
        algo: Algorithm,
        policy: Policy,
        loss: nn.Module,
        networks: Mapping[str, nn.Module] | None = None,
    ) -> None:
        speakers = (part for actor in policy.actors if not actor.frozen for part in getattr(actor, "speakers", ()))
        if any(speaker.quantises for speaker in speakers) and not self.trains_quantisers:
            raise UserError("A speaker that quantises learns only from the listener's gradient. Use algo=gumbel.")
        self.algo = algo
        self.loss = loss
        self.policy = policy
        self.contract = policy.contract
        self.networks = nn.ModuleDict({"actor": policy.module, **(networks or {})})
        encoders = (module for module in self.networks.modules() if isinstance(module, BaseEncoder))
        self.recurrent = policy.recurrent or any(encoder.state_size for encoder in encoders)
        self.sequence_length = _sequence_length(algo, policy, self.recurrent)
        self._memories: dict[str, Tensor] = {}

    def minibatches(self, batch: TensorDict, rng: Random) -> Iterator[TensorDictBase]:
        """What to take gradient steps on after a new batch `[stack, env, time]`, whose storage is reused."""
        raise NotImplementedError

    def prepare(self, batch: TensorDict) -> TensorDictBase:
        """A new batch as the sequences `[stack, sequence, time]` that the loss takes."""
        return self.sequences(batch)

    def without_next(self, batch: TensorDictBase) -> TensorDictBase:
        return batch.copy() if self.keeps_next else batch.exclude("next")

    def fetch(self, drawn: TensorDictBase) -> TensorDictBase:
        """The loss's input for what `minibatches` gave, which so can be mere indices: this part is compiled."""
        return drawn

    def check(self, batch: TensorDict) -> None:
        """Refuse a batch that cannot be learned from. Unlike `minibatches` and the loss, this may read values."""

    def allocate(self, batch: TensorDict, rng: Random) -> None:
        """Make the tensors that `minibatches` writes into, before it is compiled. No other is changed."""
        from marl.compile.journal import Journal

        known = set(self._memories)
        with Journal():
            list(self.minibatches(batch, rng))
        for name in self._memories.keys() - known:
            self._memories[name].zero_()

    def prepared(self) -> dict[str, Tensor]:
        """What `minibatches` works out anew for each batch and keeps, by name, to check its compiled form by."""
        return {}

    def before_collecting(self, frames: int) -> None:
        """Called with the frames so far, for schedules."""
        self.algo.explore(self.policy, frames)

    def after_step(self) -> None:
        """Called after each gradient step."""

    @property
    def normalises(self) -> bool:
        return bool(self.policy.model.normalise or any(actor.model.normalise for actor in self.policy.actors))

    def update_normaliser(self, batch: TensorDictBase) -> None:
        """Update the statistics that observations are normalised with."""
        if self.normalises:
            actors = (module for module in self.networks.modules() if isinstance(module, BaseActor))  # Targets too.
            frozen = {module for actor in actors if actor.frozen for module in actor.modules()}
            for module in self.networks.modules():
                if isinstance(module, BaseEncoder | BaseActor) and module not in frozen:
                    module.update_normaliser(batch)

    @torch.no_grad()
    def remember(self, batch: TensorDict, encoders: Sequence[BaseEncoder]) -> None:
        """Give a new batch the memories of encoders that did not run during the rollout, such as a critic's."""
        for encoder in encoders:
            if encoder.state_size:
                name = ".".join(encoder.memory_key)
                self._keep_memory(name, encoder.remember(batch, self._memories.get(name)))

    def _keep_memory(self, name: str, memory: Tensor) -> None:
        self._memories[name] = self._memories[name].copy_(memory) if name in self._memories else memory.clone()

    def sequences(self, batch: TensorDictBase) -> TensorDictBase:
        """The batch cut into the pieces that minibatches are made of: `[stack, sequence, time]`."""
        if self.contract.block > 1 and batch.shape[2] > self.sequence_length:  # The envs of a block stay in a row.
            batch = batch.unflatten(2, (-1, self.sequence_length)).transpose(1, 2)
        return batch.reshape(len(batch), -1, self.sequence_length)

    def state_dict(self) -> dict[str, Any]:
        return {"networks": self.networks.state_dict(), "memories": self._memories}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.networks.load_state_dict(state["networks"])
        device = next(self.networks.parameters()).device
        self._memories = {name: x for name, x in self._memories.items() if name in state["memories"]}
        for name, memory in state["memories"].items():
            self._keep_memory(name, memory.to(device))


def _sequence_length(algo: Algorithm, policy: Policy, recurrent: bool) -> int:
    turns = len(policy.contract.turns) or 1
    if algo.steps % turns:
        raise UserError(f"algo.steps must be whole rounds of this game's {turns} turns, got {algo.steps}.")
    if not recurrent:
        return turns
    lengths = {getattr(actor.model, "sequence_length", None) for actor in policy.actors} - {None}
    if len(lengths) > 1:
        raise UserError(
            "Groups that share an algorithm share their minibatches, so give them one model.sequence_length."
        )
    length = next(iter(lengths), None) or algo.steps
    if algo.steps % length:
        raise UserError(f"model.sequence_length ({length}) must divide algo.steps ({algo.steps}).")
    return length
