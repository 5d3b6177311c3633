"""`marl new`: a working game to start from."""

import keyword
from importlib import resources, util
from pathlib import Path

from marl.config.choices import choices
from marl.errors import UserError

_CONFIG = """\
# The game's options. Override any of them with task.KEY=VALUE.
_target_: {module}.{cls}
reach: 3
max_steps: 10
"""

_TEST = """\
import marl
from {module} import {cls}


def test_the_game_passes_every_check():
    marl.check({cls}())


def test_agents_win_only_by_talking(tmp_path):
    policy = marl.load(marl.train({cls}(), "mappo", frames=50_000, run_dir=tmp_path / "run"))
    assert marl.evaluate(policy)["success"] > 0.9
    assert marl.evaluate(policy, intervene="shuffle")["success"] < 0.6
"""


def write_starter(name: str) -> list[Path]:
    """Write the game, its config and its test into the current folder."""
    if not (name.isidentifier() and name.isascii()) or keyword.iskeyword(name):
        raise UserError(f"The name becomes a Python module, so use letters, digits and _, as in my_game; got '{name}'.")
    cls = "".join(word[:1].upper() + word[1:] for word in name.split("_"))
    cls = cls if cls.isidentifier() and not keyword.iskeyword(cls) and cls != "Tensor" else f"Game{cls}"
    source = resources.files(__name__).joinpath("game.py").read_text(encoding="utf-8")
    files = {
        Path(f"{name}.py"): source.replace("class Treasure(", f"class {cls}("),
        Path("conf/task", f"{name}.yaml"): _CONFIG.format(module=name, cls=cls),
        Path(f"test_{name}.py"): _TEST.format(module=name, cls=cls),
    }
    if taken := [path for path in files if path.exists()]:
        raise UserError(f"{taken[0]} already exists, and nothing was written. Choose another name.")
    if name in choices("task") or util.find_spec(name):
        raise UserError(f"'{name}' is already the name of a task or a Python module. Choose another.")
    for path, text in files.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8")
    return list(files)
