"""After compiled code has failed during training, the run goes back to its last checkpoint and on without that code."""

import contextlib
import hashlib
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch

from marl.config.schema import RunConfig
from marl.errors import Miscompiled, is_device_error
from marl.runs.folder import RunFolder
from marl.runtime.cache import cache_folder
from marl.runtime.notices import log
from marl.training.execution import Execution
from marl.version import __version__


def fault_marker(config: RunConfig) -> Path:
    """Return the file that exists if this config's compiled code has crashed the GPU."""
    job = {key: x for key, x in config.to_dict().items() if key not in ("run_dir", "seed", "frames")}
    key = hashlib.sha256(repr((job, __version__, torch.__version__)).encode()).hexdigest()[:16]
    return cache_folder() / "faults" / key


def note_failure(config: RunConfig, folders: Sequence[RunFolder], execution: Execution, error: BaseException) -> None:
    """If the error may be compiled code's, make the runs resume with plain CUDA graphs, or else eagerly."""
    if isinstance(error, Miscompiled):
        reason = f"its compiled {error.part} failed its check: {error.cause}"
    elif is_device_error(error) and execution.compile and execution.cuda_graphs:
        reason = f"the GPU reported a fault in a compiled run: {str(error).splitlines()[0]}"
        with contextlib.suppress(OSError):
            (marker := fault_marker(config)).parent.mkdir(parents=True, exist_ok=True)
            marker.write_text(reason)
        if config.compile == "auto":
            log("A process cannot go on after a fault on the GPU. Resumed or run again, this job takes compile=graphs.")
    else:
        return
    for folder in folders:
        folder.update_summary(compile=False, compile_reason=reason, graphs_failed=not execution.compile)


@contextlib.contextmanager
def stepping_down(config: RunConfig, folders: Sequence[RunFolder], retries: list[Miscompiled]) -> Iterator[None]:
    """Add a failed check to `retries` instead of raising it, unless compiling is required."""
    try:
        yield
    except Miscompiled as error:
        if config.compile is True:
            raise
        retries.append(error)
        frames = min(folder.summary["frames"] for folder in folders)
        log(f"{error} The run goes back to {frames:,} frames, its last state that passed, and on without that code.")
