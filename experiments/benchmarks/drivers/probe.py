"""What the harness needs to know about marl. It runs apart because a child's peak memory counts its parent's."""

import contextlib
import dataclasses
import time
from typing import Any

import torch
from protocol import Job, serve
from torch.utils.flop_counter import FlopCounterMode

from marl.config.compose import compose
from marl.config.schema import RunConfig
from marl.launch.execution import choose_execution, has_bf16
from marl.training.execution import Execution
from marl.training.loop import Trainer

CPU = torch.device("cpu")


def settings(overrides: list[str]) -> dict[str, Any]:
    config = RunConfig.from_dict(compose(overrides))
    execution = choose_execution(config, CPU)
    return {"config": config.to_dict(), "execution": dataclasses.asdict(execution)}


def cost(overrides: list[str]) -> dict[str, Any]:
    """Of one seed: trained parameters, and the FLOPs of the matrix products in one iteration."""
    config = RunConfig.from_dict(compose([*overrides, "eval.episodes=1", "seeds=null"]))
    with contextlib.closing(Trainer([config], CPU, Execution())) as trainer, FlopCounterMode(display=False) as counter:
        trainer.iterate()
    parameters = sum(p.numel() for p in trainer.updaters[0].learner.networks.parameters() if p.requires_grad)
    return {"parameters": parameters, "flops": counter.get_total_flops()}


def matrix_peak(dtype: torch.dtype, size: int = 1536) -> float:
    """FLOP/s of the fastest product of two large matrices within half a second."""
    x = torch.randn(size, size, dtype=dtype)
    out, seconds = torch.mm(x, x), []
    while sum(seconds) < 0.5:
        start = time.perf_counter()
        torch.mm(x, x, out=out)
        seconds.append(time.perf_counter() - start)
    return 2 * size**3 / min(seconds)


def answer(job: Job) -> dict[str, Any]:
    torch.set_num_threads(job["threads"])
    if job["ask"] == "peak":
        bf16 = matrix_peak(torch.bfloat16) if has_bf16(CPU) else None
        return {"peak": {"fp32": matrix_peak(torch.float32), "bf16": bf16}}
    return {"settings": settings, "cost": cost}[job["ask"]](job["overrides"])


if __name__ == "__main__":
    serve(answer, "marl-lab", "torch", "torchrl", "vmas")
