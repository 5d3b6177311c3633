"""`task=unity`: the real mlagents-envs client, against the stand-in player of `tests/support/unity_player.py`."""

import json
import multiprocessing
import os
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch

import marl
from marl.envs.tasks import open_env
from marl.export.unity import UnitySignature
from tests.support.interpreters import ROOT, UNITY, needs_unity, survivors, wait_until

STAND_IN = ROOT / "tests/support/unity_player.py"
SENSOR = ("observation", "unity_sensor_1")


@pytest.fixture(autouse=True)
def build(in_own_folder):
    Path("Range.x86_64").write_text(f'#!/bin/sh\nexec "{UNITY}" "{STAND_IN}" "$@"\n')
    Path("Range.x86_64").chmod(0o755)


def archer(id, sees, reward=0, **more):
    return {"behavior": "Archer?team=0", "id": id, "sensors": [{"colour": 1}, [sees]], "reward": reward, **more}


def walker(id, sees, reward=0, **more):
    return {"behavior": "Walker?team=1", "id": id, "sensors": [[0, 0], [sees]], "reward": reward, **more}


SCRIPT = [
    [archer(7, 1, 99, masked=[0, 4]), archer(3, 2), walker(9, 3), archer(8, 0, 99, done=True)],
    [archer(7, 4, 1, group_reward=10, statistics={"wind": 2})],
    [archer(3, 5, 2, done=True)],  # Between decisions.
    [archer(3, 6, 99), walker(9, 7, 3, done=True)],
    [archer(7, 8, 4, done=True, interrupted=True), archer(7, 9), archer(3, 10, 5), walker(11, 11)],
    [archer(7, 12, 6, done=True), archer(3, 13, 7, done=True), walker(11, 14, 8, done=True, statistics={"wind": 5})],
]


def scripted(script=SCRIPT, **keys):
    Path("script.json").write_text(json.dumps(script))
    return marl.Unity(**{"python": UNITY, "player": "Range", "arguments": ["--script", "script.json"]} | keys)


def received(key):
    return [own[key] for own in map(json.loads, Path("received.jsonl").read_text().splitlines()) if key in own]


def played(task, steps, split="train"):
    env = open_env(task, 1, torch.device("cpu"), split)
    rollout = env.rollout(steps, break_when_any_done=False)[0]
    metrics = env.metrics(rollout[-1:])
    env.close()
    return rollout, metrics


def columns(step, *key):
    """`[time, agent]`: the two archers, then the walker."""
    return torch.cat([step[group][key].flatten(1) for group in ("Archer", "Walker_team1")], 1).int().tolist()


@needs_unity
@pytest.mark.slow
def test_agents_decide_end_and_come_back_at_their_own_times():
    task = scripted(time_scale=5, parameters={"wind": 0.5}, graphics=False)
    rollout, metrics = played(task, 4)
    after = rollout["next"]
    # One that waits shows its last observation, and an empty slot shows zeros.
    assert columns(rollout, *SENSOR) == [[2, 1, 3], [2, 4, 3], [6, 4, 7], [10, 9, 11]]
    assert columns(rollout, "active") == [[1, 1, 1], [0, 1, 0], [1, 0, 0], [1, 1, 1]]
    assert columns(after, "reward") == [[0, 11, 0], [2, 0, 3], [5, 4, 0], [7, 6, 8]]
    assert columns(after, "left") == [[0, 0, 0], [1, 0, 1], [0, 0, 1], [1, 1, 1]]
    # The interrupted archer is valued by its last observation, and the next episode goes on from there.
    assert columns(after, *SENSOR)[2] == [10, 8, 0]
    assert after["truncated"].flatten().tolist() == [False, False, True, False]
    assert after["terminated"].flatten().tolist() == [False, False, False, True]
    assert len(received("reset")) == len(received("seed")) == len(received("quit")) == 2  # With the survey's.

    assert rollout["Archer", "action_mask", "discrete"][0].int().tolist() == [
        [[1, 1, 1], [1, 1, 0]],
        [[0, 1, 1], [1, 0, 0]],
    ]
    camera = rollout["Archer", "observation", "unity_sensor_0"][0, 0]
    assert camera.shape == (3, 6, 8) and camera.mean((1, 2)).tolist() == [0, 1, 0]
    actions = rollout[0]["Archer", "action"]
    assert received("actions")[-4] == {
        "3": [actions["continuous"][0].tolist(), actions["discrete"][0].tolist()],
        "7": [actions["continuous"][1].tolist(), actions["discrete"][1].tolist()],
        "9": [[], rollout["Walker_team1", "action", "discrete"][0, 0].tolist()],
    }
    assert (metrics["wind"].item(), metrics["cumulative_reward/Archer"].item()) == (5, (5 + 7 + 6) / 2)
    assert (received("time_scale")[-1], received("parameter")[-1], received("channel")) == (5, ["wind", 0.5], [])
    assert (received("window")[-1], received("quality")[-1]) == ([84, 84], [5])
    assert "-nographics" in received("arguments")[-1] and not survivors()

    # An evaluation needs no values, so its episode goes on.
    after = played(task, 4, "test")[0]["next"]
    assert after["done"].flatten().tolist() == [False, False, False, True]
    assert (columns(after, *SENSOR)[2], columns(after, "left")[2]) == ([10, 9, 11], [0, 1, 0])


