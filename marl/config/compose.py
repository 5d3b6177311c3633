"""The Hydra edge: from overrides to a plain config."""

import contextlib
import itertools
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import hydra
import yaml
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from marl.config import CONF
from marl.config.choices import GROUPS, resolve_choice
from marl.config.names import resolve_names
from marl.config.overrides import NAMES_A_CLASS, split_override
from marl.errors import UserError, import_extra
from marl.games.objects import Objects
from marl.runs.locating import add_import_path, locate

_PLUGINS = {
    "hydra/launcher/joblib": ("hydra_plugins.hydra_joblib_launcher", "sweeps"),
    "hydra/sweeper/optuna": ("hydra_plugins.hydra_optuna_sweeper", "sweeps"),
    "hydra/launcher/submitit": ("hydra_plugins.hydra_submitit_launcher", "slurm"),
}
_PRESET_KEYS = ("algo", "task.encoder", "task.distractors", "task.fine_tune")
_IS_A_PATH = re.compile(r"run_dir|task\.path|init_from|groups\.[^.]+\.(policy|init_from)")


def compose(overrides: Sequence[str], registered: Mapping[str, str] | None = None) -> dict[str, Any]:
    """`registered` comes from the Python interface. It holds, by group, choices that are already in Hydra's store."""
    chosen = [f"{group}={name}" for group, name in (registered or {}).items()]
    with own_hydra():
        config = hydra.compose("config", prepared(overrides) + chosen, return_hydra_config=True)
        if registered is not None and config.hydra.mode == RunMode.MULTIRUN:
            raise UserError(f"This experiment is a sweep. Run it as a command: marl train {' '.join(overrides)}")
        return resolve_names(
            _plain(OmegaConf.masked_copy(config, [str(key) for key in config if key != "hydra"])), compose
        )


def launch(overrides: Sequence[str], job: Callable[[dict[str, Any]], Any]) -> None:
    """Run `job` on the config, as a Hydra job."""
    start = Path.cwd()
    refusals: list[UserError] = []

    def run(config: DictConfig) -> None:
        try:
            plain, output = job_config(config, start), Path(HydraConfig.get().runtime.output_dir)
            if output != start and not plain.get("run_dir"):
                plain["run_dir"] = os.path.relpath(output)
            elif plain.get("run_dir") and Path.cwd() != start:
                plain["run_dir"] = str(start / str(plain["run_dir"]))
            job(plain)
        except UserError as error:
            refusals.append(error)  # Raised below, where Hydra adds no lines to it.

    with own_hydra() as app:
        app.run("config", run, prepared(overrides))
    if refusals:
        raise refusals[0]


def job_config(config: DictConfig, start: Path) -> dict[str, Any]:
    """With hydra.job.chdir, a relative data path still means what it did in `start`, where the user typed it."""
    with _short_errors():
        plain = resolve_names(_plain(config), compose)
    task = plain.get("task")
    if Path.cwd() != start and isinstance(task, dict) and isinstance(task.get("path"), str):
        target = locate(task["_target_"]) if isinstance(task.get("_target_"), str) else None
        if isinstance(target, type) and issubclass(target, Objects):
            for key in ("path", "listener_path", "encoder", "listener_encoder"):
                place = start / Path(task[key]).expanduser() if isinstance(task.get(key), str) else None
                # An encoder may also be a name on the Hub.
                if place and (key.endswith("path") or os.path.isdir(place)):
                    task[key] = str(place)
    return plain


def _plain(config: DictConfig) -> dict[str, Any]:
    return OmegaConf.to_container(config, resolve=True, throw_on_missing=True)  # type: ignore[return-value]


@contextlib.contextmanager
def own_hydra() -> Iterator[Any]:
    """Hydra, set up for our configs. Leaves a calling Hydra app as it was."""
    instance = GlobalHydra.instance()
    outer = instance.hydra
    instance.clear()
    try:
        with _short_errors(), hydra.initialize_config_dir(str(CONF), job_name="marl", version_base="1.3"):
            yield GlobalHydra.instance().hydra
    finally:
        GlobalHydra.instance().hydra = outer


