"""Whatever a game, callback, loss, learner or network holds is saved and restored with no effort from its author."""

import collections
import copy
import dataclasses
import enum
import functools
import itertools
import random
import threading
import types

import numpy as np
import pytest
import torch
from torch import nn
from torchrl.data import Categorical, Unbounded

import marl
from marl.algorithms.ppo import PPOLearner
from marl.runtime.holdings import Holdings
from tests.support.shortcuts import assert_identical_runs


class Average:
    def __init__(self):
        self.total, self.count, self.lock = np.zeros(1), 0, threading.Lock()


def in_place(holder, x):
    return holder.visits.add_(x).sum()


def replaced(holder, x):
    holder.last, before = x + 0, holder.last
    return before + holder.zero


def counter(holder, x):
    holder.stats.calls += 1
    return x * 0 + holder.stats.calls


def history(holder, x):
    holder.recent.append(x)
    holder.by_sign[bool(x > 0.5)].append(1)
    return sum(holder.recent) + len(holder.by_sign[True])


def helper(holder, x):
    holder.average.total += float(x)
    holder.average.count += 1
    return x * 0 + float(holder.average.total[0] / holder.average.count)


def generators(holder, x):
    return x * 0 + holder.python.random() + holder.numpy.random() + torch.rand((), generator=holder.torch)


def learned(holder, x):
    with torch.enable_grad():
        error = (holder.model(x.view(1)) + holder.bias - 1).square().sum()
        error.backward()
    holder.optimiser.step()
    return error.detach()


def made_late(holder, x):
    if holder.late is None:
        with torch.random.fork_rng([]):  # A game may not draw from the global generator.
            holder.late = nn.Sequential(nn.Linear(1, 2), nn.Tanh(), nn.Linear(2, 1))
        for weight in holder.late.parameters():
            nn.init.constant_(weight, 0.3)
        holder.late_optimiser = torch.optim.Adam(holder.late.parameters(), 0.1)
        holder.decay = torch.optim.lr_scheduler.ExponentialLR(holder.late_optimiser, 0.9)
    with torch.enable_grad():
        holder.late_optimiser.zero_grad()
        (error := (holder.late(x.view(1)) - 1).square().sum()).backward()
    holder.late_optimiser.step()
    holder.decay.step()
    return error.detach()


WAYS = [in_place, replaced, counter, history, helper, generators, learned, made_late]


def equip(holder):
    holder.visits, holder.stats, holder.average = torch.zeros(3), types.SimpleNamespace(calls=0), Average()
    holder.last = holder.zero = torch.zeros(())
    holder.recent, holder.by_sign = collections.deque(maxlen=3), collections.defaultdict(list)
    holder.python, holder.numpy, holder.torch = random.Random(0), np.random.default_rng(0), torch.Generator()
    holder.model, holder.bias, holder.late = nn.Linear(1, 1), nn.Parameter(torch.zeros(1)), None
    holder.optimiser = torch.optim.SGD([holder.bias, *holder.model.parameters()], 0.01, momentum=0.5)


def effect(holder, ways, x):
    """A number that depends on all that the holder has been given so far."""
    return sum(WAYS[i](holder, x.detach().float().mean()).sin() for i in ways)


class Game(marl.Game):
    ways: tuple[int, ...] = ()
    max_steps = 3

    def prepare(self, device, split):
        equip(self)

    def specs(self):
        return {"agent": marl.Agents(Unbounded(2), Categorical(2))}

    def reset(self, rng):
        return {"x": rng.normal(1, 2)}

    def step(self, state, actions, rng):
        return marl.Step(state, actions["agent"][:, 0] * (1.0 + effect(self, self.ways, actions["agent"])))

    def observe(self, state):
        return {"agent": state["x"]}


class Killed(BaseException):
    pass


KILL_AT = {}