@needs_unity
@pytest.mark.slow
def test_statistics_are_aggregated_as_the_scene_asks():
    def recording(x):
        return [walker(0, 0, statistics={"mean": [x, 0], "latest": [x, 1], "sum": [x, 2]})]

    script = [[walker(0, 0)], recording(1), recording(5), [walker(0, 0)], [walker(0, 0, statistics={"rare": [1, 2]})]]
    metrics = played(scripted(script), 3, "test")[1]
    assert [metrics[name].item() for name in ("mean", "latest", "sum", "rare")] == [3, 5, 6, 0]


@needs_unity
@pytest.mark.slow
def test_a_sensor_has_its_channels_first_and_one_that_shows_nothing_needs_graphics(cli):
    scripted([[{"behavior": "3DBall?team=0", "id": 0, "sensors": [np.zeros((7, 5, 5)).tolist()]}]])
    keys = f"task=unity task.python={UNITY} task.player=Range task.arguments=[--script,script.json] task.max_steps=2"
    line = f"train {keys} task.agents.3DBall=6 num_envs=1 frames=1 algo.steps=4 eval.episodes=1 device=cpu run_dir=run"
    assert "Set task.graphics=true" in cli(f"{line} task.graphics=false")[2]
    assert "Agents: 3DBall x6" in cli(line)[2]
    weights = marl.load("run").state_dict().values()
    assert [7, 3, 3] in [list(x.shape[-3:]) for x in weights]


@needs_unity
@pytest.mark.slow
def test_a_memory_is_exported_only_if_it_runs_in_unity_as_it_did_in_training(brief):
    def export(script):
        keys = {"num_envs": 1, "frames": 8, "eval.episodes": 1, "model.hidden": [4], "algo.minibatches": 1}
        return marl.export_policy(
            brief(scripted(script, max_steps=4), "ippo", model="gru", **keys), "out", format="unity"
        )

    together = [walker(0, 1), walker(1, 2)]
    for other in ([walker(0, 1)], [walker(1, 2, done=True), *together]):
        with pytest.raises(marl.UserError, match="Train with model=mlp"):
            export([together, other])
    assert "recurrent_in" in export([together])["Walker_team1"]["inputs"]


@needs_unity
@pytest.mark.slow
def test_players_have_their_own_seeds_and_ports_on_the_loopback_interface_only():
    env = marl.make_env(scripted([[walker(0, 0)]], max_steps=2, agents={"Walker_team1": 2}), 2)
    after = env.rollout(4, break_when_any_done=False)["next"]
    assert after["truncated"].flatten(1).tolist() == [[False, True] * 2] * 2
    assert after["Walker_team1", "active"][0].tolist() == [[True, False]] * 4
    assert len(set(received("seed"))) == 3 and len(received("reset")) == 3
    tables = [path.read_text() for name in ("tcp", "tcp6") if (path := Path("/proc/net", name)).exists()]
    listening = [line.split()[1] for table in tables for line in table.splitlines() if line.split()[3] == "0A"]
    for port in received("port")[-2:] if tables else ():
        (address,) = (own for own in listening if own.endswith(f":{port:04X}"))
        assert address[:-5] in ("0100007F", "0000000000000000FFFF00000100007F")
    env.close()


@needs_unity
@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "message"),
    [("crash", "(?s)exit code 7.*bow is missing"), ("hang", "no answer for 8 seconds"), ("quit", "Unity has quit")],
)
def test_a_player_that_fails_is_named_and_leaves_no_process(fault, message):
    Path("armed").write_text(fault)
    with pytest.raises(marl.UserError, match=message):
        marl.make_env(scripted(timeout=8 if fault == "hang" else 300))
    wait_until(lambda: not survivors())


@needs_unity
@pytest.mark.slow
def test_an_agent_that_the_survey_missed_is_refused_unless_it_was_named():
    late = {"behavior": "Late?team=0", "id": 1, "sensors": [[1]]}
    script = [[walker(0, 0)]] * 210 + [[late]]
    env = marl.make_env(scripted(script))
    with pytest.raises(marl.UserError, match=r"task\.agents\.Late=N"):
        env.rollout(211)
    env.close()
    env = marl.make_env(scripted(script, agents={"Late": 3}))
    assert env.full_action_spec["Late", "action", "continuous"].shape == (1, 3, 2)
    env.close()


