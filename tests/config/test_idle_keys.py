"""A key that is given and changes nothing is named, and no other."""

import dataclasses
import re
import typing
from types import SimpleNamespace

import pytest
import torch

from marl.algorithms.base import Problem
from marl.algorithms.ppo import MAPPO
from marl.config.choices import choices
from marl.config.compose import compose
from marl.errors import UserError
from marl.games.matrix import Matrix
from marl.games.referential import Referential
from marl.games.spread import Spread
from marl.games.tsp import TSP
from marl.launch import idle_keys
from marl.launch.idle_keys import note_idle_keys
from marl.nets.models import GRU, MLP
from marl.runs.locating import locate
from tests.support.shortcuts import trainer
from tests.workbench.networks import StateValue

CONTINUOUS = {"task": "spread", "task.continuous_actions": True}


def named(text):
    return re.findall(r"Note: (\S+) has no effect", text)


def notes_of(run, capsys):
    capsys.readouterr()
    note_idle_keys([run.config], run.live, run.policy, {own.name: own.learner for own in run.updaters})
    return named(capsys.readouterr().err)


@pytest.mark.parametrize(
    ("config", "idle"),
    [
        ({"population.imitation_lr": 0.1}, ["population.imitation_lr"]),
        ({"model.message_size": 8, "model.attention_layers": 1}, ["model.attention_layers", "model.message_size"]),
        ({"model.message_size": 8, "task.variable_length": True}, ["model.message_size"]),
        ({"model.message_size": 8, "model.listener": "gru"}, []),
        ({"algo": "reinforce", "model.critic_hidden": [8]}, ["model.critic_hidden"]),
        ({"algo": "reinforce", "model.critic_hidden": [8], "algo.baseline": "critic"}, []),
        ({"model.critic": StateValue, "model.critic_hidden": [8]}, ["model.critic_hidden"]),
        (CONTINUOUS | {"algo": "masac"}, []),  # Its tuned target_entropy is nobody's mistake.
        (
            CONTINUOUS | {"algo": "masac", "algo.temperature": 2, "algo.target_entropy": 0.5},
            ["algo.temperature", "algo.target_entropy"],
        ),
        (CONTINUOUS | {"algo": "maddpg", "schedules": {"algo.temperature": lambda _: 2.0}}, ["algo.temperature"]),
        ({"groups.listener.model.speaker": "gru"}, ["groups.listener.model.speaker"]),
        (
            {"groups.speaker.model.embedding": 8, "groups.listener.model.embedding": 8},
            ["groups.speaker.model.embedding"],
        ),
        (
            {"algo.entropy": 0.5} | {f"groups.{name}.algo.entropy": 0.2 for name in ("speaker", "listener")},
            ["algo.entropy"],
        ),
        ({"algo.lr": 0.5} | {f"groups.{name}.algo.lr": 0.2 for name in ("speaker", "listener")}, []),
    ],
    ids=lambda x: ",".join(x),
)
@pytest.mark.sampled(every=3)
def test_an_idle_key_is_named(brief, capsys, config, idle):
    brief(frames=1, **config)
    assert named(capsys.readouterr().err) == idle


class Shorter(MAPPO):
    epochs = 1


class Penalised(Shorter):
    def surrogate(self, ratio, advantage):
        return ratio * advantage - self.clip * (ratio - 1).square()


@pytest.mark.parametrize(("kind", "idle"), [(Shorter, ["algo.clip"]), (Penalised, [])])
def test_a_subclass_is_taken_to_use_every_key_only_if_it_adds_methods(capsys, kind, idle):
    assert notes_of(trainer(Matrix(), kind(minibatches=1, clip=0.5)), capsys) == idle


@pytest.mark.parametrize("group", ["algo", "model"])
def test_every_built_in_class_says_which_of_its_keys_are_idle(group):
    problem = Problem(SimpleNamespace(actions=()), SimpleNamespace(one_step=True), False, True, True)
    for name in choices(group):
        kind = locate(compose([f"{group}={name}"])[group]["_target_"])
        assert idle_keys._idle(kind(), problem if group == "algo" else set()), name


