import gc
import os
import re
from pathlib import Path

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

import marl
from marl.config.compose import compose
from marl.config.schema import RunConfig
from marl.devices import capacity
from marl.launch.footprint import least_bytes
from marl.training.execution import Execution
from marl.training.loop import Trainer

CPU, GIB = torch.device("cpu"), 2**30


@pytest.fixture
def machine(monkeypatch):
    monkeypatch.setattr("marl.launch.footprint.in_use", lambda _: 0)
    return lambda size: monkeypatch.setattr("marl.launch.footprint.capacity", lambda *_: size)


@pytest.mark.parametrize(
    ("line", "part", "lever"),
    [
        (
            "num_envs=1000000 algo.steps=100000 algo.minibatches=100 seeds=[0,1]",
            "the rollout",
            "algo.steps or the number of seeds",
        ),
        ("algo=iql algo.buffer_size=1e10", "stored frames", "algo.buffer_size"),
        ("algo=iql model.hidden=[16384,16384,16384,16384]", "weights", "model"),
    ],
)
def test_a_job_that_cannot_fit_is_refused_with_its_estimate_before_anything_is_made(cli, machine, line, part, lever):
    machine(16 * GIB)
    code, _, err = cli(f"train device=cpu compile=false {line}")
    assert code == 1 and re.search(
        rf"needs at least [\d,.]+ GiB .* cpu has 16.0 GiB.* for {part}\. Lower .*{lever}", err
    )
    assert not list(Path().iterdir())


def test_a_run_that_no_longer_fits_is_refused_on_resuming(brief, machine):
    run = brief("spread")
    machine(2**16)
    with pytest.raises(marl.UserError, match="needs at least"):
        marl.resume(run, frames=128)


class Greedy(marl.Callback):
    def on_batch(self, *_):
        torch.empty(2**60, dtype=torch.uint8)


def test_memory_that_runs_out_later_is_explained(brief):
    with pytest.raises(marl.UserError, match=r"ran out of memory\. Lower num_envs"):
        brief(callbacks=[Greedy()])


def test_a_limit_on_addresses_counts_those_that_are_taken(monkeypatch):
    Path("statm").write_text("900 100 0")
    monkeypatch.setattr(capacity, "PROCESS", Path())
    monkeypatch.setattr("resource.getrlimit", lambda _: (1000 * os.sysconf("SC_PAGE_SIZE"), -1))
    assert capacity.capacity(CPU) - capacity.in_use(CPU) == 100 * os.sysconf("SC_PAGE_SIZE")


@pytest.mark.parametrize(
    "line",
    [
        "task=spread model=gru num_envs=64 algo.steps=8 algo.epochs=1 algo.minibatches=1",
        "algo=maddpg algo.updates=1 algo.warmup_frames=0 algo.buffer_size=50000",
        "algo=reinforce model.hidden=[512,512] num_envs=64",
        "task=tsp algo=reinforce num_envs=64 algo.baseline=batch",
        "experiment=bench_words",
    ],
)
def test_the_estimate_is_below_the_peak_that_torchs_allocator_reports_and_not_far(line):
    config = RunConfig.from_dict(compose(f"{line} eval.episodes=2".split()))
    gc.collect()  # Or what earlier cases have left would be freed in here, and count against the peak.
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as run:
        trainer = Trainer([config], CPU, Execution())
        trainer.iterate()
    events = sorted(
        (e for e in run.profiler.kineto_results.events() if e.name() == "[memory]"), key=lambda e: e.start_ns()
    )
    peak = torch.tensor([event.nbytes() for event in events]).cumsum(0).max().item()
    assert 0.1 < sum(least_bytes(config, trainer.contract).values()) / peak < 1


@pytest.mark.parametrize(
    ("listing", "own", "above", "unlimited"),
    [
        ("0::/slurm/job", "slurm/job/memory.max", "slurm/memory.max", "max"),
        ("3:cpu:/\n2:memory:/box", "memory/box/memory.limit_in_bytes", "memory/memory.limit_in_bytes", 2**63 - 1),
    ],
)
def test_a_control_group_above_the_process_limits_it(monkeypatch, listing, own, above, unlimited):
    for name, text in {"cgroup": listing, own: unlimited, above: 12345}.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(f"{text}\n")
    monkeypatch.setattr(capacity, "PROCESS", Path())
    monkeypatch.setattr(capacity, "CGROUPS", Path())
    assert capacity.capacity(CPU) == 12345 and capacity.capacity(CPU, processes=5) == 2469
