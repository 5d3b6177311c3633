"""Starting the contenders. Nothing here imports torch, because a child's peak memory counts its parent's."""

import json
import os
import select
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

DRIVERS = Path(__file__).parent / "drivers"
CACHES = ("XDG_CACHE_HOME", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH")
Result = dict[str, Any]
"""Measurements, or under `problem` why there are none."""


@dataclass(frozen=True)
class Peer:
    script: str
    paths: Mapping[str, Path | None]
    """By the flag that gives each: the venv's python, then the checkout if it needs one."""
    imported: bool = False
    """Whether its package is imported from the checkout."""

    def missing(self) -> str | None:
        for flag, path in self.paths.items():
            if path is None:
                return f"missing: give {flag}"
            if not path.exists():
                return f"missing: {flag} names {path}, which does not exist"
        return None


class Driver:
    """A script of `drivers/` in a process of its own, started by the first job. A problem is final."""

    def __init__(
        self, peer: Peer, threads: int, timeout: float, device: str = "cpu", caches: str | None = None
    ) -> None:
        self.peer, self.threads, self.timeout, self.device, self.caches = peer, threads, timeout, device, caches
        self.problem = peer.missing()
        self._process: subprocess.Popen[str] | None = None

    def ask(self, **job: Any) -> Result:
        if not self.problem:
            try:
                return self._exchange(job)
            except OSError as error:
                self.problem = f"failed: {error}"
                self.close()
        return {"problem": self.problem}

    def close(self) -> None:
        if process := self._process:
            self._process = None
            process.kill()
            process.communicate()
            self._answers.close()
            self._log.close()

    def _exchange(self, job: dict[str, Any]) -> Result:
        python, *checkout = (str(path) for path in self.peer.paths.values())
        first = self._process is None
        process = self._process = self._process or self._start(python, checkout)
        job |= {"threads": self.threads, "checkout": checkout[0] if checkout else None}
        print(json.dumps(job), file=process.stdin, flush=True)
        if not select.select([self._answers], [], [], self.timeout)[0]:
            raise TimeoutError(f"no answer within {self.timeout:g} s")
        if not (line := self._answers.readline()):
            raise ChildProcessError(_last_words(self._log, process.wait()))
        result = json.loads(line) | {"wall_seconds": time.time() - self._started}
        if (ready := result.pop("ready", None)) and first:
            result["start_up_seconds"] = ready - self._started
        elif not first:
            result.pop("compile_seconds", None)
        return result

    def _start(self, python: str, checkout: list[str]) -> "subprocess.Popen[str]":
        # Peers print freely, so answers come through a pipe of their own.
        read, write = os.pipe()
        self._answers, self._log, self._started = os.fdopen(read), tempfile.TemporaryFile(), time.time()  # noqa: SIM115
        environment = _environment(self.threads, self.device) | (
            {"PYTHONPATH": checkout[0]} if self.peer.imported else {}
        )
        environment |= dict.fromkeys(CACHES, self.caches) if self.caches else {}
        try:
            return subprocess.Popen(
                [python, str(DRIVERS / self.peer.script), str(write)],
                stdin=subprocess.PIPE,
                stdout=self._log,
                stderr=self._log,
                pass_fds=[write],
                env=environment,
                text=True,
            )
        finally:
            os.close(write)


def train(
    overrides: Sequence[str],
    threads: int,
    timeout: float,
    cache: Path | None = None,
    goal: float | None = None,
    checkout: Path | None = None,
) -> Result:
    """`marl train` in a new process, of this marl or the one in `checkout`.

    With a `goal`, the result also says when a validation first showed that success.
    """
    environment = _environment(threads) | (dict.fromkeys(CACHES, str(cache)) if cache else {})
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile() as log:
        run, watch = Path(folder, "run"), Watch(Path(folder, "run/metrics.jsonl"), goal)
        command = [sys.executable, "-m", "marl", "train", *overrides, "device=cpu", f"run_dir={run}"]
        with subprocess.Popen(command, stdout=log, stderr=log, env=environment, cwd=checkout) as process:
            # Only wait4 tells one child's peak memory.
            while not (ended := os.wait4(process.pid, os.WNOHANG))[0]:
                if watch.seconds() > timeout:
                    process.kill()
                    return {"problem": f"failed: not finished within {timeout:g} s"}
                time.sleep(0.1)
                watch.observe()
            code = process.returncode = os.waitstatus_to_exitcode(ended[1])
        if code:
            return {"problem": f"failed: {_last_words(log, code)}"}
        watch.observe()
        summary = json.loads(min(run.rglob("summary.json")).read_text())
        seconds, wall, returns = summary["seconds"], watch.seconds(), _validation_returns(run)
    return {
        "rate": summary["frames_per_second"] * summary["stacked_seeds"],
        "start_up_seconds": watch.start_up,
        "compile_seconds": seconds["compile"] if summary["compile"] else None,
        "wall_seconds": wall,
        "peak_mb": ended[2].ru_maxrss / 1024,
        "precision": summary["precision"],
        "compile": summary["compile"],
        "seconds": seconds,
        "eager_parts": summary["eager_parts"],
        "overrides": list(overrides),
        "returns": returns,
    } | watch.found


def _validation_returns(run: Path) -> list[tuple[int, list[float]]]:
    """The frames of each validation, and every seed's return there."""
    returns: dict[int, list[float]] = {}
    for path in sorted(run.rglob("metrics.jsonl")):
        for row in map(json.loads, path.read_text().splitlines()):
            if "validation/return" in row:
                returns.setdefault(row["frames"], []).append(row["validation/return"])
    return list(returns.items())


class Watch:
    """Follows a growing metrics.jsonl up to the first validation whose success reaches the goal."""

    def __init__(self, path: Path, goal: float | None) -> None:
        self.path, self.goal = path, goal
        self.found: Result = {"frames": None, "best": 0.0} if goal else {}
        self.start_up: float | None = None
        """Seconds until the run's folder appeared: after the imports and once everything is built, as for peers."""
        self._started, self._offset = time.time(), 0

    def seconds(self) -> float:
        return time.time() - self._started

    def observe(self) -> None:
        if self.start_up is None and self.path.parent.exists():
            self.start_up = self.seconds()
        if not self.goal or self.found["frames"] or not self.path.exists():
            return
        with self.path.open("rb") as file:
            file.seek(self._offset)
            *lines, unfinished = file.read().split(b"\n")
            self._offset = file.tell() - len(unfinished)
        for row in map(json.loads, lines):
            self.found["best"] = max(self.found["best"], row.get("validation/success", 0.0))
            if self.found["best"] >= self.goal:
                self.found |= {"frames": row["frames"], "wall_seconds": self.seconds()}
                return


def run_until(
    command: Sequence[str], deadline: float, folder: Path, environment: Mapping[str, str]
) -> tuple[int | None, str]:
    """The exit status and the output. At the `time.monotonic` deadline all its processes end, with no status."""
    with tempfile.TemporaryFile() as log:
        process = subprocess.Popen(command, stdout=log, stderr=log, cwd=folder, env=environment, process_group=0)
        try:
            code = process.wait(max(0, deadline - time.monotonic()))
        except subprocess.TimeoutExpired:
            code = None
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
                process.wait()
        log.seek(0)
        return code, log.read().decode(errors="replace")


def _environment(threads: int, device: str = "cpu") -> dict[str, str]:
    offline = {"WANDB_MODE": "disabled", "WANDB_ERROR_REPORTING": "false"}
    # Left to itself, JAX takes most of a GPU's memory, or the CPU if it finds no GPU.
    jax = {"JAX_PLATFORMS": device, "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    return os.environ | offline | jax | dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS"), str(threads))


def _last_words(log: IO[bytes], code: int) -> str:
    """Prints the end of a failed process's output, and returns its last line."""
    log.seek(0)
    lines = log.read().decode(errors="replace").strip().splitlines()
    print(*lines[-20:], sep="\n", file=sys.stderr)
    return f"{lines[-1] if lines else 'no output'} (exit status {code})"