class Callback(marl.Callback):
    def __init__(self, ways=()):
        self.ways = ways

    def on_start(self, training):
        equip(self)
        self.training = training

    def on_batch(self, training, batch):
        batch["next", "agent", "reward"] *= 1.0 + effect(self, self.ways, batch["agent", "action"])
        if KILL_AT.get("frames") == training.frames:
            raise Killed


class Loss(marl.AuxiliaryLoss):
    ways: tuple[int, ...] = ()

    def loss(self, batch, actors):
        if not hasattr(self, "visits"):
            self.visits, self.stats, self.last = torch.zeros(3), types.SimpleNamespace(calls=0), torch.zeros(())
            self.zero = 0
        return actors["agent"](batch).entropy.mean() * (1.0 + effect(self, self.ways, batch["agent", "action"]))


class Learner(PPOLearner):
    def after_step(self):
        weight = next(self.policy.parameters()).detach()
        weight.mul_(1 + 0.01 * effect(self, self.algo.ways, weight))


class Algorithm(marl.MAPPO):
    ways: tuple[int, ...] = ()

    def make_learner(self, rng, policy, num_envs):
        equip(learner := Learner(self, rng, policy, num_envs))
        return learner


class Network(nn.Module):
    """Its statistics move too slowly for the check that it gives the same result at each call."""

    def __init__(self, action, way: int = 0):
        super().__init__()
        self.way, self.first, self.logits, self.calls = way, None, nn.Linear(4, action.n), 0
        self.mean, self.plain = nn.Buffer(torch.zeros(())), torch.zeros(())

    def forward(self, observation):
        self.first = self.first or nn.Linear(observation.shape[1], 4)
        if self.way == 1:
            self.mean.add_(1e-6)
        elif self.way == 2:
            self.mean = self.mean + 1e-6
        elif self.way == 3:
            self.plain += 1e-6
            self.calls += 1
        return self.logits(self.first(observation + self.mean + self.plain + 1e-7 * self.calls).tanh())


@pytest.mark.sampled(every=4)
@pytest.mark.parametrize("seed", range(16))
def test_a_run_that_is_killed_at_any_point_equals_an_unbroken_one(brief, seed, interpreted, monkeypatch):
    def some(ways):
        return rng.sample(range(ways), rng.randint(0, 3))

    rng = random.Random(seed)
    task, algo = Game(ways=some(8)), Algorithm(ways=some(8), epochs=1, minibatches=2)
    config = {"callbacks": [Callback(some(8))], "losses": [Loss(ways=some(3))], "frames": 224}
    config |= {"checkpoint.every": 64, "eval.every": 96}
    config["model.network"] = functools.partial(Network, way=rng.randrange(4))
    monkeypatch.setattr("marl.launch.execution.STEPS_THAT_PAY", 0 if seed % 4 == 3 else 10**9)
    whole = brief(task, algo, **copy.deepcopy(config))
    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setitem(KILL_AT, "frames", 32 * rng.randint(1, 6))
        brief(task, algo, run_dir="killed", **copy.deepcopy(config))
    assert_identical_runs(whole, marl.resume("killed"))


@pytest.mark.parametrize("way", WAYS)
def test_each_way_to_hold_state_is_restored_and_matters(way):
    def fresh():
        torch.manual_seed(0)
        equip(holder := Callback())
        return holder, Holdings(holder, rebuilt=True)

    (holder, holdings), (resumed, restorer), (forgetful, _) = fresh(), fresh(), fresh()
    assert holdings.state_dict() == {}
    for x in torch.rand(3):
        way(holder, x)
    torch.save(holdings.state_dict(), "state.pt")
    restorer.load_state_dict(torch.load("state.pt", weights_only=True), torch.device("cpu"))
    results = [[way(own, x).item() for x in torch.tensor([0.3, 0.9, 0.1])] for own in (holder, resumed, forgetful)]
    assert results[0] == results[1] != results[2]


class Phase(enum.Enum):
    WARM, MAIN = 1, 2


@dataclasses.dataclass(frozen=True)
class Frozen:
    n: int = 0


