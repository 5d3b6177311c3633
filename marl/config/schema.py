"""The whole config of a run, typed. This needs no Hydra."""

from collections.abc import Mapping
from dataclasses import field
from typing import Annotated, Any, Literal

from pydantic import Field

from marl.algorithms.base import Algorithm
from marl.config import targets
from marl.envs.guard import GuardMode
from marl.envs.tasks import Factory, Task
from marl.errors import UserError
from marl.nets.models import MLP
from marl.runs.loggers import Local
from marl.settings import BadSetting, Count, Settings

Seed = Annotated[int, Field(ge=0, lt=2**63)]
Episodes = Annotated[int, Field(ge=1, le=10_000_000)]


class EvalConfig(Settings):
    every: Count = 50_000
    """Frames between validations, which pick the best checkpoint."""
    episodes: Episodes = 1_000
    """In each validation, and in the final evaluation."""


class CheckpointConfig(Settings):
    every: Count = 250_000
    """Frames between `last` checkpoints. One is also written at the end."""


class RunConfig(Settings):
    task: Any
    algo: Any
    model: Any = field(default_factory=MLP)
    logger: Any = field(default_factory=Local)
    seed: Seed = 0
    seeds: Annotated[tuple[Seed, ...], Field(min_length=1, max_length=1024)] | None = None
    """Several seeds at once, instead of `seed`."""
    frames: Count = 500_000
    """Env steps for each seed, summed over envs, rounded up to whole rollouts."""
    num_envs: Annotated[int, Field(ge=1, le=1_000_000)] = 64
    device: Any = "auto"
    precision: Literal["auto", "fp32"] = "auto"
    compile: Literal["auto", False] = "auto"
    guard: GuardMode = "strict"
    eval: EvalConfig = field(default_factory=EvalConfig)
    checkpoint: CheckpointConfig = field(default_factory=CheckpointConfig)
    run_dir: str | None = None
    """By default a new folder under `runs/`."""
    progress: bool = True

    def validate(self) -> None:
        if self.seeds and len(set(self.seeds)) < len(self.seeds):
            raise BadSetting(f"seeds should all differ, got {list(self.seeds)}.")
        if self.seeds and self.seed:
            raise BadSetting("seed and seeds are both set. Give only one of them.")

    @classmethod
    def from_dict(cls, config: Mapping[str, Any]) -> "RunConfig":
        options = {key: value for key, value in config.items() if key != "import_path"}
        options |= {section: build_section(config, section) for section in _KINDS}
        for name, kind in (("eval", EvalConfig), ("checkpoint", CheckpointConfig)):
            if not isinstance(node := config.get(name, {}), Mapping):
                raise UserError(f"{name} is a section; set a key in it, such as {name}.every={node}.")
            options[name] = targets.configure(kind, node, name)
        if type(options.get("run_dir")) is int:
            options["run_dir"] = str(options["run_dir"])
        return targets.configure(cls, options, "")

    def to_dict(self) -> dict[str, Any]:
        config = targets.options_of(self)
        config |= {"eval": targets.options_of(self.eval), "checkpoint": targets.options_of(self.checkpoint)}
        config["task"] = describe_task(self.task)
        modules = [*targets.targets_in(config), *getattr(self.task, "imports", ())]
        return config | {"import_path": targets.import_roots(modules)}


_KINDS: dict[str, tuple[Any, str]] = {
    "task": (Task, "a marl.Game, an EnvBase class or a function that builds one"),
    "algo": (Algorithm, "a marl.Algorithm"),
    "model": (MLP, "one of the models; give your own nn.Module as model.encoder._target_"),
    "logger": (Local, "one of the loggers"),
}


def build_section(config: Mapping[str, Any], section: str) -> Any:
    """The task, algorithm, model or logger of a config."""
    for folder in config.get("import_path", ()):
        targets.add_import_path(folder)
    built = targets.build(config.get(section), section)
    if section == "task" and not isinstance(built, Settings):
        return Factory(build=built)
    kind, words = _KINDS[section]
    if not isinstance(built, kind):
        raise UserError(f"{section}._target_ must name {words}, but is {config[section]['_target_']}.")
    return built


def describe_task(task: Any) -> Any:
    return targets.describe(task.build if isinstance(task, Factory) else task)
