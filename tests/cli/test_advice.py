"""The command that an error advises is one that marl then accepts."""

import re
import shlex
import tomllib
from pathlib import Path

import pytest

from marl.cli import parser, train

ROOT = Path(__file__).parents[2]
TINY = "num_envs=4 algo.steps=2 frames=8 eval.episodes=4 progress=false"
SOURCE = "".join(path.read_text() for path in (ROOT / "marl").rglob("*.py"))
GAMES = "from marl.games.matrix import Matrix\nclass One(Matrix): pass\nclass Two(Matrix): pass\n"


def test_every_command_flag_and_extra_that_the_package_names_exists():
    (commands,) = (action.choices | {"train": train.parser()} for action in parser()._actions if action.choices)
    named = re.findall(r"(?:`|with: |[Uu]se: |Next: |command: |apart: )marl ([a-z]+)(?: (--?[a-z-]+))?(?=[` ])", SOURCE)
    assert len(named) > 30
    for command, flag in named:
        assert not flag or flag in commands[command]._option_string_actions, (command, flag)
        assert command in commands
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert {*re.findall(r'(?:import_extra\("[\w.]+|"hydra_plugins\.\w+)", "(\w+)"', SOURCE)} <= extras.keys()


def test_a_folder_that_is_taken_can_be_resumed_as_advised(cli):
    Path("games.py").write_text(GAMES)
    line = f"train task=games.py:One {TINY}"
    assert cli([*line.split(), "run_dir=my run"])[0] == 0
    advised = re.search(r"with: marl (.*) \(if you trust", cli([*line.split(), "run_dir=my run"])[2])[1]
    assert shlex.split(advised) == ["resume", "my run", "--trust-code"] and cli(shlex.split(advised))[0] == 0


def test_the_folder_of_a_sweep_is_not_said_to_be_resumable(cli):
    cli(f"train -m task=matrix {TINY} run_dir=s")
    assert cli(f"train task=matrix {TINY} run_dir=s")[2].endswith("Set another run_dir.\n")


def test_a_file_with_two_games_is_named_with_its_folder(cli):
    Path("code").mkdir()
    Path("code/games.py").write_text(GAMES)
    advised = re.search(r"task=\S+:Name", cli("train task=code/games.py")[2])[0]
    assert cli(f"train {advised.replace('Name', 'Two')} --cfg job")[0] == 0


@pytest.mark.parametrize(
    ("line", "advice"),
    [
        ("check seed=0,1", "use `marl train --multirun`, without --cfg"),
        ("train --cfg job seed=range(2)", "requires `marl train --multirun`, without --cfg"),
        ("train stack.algo.epochs=[1,2]", "marl train -m algo.epochs=A,B"),
        ("train stack.lr=[1,2]", "marl train -m KEY=A,B"),
        ("train -m hydra.launcher.n_jobs=2", "Could not override 'hydra.launcher.n_jobs'.\n"),
    ],
)
def test_advice_names_only_what_would_be_accepted(cli, line, advice):
    assert advice in cli(line)[2]


def test_an_evaluation_takes_the_device_as_errors_spell_it(cli, brief):
    run = brief()
    assert cli(f"eval {run.dir} device=cpu")[1] == cli(f"eval {run.dir} --device cpu")[1] != ""