@dataclasses.dataclass(slots=True)
class Slotted:
    n: int = 0


Pair = collections.namedtuple("Pair", "first second")


def counting():
    calls = 0

    def count():
        nonlocal calls
        return (calls := calls + 1)

    return count


def view_of(holder, base):
    holder.base = base
    return base[:, 0]


FORMS = {
    "enum": (lambda h: Phase.WARM, lambda h: Phase.MAIN, lambda h: (h.x is Phase.MAIN, Phase.WARM.value)),
    "other class": (lambda h: nn.ReLU(), lambda h: nn.Tanh(), lambda h: type(h.x)),
    "frozen": (lambda h: Frozen(), lambda h: Frozen(3), lambda h: h.x),
    "slots": (lambda h: Slotted(), lambda h: setattr(h.x, "n", 3) or h.x, lambda h: h.x),
    "frozenset": (lambda h: frozenset(), lambda h: h.x | {1}, lambda h: (type(h.x), h.x)),
    "range": (lambda h: range(1), lambda h: range(2, 9, 3), lambda h: h.x),
    "bytearray": (lambda h: bytearray(1), lambda h: bytearray(b"ab"), lambda h: (type(h.x), h.x)),
    "complex": (lambda h: 0j, lambda h: 0.1 + 2j, lambda h: h.x),
    "partial": (lambda h: functools.partial(pow, exp=1), lambda h: functools.partial(pow, exp=3), lambda h: h.x(2)),
    "method": (lambda h: h.check, lambda h: h.on_end, lambda h: h.x.__name__),
    "closure": (lambda h: counting(), lambda h: h.x() and h.x, lambda h: h.x()),
    "namedtuple": (lambda h: None, lambda h: Pair(1, 2), lambda h: repr(h.x)),
    "counter": (lambda h: None, lambda h: collections.Counter(a=2), lambda h: repr(h.x)),
    "column": (
        lambda h: view_of(h, torch.zeros(2, 2)),
        lambda h: h.x.add_(1),
        lambda h: (h.base.add_(1).tolist(), h.x.tolist()),
    ),
    "column that is replaced": (
        lambda h: view_of(h, torch.zeros(2, 2)),
        lambda h: h.x + 1,
        lambda h: (h.base.add_(5).tolist(), h.x.tolist()),
    ),
    "column of an array": (
        lambda h: view_of(h, np.zeros((2, 2))),
        lambda h: h.x.__iadd__(1),
        lambda h: (h.base.__iadd__(1).tolist(), h.x.tolist()),
    ),
    "large through data": (lambda h: torch.zeros(2**19), lambda h: (h.x.data.add_(1), h.x)[1], lambda h: h.x.sum()),
}


@pytest.mark.parametrize("rebuilt", [False, True])
@pytest.mark.parametrize("form", FORMS)
def test_a_value_comes_back_as_what_it_was(form, rebuilt):
    first, change, show = FORMS[form]
    holder, resumed, forgetful = (Callback() for _ in range(3))
    for each in (holder, resumed, forgetful):
        each.x = first(each)
    holdings, restorer = Holdings(holder, rebuilt), Holdings(resumed, rebuilt)
    holder.x = change(holder)
    torch.save(holdings.state_dict(), "state.pt")
    restorer.load_state_dict(torch.load("state.pt", weights_only=True), torch.device("cpu"))
    assert show(holder) == show(resumed) != show(forgetful)
    assert Phase.WARM.value == 1


def test_attributes_of_the_class_and_deleted_ones_are_restored():
    def fresh():
        holder = type("Holder", (), {"calls": 0, "history": []})()
        holder.warm = True
        return holder, Holdings(holder, rebuilt=True)

    (holder, holdings), (resumed, restorer) = fresh(), fresh()
    type(holder).calls += 2
    holder.history.append(5)
    del holder.warm
    restorer.load_state_dict(holdings.state_dict(), torch.device("cpu"))
    assert (type(resumed).calls, type(resumed).history, vars(resumed)) == (2, [5], {})


