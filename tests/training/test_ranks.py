"""Two ranks on one machine. Starting them is slow, so one script does all that the tests look at."""

import json
import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import marl
from marl.launch import cluster
from marl.launch.unfinished import resume_command
from marl.runs.folder import RunFolder
from marl.runtime.ranks import Ranks
from tests.support.shortcuts import assert_identical_runs

SCRIPT = """
import contextlib
import json
import os
from pathlib import Path

import torch

import marl
from marl.training.optimiser import Optimiser
from marl.training.rollout import GameRollout
from tests.support.plain_envs import Line

RANK, refusals = int(os.environ["RANK"]), {}
small = {"num_envs": 8, "algo.steps": 8, "algo.epochs": 1, "algo.minibatches": 2, "model.normalise": True}
small |= {"eval.episodes": 8, "device": "cpu", "progress": False, "frames": 192}


def train(run_dir, task="speaker_listener", **config):
    return marl.train(task, run_dir=run_dir, **small | config)


def refused(name, *arguments, **config):
    try:
        train(*arguments, **config)
    except marl.UserError as error:
        refusals[name] = str(error)


class StopSeedOne(marl.Callback):
    def on_update(self, training, metrics):
        if (RANK, training.seed, training.frames) == (1, 1, 64):
            training.stop()


seen, differentiate, step = {}, Optimiser.differentiate, Optimiser.step
note = lambda name, optimiser: seen.setdefault(name, {key: x.gradient.clone() for key, x in optimiser._parts.items()})
Optimiser.differentiate = lambda self, loss: differentiate(self, loss) or note("own", self)
Optimiser.step = lambda self: note("applied", self) and step(self)
assert train("whole").summary["status"] == "finished"
Optimiser.differentiate, Optimiser.step = differentiate, step
torch.save(seen, f"gradients_{RANK}.pt")
marl.resume(train("half", frames=128), frames=192)

stack = {"seeds": [1, 0], "stack.algo.lr": [1e-3, 1e-2], "compile": True}
train("stack", "referential", **stack)
train("half_stack", "referential", **stack, frames=128)
train("half_stack", "referential", **stack)
train("alone", "referential", **{"algo.lr": 1e-2})

stopped = train("stopped", seeds=[0, 1], callbacks=[StopSeedOne()], frames=128)
assert [run.summary["frames"] for run in stopped] == [128, 64]
marl.resume("stopped", frames=192)

train("plain", lambda num_envs: Line(num_envs), seeds=[0, 1], frames=64)
train("plain", lambda num_envs: Line(num_envs), seeds=[0, 1], frames=128)

refused("other run", "whole", seed=5)
refused("other command", "never", seed=RANK)

collect = GameRollout.collect


def spoil_first_seed(self, *arguments):
    batch = collect(self, *arguments)
    if RANK == 1 and len(batch) == 2:
        batch["next", "listener", "reward"][0] = torch.nan
    return batch


GameRollout.collect = spoil_first_seed
refused("diverged", "diverged", seeds=[1, 0])

os.environ["GROUP_WORLD_SIZE"] = "2"
os.mkdir(f"disk_{RANK}")
with contextlib.chdir(f"disk_{RANK}"):
    refused("not shared", "runs/never")
Path(f"refusals_{RANK}.json").write_text(json.dumps(refusals))

if RANK == 1:
    GameRollout.collect = lambda *_: os._exit(0)
refused("lost", "lost")
assert "lost contact" in refusals["lost"]
"""


