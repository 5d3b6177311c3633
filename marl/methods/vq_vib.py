"""A vector-quantised variational information bottleneck (VQ-VIB, Tucker et al. 2022), for `model.speaker=vq_vib`.

    z      ~ N(mean(x), deviation(x)), for each position
    symbol = argmin_k |z - code_k|
    loss   = beta * KL(N(mean, deviation) || N(0, 1))
             + |stop_gradient(z) - code_symbol|^2 + commitment * |z - stop_gradient(code_symbol)|^2

The KL bounds from above what a message tells of the speaker's input, its complexity, so `beta` trades that against
success. The speaker samples z in evaluation too.

Departures: the listener gets only the symbol and embeds it itself, so the gradient passes straight through the softmax
of the distances. There is no decoder that rewards informativeness; an auxiliary loss can add one.
"""

import torch
from torch import Tensor, nn
from torchrl.data import Categorical

import marl


class VQVIBSpeaker(nn.Module):
    """Samples a vector, and says the index of the nearest one in a learned codebook."""

    quantises = True

    def __init__(
        self,
        action: Categorical,
        beta: float = 0.001,
        code_size: int = 4,
        commitment: float = 0.25,
        weight: float = 0.01,
    ) -> None:
        super().__init__()
        if min(beta, commitment, weight) < 0 or code_size < 1:
            raise marl.UserError("model.speaker needs beta, commitment and weight of 0 or more, and a code_size of 1.")
        self.beta, self.commitment, self.weight = beta, commitment, weight
        self.context_size = action.shape[-1] * 2 * code_size
        self.codebook = nn.Parameter(torch.randn(action.n, code_size))

    def forward(
        self, context: Tensor, previous: Tensor, position: int, rng: marl.Random
    ) -> tuple[Tensor, None, Tensor]:
        codes, size = self.codebook, self.codebook.shape[-1]
        mean, spread = context.split(2 * size, -1)[position].chunk(2, -1)
        log_deviation = spread.clamp(-4, 3) - 2
        vector = mean + log_deviation.exp() * rng.normal(size)
        nearness = 2 * vector @ codes.detach().T - codes.detach().square().sum(-1)  # Minus the squared distance.
        symbol = (nearness.argmax(-1, keepdim=True) == torch.arange(len(codes), device=codes.device)).float()
        code, soft = symbol @ codes, (nearness / size).softmax(-1)
        kl = (mean.square() + (2 * log_deviation).exp() - 1) / 2 - log_deviation
        quantising = (vector.detach() - code).square() + self.commitment * (vector - code.detach()).square()
        return symbol + (soft - soft.detach()), None, (self.beta * kl + self.weight * quantising).sum(-1)
