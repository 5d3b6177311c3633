"""A project folder of format 2. Nothing in it is ever made anew.

Each run's `next_row.json` is the first row that the commit which stored it wrote on resuming it.
"""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest

import marl
from tests.support.stored_runs import assert_scores_as_stored

STORED = Path(__file__).with_name("v2")
RUNS = ["messages", "partner", "qmix", "ic3net", "own_code", "table", "cartpole", "stack/seed_0", "stack/seed_1"]


@pytest.fixture(autouse=True)
def project():
    """The project was stored in /home/me/study, and has been moved here."""
    shutil.copytree(STORED, Path.cwd(), dirs_exist_ok=True)
    config = Path("table/config.yaml")
    config.write_text(config.read_text().replace("/home/me/study", str(Path.cwd())))


@pytest.mark.parametrize("folder", RUNS)
def test_a_stored_run_scores_what_it_scored_and_goes_on_as_it_would_have(folder):
    if folder == "cartpole":
        pytest.importorskip("gymnasium")
    stored = marl.Run(folder)
    before, scores = stored.metrics, stored.summary["eval"]
    assert json.loads(Path(folder, "summary.json").read_bytes())["format_version"] == 2
    assert marl.evaluate(marl.load(folder, trust_code=True)) == pytest.approx(scores, abs=1e-4)
    run = marl.resume(folder, frames=48, trust_code=True)
    assert run.summary["status"] == "finished" and run.metrics[: len(before)] == before
    expected = json.loads(Path(folder, "next_row.json").read_bytes())
    assert {key: run.metrics[len(before)][key] for key in expected} == pytest.approx(expected, rel=1e-3, abs=1e-5)


def test_a_stored_sweep_is_reported():
    runs = marl.load_results("sweep")
    assert dict(zip(runs["seed"], runs["status"], strict=True)) == {0: "finished", 1: "finished"}
    assert_scores_as_stored("sweep/seed=1")


def test_a_stored_recording_agrees_with_its_table():
    steps, table = marl.load_recording("recording"), pd.read_csv("recording/steps.csv")
    rewards = table[table.agent == "listener"].reward.tolist()
    assert len(steps) == 8 and steps["next", "listener", "reward"].flatten().tolist() == pytest.approx(rewards)


def test_a_stored_export_says_what_its_run_says():
    onnxruntime = pytest.importorskip("onnxruntime")
    assert json.loads(Path("export/speaker.json").read_bytes())["format_version"] == 2
    step = marl.make_env("referential", 16, vocab_size=4).reset()
    session = onnxruntime.InferenceSession("export/speaker.onnx")
    (message,) = session.run(["action"], {"observation": step["speaker", "observation"][:, 0].numpy()})
    assert message.tolist() == marl.load("messages")(step)["speaker", "action"][:, 0].tolist()
