import importlib
import json
import subprocess
import sys
from pathlib import Path

import pytest

import marl
from marl.games.referential import Referential
from marl.runs import trust
from tests.support.shortcuts import assert_identical_runs

GAME = """
from pathlib import Path
import torch, marl
from torchrl.data import Categorical

class Wage(marl.Game):
    table: str = ""

    def specs(self):
        return {"agent": marl.Agents(Categorical(2), Categorical(2))}

    def reset(self, rng):
        return {"x": rng.integers(2, 1)}

    def step(self, state, actions, rng):
        from rules.pay import WAGE
        bonus = float(Path(__file__).with_name("bonus.txt").read_text())
        return marl.Step(state, torch.full((len(rng),), WAGE + bonus), True)

    def observe(self, state):
        return {"agent": state["x"]}
"""
SMALL = "frames=32 num_envs=4 algo.steps=8 eval.episodes=4 device=cpu progress=false"


def project(folder, wage=1):
    (folder := Path(folder)).joinpath("rules").mkdir(parents=True, exist_ok=True)
    files = {"wage.py": GAME, "rules/__init__.py": "", "rules/pay.py": "from .rates import WAGE\n", "unused.py": ""}
    for name, text in (files | {"rules/rates.py": f"WAGE = {wage}\n", "bonus.txt": "0.5"}).items():
        (folder / name).write_text(text)


