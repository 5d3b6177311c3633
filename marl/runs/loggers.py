"""The `logger` config group. The run folder is always the record; a logger mirrors it."""

import os
import uuid
from collections.abc import Mapping
from typing import Any, Literal

from marl.errors import UserError
from marl.runs.folder import RunFolder
from marl.settings import Settings


class Mirror:
    """Receives one run's metrics. This one discards them."""

    note: str | None = None
    """A line for the user, at the start of the run."""

    def log(self, row: Mapping[str, float]) -> None:
        pass

    def close(self, summary: Mapping[str, Any]) -> None:
        pass


class Local(Settings):
    """Only the run folder. Needs no account and no network."""

    def check(self) -> None:
        """Refuse before the run folder is made, if this logger cannot work."""

    def open(self, folder: RunFolder) -> Mirror:
        return Mirror()


class Wandb(Local):
    """Also Weights & Biases."""

    project: str = "marl"
    entity: str | None = None
    mode: Literal["auto", "online", "offline"] = "auto"
    """`auto` follows WANDB_MODE, or else is online if you are logged in. It says what it chose."""
    system_metrics: bool = False
    """Whether wandb also records the machine and its load."""

    def check(self) -> None:
        if self.mode == "online" and not _logged_in():
            raise UserError("logger.mode=online needs a login. Run `wandb login`, or use logger.mode=offline.")

    def open(self, folder: RunFolder) -> Mirror:
        return _WandbMirror(self, folder)


def _logged_in() -> bool:
    import wandb
    from wandb.sdk.lib import wbauth

    host = os.environ.get("WANDB_BASE_URL") or wandb.Settings().base_url
    return bool(os.environ.get("WANDB_API_KEY") or wbauth.read_netrc_auth(host=host))


class _WandbMirror(Mirror):
    def __init__(self, logger: Wandb, folder: RunFolder) -> None:
        import wandb  # Takes over a second, so only when asked for.

        mode: Any = logger.mode
        reason = "requested"
        if mode == "auto" and "WANDB_MODE" in os.environ:
            mode, reason = os.environ["WANDB_MODE"], "from WANDB_MODE"
        elif mode == "auto":
            mode, reason = ("online", "logged in") if _logged_in() else ("offline", "not logged in")
        run_id = folder.summary.get("wandb_id") or uuid.uuid4().hex[:12]
        folder.update_summary(wandb_id=run_id, wandb_mode=mode)
        quiet = not logger.system_metrics
        self._run = wandb.init(
            project=logger.project,
            entity=logger.entity,
            id=run_id,
            name="/".join(folder.dir.resolve().parts[-2:]),
            dir=folder.dir.absolute(),  # wandb's service process keeps the working directory that it began in.
            config=folder.config,
            mode=mode,
            resume="allow" if mode == "online" else None,
            reinit="create_new",
            settings=wandb.Settings(console="off", silent=True, x_disable_stats=quiet, x_disable_meta=quiet),
        )
        self._run.define_metric("*", step_metric="frames")
        self.note = f"wandb: {mode} ({reason}), {self._run.url if mode == 'online' else folder.dir / 'wandb'}"

    def log(self, row: Mapping[str, float]) -> None:
        self._run.log(dict(row))

    def close(self, summary: Mapping[str, Any]) -> None:
        self._run.summary.update({f"test/{name}": value for name, value in (summary.get("eval") or {}).items()})
        self._run.finish(exit_code=int(summary["status"] != "finished"))
