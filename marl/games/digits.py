"""The referential game on real images."""

import torch

from marl.data.corpus import CPU
from marl.data.digits import digit_images, digit_preparation
from marl.data.meanings import Meanings
from marl.data.preparation import Preparation
from marl.envs.game import Split
from marl.games.on_data import ROLES
from marl.games.referential import Discrimination


class Digits(Discrimination):
    """Describe an image of a handwritten digit. Train, validation and test images are kept apart.

    By default, candidates are different images and may show the same digit, so naming the digit is not enough.
    """

    observes_features = True

    def load(self, device: torch.device, split: Split) -> Meanings:
        return digit_images(split, device)

    def preparation(self) -> Preparation:
        return digit_preparation()

    def describe_split(self, split: Split) -> str | None:
        return f"{self.load(CPU, split).count:,} {ROLES[split]} things" if type(self).load is Digits.load else None
