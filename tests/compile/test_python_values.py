"""Whatever code keeps in Python, a run under compile=auto gives the eager result."""

import itertools
import random
import sys
import types

import numpy as np
import pytest
import torch
from torch import nn
from torchrl.data import Categorical, Unbounded

import marl
from marl.compile.compiler import Compiler
from marl.runtime.stopwatch import Stopwatch
from tests.support import probes

CPU = torch.device("cpu")
COUNT, SETTINGS = 0, types.ModuleType("settings")


class Slots:
    __slots__ = ("n",)


class Holder:
    calls = 0

    def __init__(self):
        self.stats, self.log, self.table = types.SimpleNamespace(n=0), [], {"deep": [{"n": 0}]}
        self.array, self.slots, self.total, self.first = np.zeros(2), Slots(), torch.zeros(()), True
        self.slots.n, self.counter, self.generator = 0, itertools.count(), np.random.default_rng(0)
        self.layer, self.scale = nn.LeakyReLU(0.5), 1.0
        self.layer.register_buffer("seen", torch.zeros(()))

    def found(self):
        return self.stats


def changing(kind):
    """A function of a tensor that changes something in Python at each call, and its result with it."""
    holder, calls = Holder(), 0
    globals()["COUNT"] = Holder.calls = 0

    def count():
        nonlocal calls
        global COUNT
        match kind:
            case "nested attribute":
                holder.stats.n += 1
            case "returned object":
                holder.found().n += 1
            case "class attribute":
                type(holder).calls += 1
            case "global":
                COUNT += 1
            case "closure":
                calls += 1
            case "list":
                holder.log.append(1)
            case "nested dict":
                holder.table["deep"][0]["n"] += 1
            case "array":
                holder.array[1] += 1
            case "slot":
                holder.slots.n += 1
            case "replaced tensor":
                holder.total = holder.total + 1
            case "replaced buffer":
                holder.layer.seen = holder.layer.seen + 1
            case "new attribute":
                holder.fresh = getattr(holder, "fresh", 0) + 1
            case "tensor made at the first call":
                if not hasattr(holder, "fresh"):
                    holder.fresh = torch.zeros(())
                holder.fresh.add_(1)
            case "first call":
                was, holder.first = holder.first, False
                return 5 * was
        numbers = [holder.stats.n, holder.calls, COUNT, calls, len(holder.log), holder.table["deep"][0]["n"]]
        numbers += [
            float(holder.array[1]),
            holder.slots.n,
            holder.total,
            holder.layer.seen,
            getattr(holder, "fresh", 0),
        ]
        return 1 + (sum(numbers) > 3)

    draws = {"iterator": lambda: next(holder.counter), "generator": lambda: holder.generator.random()}
    draws |= {"random": lambda: random.random() < 0.5, "numpy": lambda: np.random.rand() < 0.1}
    factor = draws.get(kind, count)
    return lambda x: [x * factor()]


def compile(function, x):
    compiler = Compiler(CPU, Stopwatch(CPU), required=False)
    return compiler.compile("part", function, [x]), compiler


KINDS = ["nested attribute", "returned object", "class attribute", "global", "closure", "list", "nested dict", "array"]
KINDS += ["slot", "replaced tensor", "replaced buffer", "new attribute", "tensor made at the first call", "first call"]


@pytest.mark.parametrize("kind", [*KINDS, "iterator", "generator", "random", "numpy"])
def test_code_that_changes_python_state_runs_eagerly_from_that_very_state(kind, interpreted):
    x, results = torch.ones(2), []
    for compiled in (False, True):
        random.seed(1), np.random.seed(1)
        function = compile(changing(kind), x)[0] if compiled else changing(kind)
        results.append([function(x)[0][0].item() for _ in range(8)])
    assert results[0] == results[1] and len(set(results[0])) > 1


