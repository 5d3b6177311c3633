"""The lever game, and other-play on it (Hu et al. 2020)."""

from typing import Annotated, ClassVar

import torch
from pydantic import Field
from torchrl.data import Categorical, Unbounded

from marl.envs.canvas import Canvas
from marl.envs.game import Agents, ByGroup, Game, Split, State, Step
from marl.games import pictures
from marl.randomness import Random
from marl.settings import NonNegative


class Lever(Game):
    """Two players each pull a lever, and are paid if it is the same. All levers pay 1 but the last.

    Self-play settles on any of the alike levers, and then fails with a stranger.
    """

    n_levers: Annotated[int, Field(ge=2, le=4096)] = 10
    odd_payoff: NonNegative = 0.9
    other_play: bool = False
    """Whether, outside the test, one player's alike levers are relabelled at random in each episode."""
    max_steps: ClassVar[None] = None  # type: ignore[misc]
    one_shot = True

    def prepare(self, device: torch.device, split: Split) -> None:
        self.relabels = self.other_play and split != "test"

    def specs(self) -> dict[str, Agents]:
        return {"player": Agents(Unbounded(1), Categorical(self.n_levers), n=2)}

    def reset(self, rng: Random) -> State:
        return {"pulled": torch.full((len(rng), 2), -1, device=rng.device)}

    def step(self, state: State, actions: ByGroup, rng: Random) -> Step:
        first, second = actions["player"].unbind(1)
        odd = self.n_levers - 1
        if self.relabels:
            second = torch.where(second == odd, odd, rng.integers(odd))
        reward = (first == second) * torch.where(first == odd, self.odd_payoff, 1.0)
        return Step({"pulled": torch.stack([first, second], 1)}, reward, terminated=True)

    def observe(self, state: State) -> ByGroup:
        return {"player": torch.ones_like(state["pulled"][..., None], dtype=torch.float32)}

    def draw(self, state: State, canvas: Canvas) -> None:
        pictures.levers(canvas, state["pulled"].tolist(), self.n_levers, self.odd_payoff)
