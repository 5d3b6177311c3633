"""Defer stop signals to the end of a training iteration, where a checkpoint can be saved."""

import contextlib
import os
import signal
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

_received: list[int] = []
_flags: list[Path] = []
_previous: dict[int, Any] = {}


def requested() -> bool:
    """Whether a stop was requested. If so, the caller should save and then raise `KeyboardInterrupt`."""
    return bool(_received) or any(flag.exists() for flag in _flags)


def requeueing() -> bool:
    """Whether the stop is for Slurm to requeue the job. That must happen before it is killed, so nothing may wait."""
    return any(number in _received for number in _requeue_signals()) or any(_urgent(f).exists() for f in _flags)


def pass_on(flag: Path) -> None:
    """Request a stop of the processes that are `following` this file."""
    if requeueing():
        _urgent(flag).touch()
    flag.touch()


def check() -> None:
    if requested():
        raise KeyboardInterrupt


@contextlib.contextmanager
def following(flag: Path) -> Iterator[None]:
    """Inside the block, let another process request a stop by creating the file `flag`."""
    _flags.append(flag)
    try:
        yield
    finally:
        _flags.remove(flag)


@contextlib.contextmanager
def deferred(relay: Callable[[], None] = lambda: None) -> Iterator[None]:
    """Inside the block, make a first Ctrl-C, SIGTERM, SIGHUP or submitit's signal only request a stop and call `relay`.

    The signals take effect when the outermost such block ends. submitit's own handler requeues the job at that point.
    A signal that is ignored, as SIGHUP is under nohup, stays so.
    """
    if _previous or threading.current_thread() is not threading.main_thread():
        yield
        return
    owner = os.getpid()

    def note(number: int, frame: Any) -> None:
        if os.getpid() != owner:  # A forked env worker, which has nothing to save.
            if number == signal.SIGTERM:
                os._exit(128 + number)
            return
        if number == signal.SIGINT and number in _received:
            raise KeyboardInterrupt
        if not _received:
            # Not `log`: the signal may have come in the middle of a write to stderr.
            with contextlib.suppress(OSError):  # Nobody may be reading.
                os.write(2, b"\nSaving and stopping. A second Ctrl-C stops at once.\n")
        _received.append(number)
        relay()

    for number in _signals():
        if signal.getsignal(number) not in (signal.SIG_IGN, None):
            _previous[number] = signal.signal(number, note)
    try:
        yield
    finally:
        for number, handler in _previous.items():
            signal.signal(number, handler)
        due = {number: handler for number, handler in _previous.items() if number in _received}
        _previous.clear()
        _received.clear()
        for number, handler in due.items():
            if number == signal.SIGINT:
                raise KeyboardInterrupt
            if callable(handler):
                handler(number, None)
            raise SystemExit(128 + number)


def _signals() -> list[int]:
    """Return the signals to defer, in order of precedence."""
    usual = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP", "SIGINT") if hasattr(signal, name)]
    return list(dict.fromkeys([*_requeue_signals(), *usual]))


def _requeue_signals() -> list[int]:
    name = "SIG" + os.environ.get("SUBMITIT_PREEMPT_SIGNAL", "USR2")
    return [signal.Signals[name]] if "SUBMITIT_EXECUTOR" in os.environ else []


def _urgent(flag: Path) -> Path:
    return flag.with_suffix(".requeue")
