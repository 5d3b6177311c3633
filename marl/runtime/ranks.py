"""The processes that `torchrun` starts for one job, on one node or several, and what they exchange."""

import atexit
import contextlib
import os
import re
import time
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from marl.errors import UserError, is_device_error, shown

TIMEOUT_VARIABLE, DEFAULT_TIMEOUT = "MARL_RANK_TIMEOUT", 1800
"""The environment variable with the seconds that a rank waits for the others, and its default."""
LEAST_STARTING_SECONDS = 600
"""Nodes may start at very different times, so the first wait is at least this long."""


class RankLost(UserError):
    """Another rank has ended, or has not answered in time."""


def under_torchrun() -> bool:
    # Not WORLD_SIZE alone, which some clusters set for jobs that have nothing to do with each other.
    return dist.is_torchelastic_launched()


@dataclass(frozen=True)
class Ranks:
    """Every rank must call the same methods in the same order. With one rank they cost nothing.

    Attributes:
        size: the number of ranks on all nodes.
        local_size: the number of ranks on this node.
    """

    size: int = 1
    rank: int = 0
    nodes: int = 1
    local_size: int = 1

    @classmethod
    def of_this_process(cls) -> "Ranks":
        if not under_torchrun():
            return cls()
        return cls(*(int(os.environ[name]) for name in ("WORLD_SIZE", "RANK", "GROUP_WORLD_SIZE", "LOCAL_WORLD_SIZE")))

    @property
    def leads(self) -> bool:
        """Whether this is the rank that validates and writes."""
        return self.rank == 0

    def join(self) -> "Ranks":
        """Connect to the other ranks, unless this process has done so already."""
        if self.size > 1 and not dist.is_initialized():
            seconds = _timeout()
            starting = max(seconds, LEAST_STARTING_SECONDS)
            with self._exchange():
                store, _, _ = next(dist.rendezvous("env://", timeout=timedelta(seconds=starting)))
                dist.init_process_group(
                    "cpu:gloo,cuda:nccl" if dist.is_nccl_available() and torch.cuda.is_available() else "gloo",
                    store=dist.PrefixStore(self._name_attempt(store, starting), store),
                    rank=self.rank,
                    world_size=self.size,
                    timeout=timedelta(seconds=seconds),
                )
            atexit.register(dist.destroy_process_group)
        return self

    def wait(self) -> None:
        """Return once every rank has got here."""
        self.any(False)

    def share(self, value: Any) -> Any:
        """Return the leader's value."""
        box = [value]
        if self.size > 1:
            with self._exchange():
                dist.broadcast_object_list(box, 0)
        return box[0]

    def mean(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Average each tensor over the ranks, in one exchange."""
        if self.size == 1:
            return list(tensors)
        flat = torch.cat([x.flatten().float() for x in tensors])
        with self._exchange():
            dist.all_reduce(flat)
        parts = (flat / self.size).split([x.numel() for x in tensors])
        return [part.view(x.shape) for part, x in zip(parts, tensors, strict=True)]

    def any(self, flag: bool) -> bool:
        return flag if self.size == 1 else bool(self.mean([torch.tensor(float(flag), device="cpu")])[0])

    def follow(self, tensors: Iterable[Tensor]) -> None:
        """Overwrite the tensors with those of the leader."""
        if self.size > 1:
            with self._exchange():
                for tensor in tensors:
                    dist.broadcast(tensor, 0)

    def gather(self, value: Any) -> list[Any]:
        """Return every rank's value on the leader. The other ranks get only their own."""
        values = [value] * self.size
        if self.size > 1:
            with self._exchange():
                dist.gather_object(value, values if self.leads else None)
        return values

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """If the block raises a `UserError` on any rank, raise the same one on all. The block must exchange nothing."""
        if self.size == 1:
            yield
            return
        failure = None
        try:
            yield
        except UserError as error:
            failure = error
            if type(error) is UserError and not self.leads:
                failure = UserError(f"On rank {self.rank}: {error}")
        if failure := self.share(next(filter(None, self.gather(failure)), None)):
            raise failure

    def require_same(self, values: Mapping[str, Any], fix: str) -> None:
        """Raise a `UserError` on all ranks if one of them has other `values` than the leader."""
        expected = self.share(values)
        with self.together():
            for name in {**expected, **values}:
                if (ours := values.get(name)) != (theirs := expected.get(name)):
                    raise UserError(f"{name} is {shown(ours)}, but on rank 0 it is {shown(theirs)}. {fix}")

    def _name_attempt(self, store: dist.Store, seconds: float) -> str:
        """Agree on a name that is new in the store.

        torchrun keeps its store when it restarts the ranks, so they would read the addresses of dead ones. Its count
        of restarts cannot tell attempts apart, since each node has its own. So each rank leaves a random name, under
        which the leader answers with the attempt's, and then confirms.
        """
        name = f"marl/{uuid.uuid4().hex}"
        if not self.leads:
            store.set(f"marl/{self.rank}", name)
            attempt = store.get(name).decode()
            store.set(f"{attempt}/{self.rank}", "here")
            return attempt
        deadline = time.monotonic() + seconds
        for rank in range(1, self.size):
            while not store.check([f"{name}/{rank}"]):
                if time.monotonic() > deadline:
                    raise RuntimeError(f"rank {rank} has not started")
                store.set(store.get(f"marl/{rank}").decode(), name)
                time.sleep(0.01)
        return name

    @contextlib.contextmanager
    def _exchange(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:  # gloo has no error class of its own.
            if is_device_error(error) or isinstance(error, torch.OutOfMemoryError):
                raise
            cause = re.sub(r"^\[.*?\] ", "", re.split(r"\n|\. ", str(error))[0])  # Without gloo's source line.
            raise RankLost(
                f"Rank {self.rank} has lost contact with another rank ({cause}). Look for that rank's own error. If "
                f"it was only slow, raise {TIMEOUT_VARIABLE}, which is {_timeout()} seconds."
            ) from error


def _timeout() -> int:
    text = os.environ.get(TIMEOUT_VARIABLE) or str(DEFAULT_TIMEOUT)
    if not text.isdecimal() or not 1 <= int(text) <= 10**7:
        raise UserError(f"{TIMEOUT_VARIABLE} should be a number of seconds from 1 to 10000000, got {shown(text)}.")
    return int(text)


ALONE = Ranks()