@needs_unity
@pytest.mark.slow
def test_one_press_of_play_serves_training_and_all_evaluations(brief):
    Path("script.json").write_text(json.dumps([[walker(0, 0, 1)]]))
    with socket.create_server(("127.0.0.1", 0)) as taken:
        task = marl.Unity(python=UNITY, port=taken.getsockname()[1], max_steps=5)
        with pytest.raises(marl.UserError, match="is in use"):
            marl.make_env(task)
    line = [UNITY, STAND_IN, "--mlagents-port", str(task.port), "--script", "script.json"]
    with subprocess.Popen(line, env=os.environ | {"AS_EDITOR": "1"}) as editor:
        try:
            run = brief(task, "ippo", num_envs=1, frames=16, **{"eval.every": 8, "eval.episodes": 2})
            assert editor.wait(60) == 0
        finally:
            editor.kill()
    assert run.summary["eval"]["return"] == 5 and len(received("seed")) == 1
    # The second rollout first ends the episode that the validation cut short after 3 steps, then plays one of 5.
    assert [row["train/return"] for row in run.metrics if "train/return" in row] == [5, 4]


def train_the_range():
    keys = {"algo.steps": 32, "algo.lr": 0.004, "algo.gamma": 0.5, "algo.epochs": 4, "algo.minibatches": 2}
    keys |= {"model.hidden": [32], "eval.every": 768, "eval.episodes": 2, "checkpoint.every": 256}
    task = marl.Unity(python=UNITY, player="Range.x86_64", max_steps=24)
    marl.train(task, "ippo", frames=768, num_envs=2, device="cpu", progress=False, run_dir="run", **keys)


@needs_unity
@pytest.mark.slow
def test_a_scene_is_learned_resumed_after_a_kill_and_exported(cli, capsys):
    process = multiprocessing.get_context("fork").Process(target=train_the_range)
    process.start()
    try:
        wait_until(lambda: Path("run/checkpoints/last.pt").exists() or not process.is_alive(), 600)
    finally:
        process.kill()
    process.join()
    assert process.exitcode == -9
    wait_until(lambda: not survivors())

    scores = marl.resume("run", trust_code=True).summary["eval"]
    assert "a Unity scene, which cannot be saved" in capsys.readouterr().err
    # Of 24 and 12. An archer gets 20 at best without its camera and 18 without its target, a walker 6 by guessing.
    assert scores["return/Archer"] > 21 and scores["return/Walker_team1"] > 11

    code, out, _ = cli("export run --out out --format unity --trust-code")
    assert code == 0 and "Sensors [[3, 6, 8], [1]], Continuous Actions 1, Discrete Branches [3, 2]" in out
    policy = marl.load("run", trust_code=True)
    env = marl.make_env(marl.Unity(python=UNITY, player="Range"))
    with torch.no_grad():
        rollout = env.rollout(9, policy, break_when_any_done=False)[0]
    for group, branches in (("Archer", [3, 2]), ("Walker_team1", [2])):
        rows = rollout[group][rollout[group, "active"]]
        inputs = {f"obs_{i}": rows["observation", f"unity_sensor_{i}"].numpy() for i in range(2)}
        masks = [rows["action_mask", "discrete"][:, i, :n] for i, n in enumerate(branches)]
        inputs["action_masks"] = torch.cat(masks, 1).float().numpy()
        for kind, expected in rows["action"].items():
            (got,) = onnxruntime.InferenceSession(f"out/{group}.onnx").run([f"{kind}_actions"], inputs)
            np.testing.assert_allclose(got, expected.numpy(), atol=1e-5)
    with pytest.raises(marl.UserError, match="differ by their index"):
        UnitySignature(marl.make_policy(env, **{"model.agent_id": True}).actors[0])
    env.close()


@needs_unity
@pytest.mark.slow
def test_a_scene_is_checked_with_an_added_channel(cli):
    scripted()
    keys = f"task=unity task.python={UNITY} task.player=Range task.arguments=[--script,script.json]"
    code, out, _ = cli(f"check {keys} channel.vocab_size=2")
    assert code == 0 and "Not checked" in out and "ok      a MAPPO policy takes only legal actions" in out


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("", "task.python is required"),
        ("task.python=x num_envs=2", "The editor is one env"),
        ("task.python=x task.player=x num_envs=33", "at most 32"),
        ("task.python=x task.graphics=false", "task.graphics is for a build"),
        ("task.python=x task.player=x task.port=6000", "task.port is for the editor"),
        ("task.python=x task.time_scale=0", "task.time_scale should"),
        ("task.python=x task.parameters.wind=strong", "task.parameters should"),
        ("task.python=x task.agents.Archer=0", "task.agents should"),
        ("task.python=x task.player=x", "Cannot start task.python"),
        (f"task.python={sys.executable} task.player=x num_envs=1", "pip install mlagents-envs==1.1.0"),
        pytest.param(f"task.python={UNITY} task.player=x num_envs=1", "Cannot start task.player", marks=needs_unity),
    ],
)
def test_a_wrong_key_is_refused(cli, keys, message):
    code, _, err = cli(f"train task=unity device=cpu {keys}")
    assert code == 1 and message in err