@pytest.mark.slow
def test_two_ranks_share_runs_and_stacks(monkeypatch):
    Path("script.py").write_text(SCRIPT)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", socket.if_indextoname(1))
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]), prepend=os.pathsep)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    done = subprocess.run(
        [*torchrun, f"--master-port={port}", "script.py"], capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("half_stack holds this command's run") == 1
    assert "Go on from the last checkpoint with: torchrun --nnodes 2" in done.stderr
    check_one_run()
    check_stacks()
    check_refusals()


def check_one_run():
    first, second = (torch.load(f"gradients_{rank}.pt") for rank in (0, 1))
    for name, applied in first["applied"].items():
        assert not torch.allclose(first["own"][name], second["own"][name])
        torch.testing.assert_close(applied, (first["own"][name] + second["own"][name]) / 2)

    run = RunFolder("whole")
    assert_ranks_agree(run)
    leader = run.load("last")
    assert not torch.equal(leader["running_returns"], leader["ranks"][1]["running_returns"])
    assert run.summary["ranks"] == 2 and [row["frames"] for row in run.metrics] == [64, 128, 192, 192]
    assert_identical_runs(marl.Run("half"), run)
    assert marl.evaluate(marl.load(run)) == run.summary["eval"]
    with pytest.raises(marl.UserError, match="torchrun --nproc-per-node 2 -m marl resume whole"):
        marl.resume(run, frames=256)
    with pytest.raises(marl.UserError, match=r"never overwrites.* torchrun --nproc-per-node 2 -m marl resume whole"):
        marl.train("speaker_listener", run_dir="whole")


def assert_ranks_agree(run):
    leader = run.load("last")
    for part in ("policy", "learner", "optimiser"):  # The normalisers are in these.
        torch.testing.assert_close(leader[part], leader["ranks"][1][part], rtol=0, atol=0)


def check_stacks():
    runs = RunFolder.find("stack")
    assert len(runs) == 4
    for run, resumed in zip(runs, RunFolder.find("half_stack"), strict=True):
        assert run.summary["compile"] and not run.summary["eager_parts"] and run.summary["stacked_seeds"] == 4
        assert_ranks_agree(run)
        assert_identical_runs(resumed, run)
    stacked, alone = (RunFolder(path).load("last")["policy"] for path in ("stack/algo.lr=0.01/seed_0", "alone"))
    torch.testing.assert_close(stacked, alone, rtol=0, atol=1e-4)

    assert [run.summary["frames"] for run in RunFolder.find("stopped")] == [192, 192]
    assert [(run.summary["frames"], run.summary["ranks"]) for run in RunFolder.find("plain")] == [(128, 2)] * 2
    assert marl.Run("diverged/seed_1").summary["status"] == "failed"
    assert_identical_runs(marl.Run("diverged/seed_0"), marl.Run("whole"))


def check_refusals():
    refusals, of_follower = (json.loads(Path(f"refusals_{rank}.json").read_text()) for rank in (0, 1))
    assert refusals == of_follower
    assert "seed=0, not 5" in refusals["other run"] and refusals["other run"].endswith("-m marl resume whole")
    assert "On rank 1: seed is '1', but on rank 0 it is '0'" in refusals["other command"]
    assert "1 of 2 seeds failed" in refusals["diverged"] and "reward is NaN" in refusals["diverged"]
    assert "disk_1/runs/never is not the folder that rank 0 sees" in refusals["not shared"]
    assert not [*Path().glob("disk_*/*"), *Path().glob("never")]


@pytest.fixture
def as_rank(monkeypatch):
    def launch(size=1, restarts=0):
        names = {"RANK": 0, "WORLD_SIZE": size, "GROUP_WORLD_SIZE": 1, "LOCAL_WORLD_SIZE": size}
        for name, value in (names | {"TORCHELASTIC_RUN_ID": "x", "TORCHELASTIC_MAX_RESTARTS": restarts}).items():
            monkeypatch.setenv(name, str(value))

    return launch


def test_torchrun_takes_no_sweep(cli, as_rank):
    as_rank(size=2)
    code, _, err = cli("train -m seed=0,1")
    assert code == 1 and "torchrun shares out one run" in err


def test_restarts_need_a_run_dir(brief, as_rank):
    as_rank(restarts=1)
    with pytest.raises(marl.UserError, match="With --max-restarts, set run_dir"):
        brief(run_dir=None)


def test_a_restart_leaves_a_finished_run_as_it_is_and_refuses_another(brief, as_rank):
    as_rank(restarts=1)
    summary = brief(run_dir="r").summary
    assert brief(run_dir="r").summary == summary
    for change, cause in [({"frames": 32}, "frames=64, not 32"), ({"seeds": [0]}, "another value for seeds")]:
        with pytest.raises(marl.UserError, match=f"{cause}.* marl resume r$"):
            brief(run_dir="r", **change)


def test_a_timeout_that_is_no_number_is_refused(brief, as_rank, monkeypatch):
    as_rank(size=2)
    monkeypatch.setenv("MARL_RANK_TIMEOUT", "10m")
    with pytest.raises(marl.UserError, match="MARL_RANK_TIMEOUT should be a number of seconds"):
        brief()


def test_each_rank_of_a_node_takes_the_gpu_with_its_number(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(cluster, "require_gpu", lambda *_: None)
    first, second = torch.device("cuda", 0), torch.device("cuda", 1)
    monkeypatch.setenv("LOCAL_RANK", "1")
    assert cluster.device_of_rank("auto", first, Ranks(4, 3, nodes=2, local_size=2)) == second
    with pytest.raises(marl.UserError, match="takes a GPU of its own"):
        cluster.device_of_rank("cuda:0", first, Ranks(4, 3, nodes=2, local_size=2))
    monkeypatch.setenv("LOCAL_RANK", "2")
    with pytest.raises(marl.UserError, match="3 ranks takes a GPU of its own, and there are 2"):
        cluster.device_of_rank("cuda", first, Ranks(3, 2, local_size=3))
    monkeypatch.setenv("LOCAL_RANK", "0")
    assert cluster.device_of_rank("cuda:1", second, Ranks(2, 1, nodes=2)) == second


def test_the_command_for_several_nodes_has_its_arguments_before_its_comment():
    command, comment = resume_command(Path("a b"), {}, Ranks(3, nodes=2), "compile=auto").split("  # ")
    assert "--nnodes 2 --nproc-per-node COUNT" in command and command.endswith("resume 'a b' compile=auto")
    assert comment.endswith("add up to 3")


def test_restarted_ranks_agree_on_a_new_name_in_the_store_of_the_dead_ones():
    store, names = torch.distributed.HashStore(), []
    for _ in range(2):
        with ThreadPoolExecutor(3) as threads:
            (name,) = set(threads.map(lambda rank: Ranks(3, rank)._name_attempt(store, 60), range(3)))
        names.append(name)
    assert names[0] != names[1]


def test_the_advice_to_resume_code_from_a_notebook_keeps_its_arguments():
    config = {"task": {"_target_": "__main__.Mine"}}
    advice = resume_command(Path("run"), config, Ranks(), "compile=auto", "--accept-changes")
    assert advice.startswith("marl.resume('run', compile='auto', accept_changes=True, trust_code=True)")
