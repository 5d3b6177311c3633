"""The precision of the networks' matrix products. Weights, outputs, losses and games are always fp32."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any, Literal

import torch

from marl.kernels import fused

Precision = Literal["fp32", "bf16"]

# Not torch.autocast, which would also round a game's physics, log-probabilities and recurrent states.
BF16: ContextVar[bool] = ContextVar("bf16", default=False)


@contextlib.contextmanager
def products_in(precision: Precision, kernels: bool = False) -> Iterator[None]:
    """Within the block, built-in layers compute in this precision, and with `kernels` in marl's own fp32 kernels."""
    token = BF16.set(precision == "bf16")
    try:
        with fused.switched(kernels), _exact_cudnn():
            yield
    finally:
        BF16.reset(token)


@contextlib.contextmanager
def _exact_cudnn() -> Iterator[None]:
    """By default cuDNN rounds fp32 to TF32's 10 bits, and may sum in another order at each call."""
    cudnn: Any = torch.backends.cudnn
    # torch has an old and a new switch for TF32, and reading the old one raises unless they agree. So both are set.
    try:
        allowed = cudnn.allow_tf32
    except RuntimeError:
        allowed = True
    before = allowed, cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision, cudnn.deterministic, cudnn.benchmark

    def switch(*flags: bool | str) -> None:
        cudnn.allow_tf32, cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision = flags[:3]
        cudnn.deterministic, cudnn.benchmark = flags[3:]

    switch(False, "ieee", "ieee", True, False)
    try:
        yield
    finally:
        switch(*before)
