"""Training under `wandb agent`, which starts a command for each trial of a sweep and gives it one run id.

The command's first seed is that run, and the others get ids of their own. The sweep compares trials by the
`objective` in that run's summary, to which all seeds count.
"""

import os
import statistics
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml

from marl.runs.folder import RunFolder
from marl.runs.loggers import Local, Wandb
from marl.runs.wandb_client import FIRST_FOLDER
from marl.runtime.notices import log

_claimed: set[str] = set()


def under_agent() -> bool:
    return bool(os.environ.get("WANDB_SWEEP_ID") and os.environ.get("WANDB_RUN_ID"))


def claim_trial(logger: Local, folders: Sequence[RunFolder]) -> None:
    """Record the sweep in a command's new runs, so that other processes and later resumes find it."""
    if not under_agent():
        return
    trial = os.environ["WANDB_RUN_ID"]
    # A script may have opened the trial's run itself, or may train several times.
    taken = trial in _claimed or getattr(getattr(sys.modules.get("wandb"), "run", None), "id", None) == trial
    if not isinstance(logger, Wandb):
        if not taken:
            log("Warning: `wandb agent` started this run, but its sweep gets no result without logger=wandb.")
        return
    sweep = {key: os.environ.get(f"WANDB_{key.upper()}") for key in ("sweep_id", "project", "entity")}
    for key in ("project", "entity"):
        if sweep[key] and getattr(logger, key) not in (sweep[key], getattr(Wandb, key)):
            log(f"Note: logger.{key} has no effect, because the sweep's is {sweep[key]}.")
    for folder in folders:
        folder.update_summary(wandb_sweep=sweep | {"trial": trial, "runs": len(folders), "parameters": _parameters()})
    if taken:
        log(f"Note: the sweep's run {trial} is taken, so these get ids of their own, and it gets no `objective`.")
    else:
        _claimed.add(trial)
        folders[0].update_summary(wandb_id=trial)


def _parameters() -> dict[str, Any]:
    """Read the values that the sweep chose for this trial from the file that the agent wrote."""
    if not (path := os.environ.get("WANDB_SWEEP_PARAM_PATH")):
        return {}
    entries = yaml.safe_load(Path(path if os.path.exists(path) else FIRST_FOLDER / path).read_bytes())
    return {name: entry["value"] for name, entry in entries.items() if name != "wandb_version"}


def report_objective(folders: Sequence[RunFolder]) -> None:
    """Once all runs of a trial have finished, give it the mean of their best validation scores."""
    summaries = [folder.summary for folder in folders]
    for folder, summary in zip(folders, summaries, strict=True):
        sweep = summary.get("wandb_sweep")
        if not sweep or (sweep["trial"], sweep["runs"]) != (summary.get("wandb_id"), len(folders)):
            continue
        if summary.get("wandb_mode") != "online":
            log("Warning: the sweep gets no `objective` for this trial, because wandb was not online.")
        elif all(seed["status"] == "finished" for seed in summaries):
            from marl.runs.wandb_logger import WandbLogger

            keys = {key: x for key, x in folder.config["logger"].items() if key in Wandb.__annotations__}
            objective = statistics.fmean(seed["best_score"] for seed in summaries)
            WandbLogger(Wandb(**keys), folder).add_to_summary({"objective": objective})
