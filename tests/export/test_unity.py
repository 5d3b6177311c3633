import dataclasses

import numpy as np
import onnx
import onnx.parser
import onnxruntime
import pytest
import torch

import marl
from experiments.scripted_bird import successes
from marl.export.opset import lower
from marl.export.runtime import Runtime
from marl.export.unity_check import Behavior, problems

AGENT = Behavior(sensors=[(2,)], continuous=2, branches=[3])
MODEL = """
<ir_version: 8, opset_import: ["": 15]>
agent (float[batch, 2] obs_0, float[batch, 3] action_masks, float[batch, 1, 4] recurrent_in) => (
    float[1] version_number, float[1] memory_size, float[batch, 1, 4] recurrent_out,
    float[batch, 2] continuous_actions, float[batch, 2] deterministic_continuous_actions,
    int64[batch, 1] discrete_actions, int64[batch, 1] deterministic_discrete_actions,
    float[1] continuous_action_output_shape, float[1, 1] discrete_action_output_shape
) {
    version_number = Constant <value = float[1] {3}> ()
    memory_size = Constant <value = float[1] {4}> ()
    continuous_action_output_shape = Constant <value = float[1] {2}> ()
    discrete_action_output_shape = Constant <value = float[1, 1] {3}> ()
    recurrent_out = Relu(recurrent_in)
    continuous_actions = Tanh(obs_0)
    deterministic_continuous_actions = Identity(continuous_actions)
    choice = ArgMax <axis = 1> (action_masks)
    discrete_actions = Identity(choice)
    deterministic_discrete_actions = Identity(choice)
}
"""


@pytest.mark.slow
def test_a_trained_bird_rivals_the_scripted_one_and_passes_the_validator_with_all_outputs_only():
    frames = {"frames": 60_000, "algo.anneal_frames": 60_000, "eval.episodes": 100}
    run = marl.train("hummingbird", device="cpu", compile=False, progress=False, **frames)
    bird = marl.load(run)
    trained, scripted = successes(bird)
    assert scripted > 0.7 and trained >= 0.8 * scripted

    about = marl.export_policy(run, "out", format="unity")["bird"]
    assert about["behavior_parameters"] == {
        "vector_observation_size": 12,
        "continuous_actions": 3,
        "discrete_branches": [2],
    }
    assert about["opset"] == 15 and about["verified"]["difference"] < 1e-5 and len(about["outputs"]) == 8
    behavior = Behavior([(12,)], 3, [2])
    assert problems(onnx.load("out/bird.onnx"), behavior) == []
    for i, name in enumerate(about["outputs"]):
        model = onnx.load("out/bird.onnx")
        del model.graph.output[i]
        assert problems(model, behavior) == [f"The output {name} is missing."]

    # The game has no masks, but a Unity agent may set them.
    feed = {"obs_0": np.zeros((2, 12), np.float32), "action_masks": np.eye(2, dtype=np.float32)}
    assert onnxruntime.InferenceSession("out/bird.onnx").run(["discrete_actions"], feed)[0].tolist() == [[0], [1]]


@pytest.mark.parametrize(
    ("changes", "problem"),
    [
        ({'"": 15': '"": 18'}, "The opset is 18"),
        ({"Tanh": "Mish"}, "no operator Mish"),
        ({"value = float[1] {3}": "value_floats = [3.0]"}, "not from `value_floats`"),
        ({"Relu": "MaxPool <kernel_shape = [1], ceil_mode = 1>"}, "ceil_mode=1 in MaxPool"),
        ({"Relu": "AveragePool <kernel_shape = [3], pads = [1, 1], count_include_pad = 1>"}, "count_include_pad=1"),
        ({"Tanh(obs_0)": "Tanh(nothing)"}, "not valid ONNX"),
        ({"float[1] {3}": "float[1] {2}"}, "version_number must be [3]"),
        ({"float[1] version": "int64[1] version", "float[1] {3}": "int64[1] {3}"}, "[3] in float32"),
        ({"float[1] {4}": "float[1] {5}"}, "recurrent_in must have shape [1, 5]"),
        ({"float[1] {4}": "float[1] {0}"}, "input recurrent_in is not one that this agent gives"),
        ({"recurrent_out": "state"}, "The output recurrent_out is missing"),
        ({"action_masks": "masks"}, "The input action_masks is missing"),
        ({"obs_0": "obs_1"}, "The input obs_0 is missing"),
        ({"float[batch, 2] obs_0": "float[1, 2] obs_0"}, "obs_0 must be float32, and its first dimension a batch"),
        ({"float[batch, 3] action": "int64[batch, 3] action"}, "action_masks must be float32"),
        ({"int64[batch": "float[batch", "Identity(choice)": "Cast <to = 1> (choice)"}, "must hold integers"),
        ({"Tanh(obs_0)": "ReduceMax <axes = [0]> (obs_0)"}, "continuous_actions must have a row for each agent"),
    ],
)
def test_the_validator_names_what_is_wrong(changes, problem):
    text = MODEL
    assert problems(onnx.parser.parse_model(text), AGENT) == []
    for old, new in changes.items():
        text = text.replace(old, new)
    assert problem in "\n".join(problems(onnx.parser.parse_model(text), AGENT))


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        ({"sensors": [(3,)]}, "obs_0 must have shape [3]"),
        ({"continuous": 1}, "continuous_action_output_shape must be [1]"),
        ({"branches": [1, 2]}, "discrete_action_output_shape must be [1, 2]"),
    ],
)
def test_the_validator_compares_the_model_with_the_agent(change, problem):
    assert problem in "\n".join(problems(onnx.parser.parse_model(MODEL), dataclasses.replace(AGENT, **change)))


@pytest.mark.slow
def test_an_encoder_with_an_operator_that_unity_lacks_is_refused(brief, cli):
    brief("hummingbird", run_dir="run", **{"model.encoder": torch.nn.Mish})
    code, out, err = cli("export run --out out --format unity")
    assert (code, out) == (1, "") and "Unity cannot run the network of 'bird'" in err and "no operator Mish" in err


def test_lowering_the_opset_keeps_the_values():
    model = onnx.parser.parse_model("""
    <ir_version: 10, opset_import: ["": 18]>
    g (float[batch, 5] x) => (float[batch, 3] left, float[batch, 2] right, float[batch] most)
    <float[5] scale = {1, 2, 3, 4, 5}, float[5] bias = {5, 4, 3, 2, 1}, int64[1] axes = {1}> {
        normed = LayerNormalization <epsilon = 0.1> (x, scale, bias)
        left, right = Split <axis = 1, num_outputs = 2> (normed)
        most = ReduceMax <keepdims = 0> (normed, axes)
    }""")
    inputs = {"x": torch.randn(4, 5, generator=torch.Generator().manual_seed(0))}
    before = Runtime(model)(inputs)
    torch.testing.assert_close(Runtime(lower(model))(inputs), before)
    assert model.opset_import[0].version == 15
