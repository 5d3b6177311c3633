"""What the one-agent picking games share: see a set of items, pick some in order, get a reward."""

from typing import Annotated, ClassVar

import torch
from pydantic import Field
from torch import Tensor
from torchrl.data import Unbounded

from marl.envs.game import Agents, ByGroup, Game, State, Step
from marl.randomness import Random
from marl.specs.layout import flag
from marl.specs.picks import MAX_ITEMS, PickMask, picks

Items = Annotated[int, Field(ge=1, le=MAX_ITEMS)]


class Picking(Game):
    """A subclass writes `layout`, `deal` and `score`."""

    max_steps: ClassVar[int] = 1  # type: ignore[misc]
    one_shot = True
    padded: ClassVar[bool] = False
    """Whether sets may be smaller than `layout` says."""
    ignores_scale: ClassVar[bool] = False
    """Whether items are points whose best picks stay the same if they are shifted and scaled into the unit square.
    It holds for a subclass until that replaces `deal`, `score` or `observe`."""

    def layout(self) -> tuple[int, int, int, PickMask | None]:
        """How many items, features and picks there are, and the pick mask."""
        raise NotImplementedError

    def deal(self, rng: Random) -> State:
        """`items[env, item, feature]` and, if sets are padded, their `size[env]`."""
        raise NotImplementedError

    def score(self, items: Tensor, indices: Tensor, size: Tensor | None) -> Tensor:
        """The reward `[env]` for picks `[env, k]`, in sets of any size."""
        raise NotImplementedError

    def specs(self) -> dict[str, Agents]:
        n, features, k, pick_mask = self.layout()
        seen = {"items": Unbounded((n, features))} | ({"items_mask": flag(n)} if self.padded else {})
        return {"agent": Agents(seen, picks(n, k), pick_mask=pick_mask)}

    def reset(self, rng: Random) -> State:
        return {**self.deal(rng), "picks": torch.full((len(rng), self.layout()[2]), -1, device=rng.device)}

    def step(self, state: State, actions: ByGroup, rng: Random) -> Step:
        indices = actions["agent"][:, 0]
        return Step({**state, "picks": indices}, self.score(state["items"], indices, state.get("size")), True)

    def observe(self, state: State) -> ByGroup:
        items = state["items"][:, None]
        if not self.padded:
            return {"agent": {"items": items}}
        real = torch.arange(items.shape[2], device=items.device) < state["size"][:, None, None]
        return {"agent": {"items": items, "items_mask": real}}

    def describe(self, state: State) -> list[str]:
        rewards = self.score(state["items"], state["picks"], state.get("size")).tolist()
        return [
            f"picks {[i for i in indices if i >= 0]}  reward {reward:.3f}"
            for indices, reward in zip(state["picks"].tolist(), rewards, strict=True)
        ]
