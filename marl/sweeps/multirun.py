"""List a sweep's jobs with Hydra, and pass them to Hydra's sweeper and launcher."""

import itertools
import math
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import joblib
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from marl.config import CONF
from marl.config.choices import GROUPS, as_typed
from marl.config.compose import job_config, own_hydra, prepared, quoted
from marl.config.overrides import NAMES_A_CLASS
from marl.errors import UserError
from marl.runs.locating import add_import_path
from marl.runs.wandb_sweep import under_agent
from marl.sweeps.job_names import JobNames

MAX_JOBS = 10_000
Job = Callable[[Path, list[str], Callable[[], dict[str, Any]]], Any]
"""Runs one job, given its folder, its overrides, and a function that returns its config or raises `UserError`."""


@dataclass
class Plan:
    """A sweep that is ready to launch.

    Attributes:
        jobs: each job's overrides, or None if a sweeper such as Optuna's chooses them during the sweep.
        launcher: `basic`, `joblib`, submitit's `local` or `slurm`, or the name of another plugin.
        cores: the number of CPU cores per job, if jobs run in parallel.
    """

    root: Path
    jobs: list[list[str]] | None
    launcher: str
    cores: int | None
    varied: list[str]
    arguments: list[str]

    def namer(self, earlier: Mapping[str, Sequence[str]]) -> Callable[[Sequence[str]], str]:
        """Return a function from a job's overrides to its folder name. `earlier` has those of the jobs in `root`."""
        names = JobNames(
            [*map(_short_key, self.varied)], {name: _values(overrides) for name, overrides in earlier.items()}
        )
        return lambda overrides: names(_values(overrides))

    def launch(self, name: Callable[[Sequence[str]], str], job: Job) -> None:
        start, import_path = Path.cwd(), list(sys.path)

        def run(config: DictConfig) -> Any:
            for folder in import_path:  # This may be another process.
                add_import_path(folder)
            own = HydraConfig.get()
            return job(Path(own.runtime.output_dir), _overrides_of(own), lambda: job_config(config, start))

        OmegaConf.register_new_resolver("marl_job", lambda _, _root_: name(_overrides_of(_root_.hydra)), replace=True)
        with own_hydra() as app:
            app.multirun("config", run, self.arguments)


