"""marl's steady rate and profile, in a process that keeps its trainer between jobs, and so builds it once."""

import collections
import functools
import time
from typing import Any

import torch
from protocol import Job, serve
from torch.profiler import DeviceType, ProfilerActivity, profile

from marl.config.compose import compose
from marl.config.schema import RunConfig
from marl.devices.choice import choose_device
from marl.launch.execution import choose_execution
from marl.training.iteration import PLAYED
from marl.training.loop import Trainer

PROFILED = 3


@functools.cache
def warm_trainer(overrides: tuple[str, ...]) -> Trainer:
    config = RunConfig.from_dict(compose([*overrides, "eval.episodes=1"]))
    device, _ = choose_device(config.device)
    trainer = Trainer(list(config.members().values()), device, choose_execution(config, device))
    for _ in range(3):
        trainer.iterate()
    return trainer


def prepare(trainer: Trainer, job: Job) -> dict[str, Any]:
    return {
        "precision": trainer.execution.precision,
        "compile_seconds": trainer.seconds["compile"],
        "eager_parts": trainer.compiler.eager if trainer.compiler else {},
        "plain_parts": trainer.compiler.plain if trainer.compiler else {},
    }


def rate(trainer: Trainer, job: Job) -> dict[str, Any]:
    """Frames a second of all seeds. Each iteration ends by waiting for the device."""
    start, frames, before = time.perf_counter(), trainer.frames, trainer.seconds
    while time.perf_counter() - start < job["seconds"]:
        for _ in range(1 if trainer.needs_actions else PLAYED):
            trainer.iterate()
    seconds = time.perf_counter() - start
    return {
        "rate": (trainer.frames - frames) * len(trainer.rng) / seconds,
        "update_share": (trainer.seconds["update"] - before["update"]) / seconds,
    }


def kernels(trainer: Trainer, job: Job) -> dict[str, Any]:
    """For each kernel, or on a CPU each operation: its launches and microseconds in one iteration."""
    on_gpu = trainer.rng.device.type == "cuda"
    with profile(activities=[ProfilerActivity.CUDA if on_gpu else ProfilerActivity.CPU]) as profiler:
        for _ in range(PROFILED):
            trainer.iterate()
    totals: dict[str, list[float]] = collections.defaultdict(lambda: [0.0, 0.0])
    for event in profiler.events():
        if event.device_type == (DeviceType.CUDA if on_gpu else DeviceType.CPU):
            totals[event.name][0] += 1 / PROFILED
            totals[event.name][1] += (event.device_time if on_gpu else event.self_cpu_time_total) / PROFILED
    return {"kernels": sorted(([name, *own] for name, own in totals.items()), key=lambda row: -row[2])}


def answer(job: Job) -> dict[str, Any]:
    if job["ask"] == "machine":
        device, reason = choose_device(job["device"])
        name = torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"
        return {"card": name, "cuda": torch.version.cuda, "reason": reason}
    ask = {"prepare": prepare, "rate": rate, "kernels": kernels}[job["ask"]]
    return ask(warm_trainer(tuple(job["overrides"])), job)


if __name__ == "__main__":
    serve(answer, "marl-lab", "torch", "torchrl")
