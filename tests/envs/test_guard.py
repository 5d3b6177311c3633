import pytest
import torch
from torchrl.data import Binary, Bounded, Categorical, MultiCategorical, OneHot

import marl
from marl.algorithms.ppo import MAPPO
from marl.errors import IllegalAction
from tests.support.plain_envs import Echo
from tests.support.probes import Constant, Masked
from tests.support.shortcuts import trainer

NAN = float("nan")
INTEGERS = Bounded(-2, 2, (), dtype=torch.int64)


def received(spec, value, guard):
    """What the game gets when env 1 of 2 is sent `value`."""
    got = []

    class Spy(Constant):
        def step(self, state, actions, rng):
            got.append(actions["agent"])
            return super().step(state, actions, rng)

    env = marl.make_env(Spy(action=spec), 2, guard=guard)
    step, value = env.rand_action(env.reset()), torch.tensor(value)
    legal = step["agent", "action"][:1].to(value.dtype)
    step["agent", "action"] = torch.cat([legal if value.shape == spec.shape else value[None, None], value[None, None]])
    env.step(step)
    return got[0][1, 0], env.guard.projected


@pytest.mark.parametrize(
    ("spec", "value", "message"),
    [
        (Categorical(3), 1.5, r"agent.action must be an integer in 0..2 \(int64\), got 1.5 \(float32\) in env 1"),
        (Categorical(3), 2.0, "float32"),
        (Categorical(3), -1, r"integer in 0..2, got -1 \(int64\) in env 1"),
        (Categorical(3), 3, "got 3"),
        (Categorical(3), [0.2, 0.3, 0.5], r"shape \[2, 1\], got shape \[2, 1, 3\]"),
        (INTEGERS, 3, r"-2..2, got 3"),
        (MultiCategorical([2, 4]), [2, 3], r"integers in \(0..1, 0..3\), got \[2, 3\]"),
        (OneHot(3), [True, True, False], "one-hot row of 3"),
        (OneHot(3), [False, False, False], "one-hot row of 3"),
        (Bounded(-1.0, 1.0, (2,)), [0.0, 1.5], r"a number in \[-1, 1\], got \[0, 1.5\]"),
        (Bounded(-1.0, 1.0, (2,)), [0.0, NAN], "NaN"),
    ],
)
def test_an_illegal_action_is_refused_with_its_place_value_and_allowed_set(spec, value, message):
    with pytest.raises(IllegalAction, match=message):
        received(spec, value, "strict")


@pytest.mark.parametrize("value", [-2, 2])
def test_both_bounds_of_an_integer_bounded_are_legal(value):
    assert received(INTEGERS, value, "strict")[0] == value


@pytest.mark.parametrize(
    ("spec", "value", "nearest", "count"),
    [
        (Categorical(5), 2.7, 3, 1),
        (Categorical(5), 2.0, 2, 0),
        (Categorical(5), float("inf"), 4, 1),
        (INTEGERS, -7, -2, 1),
        (MultiCategorical([2, 4]), [2.6, 2.6], [1, 3], 1),
        (OneHot(3), [0.2, 0.5, 0.3], [False, True, False], 1),
        (Binary(2), [0.4, 0.6], [0, 1], 1),
        (Bounded(-1.0, 1.0, (2,)), [0.5, 1.5], [0.5, 1.0], 1),
    ],
)
def test_project_takes_the_nearest_legal_action_casts_and_counts(spec, value, nearest, count):
    action, projected = received(spec, value, "project")
    assert (action.tolist(), action.dtype, projected) == (nearest, spec.dtype, count)


@pytest.mark.parametrize(
    ("spec", "value"), [(Categorical(3), NAN), (OneHot(2), [NAN, 1.0]), (Bounded(0.0, 1.0, ()), NAN)]
)
def test_project_still_refuses_nan(spec, value):
    with pytest.raises(IllegalAction, match="NaN"):
        received(spec, value, "project")


def test_a_masked_action_is_refused_or_projected_onto_the_mask():
    for guard in ("strict", "project"):
        env = marl.make_env(Masked(), 4, guard=guard)
        step = env.reset()
        step["agent", "action"] = (env.state["answer"] + 1) % 5
        if guard == "strict":
            with pytest.raises(IllegalAction, match=rf"mask allows, here \[{env.state['answer'][0, 0]}\]"):
                env.step(step)
        else:
            assert env.step(step)["next", "agent", "reward"].all() and env.guard.projected == 4


def test_a_plain_env_gets_the_same_guard():
    env = marl.make_env(Echo, 3)
    with pytest.raises(IllegalAction, match=r"agents.action must be an integer in 2..5 \(int64\), got 4.98"):
        env.step(env.reset().set(("agents", "action"), torch.full((3, 1, 1), 4.98)))


def test_in_training_an_illegal_action_stops_the_run_before_any_update():
    run = trainer(Constant(), MAPPO(steps=4))
    act, before = run.policy.act, [p.clone() for p in run.policy.parameters()]
    run.policy.act = lambda *a, **k: act(*a, **k) | {("agent", "action"): torch.full((1, 8, 1), 3)}
    with pytest.raises(IllegalAction, match="got 3"):
        run.iterate()
    assert all(map(torch.equal, before, run.policy.parameters()))


@pytest.mark.parametrize("mode", ["strict", "project"])
def test_the_deferred_guard_reads_no_value_on_the_host(mode):
    guard = marl.make_env(Masked(), 2, guard=mode).guard
    # Meta tensors have no values, so reading one raises.
    data = {
        ("agent", "action"): torch.zeros(2, 1, dtype=torch.int64, device="meta"),
        ("agent", "action_mask"): torch.ones(2, 1, 5, dtype=torch.bool, device="meta"),
        ("agent", "active"): torch.ones(2, 1, dtype=torch.bool, device="meta"),
    }
    with pytest.raises(RuntimeError, match="meta"):
        guard.admit(data)
    guard.deferred = True
    assert guard.admit(data)["agent", "action"].shape == (2, 1)


def test_torchrl_itself_lets_fractions_through():
    """If this fails, TorchRL has changed, and the guard may be able to lean on it."""
    assert Bounded(0, 5, (1,), dtype=torch.int64).project(torch.tensor([2.7])).item() == pytest.approx(2.7)
