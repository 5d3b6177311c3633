"""`task.python`, and what happens when a worker of either kind fails."""

import gc
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

import marl
from marl.envs.adapters import workers
from tests.support.interpreters import PY38, ROOT, UNITY, needs_py38, needs_unity, survivors, wait_until
from tests.support.shortcuts import assert_identical_runs

OTHER = next((str(python) for python in (PY38, UNITY) if python.exists()), sys.executable)
INTERPRETERS = [sys.executable, pytest.param(PY38, marks=needs_py38), pytest.param(UNITY, marks=needs_unity)]


@pytest.fixture(autouse=True)
def relay_in_the_folder(in_own_folder):
    shutil.copy(ROOT / "tests/support/relay.py", ".")
    sys.path.append(str(Path.cwd()))


def played(task, steps=6):
    env = marl.make_env(task, 3)
    env.set_seed(1)
    torch.manual_seed(1)
    rollout = env.rollout(steps, break_when_any_done=False)
    found = rollout, env.metrics(rollout[:, -1]), env.contract
    env.close()
    return found


def assert_same_play(ours, theirs):
    assert (ours[0] == theirs[0]).all() and ours[2] == theirs[2]
    torch.testing.assert_close(ours[1], theirs[1], equal_nan=True)


@pytest.mark.parametrize("python", INTERPRETERS, ids=["own", "3.8", "3.10"])
def test_an_env_plays_in_another_python_as_it_does_here_and_without_torch(python):
    theirs = played(marl.PettingZoo(env="relay", python=python, workers=2, options={"alone": True}))
    assert "relay" not in sys.modules
    assert_same_play(played(marl.PettingZoo(env="relay")), theirs)


@needs_py38
@pytest.mark.slow
def test_turns_masks_and_several_agents_in_gymnasium_are_read_in_python_3_8_too():
    Path("forms.py").write_text(FORMS)
    for kind, env in ((marl.PettingZoo, "forms"), (marl.Gymnasium, "forms:Pair-v0")):
        assert_same_play(played(kind(env=env)), played(kind(env=env, python=PY38)))


FORMS = """
import gymnasium
import numpy as np
from gymnasium.spaces import Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from pettingzoo.utils.conversions import parallel_to_aec

from relay import Relay


class Leaves(Relay):
    def state(self):
        return np.array([self.door, self.t])


def env():
    return parallel_to_aec(Leaves())


class Pair(gymnasium.Env):
    observation_space = Tuple([MultiBinary(2)] * 2)
    action_space = Tuple([Dict(a=MultiDiscrete([2, 3]), b=Discrete(2))] * 2)

    def reset(self, seed=None, options=None):
        return ([0, 1], [1, 1]), {"action_mask": [{"a": ([1, 0], [0, 1, 1]), "b": None}] * 2}

    def step(self, actions):
        return self.reset()[0], [own["a"].sum() for own in actions], True, False, self.reset()[1]


gymnasium.register("Pair-v0", Pair)
"""


@pytest.mark.slow
def test_an_env_in_another_python_is_learned_and_opened_only_if_trusted(cli):
    keys = "frames=4000 num_envs=32 algo.steps=8 algo.lr=0.01 eval.episodes=96 device=cpu progress=false"
    assert cli(f"train task=pettingzoo task.env=relay task.python={OTHER} run_dir=run {keys}")[0] == 0
    scores = marl.Run("run").summary["eval"]
    assert scores["success"] > 0.6 and "relay" not in sys.modules  # Without a word from the scout, it is 1/3.
    shutil.copytree("run", "copy")
    code, _, err = cli("eval copy")
    assert code == 1 and f"task.python: '{OTHER}'" in err
    # The run keeps its own copy of the env.
    Path("relay.py").write_text(Path("relay.py").read_text().replace("PRIZE = 1.0", "PRIZE = 5.0"))
    assert marl.evaluate(marl.load("copy", trust_code=True)) == scores
    assert "relay.py has changed" in cli("resume copy frames=9000 --trust-code")[2]


def test_what_an_env_prints_goes_to_stderr_and_harms_nothing(capfd):
    Path("armed").touch()
    noisy = played(marl.PettingZoo(env="relay", python=OTHER, options={"fault": "prints"}))
    out, err = capfd.readouterr()
    assert not out and "chatter" in err and " raw " in err
    assert_same_play(played(marl.PettingZoo(env="relay")), noisy)


