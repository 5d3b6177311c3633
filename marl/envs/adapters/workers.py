"""Running blocks of simulations in this process or in others."""

import contextlib
import multiprocessing
import signal
import traceback
from collections.abc import Sequence
from multiprocessing.connection import Connection
from typing import Any

from marl.envs.adapters.simulations import Build, Frame
from marl.errors import UserError

Call = tuple[int, str, Any]
"""A simulation's index in its block, `reset` or `step`, and the argument."""


class Block:
    """Simulations in this process. `send` some calls, then `receive` their frames."""

    def __init__(self, build: Build, count: int) -> None:
        self._simulations = [build() for _ in range(count)]

    def send(self, calls: Sequence[Call]) -> None:
        self._frames = [getattr(self._simulations[i], method)(argument) for i, method, argument in calls]

    def receive(self) -> list[Frame]:
        return self._frames

    def close(self) -> None:
        for simulation in self._simulations:
            simulation.env.close()


class Worker:
    """A `Block` in a process of its own. Forked, so that `build` need not be picklable or import torch again."""

    def __init__(self, build: Build, count: int) -> None:
        if "fork" not in multiprocessing.get_all_start_methods():
            raise UserError("task.workers needs a system that can fork processes. Use task.workers=0.")
        self._pipe, theirs = multiprocessing.Pipe()
        self._process = multiprocessing.get_context("fork").Process(
            target=_serve, args=(build, count, theirs, self._pipe), daemon=True
        )
        self._process.start()
        theirs.close()

    def send(self, calls: Sequence[Call]) -> None:
        # If the worker is gone, `receive` says so.
        with contextlib.suppress(OSError):
            self._pipe.send(calls)

    def receive(self) -> list[Frame]:
        try:
            reply = self._pipe.recv()
        except (EOFError, OSError):
            self._process.join(1)
            raise UserError(
                f"An env worker died with exit code {self._process.exitcode}. Use task.workers=0 to see why."
            ) from None
        if isinstance(reply, Exception):
            raise reply
        return reply

    def close(self) -> None:
        self._process.kill()
        self._process.join()
        self._pipe.close()


def _serve(build: Build, count: int, pipe: Connection, parents_end: Connection) -> None:
    parents_end.close()  # Or this process would never see its parent go.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    try:
        block = Block(build, count)
        while True:
            block.send(pipe.recv())
            pipe.send(block.receive())
    except (EOFError, ConnectionError):
        pass
    except UserError as error:
        pipe.send(error)
    except Exception:
        pipe.send(RuntimeError(f"An env worker failed:\n{traceback.format_exc()}"))
