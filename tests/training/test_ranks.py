import socket
import subprocess
import sys

import pytest
import torch

import marl
from marl.runs.folder import RunFolder
from tests.support.shortcuts import assert_identical_runs

SCRIPT = """
import os

import torch

import marl
from marl.training.optimiser import Optimiser

config = {"num_envs": 8, "algo.steps": 8, "algo.epochs": 1, "algo.minibatches": 2, "model.normalise": True}
config |= {"eval.episodes": 8, "device": "cpu", "progress": False}
seen, differentiate, step = {}, Optimiser.differentiate, Optimiser.step
note = lambda name, optimiser: seen.setdefault(name, {key: x.gradient.clone() for key, x in optimiser._parts.items()})
Optimiser.differentiate = lambda self, loss: differentiate(self, loss) or note("own", self)
Optimiser.step = lambda self: note("applied", self) and step(self)

whole = marl.train("speaker_listener", frames=192, run_dir="whole", **config)
assert whole.summary["status"] == "finished"
marl.resume(marl.train("speaker_listener", frames=128, run_dir="half", **config), frames=192)
torch.save(seen, f"gradients_{os.environ['RANK']}.pt")
"""


@pytest.mark.slow
def test_two_ranks_share_one_run(tmp_path, monkeypatch):
    (tmp_path / "script.py").write_text(SCRIPT)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", socket.if_indextoname(1))
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    done = subprocess.run(
        [*torchrun, f"--master-port={port}", "script.py"], capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("Device: cpu") == 3

    first, second = (torch.load(f"gradients_{rank}.pt") for rank in (0, 1))
    for name, applied in first["applied"].items():
        assert not torch.allclose(first["own"][name], second["own"][name])
        torch.testing.assert_close(applied, (first["own"][name] + second["own"][name]) / 2)

    run = RunFolder("whole")
    leader = run.load("last")
    follower = leader["ranks"][1]
    for part in ("policy", "learner", "optimiser"):  # The normalisers are in these.
        torch.testing.assert_close(leader[part], follower[part], rtol=0, atol=0)
    assert not torch.equal(leader["running_returns"], follower["running_returns"])
    assert run.summary["ranks"] == 2 and [row["frames"] for row in run.metrics] == [64, 128, 192, 192]
    assert_identical_runs(marl.Run("half"), run)
    assert marl.evaluate(marl.load(run)) == run.summary["eval"]
    with pytest.raises(marl.UserError, match="torchrun --nproc-per-node 2 -m marl resume whole"):
        marl.resume(run, frames=256)


@pytest.mark.parametrize("line", ["train seeds=[0,1]", "train -m seed=0,1"])
def test_torchrun_takes_one_run(cli, monkeypatch, line):
    for name, value in {"TORCHELASTIC_RUN_ID": "x", "WORLD_SIZE": "2", "RANK": "0"}.items():
        monkeypatch.setenv(name, value)
    code, _, err = cli(line)
    assert code == 1 and "torchrun shares out one run" in err
