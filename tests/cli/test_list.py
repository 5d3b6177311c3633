"""`marl list`, and the stored catalogue behind it."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from experiments.tables import built_in_catalogue
from marl.cli.listing import stored_catalogue


def grid(out):
    """By game and algorithm, yes or no."""
    header, *rows = next(block for block in out.split("\n\n") if "  yes" in block).splitlines()
    return {name: dict(zip(header.split(), own, strict=True)) for name, *own in map(re.compile("  +").split, rows)}


@pytest.mark.slow
def test_the_stored_catalogue_is_that_of_the_code():
    assert stored_catalogue() == built_in_catalogue(), "Run: python -m experiments.tables"


def test_list_loads_nothing_heavy_even_beside_experiments_of_ones_own():
    Path("conf/experiment").mkdir(parents=True)
    Path("conf/experiment/my_study.yaml").write_text("frames: 1")
    script = "import sys, marl.cli; marl.cli.main(['list']); print(*sys.modules)"
    out = subprocess.run([sys.executable, "-c", script], check=True, capture_output=True, text=True).stdout
    assert "my_study" in out and "Feed-forward actors and critics." in out
    assert not {"torch", "numpy", "hydra", "pandas", "pydantic"} & set(out.splitlines()[-1].split())


def test_list_shows_which_combine_and_which_learn(cli):
    out = cli("list")[1]
    table = grid(out)
    assert set(table["referential"].values()) == {"yes"}
    assert list(table["spread (continuous)"].values()).count("no") == 7
    assert (table["speaker_listener"]["dial"], table["spread"]["dial"]) == ("yes", "no")  # By its tuned channel.
    assert re.search(r"(?m)^  speaker_listener +learns: mappo.*does not learn: .*iddpg", out)


@pytest.mark.slow
def test_list_has_the_users_own_choices(cli):
    cli("new mine")
    Path("conf/task/broken.yaml").write_text("_target_: nowhere.Game")
    Path("conf/task/lever.yaml").write_text("_target_: mine.Mine")
    Path("conf/task/smooth.yaml").write_text("_target_: marl.games.spread.Spread\ncontinuous_actions: true")
    Path("conf/algo").mkdir()
    Path("conf/algo/my_q.yaml").write_text("_target_: marl.algorithms.q_learning.IQL")
    code, out, _ = cli("list")
    table, docstring = grid(out), sys.modules["mine"].Mine.__doc__.splitlines()[0]
    assert code == 0 and re.search(rf"(?m)^  mine +{re.escape(docstring)}$", out)
    assert re.search(r"broken +\(unusable\) Cannot import", out) and re.search(r"lever +\(unusable\).*Rename it", out)
    assert not {"broken", "lever"} & table.keys() and table["mine"]["mappo"] == "yes"
    assert table["smooth"] == table["spread (continuous)"]
    assert all(row["my_q"] == row["iql"] for row in table.values())