def test_an_env_is_drawn_in_its_own_python():
    env = marl.make_env(marl.PettingZoo(env="relay", python=OTHER))
    door = env.reset()["scout", "observation", "sign"].item()
    assert env.render().tolist() == [[[door] * 3] * 4] * 4 and "relay" not in sys.modules
    env.close()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("keys", "fault", "at", "frames", "message"),
    [
        ({"python": OTHER}, "raises", 60, 112, r'(?s)relay.py", line \d+, in raises.*KeyError: .the cellar.'),
        ({"python": OTHER, "timeout": 2}, "hangs", 60, 112, "no answer for 2 seconds.*task.timeout"),
        ({"workers": 2}, "crashes", 60, 112, "died of signal 9"),
        ({"workers": 1}, "exits", 70, 16, "died with exit code 3"),  # In the first validation, which takes 80 steps.
    ],
    ids=["raises", "hangs", "crashes", "exits"],
)
def test_a_failed_worker_ends_the_run_with_a_checkpoint(brief, capsys, keys, fault, at, frames, message):
    config = {"num_envs": 2, "frames": 144} | ({"eval.every": 16, "eval.episodes": 80} if fault == "exits" else {})
    config |= {"frames": 32} if fault == "exits" else {}
    Path("armed").touch()
    with pytest.raises(marl.UserError, match=message):
        brief(marl.PettingZoo(env="relay", options={"fault": fault, "at": at, "noted": True}, **keys), **config)
    run = marl.Run("run_0")
    assert (run.summary["status"], run.summary["frames"]) == ("failed", frames)
    assert "marl resume run_0 --trust-code" in capsys.readouterr().err
    wait_until(lambda: not survivors())
    if fault in ("raises", "exits"):  # Once in a rollout, and once in a validation.
        Path("armed").unlink()
        assert_identical_runs(marl.resume(run), brief(marl.PettingZoo(env="relay"), **config))


def test_the_timeout_is_for_one_call_of_an_env_and_not_for_all_of_a_worker():

    from relay import Relay

    slow = type("Slow", (Relay,), {"dawdles": lambda self: time.sleep(0.25)})
    env = marl.make_env(marl.PettingZoo(env=slow, workers=1, timeout=1.5, options={"fault": "dawdles"}), 8)
    step = env.reset()
    Path("armed").touch()
    assert not env.rand_step(step)["next", "done"].any()
    env.close()


PARENT = """
import sys
from marl.envs.adapters.portable.builders import PettingZooBuilder
from marl.envs.adapters.workers import Worker

build = PettingZooBuilder("relay", {"noted": True})
held = [Worker(build, 600, python, ["."]) for python in (sys.argv[1], None, sys.argv[1], None)]
for worker in held[2:]:
    worker.send("hangs")
held[-1].receive()
"""


@pytest.mark.slow
def test_no_process_outlives_a_parent_that_is_killed(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    with subprocess.Popen([sys.executable, "-c", PARENT, OTHER]) as parent:
        try:
            wait_until(lambda: Path("hanging").exists() and len(Path("groups").read_text().split()) == 4)
            wait_until(lambda: sum("sleep 600" in line for line in survivors()) == 2)
        finally:
            parent.kill()
    wait_until(lambda: not survivors())


def test_an_env_that_is_never_closed_takes_its_workers_with_it():
    worker = workers.Worker(lambda: __import__("relay").Relay(noted=True), 60)
    assert workers.ask(worker, "reset", 0)[1] and survivors()
    del worker
    gc.collect()
    wait_until(lambda: not survivors())


def test_a_forked_worker_can_use_torch_after_this_process_has_used_its_threads(monkeypatch):
    class Summing:
        def total(self):
            return float(torch.zeros(2**22).exp().sum())

        def close(self):
            pass

    monkeypatch.setattr(workers, "START", 10)
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        assert Summing().total() == workers.ask(workers.Worker(Summing, 10), "total") == 2**22
    finally:
        torch.set_num_threads(threads)


@pytest.mark.parametrize(
    ("script", "message"),
    [
        (None, "Cannot start task.python=.*No such file"),
        ("exit 0", "task.python=.* died with exit code 0"),
        (f'exec "{sys.executable}" -S -E "$@"', "has no NumPy"),
    ],
    ids=["missing", "no Python", "no NumPy"],
)
def test_an_unfit_interpreter_is_refused(script, message):
    if script:
        Path("python").write_text(f"#!/bin/sh\n{script}\n")
        Path("python").chmod(0o755)
    with pytest.raises(marl.UserError, match=message):
        marl.make_env(marl.PettingZoo(env="relay", python="./python"))


@pytest.mark.parametrize(
    ("task", "keys", "message"),
    [
        ("pettingzoo", {"env": "no_such_module"}, "Cannot import task.env=no_such_module"),
        ("pettingzoo", {"env": "relay", "options": {"colour": 1}}, "task.options has a key.*colour"),
        ("pettingzoo", {"env": lambda: None}, "task.python needs task.env to be a name"),
        ("pettingzoo", {"env": "relay", "options": {"at": [object()]}}, "task.options should be only numbers"),
        pytest.param("gymnasium", {"env": "CartPole-v1", "python": str(UNITY)}, "pip install gymn", marks=needs_unity),
    ],
)
def test_what_another_python_cannot_build_is_refused(task, keys, message):
    with pytest.raises(marl.UserError, match=message):
        marl.make_env(task, **{"python": OTHER} | keys)
