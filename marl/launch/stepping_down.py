"""After compiled code has failed during training, the run goes back to its last checkpoint and on without that code."""

import contextlib
from collections.abc import Iterator, Sequence

from marl.config.execution import Execution
from marl.config.schema import RunConfig
from marl.errors import Miscompiled
from marl.notices import log
from marl.runs.folder import RunFolder


def note_failure(folders: Sequence[RunFolder], execution: Execution, error: BaseException) -> None:
    """If the error may be compiled code's, make the runs resume with plain CUDA graphs, or else eagerly."""
    if isinstance(error, Miscompiled):
        reason = f"its compiled {error.part} failed its check: {error.cause}"
        for folder in folders:
            folder.update_summary(
                compile=False, compile_reason=reason, kernels=False, graphs_failed=not execution.compile
            )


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
