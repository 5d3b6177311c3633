"""Fused Adam with gradients clipped for each seed apart."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from marl.algorithms.base import Algorithm


class Optimiser:
    """Adam is elementwise, so one instance keeps the seeds of a stack apart. Only the clipping needs care."""

    def __init__(self, networks: nn.ModuleDict, algo: Algorithm, stack: int) -> None:
        self.algo = algo
        self.stack = stack
        trained = {name: [p for p in net.parameters() if p.requires_grad] for name, net in networks.items()}
        self.parameters = {name: parameters for name, parameters in trained.items() if parameters}
        self._rates = [algo.lr if name == "actor" else algo.critic_lr or algo.lr for name in self.parameters]
        self.adam = torch.optim.Adam([{"params": p} for p in self.parameters.values()], fused=True)

    def anneal(self, frames: int) -> None:
        for group, rate in zip(self.adam.param_groups, self._rates, strict=True):
            group["lr"] = rate * self.algo.lr_scale(frames)

    def step(self, loss: Tensor) -> dict[str, Tensor]:
        """Minimise each seed's `loss[stack]`. Returns each network's gradient norms before clipping."""
        self.adam.zero_grad()
        loss.sum().backward()
        norms = {}
        for name, parameters in self.parameters.items():
            gradients = [p.grad.view(self.stack, -1) for p in parameters if p.grad is not None]
            if gradients:
                norms[f"grad_norm_{name}"] = norm = torch.cat(gradients, 1).norm(dim=1)
                scale = (self.algo.max_grad_norm / (norm + 1e-12)).clamp_max(1)[:, None]
                torch._foreach_mul_(gradients, [scale] * len(gradients))
        self.adam.step()
        return norms

    def stop(self, network: nn.Module, members: slice) -> None:
        """Take the momentum from members with new weights. Without their second moments, their steps would be huge."""
        for parameter in network.parameters():
            if parameter in self.adam.state:
                self.adam.state[parameter]["exp_avg"][members] = 0

    def state_dict(self) -> dict[int, Any]:
        return self.adam.state_dict()["state"]

    def load_state_dict(self, state: Mapping[int, Any]) -> None:
        self.adam.load_state_dict(self.adam.state_dict() | {"state": state})
