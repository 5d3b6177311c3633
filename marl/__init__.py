"""Multi-agent reinforcement learning on TorchRL, for studying how agents learn to communicate."""

import importlib
from typing import TYPE_CHECKING, Any

from marl.version import __version__ as __version__

if TYPE_CHECKING:
    from marl import language, layers, parts
    from marl.algorithms.auxiliary import AuxiliaryLoss
    from marl.algorithms.base import Algorithm, Learner
    from marl.algorithms.ddpg import IDDPG, MADDPG
    from marl.algorithms.dial import DIAL
    from marl.algorithms.gumbel import Gumbel
    from marl.algorithms.ppo import IPPO, MAPPO
    from marl.algorithms.q_learning import IQL, QMIX, VDN
    from marl.algorithms.reinforce import Reinforce
    from marl.algorithms.sac import ISAC, MASAC
    from marl.analysis.recording import load_recording
    from marl.api import (
        check,
        crossplay,
        evaluate,
        export_policy,
        load,
        make_env,
        make_loss,
        make_policy,
        resume,
        solve,
        train,
    )
    from marl.callback import Callback
    from marl.config.schedules import Schedule
    from marl.data.pretrained import Pretrained
    from marl.envs.adapters.farama import Gymnasium, PettingZoo
    from marl.envs.adapters.unity import Unity
    from marl.envs.adapters.vmas import VMAS
    from marl.envs.canvas import Canvas
    from marl.envs.channel import Channel
    from marl.envs.game import Agents, Game, Step
    from marl.envs.symmetry import SymmetricGame
    from marl.envs.text_game import TextGame
    from marl.errors import UserError
    from marl.evaluation.probing import listen, speak
    from marl.games.pointing import Pointing
    from marl.methods.self_play import SelfPlay
    from marl.methods.teaching import ease_of_teaching
    from marl.nets.models import TeamModel
    from marl.nets.text_model import TextModel, TextNetwork
    from marl.nets.views import ActorView, Outputs
    from marl.randomness import Random
    from marl.report.results import load_results
    from marl.runs.folder import Run
    from marl.specs.picks import picks
    from marl.training.callbacks import Training

__all__ = [
    "DIAL",
    "IDDPG",
    "IPPO",
    "IQL",
    "ISAC",
    "MADDPG",
    "MAPPO",
    "MASAC",
    "QMIX",
    "VDN",
    "VMAS",
    "ActorView",
    "Agents",
    "Algorithm",
    "AuxiliaryLoss",
    "Callback",
    "Canvas",
    "Channel",
    "Game",
    "Gumbel",
    "Gymnasium",
    "Learner",
    "Outputs",
    "PettingZoo",
    "Pointing",
    "Pretrained",
    "Random",
    "Reinforce",
    "Run",
    "Schedule",
    "SelfPlay",
    "Step",
    "SymmetricGame",
    "TeamModel",
    "TextGame",
    "TextModel",
    "TextNetwork",
    "Training",
    "Unity",
    "UserError",
    "check",
    "crossplay",
    "ease_of_teaching",
    "evaluate",
    "export_policy",
    "language",
    "layers",
    "listen",
    "load",
    "load_recording",
    "load_results",
    "make_env",
    "make_loss",
    "make_policy",
    "parts",
    "picks",
    "resume",
    "solve",
    "speak",
    "train",
]

_HOMES = {
    "algorithms.auxiliary": "AuxiliaryLoss",
    "algorithms.base": "Algorithm Learner",
    "algorithms.ddpg": "IDDPG MADDPG",
    "algorithms.dial": "DIAL",
    "algorithms.gumbel": "Gumbel",
    "algorithms.ppo": "IPPO MAPPO",
    "algorithms.q_learning": "IQL QMIX VDN",
    "algorithms.reinforce": "Reinforce",
    "algorithms.sac": "ISAC MASAC",
    "analysis.recording": "load_recording",
    "api": "check crossplay evaluate export_policy load make_env make_loss make_policy resume solve train",
    "callback": "Callback",
    "config.schedules": "Schedule",
    "data.pretrained": "Pretrained",
    "envs.adapters.farama": "Gymnasium PettingZoo",
    "envs.adapters.unity": "Unity",
    "envs.adapters.vmas": "VMAS",
    "envs.canvas": "Canvas",
    "envs.channel": "Channel",
    "envs.game": "Agents Game Step",
    "envs.symmetry": "SymmetricGame",
    "envs.text_game": "TextGame",
    "errors": "UserError",
    "evaluation.probing": "listen speak",
    "games.pointing": "Pointing",
    "methods.self_play": "SelfPlay",
    "methods.teaching": "ease_of_teaching",
    "nets.models": "TeamModel",
    "nets.text_model": "TextModel TextNetwork",
    "nets.views": "ActorView Outputs",
    "randomness": "Random",
    "report.results": "load_results",
    "runs.folder": "Run",
    "specs.picks": "picks",
    "training.callbacks": "Training",
}
"""The module of each public name."""


def __getattr__(name: str) -> Any:
    if name in __all__:
        cli = importlib.import_module("marl.cli")
        if name != "UserError":
            cli.require_unix()
        # Imported on first use, because torch takes seconds to load and `marl --help` should not.
        if name in ("language", "layers", "parts"):
            return cli.import_quickly(f"marl.{name}")
        home = next(home for home, names in _HOMES.items() if name in names.split())
        # Kept, since a user's game looks up names such as `marl.Step` at every step.
        globals()[name] = getattr(cli.import_quickly(f"marl.{home}"), name)
        return globals()[name]
    raise AttributeError(f"module 'marl' has no attribute '{name}'")


def __dir__() -> list[str]:
    return list(__all__)