@pytest.mark.parametrize(("algo", "key"), [("mappo", "epochs"), ("reinforce", "samples"), ("qmix", "mixer_size")])
def test_a_schedule_is_refused_for_a_key_that_is_read_only_at_the_start(brief, algo, key):
    with pytest.raises(UserError, match=f"algo.{key} cannot change during training"):
        brief(algo=algo, schedules={f"algo.{key}": lambda _: 2})


SMALL = {"steps": 4, "epochs": 2, "minibatches": 1, "updates": 2, "batch_size": 8, "buffer_size": 32, "lr": 0.05}
SMALL |= {"warmup_frames": 0, "exploration_frames": 24, "hidden": (4,), "embedding": 4, "memory_size": 4}
OTHER = {"critic_lr": 0.5, "max_grad_norm": 1e-4, "anneal_frames": 8, "optimiser": torch.optim.SGD, "steps": 8}
OTHER |= {"clip": 1e-4, "minibatches": 2, "warmup_frames": 32, "buffer_size": 16, "burn_in": 2, "exploration": 0.9}
OTHER |= {"positive_signalling": 1.0, "positive_listening": 1.0, "final_temperature": 0.1, "sequence_length": 2}
OTHER |= {"hidden": (5,), "critic_hidden": (5,), "speaker": "gru", "listener": "gru", "exploration_frames": 1}
CLASSES = ("encoder", "body", "network", "critic")
CONSENTS = ("unequal_rewards", "ignore_reward", "truncate_episodes")
"""These only lift a refusal."""
GAMES = {
    "signalling": Referential(n_attributes=1, n_values=3, n_candidates=2, vocab_size=3),
    "moving": Spread(n_agents=2, max_steps=3, continuous_actions=True),
    "stepping": Spread(n_agents=2, max_steps=3),
    "matrix": Matrix(),
    "picking": TSP(n_items=4),
}


def another(settings, field):
    value, hint = getattr(settings, field.name), typing.get_type_hints(type(settings))[field.name]
    if field.name in OTHER:
        return OTHER[field.name]
    if isinstance(value, str):
        return next(own for own in typing.get_args(hint) if own != value)
    return not value if isinstance(value, bool) else value + 1 if isinstance(value, int) else value / 4


@pytest.mark.slow
@pytest.mark.parametrize(
    ("game", "algo", "model", "section"),
    [
        *(("signalling", algo, MLP, "algo") for algo in ("mappo", "iddpg", "iql", "qmix", "reinforce")),
        *(("signalling", algo, MLP, "algo") for algo in ("gumbel", "dial")),
        ("moving", "maddpg", GRU, "algo"),
        ("moving", "masac", MLP, "algo"),
        *(("matrix", algo, MLP, "algo") for algo in ("ippo", "vdn")),
        ("picking", "reinforce", MLP, "algo"),
        ("signalling", "gumbel", GRU, "model"),
        ("signalling", "qmix", MLP, "model"),
        ("moving", "ippo", GRU, "model"),
        ("stepping", "iql", MLP, "model"),
        ("matrix", "maddpg", MLP, "model"),
        ("picking", "reinforce", MLP, "model"),
    ],
)
def test_each_key_changes_a_run_or_is_named_or_refused(capsys, game, algo, model, section):
    def small(kind):
        return kind(**{field.name: SMALL[field.name] for field in dataclasses.fields(kind) if field.name in SMALL})

    def outcome(**parts):
        run = trainer(GAMES[game], num_envs=4, **parts)
        notes = notes_of(run, capsys)
        return [run.iterate() for _ in range(4)], notes

    parts = {"algo": small(locate(compose([f"algo={algo}"])["algo"]["_target_"])), "model": small(model)}
    (usual, _), wrong = outcome(**parts), []
    for field in (field for field in dataclasses.fields(parts[section]) if field.name not in CLASSES + CONSENTS):
        try:
            changed = dataclasses.replace(parts[section], **{field.name: another(parts[section], field)})
            rows, notes = outcome(**parts | {section: changed})
        except UserError:
            continue
        if (rows == usual) != (f"{section}.{field.name}" in notes):
            wrong.append(field.name)
    assert wrong == []
