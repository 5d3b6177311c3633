"""Decides whether to compile and which precision to use, and gives the reasons.

`auto` looks at the config and the hardware alone, not at a clock or the cache, so one command on one machine always
gives one result. Nor does it look at the number of seeds: a seed's arithmetic does not depend on its company.
"""

from collections.abc import Mapping
from typing import Any

import torch

from marl.config.execution import Execution
from marl.config.fine_tuning import fine_tuning_groups
from marl.config.schema import RunConfig
from marl.envs.tasks import source_of
from marl.errors import UserError
from marl.kernels import toolchain
from marl.kernels.toolchain import missing_compiler
from marl.nets.models import GRU, TeamModel
from marl.nets.precision import Precision
from marl.notices import log

STEPS_THAT_PAY = 1_000
"""With an empty cache, compiling takes about as long as it saves on this many gradient steps of small MLPs."""
FRAMES_IN_A_STEP = 4_000
"""A minibatch of this many frames spends as long on its numbers as on Python."""
ROLLOUT_STEP = 0.2
"""What a step of a game saves, against a gradient step."""


def choose_execution(config: RunConfig, device: torch.device) -> Execution:
    compiled, reason = choose_compile(config, device)
    precision, why = choose_precision(config, device)
    kernels = config.compile is not False and _kernels(device, precision)
    return Execution(compiled, reason, precision, why, _cuda_graphs(config, device), kernels)


def kept_execution(config: RunConfig, device: torch.device, summary: Mapping[str, Any]) -> Execution:
    """What a resumed run began with. CUDA graphs change no result, so they follow the device."""
    chosen = {key: summary[key] for key in ("compile", "compile_reason", "precision", "precision_reason")}
    chosen |= {key: value for key in ("compile", "precision") if (value := getattr(config, key)) != "auto"}
    if chosen["compile"] and (obstacle := _obstacle(device)):
        raise UserError(
            f"This run began compiled, but {obstacle}. Resume it elsewhere, or with compile=false; "
            "it will then differ from an unbroken run by rounding."
        )
    kernels = summary.get("kernels", False) and _kernels(device, chosen["precision"])
    graphs = _cuda_graphs(config, device) and not summary.get("graphs_failed")
    return Execution(**chosen, cuda_graphs=graphs, kernels=kernels and config.compile is not False)


def choose_compile(config: RunConfig, device: torch.device) -> tuple[bool, str]:
    obstacle = _obstacle(device)
    if config.compile is True and obstacle:
        raise UserError(f"compile=true was asked for, but {obstacle}. Put that right, or use compile=auto or false.")
    if config.compile != "auto":
        return config.compile, "requested"
    if device.type == "cuda":
        return False, "auto: on a GPU, only compile=true waits for the compiler"
    if obstacle:
        return False, f"auto: {obstacle}"
    if fine_tuning_groups(config.groups):
        return False, "auto: a pretrained encoder's large operations gain little"
    algo = config.algo
    steps, frames = algo.workload(config.num_envs)
    saved = steps * (1 + frames / FRAMES_IN_A_STEP) + ROLLOUT_STEP * algo.steps * source_of(config.task).native
    # Recurrent cells and attention make many small operations, which gain the most.
    model = config.model
    saved *= 2 if isinstance(model, GRU | TeamModel) or {model.speaker, model.listener} != {"mlp"} else 1
    paying = int(STEPS_THAT_PAY / saved * config.num_envs * algo.steps)
    return config.frames >= paying, f"auto: it pays from about {paying:,} frames"


def choose_precision(config: RunConfig, device: torch.device) -> tuple[Precision, str]:
    if config.precision == "auto":
        return "fp32", "auto: bf16 has not been measured to be faster on any device"
    slow = config.precision == "bf16" and not has_bf16(device)
    return config.precision, "requested" + "; this device only emulates it, which is slower than fp32" * slow


def has_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    features = torch.cpu.get_capabilities()
    return device.type == "cpu" and any(features.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))


def _cuda_graphs(config: RunConfig, device: torch.device) -> bool:
    # How many distinct things an encoder gets changes from step to step, which a graph cannot follow.
    return device.type == "cuda" and config.compile is not False and not fine_tuning_groups(config.groups)


def _kernels(device: torch.device, precision: Precision) -> bool:
    if device.type != "cpu" or precision != "fp32":
        return False
    if obstacle := _obstacle(device):
        log(f"MLPs and GRUs train in torch's operations, which are slower than marl's kernels: {obstacle}.")
    return not obstacle


def _obstacle(device: torch.device) -> str | None:
    if device.type == "mps":
        return "there is no compiler for mps"
    return missing_compiler() or (toolchain.why_no_kernels() if device.type == "cpu" else None)
