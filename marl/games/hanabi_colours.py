"""Hanabi's symmetries: what each permutation of the colours does to observations, moves and states."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from marl.envs.game import State
from marl.games.hanabi_tables import COPIES, RANKS, Sizes

Layout = Sequence[tuple[int, int]]
"""The stretches of a row. Each has so many entries for each colour in turn, and then so many of no colour."""


class Recolourings:
    """Tables `[permutation, entry]` that give the game's index of each entry of a player with that permutation.

    Attributes:
        colours, observation, knowledge: of the colours, an observation's bits, and what is known of one card.
        cards, moves: of the cards and the moves, with a last entry for none.
    """

    def __init__(self, sizes: Sizes, device: torch.device) -> None:
        self.colours = torch.tensor(list(itertools.permutations(range(sizes.colours))), device=device)
        card, traits, others = (RANKS, 0), (1, RANKS), sizes.players - 1
        hands = [card] * (others * sizes.hand) + [(0, sizes.players)]
        board = [(0, sizes.deck - sizes.dealt), (RANKS, sizes.tokens + sizes.lives), (sum(COPIES), 0)]
        last_move = [(0, 2 * sizes.players + 4), traits, (0, 2 * sizes.hand), card, (0, 2)]
        self.observation = self._indices([*hands, *board, *last_move, *[card, traits] * sizes.dealt])
        self.knowledge = self._indices([card, traits])
        self.cards = self._indices([card, (0, 1)])
        self.moves = self._indices([(0, 2 * sizes.hand), *[(1, 0)] * others, (0, others * RANKS + 1)])

    def relabel_state(self, state: State, permutation: Tensor) -> State:
        """Return the state in the colours of a player with `permutation[env]`."""

        def renamed(values: Tensor, table: Tensor) -> Tensor:
            return table[permutation].argsort().gather(1, values.reshape(len(values), -1)).view_as(values)

        return {
            **state,
            **{name: renamed(state[name], self.cards) for name in ("deck", "hands", "last_card")},
            "last_move": renamed(state["last_move"], self.moves),
            "fireworks": state["fireworks"].gather(1, self.colours[permutation]),
            "discards": state["discards"].gather(1, self.cards[permutation, :-1]),
            "knowledge": state["knowledge"].take_along_dim(self.knowledge[permutation][:, None, None], -1),
        }

    def _indices(self, layout: Layout) -> Tensor:
        parts, start, device = [], 0, self.colours.device
        for width, uncoloured in layout:
            coloured = (self.colours[..., None] * width + torch.arange(width, device=device)).flatten(1)
            rest = torch.arange(uncoloured, device=device).expand(len(coloured), -1) + coloured.shape[1]
            parts += [start + coloured, start + rest]
            start += coloured.shape[1] + uncoloured
        return torch.cat(parts, 1)
