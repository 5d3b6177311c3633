"""What every use of wandb needs: to know its mode and login without being asked, and not to wait for ever."""

import contextlib
import os
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from pathlib import Path
from typing import Any, TypeVar

from marl.runtime import stopping

T = TypeVar("T")
FIRST_FOLDER = Path.cwd()
"""`wandb offline` and `wandb agent` write into the working folder, which `hydra.job.chdir` leaves before a run."""


def session() -> Any:
    """Return wandb's settings for this process, from its files, its variables and any `wandb.login`."""
    import wandb  # Takes over a second, so only when asked for.

    return wandb.setup().settings


def session_mode() -> str:
    """Return `online`, `offline` or `disabled`, as WANDB_MODE or the commands of those names have set it."""
    import wandb

    mode = os.environ.get("WANDB_MODE") or session().mode
    if mode == "online" and "WANDB_MODE" not in os.environ:
        mode = wandb.Settings(root_dir=str(FIRST_FOLDER)).read_system_settings().all().get("mode", mode)
    if mode in ("online", "run", "shared"):
        return "online"
    return "disabled" if mode == "disabled" else "offline"


def logged_in() -> bool:
    from wandb.sdk.lib import wbauth

    settings = session()
    keys = (settings.api_key, settings.identity_token_file, os.environ.get("WANDB_API_KEY"))
    return bool(any(keys) or wbauth.read_netrc_auth(host=settings.base_url))


@contextlib.contextmanager
def outside_sweep() -> Iterator[None]:
    """Hide a sweep from `wandb.init`, which would ignore the id, project and entity, and overwrite the config."""
    import wandb

    settings = session()
    sweep, parameters = settings.sweep_id, settings.sweep_param_path
    settings.sweep_id = settings.sweep_param_path = None
    wandb.setup()._sweep_config = None  # What an earlier `init` has read from that path.
    try:
        yield
    finally:
        settings.sweep_id, settings.sweep_param_path = settings.sweep_id or sweep, parameters


def within(seconds: float, call: Callable[[], T]) -> T:
    """Some of wandb's calls retry for days. An executor's thread would be waited for at exit; this one is not."""
    future: Future[T] = Future()

    def work() -> None:
        try:
            future.set_result(call())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=work, daemon=True).start()
    deadline = time.monotonic() + seconds
    while not wait([future], 0.02).done:
        if stopping.requeueing():
            raise TimeoutError("the job is being requeued")
        if time.monotonic() > deadline:
            raise TimeoutError(f"no answer in {seconds:g} seconds")
    return future.result()