def test_a_function_that_cannot_be_made_again_is_not_replaced_by_another():
    holder, resumed = Callback(), Callback()
    holder.pay, resumed.pay = counting(), abs
    with pytest.raises(marl.UserError, match=r"Callback\.pay holds a counting.*cannot make again"):
        resumed.load_state_dict(holder.state_dict())


def test_large_data_that_has_not_changed_is_not_saved_beside_what_has():
    holder = types.SimpleNamespace(data={"images": torch.zeros(2**20), "seen": 0})
    holdings = Holdings(holder, rebuilt=True)
    holder.data["seen"] = 1
    torch.save(holdings.state_dict(), "state.pt")
    assert len(open("state.pt", "rb").read()) < 10_000  # noqa: SIM115


def test_a_checkpoint_cannot_name_just_any_class():
    with pytest.raises(marl.UserError, match="cannot make again"):
        Holdings(Callback(), False).load_state_dict(
            {"x": ("object", (("threading", "Thread"), {}))}, torch.device("cpu")
        )


def test_an_iterator_is_refused_before_the_first_batch(brief):
    class Counting(marl.Callback):
        def on_start(self, training):
            self.count = itertools.count()

    with pytest.raises(marl.UserError, match=r"Counting\.count holds an iterator"):
        brief(callbacks=[Counting()], run_dir="run")
    assert not marl.Run("run").metrics


def test_an_iterator_over_a_list_is_refused_only_once_it_has_moved():
    owner = types.SimpleNamespace(numbers=iter([1, 2]))
    holdings = Holdings(owner, rebuilt=True)
    assert holdings.state_dict() == {}
    next(owner.numbers)
    with pytest.raises(marl.UserError, match="holds an iterator"):
        holdings.state_dict()


def test_seeds_that_would_share_a_games_state_are_refused(brief):
    assert len(brief(Game(), seeds=[0, 1])) == 2
    with pytest.raises(marl.UserError, match="`visits`, which all seeds of a stack would share"):
        brief(Game(ways=(0,)), seeds=[0, 1])


class Remembering(PPOLearner):
    def after_step(self):
        weight = next(self.policy.parameters()).detach()
        self.average = getattr(self, "average", weight) * 0.5 + weight * 0.5
        weight.lerp_(self.average, 0.5)


class Averaged(marl.MAPPO):
    def make_learner(self, rng, policy, num_envs):
        return Remembering(self, rng, policy, num_envs)


def test_a_learners_tensors_are_saved_seed_by_seed(brief):
    whole, half, other = (brief("matrix", Averaged(epochs=1), seeds=[0, 1], frames=n) for n in (128, 64, 64))
    for ours, theirs in zip(whole, marl.resume(half[0].dir.parent, frames=128), strict=True):
        assert_identical_runs(ours, theirs)
    assert marl.resume(other[1], frames=128).metrics[-2] == pytest.approx(whole[1].metrics[-2], rel=1e-3, abs=1e-5)


@pytest.mark.parametrize("algo", ["mappo", "maddpg"])
def test_what_a_callback_keeps_of_a_batch_stays_and_extra_batches_resume_exactly(brief, algo):
    class Keeping(marl.Callback):
        def __init__(self):
            self.kept = []

        def before_rollout(self, training):
            self.on_batch(training, extra := training.collect())
            training.log(extra=extra["next", "agent", "reward"].mean())

        def on_batch(self, training, batch):
            self.kept.append((batch["agent", "observation"], batch["agent", "observation"].clone()))

    whole = brief("spread", algo, callbacks=[keeping := Keeping()], frames=128)
    assert len(keeping.kept) == 8 and all(kept.equal(copy) for kept, copy in keeping.kept)
    resumed = marl.resume(brief("spread", algo, callbacks=[Keeping()]), frames=128)
    assert resumed.metrics == whole.metrics