@pytest.fixture
def command(cli, monkeypatch):
    """Runs a line as a new process would: nothing of the user's is imported, on the path, or trusted."""
    path = list(sys.path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def run(line):
        for name in [name for name in sys.modules if name.partition(".")[0] in ("wage", "rules", "base")]:
            del sys.modules[name]
        sys.path[:] = path
        importlib.invalidate_caches()
        trust._vouched.clear()
        return cli(line)

    return run


def test_a_run_copies_the_files_that_it_names_and_fingerprints_what_they_import(command):
    project(".")
    Path("wage.py").write_text("from base import Base\n" + GAME.replace("Wage(marl.Game)", "Wage(Base)"))
    Path("base.py").write_text("import marl\nclass Base(marl.Game): ...\n")
    Path("rules/rates.py").write_text("WAGE, PASSWORD = 1, 'swordfish'\n")
    assert "keeps a copy of base.py, wage.py." in command(f"train task=wage.py {SMALL} run_dir=run")[2]
    used = ["base.py", "rules/__init__.py", "rules/pay.py", "rules/rates.py", "wage.py"]
    assert list(marl.Run("run").sources["files"]) == used
    assert Path("run/source/wage.py").read_bytes() == Path("wage.py").read_bytes()
    assert not any(b"swordfish" in path.read_bytes() for path in Path("run").rglob("*") if path.is_file())


def test_after_an_edit_evaluation_uses_the_copy_and_resuming_needs_consent(command):
    project(".")
    command(f"train task=wage.py {SMALL} run_dir=run")
    Path("unused.py").write_text("1")
    Path("wage.py").write_bytes(GAME.replace("\n", "\r\n").encode())
    assert "changed" not in command("eval run --trust-code")[2]
    Path("wage.py").write_text(edited := GAME.replace("WAGE + bonus", "100 * WAGE + bonus"))
    code, out, err = command("eval run --trust-code --json")
    assert code == 0 and json.loads(out)["return"] == 1.5 and "wage.py has changed" in err
    assert json.loads(command("eval run task=wage.py --trust-code --json")[1])["return"] == 100.5
    assert "--trust-code" in command("eval run")[2]
    code, _, err = command("resume run frames=64 --trust-code")
    assert code == 1 and "wage.py has changed" in err and marl.Run("run").summary["status"] == "finished"
    assert command("resume run frames=64 --trust-code --accept-changes")[0] == 0
    assert [Path("run/source", x, "wage.py").read_text() for x in ("until-32", "")] == [GAME, edited]
    assert "changed" not in command("eval run --trust-code")[2]


def test_an_edited_module_of_which_there_is_no_copy_is_used_only_on_request(command):
    project(".")
    command(f"train task=wage.py {SMALL} run_dir=run")
    project(".", wage=100)
    for line in ("eval run", "record run", "resume run frames=64"):
        code, _, err = command(f"{line} --trust-code")
        assert code == 1 and "rates.py has changed" in err and "--accept-changes" in err
    for consent in ("--accept-changes", "task=wage.py"):
        assert json.loads(command(f"eval run {consent} --trust-code --json")[1])["return"] == 100.5


def test_a_network_whose_helper_was_edited_does_not_load(brief):
    Path("gain.py").write_text("GAIN = 1\n")
    Path("net.py").write_text(
        "import gain, torch\nclass Net(torch.nn.Linear):\n    def __init__(self): super().__init__(12, 32)\n"
        "    def forward(self, observation): return gain.GAIN * super().forward(observation).view(-1, 2, 16)\n"
    )
    run = brief(**{"groups.speaker.network": "net.py:Net"})
    Path("gain.py").write_text("GAIN = -1\n")
    with pytest.raises(marl.UserError, match=r"gain\.py has changed.*accept_changes=True"):
        marl.load(run)


def test_a_run_plays_and_resumes_its_own_module_beside_another_of_that_name(command, monkeypatch):
    for name, wage in (("a", 1), ("b", 2)):
        project(name, wage)
        command(f"train task={name}/wage.py {SMALL} run_dir={name}/run")
    monkeypatch.chdir("b")
    _, out, err = command("eval ../a/run --trust-code --json")
    assert json.loads(out)["return"] == 1.5 and "changed" not in err
    assert command("resume ../a/run frames=64 --trust-code")[0] == 0
    assert marl.Run("../a/run").summary["eval"]["return"] == 1.5
    policies = [marl.load(run, trust_code=True) for run in ("run", "../a/run")]
    assert [marl.evaluate(policy)["return"] for policy in policies] == [2.5, 1.5]


@pytest.mark.slow
@pytest.mark.parametrize("alone", [False, True])
def test_a_run_that_has_moved_resumes_with_its_code_or_without(command, monkeypatch, alone):
    project("study")
    Path("study/wage.py").write_text(GAME.replace("bonus = float(", "bonus = 0  # "))
    for name, frames in (("whole", 64), ("study/run", 32)):
        command(f"train task=study/wage.py {SMALL} frames={frames} eval.every=32 run_dir={name}")
    Path("study").rename("moved")
    if alone:
        Path("moved/wage.py").unlink()
    assert command("resume moved/run frames=64 --trust-code")[0] == 0
    assert_identical_runs(marl.Run("whole"), marl.Run("moved/run"))


@pytest.mark.slow
def test_a_sweep_names_the_changed_file_and_its_report_keeps_the_versions_apart(command, capsys):
    project(".")
    sweep = f"train -m task=wage.py {SMALL} run_dir=sweep seed="
    assert command(sweep + "0,1")[0] == 0
    project(".", wage=100)
    code, out, _ = command(sweep + "1,2")
    assert code == 1 and "2 refused" in out and out.count("refused: rules/rates.py has changed") == 2
    command(f"train task=wage.py {SMALL} run_dir=other")
    table = marl.load_results("sweep", "other").dropna(subset="return")
    assert sorted(table.groupby("stratum")["return"].agg(list)) == [[1.5, 1.5], [100.5]]
    assert "rules/rates.py is not the same in all runs" in capsys.readouterr().err


@pytest.mark.slow
def test_a_sweep_notices_that_its_table_has_changed(cli):
    rows = [f"{i % 5},{i // 5}" for i in range(60)]
    Path("things.csv").write_text("\n".join(["a,b", *rows]))
    sweep = f"train -m task.path=things.csv task.n_candidates=2 {SMALL} run_dir=sweep seed=0,1"
    assert cli(sweep)[0] == 0
    Path("things.csv").write_text("\n".join(["a,b", *rows[1:]]))
    code, out, _ = cli(sweep)
    assert code == 1 and "things.csv has changed" in out and "already finished" not in out


def test_a_file_that_a_users_task_names_is_fingerprinted(command):
    project(".")
    command(f"train task=wage.py task.table=bonus.txt {SMALL} run_dir=run")
    Path("bonus.txt").write_text("7")
    code, _, err = command("eval run --trust-code")
    assert code == 1 and "bonus.txt has changed" in err
    for consent in ("--accept-changes", "task.table=bonus.txt", "task.table=unused.py"):
        assert json.loads(command(f"eval run {consent} --trust-code --json")[1])["return"] == 8
    assert command("resume run frames=64 --trust-code")[0] == 1
    assert "--accept-changes" in command("export run --out out --trust-code")[2]
    assert command("export run --out out --trust-code --accept-changes")[0] == 0


class Editor(marl.Callback):
    def on_end(self, training):
        Path("bonus.txt").write_text("7")


def test_a_file_that_changes_during_training_gives_no_test_score(brief):
    project(".")
    with pytest.raises(marl.UserError, match=r"bonus\.txt has changed"):
        brief("wage.py", callbacks=[Editor()], run_dir="run", **{"task.table": "bonus.txt"})
    assert marl.Run("run").summary["eval"] is None


def test_a_copy_is_not_imported_for_a_run_that_names_no_code(brief):
    run = brief()
    (run.dir / "source/marl/games").mkdir(parents=True)
    (run.dir / "source/marl/games/referential.py").write_text("raise SystemExit")
    record = {"files": {"marl/games/referential.py": "0"}, "data": {}, "homes": {}}
    (run.dir / "source.json").write_text(json.dumps(record))
    assert marl.evaluate(marl.load(run)) == run.summary["eval"]


def test_a_task_that_is_given_again_must_be_the_same(brief):
    run = brief(Referential(noise=0.1))
    with pytest.raises(marl.UserError, match=r"task\.noise=0\.1, but the given task has 0\.9"):
        marl.resume(run, frames=96, task=Referential(noise=0.9))
    assert marl.resume(run, frames=96, task=Referential(noise=0.1)).config["task"]["noise"] == 0.1


@pytest.mark.parametrize(
    ("bytecode", "trained_before", "name", "text"),
    [
        (True, False, "rules/rates.py", "WAGE = 50 + 50\n"),
        (False, True, "rules/rates.py", "WAGE = 50 + 50\n"),
        (False, False, "rules/rates.py", "WAGE = 100\n"),
        (False, False, "wage.py", GAME.replace("WAGE + bonus", "100 * WAGE + bonus")),
    ],
    ids=["bytecode", "second run", "constant", "method"],
)
def test_a_file_that_was_edited_after_its_import_is_refused(brief, monkeypatch, bytecode, trained_before, name, text):
    project(".")
    monkeypatch.setattr(sys, "dont_write_bytecode", not bytecode)
    monkeypatch.syspath_prepend(Path.cwd())
    importlib.import_module("wage"), importlib.import_module("rules.pay")
    if trained_before:
        brief("wage.py")
    before = Path(name).read_text()
    Path(name).write_text(text)
    with pytest.raises(marl.UserError, match=f"{name} was edited after Python imported it"):
        brief("wage.py")
    Path(name).write_text(before)
    assert brief("wage.py").summary["eval"]["return"] == 1.5


@pytest.mark.slow
def test_of_a_script_only_the_definitions_that_a_run_uses_count():
    script = "from marl.runs.sources import *\nimport json\nRATE = {}\ndef pay(): return RATE\nclass Game: f = pay\n"
    script += "SEED = {}\nprint(find_sources(['__main__.Game'], [], [], []).record())\n"
    records = []
    for rate, seed in ((1, 0), (1, 5), (2, 0)):
        Path("script.py").write_text(script.format(rate, seed))
        records.append(subprocess.run([sys.executable, "script.py"], check=True, capture_output=True).stdout)
    assert records[0] == records[1] != records[2]
