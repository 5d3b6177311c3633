"""An export takes seconds, so each case joins many models and heads."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import onnx
import pytest

import marl
from marl.config.choices import choices
from marl.config.compose import compose
from marl.runs.locating import locate
from marl.specs.layout import flag
from tests.support.exports import Everything, assert_agrees, shaken
from tests.support.picking import Busy, rising
from tests.support.probes import Walk

SCRIPT = Path(__file__).parents[2] / "experiments" / "play_exported.py"
ENDS = {"vocab_size": 3, "message_length": 2, "variable_length": True}
SMALL = {"model.hidden": [16], "model.embedding": 8, "model.message_size": 8, "model.attention_layers": 1}


def model(name, speaker, listener, **options):
    return {"model": name} | {f"model.{k}": v for k, v in {"speaker": speaker, "listener": listener, **options}.items()}


CASES = {
    "mappo": (Everything(), "onnx", ENDS, model("lstm", "gru", "mlp", normalise=True)),
    "maddpg": (Everything(), "unity", ENDS, model("gru", "mlp", "transformer", normalise=True)),
    "qmix": (Walk(), "onnx", ENDS, model("mlp", "transformer", "gru", activation="silu")),
    "dial": (Walk(), "unity", {"vocab_size": 3}, model("mlp", "lstm", "lstm", agent_id=True, activation="tanh")),
    "isac": (Walk(), "onnx", None, model("gru", "mlp", "mlp", share_parameters=False)),
}


def test_the_cases_have_every_algorithms_kind_of_policy():
    style = {name: locate(compose([f"algo={name}"])["algo"]["_target_"]).style for name in choices("algo")}
    assert {style[name] for name in CASES} == set(style.values())


@pytest.mark.parametrize("algo", CASES)
@pytest.mark.slow
def test_an_export_agrees_with_its_policy_over_whole_episodes(brief, algo):
    task, format, channel, config = CASES[algo]
    run = shaken(brief(task, algo, channel=channel, **SMALL | config))
    ((name, about),) = marl.export_policy(run, "out", format=format).items()
    assert about["verified"]["decisions"] > 8 and about["verified"]["difference"] < 1e-5
    assert sorted(path.name for path in Path("out").iterdir()) == [f"{name}.json", f"{name}.onnx"]
    batch = assert_agrees(run, "out", marl.make_env(task, 7, channel=channel))
    actions = batch[name].select("action").values(True, True)
    varied = [len(x[batch[name, "active"]].unique(dim=0)) > 1 for x in actions]
    assert sum(varied) > len(varied) / 2


class Padded(Busy):
    """`Busy` with padding, an item mask and a rule, so that the picks often run out."""

    def specs(self):
        crew = super().specs()["crew"]
        seen = {**crew.observation, "items_mask": flag(5)}
        return {"crew": marl.Agents(seen, {**crew.action, "take": marl.picks(5, 3)}, 2, pick_mask=rising)}

    def step(self, state, actions, rng):
        return marl.Step(self.reset(rng), actions["crew"]["take"].sum(-1).float())

    def observe(self, state):
        return {"crew": {**state, "items_mask": state["items"][..., 0] <= state["items"][..., 0].amin(-1, True) + 0.7}}

    def action_mask(self, state):
        return {"crew": {"take": state["items"][..., 0] > 0.1}}


@pytest.mark.slow
def test_picks_are_exported_as_one_loop_and_refused_for_unity(brief):
    run = brief(Padded(), "reinforce", **SMALL)
    with pytest.raises(marl.UserError, match=r"Unity cannot run crew.action.take: .* Loop .* --format onnx"):
        marl.export_policy(run, "out", format="unity")
    assert not Path("out").exists()
    marl.export_policy(run, "out")
    picks = assert_agrees(run, "out", marl.make_env(Padded(), 7), steps=10)["crew", "action", "take"]
    assert picks.unique().tolist() == [-1, 0, 1, 2, 3, 4]
    assert [node.op_type for node in onnx.load("out/crew.onnx").graph.node].count("Loop") == 1
    assert b".py" not in Path("out/crew.onnx").read_bytes()


@pytest.mark.slow
def test_onnxruntime_and_numpy_alone_get_the_success_of_marl_eval(cli):
    imports = [
        node for node in ast.walk(ast.parse(SCRIPT.read_text())) if isinstance(node, ast.Import | ast.ImportFrom)
    ]
    assert [ast.unparse(node) for node in imports] == ["import numpy as np", "import onnxruntime"]
    run = marl.train(frames=200_000, run_dir="run", device="cpu", compile=False, progress=False)
    code, out, err = cli("export run --out exported")
    assert (code, err) == (0, "") and out.count("Agrees with the policy on 100 decisions in 100 episodes") == 2
    assert "in  observation.candidates: float32 [batch, 5, 12]" in out and "out action: int64 [batch, 2]" in out
    cli("record run --episodes 4000 --gif-episodes 0 --out rounds")
    printed = subprocess.run([sys.executable, SCRIPT], check=True, capture_output=True, text=True).stdout
    success = float(re.fullmatch(r"4000 rounds: success (.*)\n", printed)[1])
    # Well above chance and short of perfect, so that being equal means something.
    assert success == marl.evaluate(marl.load(run))["success"] and 0.3 < success < 1
