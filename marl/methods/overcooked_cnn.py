"""The convolutional encoder of OvercookedV2's baselines (Gessler et al. 2025), for `model.encoder`."""

from collections.abc import Mapping, Sequence

from torch import Tensor, nn


class OvercookedCNN(nn.Module):
    """Mixes the layers of each cell, applies three 3x3 convolutions, and gives a normalised code of `width` numbers.

    It takes a grid `[layer, row, column]`, or one under `own`, where an added channel puts it.
    """

    vmap = False  # It would make each convolution a slower, grouped one.

    def __init__(self, shape: Sequence[int] | Mapping[str, Sequence[int]], width: int = 128) -> None:
        super().__init__()
        sizes = shape["own"] if isinstance(shape, Mapping) else shape
        if len(sizes) != 3:
            raise ValueError(f"OvercookedCNN needs a grid, got the shape {list(sizes)}. Set task.observation=grid.")
        layers, rows, columns = sizes
        # The paper's 1x1 convolutions. As linear layers they compile to one kernel.
        self.each_cell = _with_relu(nn.Linear(layers, 128), nn.Linear(128, 128), nn.Linear(128, 8))
        self.convolutions = _with_relu(*(nn.Conv2d(n, m, 3, padding=1) for n, m in ((8, 16), (16, 32), (32, 32))))
        self.code = _with_relu(nn.Linear(32 * rows * columns, width))
        self.norm = nn.LayerNorm(width)

    def forward(self, observation: Tensor | Mapping[str, Tensor]) -> Tensor:
        grid = observation["own"] if isinstance(observation, Mapping) else observation
        cells = self.each_cell(grid.float().movedim(1, -1)).movedim(-1, 1)
        return self.norm(self.code(self.convolutions(cells).flatten(1)))


def _with_relu(*layers: nn.Linear | nn.Conv2d) -> nn.Sequential:
    parts: list[nn.Module] = []
    for layer in layers:
        nn.init.orthogonal_(layer.weight, nn.init.calculate_gain("relu"))
        if layer.bias is not None:
            nn.init.zeros_(layer.bias)
        parts += [layer, nn.ReLU()]
    return nn.Sequential(*parts)
