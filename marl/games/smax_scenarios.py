"""The units and scenarios of SMAX, and where a battle starts. The numbers are those of JaxMARL 0.2.0."""

from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from marl.randomness import Random

SIDE = 32.0
"""Of the square map."""
SCATTER = 2.0
"""How far in x and in y a unit may start from the centre of its squad."""
Number = TypeVar("Number", float, Tensor)


class Unit(NamedTuple, Generic[Number]):
    """What a kind of unit can do. `speed` is per second, and `cooldown` is the seconds between two shots."""

    health: Number
    damage: Number
    cooldown: Number
    attack_range: Number
    sight: Number
    speed: Number
    radius: Number


UNITS = {
    "marine": Unit(health=45.0, damage=9, cooldown=0.61, attack_range=5, sight=9, speed=3.15, radius=0.375),
    "marauder": Unit(health=125.0, damage=10, cooldown=1.07, attack_range=6, sight=10, speed=2.25, radius=0.5625),
    "stalker": Unit(health=160.0, damage=13, cooldown=1.87, attack_range=6, sight=10, speed=4.13, radius=0.625),
    "zealot": Unit(health=150.0, damage=8, cooldown=0.86, attack_range=2, sight=9, speed=3.15, radius=0.5),
    "zergling": Unit(health=35.0, damage=5, cooldown=0.5, attack_range=2, sight=8, speed=4.13, radius=0.375),
    "hydralisk": Unit(health=80.0, damage=12, cooldown=0.59, attack_range=5, sight=9, speed=3.15, radius=0.625),
}
LETTERS = "mMsZzh"
"""One for each of `UNITS`, in order."""


@dataclass(frozen=True)
class FixedBattle:
    """Two teams, each spelled in `LETTERS`. The allies start in the west and the enemies in the east."""

    allies: str
    enemies: str

    @property
    def sizes(self) -> tuple[int, int]:
        return len(self.allies), len(self.enemies)

    def kinds(self, rng: Random) -> Tensor:
        """Each unit's index in `UNITS`, `[env, unit]`, the allies first."""
        kinds = [_filled(rng, 1, LETTERS.index(letter)) for letter in self.allies + self.enemies]
        return torch.cat(kinds, 1)

    def positions(self, rng: Random) -> Tensor:
        """`[env, unit, 2]`."""
        n_allies, n_enemies = self.sizes
        x = torch.cat([_filled(rng, n_allies, SIDE / 4), _filled(rng, n_enemies, 3 * SIDE / 4)], 1)
        return _scattered(torch.stack([x, torch.full_like(x, SIDE / 2)], -1), rng)


@dataclass(frozen=True)
class RandomBattle:
    """As in SMACv2 (Ellis et al. 2023): each episode draws `n` kinds of unit for both teams, and where they start."""

    n: int

    @property
    def sizes(self) -> tuple[int, int]:
        return self.n, self.n

    def kinds(self, rng: Random) -> Tensor:
        return rng.integers(len(UNITS), self.n).repeat(1, 2)

    def positions(self, rng: Random) -> Tensor:
        return torch.where(rng.uniform(1, 1) < 0.5, self._surrounded(rng), self._reflected(rng))

    def _reflected(self, rng: Random) -> Tensor:
        """The allies are anywhere in the western half, and the enemies are their mirror image."""
        x, y = rng.uniform(self.n, high=SIDE / 2), rng.uniform(self.n, high=SIDE)
        return torch.cat([torch.stack([x, y], -1), torch.stack([SIDE - x, y], -1)], 1)

    def _surrounded(self, rng: Random) -> Tensor:
        """Either team is in the centre. The other is in up to four squads, each on the way to one corner."""
        squad = rng.integers(4, self.n)
        towards_corner = torch.stack([squad // 2, squad % 2], -1) * 2 - 1
        outside = SIDE / 2 + towards_corner * rng.uniform(4, high=SIDE / 2).gather(1, squad)[..., None]
        inside = torch.full_like(outside, SIDE / 2)
        allies_inside = rng.uniform(1, 1) < 0.5
        squads = torch.where(allies_inside, torch.cat([inside, outside], 1), torch.cat([outside, inside], 1))
        return _scattered(squads, rng)


SCENARIOS: dict[str, FixedBattle | RandomBattle] = {
    "3m": FixedBattle("mmm", "mmm"),
    "8m": FixedBattle("m" * 8, "m" * 8),
    "25m": FixedBattle("m" * 25, "m" * 25),
    "5m_vs_6m": FixedBattle("m" * 5, "m" * 6),
    "10m_vs_11m": FixedBattle("m" * 10, "m" * 11),
    "27m_vs_30m": FixedBattle("m" * 27, "m" * 30),
    "2s3z": FixedBattle("ssZZZ", "ssZZZ"),
    "3s5z": FixedBattle("sssZZZZZ", "sssZZZZZ"),
    "3s5z_vs_3s6z": FixedBattle("sssZZZZZ", "sssZZZZZZ"),
    "3s_vs_5z": FixedBattle("sss", "ZZZZZ"),
    "6h_vs_8z": FixedBattle("h" * 6, "Z" * 8),
    "smacv2_5_units": RandomBattle(5),
    "smacv2_10_units": RandomBattle(10),
    "smacv2_20_units": RandomBattle(20),
}


def _filled(rng: Random, n: int, value: float) -> Tensor:
    return torch.full((len(rng), n), value, device=rng.device)


def _scattered(centres: Tensor, rng: Random) -> Tensor:
    return centres + rng.uniform(*centres.shape[1:], low=-SCATTER, high=SCATTER)