def plan(overrides: Sequence[str], multirun: bool) -> Plan | None:
    """Plan the sweep that `-m` or an experiment config requests, or return None if neither does. Writes no files."""
    with own_hydra() as app:
        config = _master(app, prepared(overrides, multirun))
        settings = config.hydra
        launcher, sweeper = _kind(settings.launcher, "Launcher"), _kind(settings.sweeper, "Sweeper")
        if not multirun and settings.mode != RunMode.MULTIRUN:
            if (launcher, sweeper) != ("basic", "basic"):
                raise UserError("Hydra uses a launcher or a sweeper only in a sweep. Add -m, even for one job.")
            return None
        if under_agent():
            raise UserError("`wandb agent` runs one trial at a time, so leave out -m. For seeds, use seeds=[...].")
        kinds = {"hydra/launcher_preset": launcher, "hydra/sweeper_preset": sweeper}
        presets = [f"{group}={name}" for group, name in kinds.items() if (CONF / group / f"{name}.yaml").is_file()]
        if presets:
            settings = _master(app, prepared([*presets, *overrides], multirun=True)).hydra
        if OmegaConf.to_container(settings.sweep)["subdir"] != "${marl_job:name}":  # type: ignore[call-overload,index]
            raise UserError("A sweep finds its jobs again by their folders' names. Leave hydra.sweep.subdir unset.")

        # An experiment's sweep parameters become overrides, since they must also go through `prepared`.
        given = {_key(override) for override in overrides}
        own = [f"{key}={x}" for key, x in (settings.sweeper.get("params") or {}).items() if _key(key) not in given]
        arguments = prepared([*presets, *own, *overrides], multirun=True)
        parsed = OverridesParser.create(app.config_loader).parse_overrides(arguments)
        axes = {_key(x.input_line or ""): x for x in parsed if not x.is_hydra_override()}
        varied = [key for key, x in axes.items() if x.is_sweep_override()]
        for name in axes["experiment"].sweep_string_iterator() if "experiment" in varied else ():
            if _master(app, [*prepared([]), f"experiment={name}"]).hydra.sweeper.get("params"):
                raise UserError(f"experiment={as_typed(name)} is a sweep itself. Run it with a command of its own.")
        jobs = _grid(list(axes.values())) if sweeper == "basic" else None

        if "run_dir" in varied:
            raise UserError("run_dir cannot vary: it is the one folder that holds the sweep's jobs.")
        root = Path(str(config.get("run_dir") or settings.sweep.dir)).expanduser()
        arguments += ["hydra.mode=MULTIRUN", f"hydra.sweep.dir={quoted(str(root.absolute()))}"]
        if "params" in settings.sweeper:
            arguments.append("hydra.sweeper.params=null")
        if stored := settings.sweeper.get("storage"):
            _require_working_storage()
        # A stored study goes on from its trials, which a fixed seed would only draw again.
        goes_on = stored and settings.sweeper.get("study_name")
        if not goes_on and OmegaConf.select(settings, "sweeper.sampler.seed", default=0) is None:
            arguments.append("hydra.sweeper.sampler.seed=0")  # A rerun then samples the same trials and reuses them.

        at_once = len(jobs) if jobs else settings.sweeper.get("n_jobs", 1)
        if launcher == "joblib":
            if not settings.launcher.n_jobs:
                raise UserError("hydra.launcher.n_jobs cannot be 0. Give a number of jobs, or -1 for one per core.")
            at_once = min(at_once, joblib.effective_n_jobs(settings.launcher.n_jobs))
            arguments.append(f"hydra.launcher.n_jobs={at_once}")
        cores = settings.launcher.get("cpus_per_task")
        if launcher in ("joblib", "local"):
            cores = cores or max(1, joblib.cpu_count() // max(1, at_once))
        return Plan(root, jobs, launcher, cores, varied, arguments)


def _require_working_storage() -> None:
    """Optuna 2 never commits its schema's version under SQLAlchemy 2, and then fails an assertion."""
    optuna, sqlalchemy = (version(name) for name in ("optuna", "sqlalchemy"))
    if optuna.startswith("2.") and not sqlalchemy.startswith("1."):
        raise UserError(
            f"hydra.sweeper.storage does not work with Optuna {optuna} and SQLAlchemy {sqlalchemy}. In a clone of "
            "marl, run: pip install '.[sweeps]', which brings SQLAlchemy 1.4."
        )


def _master(app: Any, arguments: list[str]) -> Any:
    return app.compose_config("config", arguments, RunMode.MULTIRUN)


def _kind(plugin: DictConfig, suffix: str) -> str:
    return str(plugin._target_).rpartition(".")[2].removesuffix(suffix).lower()


def _key(override: str) -> str:
    return override.lstrip("+~").partition("=")[0]


def _grid(overrides: Sequence[Any]) -> list[list[str]]:
    axes = []
    for override in overrides:
        if override.is_interval_sweep():
            raise UserError(f"{_key(override.input_line)} is an interval, which needs hydra/sweeper=optuna.")
        swept = override.is_sweep_override()
        values = override.sweep_string_iterator() if swept else [override.get_value_element_as_str()]
        axes.append([f"{override.get_key_element()}={value}" for value in itertools.islice(values, MAX_JOBS + 1)])
        if not axes[-1]:
            raise UserError(f"{override.input_line.lstrip('+')} gives no values, so the sweep has no jobs.")
    if math.prod(map(len, axes)) > MAX_JOBS:
        raise UserError(f"A sweep can have up to {MAX_JOBS:,} jobs. Split this one, or stack seeds with seeds=[...].")
    return [_as_typed(job) for job in itertools.product(*axes)]


def _overrides_of(settings: Any) -> list[str]:
    return _as_typed(OmegaConf.to_container(settings.overrides.task))  # type: ignore[arg-type]


def _as_typed(overrides: Sequence[str]) -> list[str]:
    """Convert overrides back to how a user types them, undoing `prepared`, and drop `run_dir`."""
    pairs = (override.lstrip("+").split("=", 1) for override in overrides)
    return [f"{key}={_choice(value) if key in GROUPS else value}" for key, value in pairs if key != "run_dir"]


def _choice(alias: str) -> str:
    name = as_typed(alias)
    return name if name.isascii() and name.replace(".", "_").isidentifier() else quoted(name)


def _values(overrides: Sequence[str]) -> dict[str, Any]:
    parsed = OverridesParser.create().parse_overrides(list(overrides))
    return {_short_key(x.get_key_element()): x.value() for x in parsed}


def _short_key(key: str) -> str:
    """Without the `_target_` that stands for a class's short name."""
    return short if NAMES_A_CLASS.fullmatch(short := key.removesuffix("._target_")) else key
