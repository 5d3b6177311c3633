import errno
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from onnx import TensorProto
from onnx.helper import make_graph, make_model, make_node, make_opsetid, make_tensor_value_info

import marl
from marl.evaluation.evaluator import Evaluator
from marl.export.signature import Signature
from marl.export.verification import Comparison
from marl.randomness import Random
from tests.support import probes
from tests.support.shortcuts import always_output


class Branching(torch.nn.Module):
    def forward(self, x):
        return x if x.sum() > 0 else -x


def compare(policy, task, change):
    """With the policy itself in the file's place, and `change` applied to its inputs and outputs."""
    signature = Signature(policy.actors[0])
    comparison = Comparison(signature, lambda inputs: change(signature, inputs), policy.contract)
    Evaluator(task, "test", 8, Random.from_seeds([0]), 8)(policy, watch=comparison)
    return comparison


@pytest.mark.parametrize("error", [1e-3, torch.nan])
def test_a_continuous_action_that_is_off_fails(brief, error):
    def off(by):
        return lambda file, x: file(x) | {"action.move": file(x)["action.move"] + by}

    policy = marl.load(brief(probes.Hybrid()))
    assert compare(policy, probes.Hybrid(), off(5e-5)).difference == pytest.approx(5e-5, rel=0.01)
    with pytest.raises(marl.UserError, match=r"agent.action.move is not the policy's: it is off by (0.001|nan)"):
        compare(policy, probes.Hybrid(), off(error))


def test_another_discrete_action_passes_only_in_a_tie(brief):
    policy = marl.load(brief(probes.Constant()))
    always_output(policy.actors[0].body, [1, 1 - 1e-6, 0.99])
    counts = [compare(policy, probes.Constant(), lambda f, x, a=a: {"action": f(x)["action"] + a}) for a in (0, 1)]
    assert [(count.decisions, count.ties) for count in counts] == [(8, 0), (8, 8)]
    with pytest.raises(marl.UserError, match=r"agent.action is not the policy's: it is off by 0.01,"):
        compare(policy, probes.Constant(), lambda file, x: {"action": file(x)["action"] + 2})


def test_a_file_that_forgets_fails_even_if_its_actions_are_right(brief):
    policy = marl.load(brief(probes.Recall(), model="gru"))
    always_output(policy.actors[0].body, [1, 0])
    assert compare(policy, probes.Recall(), Signature.__call__).decisions == 32
    with pytest.raises(marl.UserError, match=r"agent.memory is not the policy's"):
        compare(policy, probes.Recall(), lambda file, x: file(x | {"memory": 0 * x["memory"]}))


def test_an_encoder_that_branches_on_values_is_refused_and_nothing_is_written(brief, capfd):
    run = brief(probes.Constant(), **{"model.encoder": Branching})
    capfd.readouterr()
    with pytest.raises(
        marl.UserError, match=r"(?s)'agent' cannot be written as ONNX: .*data-dependent.*torch.where"
    ) as e:
        marl.export_policy(run, "out")
    assert not Path("out").exists() and capfd.readouterr() == ("", "")
    assert e.match(r"test_refusals\.py, line \d+: return x if x\.sum\(\) > 0")


class Counting(torch.nn.Module):
    def __init__(self, count):
        super().__init__()
        self.count = count

    def forward(self, x):
        return torch.cat([x, torch.ones(self.count(x), 2)], 1)


@pytest.mark.slow
def test_rows_may_be_counted_by_len_and_a_line_that_fixes_their_number_is_named(brief):
    def export(count):
        return marl.export_policy(brief(probes.Constant(), **{"model.encoder": lambda: Counting(count)}), "out")

    assert export(lambda x: len(x))["agent"]["inputs"]["observation"]["shape"] == ["batch", 1]
    with pytest.raises(
        marl.UserError, match=r"rows into a Python integer \(test_refusals.py, line \d+: .*int\(x.shape"
    ):
        export(lambda x: int(x.shape[0]))


@pytest.fixture
def quick(brief, monkeypatch):
    """A run of `Constant`, whose greedy action never changes, and a stand-in for the seconds of tracing."""
    run = brief(probes.Constant(), run_dir="run")

    def trace(signature, inputs):
        action = onnx.numpy_helper.from_array(signature(inputs)["action"][:1].numpy().astype(np.int64))
        nodes = [
            make_node("Shape", ["observation"], ["rows"], end=1),
            make_node("ConstantOfShape", ["rows"], ["action"], value=action),
        ]
        seen = make_tensor_value_info("observation", TensorProto.FLOAT, ["batch", 1])
        graph = make_graph(nodes, "g", [seen], [make_tensor_value_info("action", TensorProto.INT64, ["batch"])])
        return make_model(graph, opset_imports=[make_opsetid("", 18)], ir_version=10)

    monkeypatch.setattr("marl.export.files.trace", trace)
    return run


def test_only_an_earlier_export_is_replaced(quick, cli):
    Path("out").mkdir()
    Path("out/agent.onnx").write_text("mine")
    for description in (None, "{", "[1]", '{"producer": "me"}'):
        if description:
            Path("out/agent.json").write_text(description)
        code, _, err = cli("export run --out out")
        assert code == 1 and "agent.onnx is not from an earlier export" in err
    assert Path("out/agent.onnx").read_text() == "mine"
    assert "is not a folder" in cli("export run --out out/agent.onnx")[2]
    assert "Cannot write the export" in cli("export run --out out/agent.onnx/below")[2]
    assert cli("export run --out .")[0] == cli("export run --out . --checkpoint last")[0] == 0
    assert '"checkpoint": "last"' in Path("agent.json").read_text()


def test_a_full_disk_leaves_the_earlier_export_whole(quick, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    marl.export_policy(quick, "out")
    before = {path: path.read_bytes() for path in Path("out").iterdir()}
    monkeypatch.setattr("os.fsync", full)
    with pytest.raises(marl.UserError, match="Cannot write the export to out: No space left"):
        marl.export_policy(quick, "out", checkpoint="last")
    assert {path: path.read_bytes() for path in Path("out").iterdir()} == before


def test_bad_arguments_are_named(quick):
    with pytest.raises(marl.UserError, match="format should be 'onnx' or 'unity'"):
        marl.export_policy(quick, "out", format="tflite")
    with pytest.raises(marl.UserError, match="when the policy was trained"):
        marl.export_policy(quick, "out", task=probes.Hybrid())


def test_a_groups_name_cannot_lead_out_of_the_folder(brief):
    class Escaping(probes.Constant):
        def specs(self):
            return {"a/b": super().specs()["agent"]}

        def observe(self, state):
            return {"a/b": super().observe(state)["agent"]}

    with pytest.raises(marl.UserError, match="'a/b' cannot be the name of a file"):
        marl.export_policy(brief(Escaping()), "out")


@pytest.mark.parametrize("module", ["onnx", "onnxscript", "onnxruntime"])
def test_a_missing_extra_names_its_install_command(brief, cli, monkeypatch, module):
    monkeypatch.setitem(sys.modules, module, None)
    code, _, err = cli(f"export {brief(frames=0).dir} --out out")
    assert code == 1 and "pip install '.[export]'" in err
