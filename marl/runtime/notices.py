"""Print messages for the user to stderr, without breaking a progress bar, and go on if nobody reads them."""

import contextlib
import errno
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any, TextIO

from tqdm import tqdm

_NO_READER = (errno.EPIPE, errno.EIO, errno.ECONNRESET)
"""What writing gives once a pipe, a terminal or a socket is closed."""


def log(message: str) -> None:
    if "TORCHELASTIC_RUN_ID" not in os.environ or os.environ["RANK"] == "0":  # Under torchrun, only rank 0 prints.
        tqdm.write(message, file=_optional(sys.stderr))


@contextlib.contextmanager
def optional_output() -> Iterator[None]:
    """Inside the block, discard what is printed after the reader has gone, as with `| head` or a closed terminal."""
    with contextlib.redirect_stdout(_optional(sys.stdout)) as out, contextlib.redirect_stderr(_optional(sys.stderr)):
        try:
            yield
        finally:
            out.flush()  # Or Python would, at exit, and fail.


class _Optional:
    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        self._attempt(lambda: self._stream.write(text))
        return len(text)

    def flush(self) -> None:
        self._attempt(self._stream.flush)

    def _attempt(self, call: Callable[[], Any]) -> None:
        try:
            call()
        except OSError as error:
            if error.errno not in _NO_READER:
                raise
            # The descriptor itself, for libraries and child processes that write to it.
            with open(os.devnull, "wb") as nowhere:
                os.dup2(nowhere.fileno(), self._stream.fileno())


def _optional(stream: Any) -> Any:
    """Python has None for a stream that was closed at its start."""
    if stream is None:
        stream = os.fdopen(os.open(os.devnull, os.O_WRONLY), "w")
    return stream if isinstance(stream, _Optional) else _Optional(stream)