@contextlib.contextmanager
def _short_errors() -> Iterator[None]:
    try:
        yield
    except (HydraException, OmegaConfBaseException, yaml.YAMLError) as error:
        for choice, plugin in _PLUGINS.items():
            if choice in str(error):
                import_extra(*plugin)
        lines = str(error).split("\n\n")[0].replace("++", "").splitlines()
        short = " ".join(line.strip() for line in lines if not line.startswith("See https"))
        raise UserError(f"The config or an override cannot be read: {short}") from None


def quoted(text: str) -> str:
    """Quote a path for an override, so that Hydra's grammar makes nothing of its commas, brackets or digits."""
    return QuotedString(text, Quote.single).with_quotes()


def prepared(overrides: Sequence[str], multirun: bool = False) -> list[str]:
    """Rewrite a user's overrides for Hydra. Defaults live in the typed settings, so every key is set with `++`."""
    add_import_path(Path.cwd())
    users_conf = Path("conf").absolute()
    lines = [f"hydra.searchpath=['file://{users_conf}']"] if users_conf.is_dir() and users_conf != CONF else []
    chosen = dict(map(split_override, overrides))
    if "preset" not in chosen:
        lines += _preset_of_all_jobs(chosen, multirun)
    for override in overrides:
        key, value = split_override(override)
        group = key.removesuffix("._target_")
        if key == "preset":
            if value != "null":
                lines.append(f"preset={value}")
        elif override.startswith("~") or re.match(r"hydra[./]", key):
            lines.append(override)
        elif "=" not in override:
            raise UserError(f"Overrides look like key=value, got '{override}'.")
        elif key in GROUPS and value.startswith("glob("):
            lines.append(f"{key}={value}")
        elif key in GROUPS or (group in GROUPS and group not in chosen):
            lines.append(f"{group}={','.join(resolve_choice(group, name) for name in _alternatives(value))}")
        elif found := re.fullmatch(r"(.+?)\.(\d+[^\W\d][\w.]*)", key):
            # Hydra reads a name that starts with a digit, such as Unity's 3DBall, only as the key of a dict.
            opening = "{" + found[2].replace(".", ":{") + ":"
            values = _alternatives(value) if multirun and "[" not in value else [value]
            lines.append(f"++{found[1]}=" + ",".join(opening + x + "}" * opening.count("{") for x in values))
        elif NAMES_A_CLASS.fullmatch(key) and re.match(r"(?!null$)['\"]?[\w./~]", value):
            lines.append(f"++{key}._target_={value}")  # So that further keys can stand beside the name.
        elif _IS_A_PATH.fullmatch(key) and value != "null" and not _is_spelt_out(key, value):
            paths = _alternatives(value) if multirun and key != "run_dir" else [value]
            lines.append(f"++{key}={','.join(map(quoted, paths))}")
        else:
            lines.append(f"++{key}={value}")
    return lines


def preset_for(keys: Mapping[str, Any]) -> list[str]:
    """Return the override that brings the defaults which go with these dotted keys, if there are any."""
    algo, encoder, distractors, fine_tune = (str(keys.get(key)).lower() for key in _PRESET_KEYS)
    if fine_tune == "true":
        return ["preset=fine_tune"]
    if (algo, distractors) == ("gumbel", "batch") and encoder not in ("null", "none"):
        return ["preset=gumbel_batch"]
    return []


def _preset_of_all_jobs(keys: Mapping[str, str], multirun: bool) -> list[str]:
    values = [keys.get(key, "null").split(",") if multirun else [keys.get(key)] for key in _PRESET_KEYS]
    presets = {tuple(preset_for(dict(zip(_PRESET_KEYS, job, strict=True)))) for job in itertools.product(*values)}
    if len(presets) > 1:
        raise UserError(
            f"Only some jobs of this sweep would get the defaults of {max(presets)[0]}. Add that override or "
            "preset=null for all of them, or run those jobs apart."
        )
    return list(presets.pop())


def _is_spelt_out(key: str, value: str) -> bool:
    """Whether a value that could be a path is written in Hydra's grammar."""
    return bool(re.search(r"^(choice\()?['\"]|\$\{", value) or (key.endswith("policy") and "[" in value))


def _alternatives(value: str) -> list[str]:
    return [item.strip() for item in re.sub(r"^choice\((.*)\)$", r"\1", value).split(",")]
