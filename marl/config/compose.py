"""The Hydra edge: from overrides to a plain config."""

import contextlib
import os
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import hydra
import yaml
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from marl.config.choices import CONF, GROUPS, resolve_choice
from marl.config.targets import add_import_path, locate
from marl.errors import UserError
from marl.games.objects import Objects
from marl.notices import tell


def compose(overrides: Sequence[str], registered: Mapping[str, str] | None = None) -> dict[str, Any]:
    """`registered` holds, by group, choices that are already in Hydra's store."""
    chosen = [f"{group}={name}" for group, name in (registered or {}).items()]
    with _own_hydra(), hydra.initialize_config_dir(str(CONF), version_base="1.3"):
        return _plain(hydra.compose("config", _prepared(overrides) + chosen))


def launch(overrides: Sequence[str], multirun: bool, job: Callable[[dict[str, Any]], Any]) -> None:
    """Run `job` on the config, or with `multirun` on each config of the sweep, through Hydra's launcher."""
    start = Path.cwd()
    refusals: list[UserError] = []

    def run(config: DictConfig) -> Any:
        plain, runtime = _plain(config), HydraConfig.get()
        output = Path(runtime.runtime.output_dir)
        if runtime.mode == RunMode.MULTIRUN or (output != start and not plain.get("run_dir")):
            plain["run_dir"] = os.path.relpath(output)
        elif plain.get("run_dir") and Path.cwd() != start:
            plain["run_dir"] = str(start / str(plain["run_dir"]))
        try:
            if Path.cwd() != start:
                _anchor_data(plain.get("task"), start)
            return job(plain)
        except UserError as error:
            if runtime.mode == RunMode.MULTIRUN:
                tell(f"Job {runtime.job.num} failed: {error}")
                raise
            refusals.append(error)  # Raised below, where Hydra adds no lines to it.

    with _own_hydra():
        # Hydra reads sys.argv, and without HYDRA_FULL_ERROR prints a traceback where we want the exception.
        arguments = ["marl", *["--multirun"] * multirun, *_prepared(overrides, multirun)]
        with mock.patch.object(sys, "argv", arguments), mock.patch.dict(os.environ, HYDRA_FULL_ERROR="1"):
            hydra.main(str(CONF), "config", version_base="1.3")(run)()
    if refusals:
        raise refusals[0]


def _anchor_data(task: Any, start: Path) -> None:
    """With hydra.job.chdir, a relative path still means what it did where the user typed it."""
    if isinstance(task, dict) and isinstance(task.get("path"), str) and isinstance(task.get("_target_"), str):
        target = locate(task["_target_"])
        if isinstance(target, type) and issubclass(target, Objects):
            task["path"] = str(start / Path(task["path"]).expanduser())


def _plain(config: DictConfig) -> dict[str, Any]:
    return OmegaConf.to_container(config, resolve=True, throw_on_missing=True)  # type: ignore[return-value]


@contextlib.contextmanager
def _own_hydra() -> Iterator[None]:
    """Leaves a calling Hydra app as it was, and turns Hydra's complaints into short ones."""
    instance = GlobalHydra.instance()
    outer = instance.hydra
    instance.clear()
    try:
        yield
    except (HydraException, OmegaConfBaseException, yaml.YAMLError) as error:
        lines = str(error).split("\n\n")[0].replace("++", "").splitlines()
        short = " ".join(line.strip() for line in lines if not line.startswith("See https"))
        raise UserError(f"The config or an override cannot be read: {short}") from None
    finally:
        GlobalHydra.instance().hydra = outer


def _prepared(overrides: Sequence[str], multirun: bool = False) -> list[str]:
    """Defaults live in the typed settings, not in YAML, so every key is set with `++` and checked by them."""
    add_import_path(Path.cwd())
    own_conf = Path("conf").absolute()
    prepared = [f"hydra.searchpath=['file://{own_conf}']"] if own_conf.is_dir() and own_conf != CONF else []
    chosen = {override.lstrip("+").partition("=")[0] for override in overrides}
    for override in overrides:
        key, equals, value = override.lstrip("+").partition("=")
        group = key.removesuffix("._target_")
        if override.startswith("~") or re.match(r"hydra[./]", key):
            prepared.append(override)
        elif not equals:
            raise UserError(f"Overrides look like key=value, got '{override}'.")
        elif key in GROUPS or (group in GROUPS and group not in chosen):
            prepared.append(f"{group}={','.join(resolve_choice(group, name) for name in value.split(','))}")
        elif key in ("run_dir", "task.path") and value != "null" and not re.search(r"^['\"]|\$\{", value):
            # A path is text, whatever Hydra's grammar would make of its commas, brackets or digits.
            paths = value.split(",") if multirun and key == "task.path" else [value]
            prepared.append(f"++{key}=" + ",".join("'{}'".format(path.replace("'", "\\'")) for path in paths))
        else:
            prepared.append(f"++{key}={value}")
    return prepared
