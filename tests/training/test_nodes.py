"""One job on two nodes, which are network namespaces that are joined to each other and to nothing else."""

import contextlib
import os
import re
import shlex
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest

from marl.runs.folder import RunFolder
from tests.support.shortcuts import assert_identical_runs

ADDRESSES, LINK = ("10.213.0.1", "10.213.0.2"), "marl0"
JOB = (
    "-m marl train task=speaker_listener seeds=[0,1] num_envs=8 algo.steps=8 algo.epochs=1 algo.minibatches=2 "
    "frames=448 checkpoint.every=128 eval.episodes=8 device=cpu progress=false callbacks.pause._target_=pausing.Pause"
)
PAUSING = """
import os
import time
from pathlib import Path

import marl


class Pause(marl.Callback):
    def before_rollout(self, training):
        pause = Path(f"pause_{training.frames}")
        if os.environ["RANK"] == "1" and os.environ["GROUP_WORLD_SIZE"] == "2" and pause.exists():
            pause.write_text("reached")
            while pause.exists():
                time.sleep(0.01)
"""


def ip(arguments):
    subprocess.run(["ip", *arguments.split()], check=True, capture_output=True, text=True)


class Cluster:
    def __init__(self):
        self.names = [f"marl-{os.getpid()}-{node}" for node in (0, 1)]
        self.agents = []

    def connect(self):
        ip(f"-n {self.names[0]} link add name {LINK} type veth peer name {LINK} netns {self.names[1]}")
        for name, address in zip(self.names, ADDRESSES, strict=True):
            ip(f"-n {name} address add {address}/30 dev {LINK}")
            ip(f"-n {name} link set dev {LINK} up")
            ip(f"-n {name} link set dev lo up")

    def start(self, node, command, timeout=120):
        """Run a torchrun command on a node, with NODE and HOST filled in."""
        words = [{"NODE": str(node), "HOST": ADDRESSES[0]}.get(x, x) for x in shlex.split(command, comments=True)]
        assert words[0] == "torchrun"
        torchrun = [sys.executable, "-m", "torch.distributed.run", *words[1:]]
        variables = os.environ | {"GLOO_SOCKET_IFNAME": LINK, "MARL_RANK_TIMEOUT": str(timeout)}
        log = Path(f"log_{len(self.agents)}")
        with log.open("w") as file:
            agent = subprocess.Popen(
                ["ip", "netns", "exec", self.names[node], *torchrun], stdout=file, stderr=file, env=variables
            )
        agent.output = log.read_text
        self.agents.append(agent)
        return agent

    def wait_for(self, condition):
        deadline = time.monotonic() + 120
        while not condition():
            assert time.monotonic() < deadline, "\n".join(agent.output() for agent in self.agents)
            time.sleep(0.05)

    def close(self):
        for pause in Path().glob("pause_*"):
            pause.unlink()
        for agent in self.agents:
            agent.terminate()
        for agent in self.agents:
            agent.wait()


@pytest.fixture
def cluster():
    if not shutil.which("ip"):
        pytest.skip("needs Linux's `ip` to make network namespaces")
    cluster = Cluster()
    with contextlib.ExitStack() as cleanup:
        try:
            for name in cluster.names:
                ip(f"netns add {name}")
                cleanup.callback(ip, f"netns delete {name}")
            cluster.connect()
            ip(f"netns exec {cluster.names[0]} true")
        except subprocess.CalledProcessError as error:
            pytest.skip(f"may not make network namespaces here: {error.stderr.strip()}")
        cleanup.callback(cluster.close)
        yield cluster


def saved_frames():
    return [run.summary["frames"] for run in RunFolder.find("two")]


def advice(agent):
    return re.findall(r"Go on from the last checkpoint with: (.*)", agent.output())[-1]


@pytest.mark.slow
def test_a_job_that_loses_a_node_and_is_stopped_ends_as_two_unbroken_ranks_on_one_node(cluster):
    Path("pausing.py").write_text(PAUSING)
    for frames in (192, 256):
        Path(f"pause_{frames}").touch()
    command = f"torchrun --nnodes 2 --node-rank NODE --master-addr HOST {{}} {JOB} run_dir=two"
    first = cluster.start(0, command.format("--max-restarts 1"), timeout=6)
    second = cluster.start(1, command.format(""), timeout=6)

    # A node is cut off without closing its connections.
    cluster.wait_for(Path("pause_192").read_text)
    ip(f"-n {cluster.names[1]} link set dev {LINK} down")
    Path("pause_192").unlink()
    unbroken = cluster.start(0, f"torchrun --nproc-per-node 2 --master-addr HOST --master-port 29501 {JOB} run_dir=one")
    cluster.wait_for(lambda: "raise MARL_RANK_TIMEOUT" in first.output())
    assert second.wait(60) and advice(second) == advice(first)
    assert saved_frames() == [128, 128]

    # torchrun restarts the rank on the first node, and a new node joins it. Then Slurm sends SIGTERM to both.
    ip(f"-n {cluster.names[1]} link set dev {LINK} up")
    second = cluster.start(1, command.format(""))
    cluster.wait_for(Path("pause_256").read_text)
    first.terminate()
    second.terminate()
    cluster.wait_for(lambda: "Saving and stopping" in second.output())
    Path("pause_256").unlink()
    assert first.wait(60) and second.wait(60)
    assert saved_frames() == [320, 320]

    for agent in [unbroken, *(cluster.start(node, advice(first)) for node in (0, 1))]:
        assert agent.wait(120) == 0, agent.output()
    for run, expected in zip(RunFolder.find("two"), RunFolder.find("one"), strict=True):
        assert (run.summary["nodes"], expected.summary["nodes"]) == (2, 1)
        assert_identical_runs(run, expected)
