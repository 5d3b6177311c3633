"""One function for each command: arguments in, printed results out."""

import contextlib
import json
import sys
from argparse import Namespace
from pathlib import Path
from typing import Any

import yaml
from omegaconf import OmegaConf

from marl import api
from marl.config import compose
from marl.config.schema import RunConfig
from marl.config.targets import add_import_path
from marl.errors import UserError
from marl.runs.console import format_scores
from marl.training import launch


def run_train(arguments: Namespace) -> None:
    if arguments.cfg:
        print(
            yaml.safe_dump(
                RunConfig.from_dict(compose.compose(arguments.overrides)).to_dict(), sort_keys=False
            )
        )
    else:
        compose.launch(arguments.overrides, arguments.multirun, _job)


def _job(config: dict[str, Any]) -> None:
    launch.start(RunConfig.from_dict(config))


def run_resume(arguments: Namespace) -> None:
    add_import_path(Path.cwd())
    if bad := [override for override in arguments.overrides if "=" not in override]:
        raise UserError(f"Overrides look like key=value, got '{bad[0]}'.")
    changes: Any = OmegaConf.to_container(OmegaConf.from_dotlist(arguments.overrides))
    if "task" in changes:
        raise UserError("task cannot change on resuming. Only frames, device and progress can.")
    api.resume(arguments.run, **changes)


def run_eval(arguments: Namespace) -> None:
    add_import_path(Path.cwd())
    # An env may print, and stdout must hold the result alone.
    with contextlib.redirect_stdout(sys.stderr):
        policy = api.load(arguments.run, arguments.checkpoint, arguments.device)
        scores = api.evaluate(policy, arguments.episodes, seed=arguments.seed, intervene=arguments.intervene)
    print(
        json.dumps(scores) if arguments.json else f"{scores['episodes']:,} episodes: {format_scores(scores)}"
    )
