"""Envs that write into NumPy arrays, here or in workers, as one TorchRL env."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase
from torchrl.envs import EnvBase

from marl.envs.adapters.layouts import lay_out
from marl.envs.adapters.portable.simulations import Arrays
from marl.envs.adapters.portable.survey import Reading, Survey
from marl.envs.adapters.workers import Holder
from marl.runtime.notices import log
from marl.specs.layout import set_specs, to_tensordict
from marl.specs.spaces import Data, Key, nest


class BlockEnv(EnvBase):
    """The envs are shared out among `blocks` holders, which a subclass puts into `_blocks`.

    Each holds something with the `reset`, `step` and `infos` of a `Block`. Every episode is seeded from the env's seed,
    its index and the episode's number.
    """

    def __init__(self, survey: Survey, reading: Reading, num_envs: int, blocks: int, device: torch.device) -> None:
        super().__init__(batch_size=(num_envs,), device=device)
        self._layout, self._observed, actions = lay_out(survey, reading)
        self._sizes = {name: len(agents) for name, agents in self._layout.groups.items()}
        self.waits, self.may_wait, self.find_time_limit = survey.waits, not survey.waits, reading.find_time_limit
        self.doubts, self.remarks = tuple(survey.doubts), tuple(survey.remarks)
        set_specs(self, self._sizes, nest(self._observed), nest(actions))
        self._shares = [share.tolist() for share in np.array_split(range(num_envs), blocks)]
        self._blocks: list[Holder] = []
        self._arrays: list[Arrays] = [{} for _ in self._shares]
        self._warned: set[str] = set()
        self._set_seed(0)
        self.is_closed = False

    def _set_seed(self, seed: int | None) -> None:
        self._seed = seed or 0
        self._episodes = [0] * self.batch_size[0]

    def _reset(self, tensordict: TensorDictBase | None, **_: Any) -> TensorDictBase:
        where = None if tensordict is None else tensordict.get("_reset", None)
        envs = range(len(self._episodes)) if where is None else where.flatten().nonzero()[:, 0].tolist()
        for i in envs:
            self._episodes[i] += 1
        self._start(envs)
        return self._tensordict(self._observed)

    def _step(self, tensordict: TensorDictBase) -> TensorDictBase:
        arrays = {key: tensordict[key[0], "action", *key[1:]].cpu().numpy() for key in self._layout.actions}
        self._advance([{key: array[i].copy() for key, array in arrays.items()} for i in range(self.batch_size[0])])
        return self._tensordict(self._layout.blank)

    def _start(self, envs: Sequence[int]) -> None:
        raise NotImplementedError

    def _advance(self, actions: Sequence[Arrays]) -> None:
        self._call("step", dict(enumerate(actions)))

    def latest_infos(self) -> Data:
        """The scalars in the infos of the last step or reset: `[env, agent]`, or `[env, 1]` for the whole env."""
        for block in self._blocks:
            block.send("infos")
        arrays: Arrays = {}
        for i, entries in enumerate([entries for block in self._blocks for entries in block.receive()]):
            for key, agent, value in entries:
                if key not in arrays:
                    arrays[key] = np.full((*self.batch_size, self._sizes.get(key[0], 1)), np.nan)
                arrays[key][i, agent] = value
        return {key: torch.from_numpy(array).float().to(self.device) for key, array in arrays.items()}

    def bookmark(self) -> Callable[[], None]:
        """A function to call once a worker has failed, after which `snapshot()` gives what it would give now."""
        return lambda: None

    def close(self, *, raise_if_closed: bool = True) -> None:
        for block in self.__dict__.pop("_blocks", ()):
            block.close()
        self.is_closed = True

    def _episode_seed(self, i: int) -> int:
        return int(np.random.SeedSequence([self._seed, i, self._episodes[i]]).generate_state(1)[0] >> 1)

    def _call(self, method: str, arguments: Mapping[int, Any]) -> list[Any]:
        """Call a method of every block with the arguments of its envs, and return their replies."""
        for block, share in zip(self._blocks, self._shares, strict=True):
            block.send(method, {i - share[0]: arguments[i] for i in share if i in arguments})
        replies = [block.receive() for block in self._blocks]
        self._arrays = [arrays for arrays, *_ in replies]
        for warning in sorted({warning for _, warnings, *_ in replies for warning in warnings} - self._warned):
            self._warned.add(warning)
            log(f"Note: {warning}")
        return replies

    def _joined(self, keys: Iterable[Key]) -> Arrays:
        """Copies, since a block writes into its arrays again."""
        return {key: np.concatenate([arrays[key] for arrays in self._arrays]) for key in keys}

    def _tensordict(self, keys: Iterable[Key]) -> TensorDictBase:
        data = {key: torch.from_numpy(array) for key, array in self._joined(keys).items()}
        return to_tensordict(self, self._sizes, data)
