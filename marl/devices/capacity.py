"""Measure a device's memory limit and this process's memory use, in bytes."""

import contextlib
import os
import resource
from collections.abc import Iterator
from pathlib import Path

import torch

from marl.errors import UserError

PROCESS = Path("/proc/self")
CGROUPS = Path("/sys/fs/cgroup")


def capacity(device: torch.device, processes: int = 1) -> int:
    """Return the total memory that this process may use on the device. So many `processes` share a CPU's equally.

    Other programs' current use is ignored, so that a command always gets the same result on the same machine.
    """
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    shared = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), *_cgroup_limits()]
    limits = [limit // processes for limit in shared if limit > 0]
    if (addresses := resource.getrlimit(resource.RLIMIT_AS)[0]) > 0:
        # Libraries take up addresses even where they are not in memory.
        mapped, resident = _process_size()
        limits.append(max(1, addresses - mapped + resident))
    return min(limits)


def in_use(device: torch.device) -> int:
    """Return the memory that this process uses for libraries and data. It is 0 on a CPU outside Linux."""
    if device.type == "cuda":
        return torch.cuda.memory_allocated(device)
    return _process_size()[1]


@contextlib.contextmanager
def explaining_lack_of_memory(fix: str) -> Iterator[None]:
    """Make a `UserError` of a failure to allocate memory on any device."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        # Only CUDA's allocator has an error class of its own.
        words = ("can't allocate memory", "out of memory", "bad_alloc")
        if not isinstance(error, MemoryError | torch.OutOfMemoryError) and not any(x in str(error) for x in words):
            raise
        raise UserError(f"This job ran out of memory. {fix}") from error


def _process_size() -> tuple[int, int]:
    """Return the size of this process's address space, and of the part that is in memory."""
    statm = PROCESS / "statm"
    mapped, resident = map(int, statm.read_text().split()[:2]) if statm.exists() else (0, 0)
    return mapped * os.sysconf("SC_PAGE_SIZE"), resident * os.sysconf("SC_PAGE_SIZE")


def _cgroup_limits() -> Iterator[int]:
    """Yield the memory limits of this process's cgroup and its ancestors, as set for a container or a SLURM job."""
    listing = PROCESS / "cgroup"
    for line in listing.read_text().splitlines() if listing.exists() else ():
        _, controllers, place = line.split(":", 2)
        if controllers in ("", "memory"):
            own, name = Path(place.lstrip("/")), "memory.limit_in_bytes" if controllers else "memory.max"
            for folder in (own, *own.parents):
                with contextlib.suppress(OSError, ValueError):  # Not mounted here, or "max".
                    yield int((CGROUPS / controllers / folder / name).read_text())
