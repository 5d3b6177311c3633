"""A guide sees at which end of a corridor the treasure lies. A walker, who does not, has to get there."""

from typing import Any

import torch
from torch import Tensor
from torchrl.data import Bounded, Categorical

import marl


class Treasure(marl.Game):
    """Both get 1 if the walker reaches the treasure, and the episode ends at either end."""

    # Annotated attributes are config keys, as in task.reach=4.
    reach: int = 3
    vocab_size: int = 4
    max_steps: int | None = 10

    messages = ("guide.action",)

    def specs(self) -> dict[str, marl.Agents]:
        """What one agent of each group sees and does. The networks follow from this."""
        symbol = Categorical(self.vocab_size)
        place = Bounded(-self.reach, self.reach, (), dtype=torch.int64)
        return {
            "guide": marl.Agents(observation=Categorical(2), action=symbol),
            "walker": marl.Agents(observation={"place": place, "heard": symbol}, action=Categorical(3)),
        }

    def reset(self, rng: marl.Random) -> dict[str, Tensor]:
        """State tensors have a row for each env, and so has every draw from rng."""
        side = rng.integers(2)
        return {"side": side, "place": torch.zeros_like(side), "heard": torch.zeros_like(side)}

    def step(self, state: Any, actions: Any, rng: marl.Random) -> marl.Step:
        """Actions are [env, agent]. The walker's are left, stay and right."""
        place = state["place"] + actions["walker"][:, 0] - 1
        after = {**state, "place": place, "heard": actions["guide"][:, 0]}
        return marl.Step(after, reward=self.success(after), terminated=place.abs() == self.reach)

    def observe(self, state: Any) -> dict[str, Any]:
        """Observations are [env, agent, ...]."""
        return {
            "guide": state["side"][:, None],
            "walker": {"place": state["place"][:, None], "heard": state["heard"][:, None]},
        }

    def success(self, state: Any) -> Tensor:
        return state["place"] == (2 * state["side"] - 1) * self.reach