CHANGES = {
    "Holder.scale": lambda holder: setattr(holder, "scale", 2.0),
    "Holder.calls": lambda holder: setattr(Holder, "calls", 1),
    "Holder.total": lambda holder: setattr(holder, "total", torch.ones(())),
    "Holder.table": lambda holder: holder.table["deep"][0].update(n=1),
    "Holder.array": lambda holder: holder.array.fill(1),
    "Holder.bonus": lambda holder: setattr(holder, "bonus", 1),
    "LeakyReLU.negative_slope": lambda holder: setattr(holder.layer, "negative_slope", 0.1),
    "COUNT": lambda holder: setattr(sys.modules[__name__], "COUNT", 1),
    "weight": lambda holder: setattr(SETTINGS, "weight", 1),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_value_that_is_changed_from_outside_is_followed_from_the_next_call(name, interpreted):
    def function(x):
        numbers = [holder.calls, holder.total, holder.table["deep"][0]["n"], float(holder.array[0]), COUNT]
        return [holder.layer(x) * holder.scale + sum(numbers) + getattr(holder, "bonus", 0) + SETTINGS.weight]

    holder, x = Holder(), -torch.ones(2)
    globals()["COUNT"] = Holder.calls = SETTINGS.weight = 0
    part, compiler = compile(function, x)
    holder.log.append("unread")
    holder.scale = float("1")
    assert part(x)[0].tolist() == [-0.5, -0.5] and not compiler.eager
    CHANGES[name](holder)
    assert part(x)[0].equal(function(x)[0]) and part(x)[0][0] != -0.5
    assert f"it depends on {name}," in compiler.eager["part"]


class Derived(Holder):
    def pay(self, x):
        return x


def doubled(x):
    return 2 * x


FURTHER_CHANGES = {
    "computed name": (lambda h, x: x * getattr(h, "SCALE".lower()), lambda h: setattr(h, "scale", 2.0)),
    "subclass": (lambda h, x: x + h.calls, lambda h: setattr(type(h), "calls", 3)),
    "method of the class": (lambda h, x: h.pay(x) + 1, lambda h: setattr(type(h), "pay", staticmethod(doubled))),
    "method of the object": (lambda h, x: h.pay(x) + 1, lambda h: setattr(h, "pay", doubled)),
    "hook": (lambda h, x: h.layer(x), lambda h: h.layer.register_forward_hook(lambda *both: 2 * both[-1])),
    "data": (lambda h, x: x + h.total, lambda h: setattr(h.total, "data", torch.ones(()))),
}


@pytest.mark.parametrize("name", FURTHER_CHANGES)
def test_so_are_methods_hooks_and_names_that_are_worked_out(name, interpreted):
    function, change = FURTHER_CHANGES[name]
    holder, x, Holder.calls = type("Own", (Derived,), {})(), torch.ones(2), 0
    part, _ = compile(lambda x: [function(holder, x)], x)
    before = part(x)[0].clone()
    assert part.is_compiled()
    change(holder)
    assert part(x)[0].equal(function(holder, x)) and not part(x)[0].equal(before)


def test_an_assignment_to_data_is_named_and_happens_only_in_real_calls(interpreted):
    def function(x):
        average.data = 0.5 * average.data + x
        return [x * 2]

    average = torch.zeros(2)
    part, compiler = compile(function, torch.ones(2))
    part(torch.ones(2))
    assert average.tolist() == [1, 1] and "average.data = " in compiler.eager["part"]


def test_an_open_file_is_no_obstacle(interpreted):
    with open("log.txt", "w") as file:
        holder = types.SimpleNamespace(file=file)
        assert compile(lambda x: [x * 2 if holder.file else x], torch.ones(2))[0].is_compiled()


class Counting(marl.Game):
    form: str = ""
    max_steps = 4

    def prepare(self, device, split):
        self.seen = torch.zeros(())

    def specs(self):
        return {"agent": marl.Agents(Unbounded(1), Categorical(2))}

    def reset(self, rng):
        return {"x": torch.zeros(len(rng)), "before": torch.zeros(len(rng))}

    def observe(self, state):
        if self.form == "observe changes the game":
            self.seen.add_(1)
        if self.form == "observe changes the state":
            state["x"].mul_(0.5)
        return {"agent": state["x"][:, None, None]}

    def step(self, state, actions, rng):
        x = state["x"].add_(1)
        return marl.Step({"x": x, "before": x}, x - state["before"] + self.seen)


@pytest.mark.slow
@pytest.mark.parametrize("form", ["one tensor under two keys", "observe changes the game", "observe changes the state"])
def test_a_games_updates_in_place_give_the_eager_returns(brief, interpreted, monkeypatch, form):
    monkeypatch.setattr("marl.launch.execution.STEPS_THAT_PAY", 0)
    auto, eager = (brief(Counting(form=form), compile=x) for x in ("auto", False))
    assert auto.metrics[1]["train/return"] == eager.metrics[1]["train/return"]
    assert ("rollout" in auto.summary["eager_parts"]) == form.startswith("observe")
    assert form.startswith("observe") or eager.metrics[1]["train/return"] == 4


def test_a_cache_that_the_first_call_fills_is_no_obstacle(interpreted):
    def function(x):
        holder.cache = holder.cache if hasattr(holder, "cache") else torch.arange(2.0)
        return [x + holder.cache]

    holder, x = Holder(), torch.ones(2)
    part, _ = compile(function, x)
    assert part(x)[0].tolist() == [1, 2] and part.is_compiled()


def test_rehearsing_and_checking_leave_no_trace_in_buffers(interpreted):
    layer, calls, x = nn.BatchNorm1d(1), torch.zeros(()), torch.tensor([[1.0], [3.0]])
    part, compiler = compile(lambda x: [layer(x).detach(), calls.add_(1).clone()], x)
    compiler.check()
    assert (layer.running_mean.item(), layer.num_batches_tracked.item(), calls.item()) == (0, 0, 0)
    assert part.is_compiled() and part(x)[1] == 1
    assert layer.running_mean.item() == pytest.approx(0.2)


BONUS = {"reward": 1.0}


class Paying(probes.Constant):
    def step(self, state, actions, rng):
        step = super().step(state, actions, rng)
        return marl.Step(step.state, torch.full_like(step.reward, BONUS["reward"]), step.terminated)


class ForOneBatch(marl.Callback):
    def before_rollout(self, training):
        BONUS["reward"] = 3.0 if training.frames == 96 else 1.0


@pytest.mark.slow
def test_a_global_that_changes_for_one_batch_between_checkpoints_is_not_missed(brief, interpreted, monkeypatch):
    monkeypatch.setattr("marl.launch.execution.STEPS_THAT_PAY", 0)
    run = brief(Paying(max_steps=1), callbacks=[ForOneBatch()], frames=160)
    assert [row["train/return"] for row in run.metrics[:5]] == [1, 1, 1, 3, 1]
    assert list(run.summary["eager_parts"]) == ["rollout"]
    assert list(marl.resume(run, frames=192).summary["eager_parts"]) == ["rollout"]
