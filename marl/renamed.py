"""Keeps the old names of modules and classes working, in imports and in stored configs."""

import importlib
import sys
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

MODULES = {
    "algorithms.actor_critic": "algorithms.ddpg",
    "algorithms.base": "algorithms.batches",
    "algorithms.biases": "algorithms.policy_gradient methods.communication_losses",
    "algorithms.replaying": "algorithms.unroll",
    "config.job_names": "sweeps.job_names",
    "config.multirun": "sweeps.multirun",
    "envs.adapters.gym_spaces": "envs.adapters.portable.gym_spaces envs.adapters.layouts",
    "envs.adapters.simulations": "envs.adapters.portable.simulations",
    "envs.checker": "checking.checker",
    "envs.contract": "specs.contract",
    "envs.layout": "specs.layout",
    "envs.picks": "specs.picks",
    "envs.probe": "checking.probe",
    "envs.snapshots": "envs.adapters.snapshots",
    "envs.spaces": "specs.spaces",
    "envs.spec_reader": "specs.spec_reader",
    "graphs": "compile",
    "graphs.compiler": "compile.compiler",
    "graphs.stopwatch": "stopwatch",
    "graphs.tracing": "compile.tracing",
    "nets.encoder": "nets.encoders",
    "nets.heads": "nets.distributions",
    "nets.listeners": "nets.encoders",
    "nets.memory": "nets.rnn",
    "nets.senses": "nets.encoders",
    "nets.speakers": "nets.messages",
    "nets.stacking": "nets.modules",
    "report.explanation": "analysis.explanation",
    "report.influence": "analysis.influence",
    "report.language": "analysis.language",
    "report.recording": "analysis.recording",
    "report.replays": "report.playback",
    "report.run_language": "analysis.run_language",
    "report.step_table": "analysis.step_table",
    "report.utterances": "analysis.utterances",
    "runs.claims": "runs.locks",
    "runs.loggers": "runs.wandb_logger",
    "runs.sweep_record": "sweeps.sweep_record",
    "training.capacity": "devices.capacity",
    "training.checks": "training.batch_checks",
    "training.checkup": "checking.check",
    "training.compiling": "launch.execution config.execution",
    "training.crossplay": "evaluation.crossplay",
    "training.device": "devices.choice",
    "training.episodes": "training.batch_checks",
    "training.evaluation": "evaluation.evaluator",
    "training.examples": "evaluation.examples",
    "training.film": "evaluation.video",
    "training.footprint": "launch.footprint",
    "training.jobs": "sweeps.jobs",
    "training.launch": "launch.launch",
    "training.processes": "launch.processes",
    "training.records": "runs.records",
    "training.sharing": "launch.sharing",
    "training.solving": "evaluation.inference",
    "training.stopping": "stopping",
    "training.supervision": "launch.run_training",
    "training.sweep": "sweeps.sweep",
    "training.timing": "launch.timing",
    "training.trained": "evaluation.trained evaluation.conditions",
    "training.transcript": "evaluation.transcript",
    "training.unfinished": "launch.unfinished",
}
"""For an old module, the modules that now hold its names."""
NAMES = {
    "Choice": "CategoricalDistribution",
    "Custom": "CustomEncoder",
    "Entities": "SetEncoder",
    "Film": "Video",
    "Image": "ImageEncoder",
    "Joint": "CompositeDistribution",
    "Memory": "RNNCell",
    "Mirror": "Logger",
    "Perceptron": "MLP",
    "Point": "DeterministicDistribution",
    "Replay": "ReplayBuffer",
    "Sense": "LeafEncoder",
    "TeamPPOLoss": "PPOLoss",
    "Utterance": "AutoregressiveDistribution",
    "Vector": "VectorEncoder",
    "replay": "differentiable_unroll",
    "supervise": "run_training",
    "tell": "log",
}


def old_name(module: str, name: str) -> Any:
    """What `from module import name` gave before the rename."""
    homes = [f"marl.{home}" for home in MODULES.get(module.removeprefix("marl."), "").split()]
    for home in () if name.startswith("__") else (module, *homes):
        found = vars(importlib.import_module(home))
        for candidate in (name, NAMES.get(name)):
            if candidate in found:
                return found[candidate]
    raise AttributeError(f"module '{module}' has no attribute '{name}'")


class _OldModules(MetaPathFinder, Loader):
    """Asked last, so only about modules that no longer exist."""

    def find_spec(self, name: str, *_: Any, **__: Any) -> ModuleSpec | None:
        known = name.startswith("marl.") and name.removeprefix("marl.") in MODULES
        return ModuleSpec(name, self, is_package=name == "marl.graphs") if known else None

    def exec_module(self, module: ModuleType) -> None:
        keep_old_names(module.__name__)


def keep_old_names(module: str) -> None:
    """For a module that still exists, but has lost or renamed some of its names."""
    vars(sys.modules[module])["__getattr__"] = lambda name: old_name(module, name)


def install() -> None:
    sys.meta_path.append(_OldModules())
