import json
import tracemalloc
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from torchrl.data import LazyTensorStorage, ReplayBuffer, SliceSampler

import marl

COUNTDOWN = '''
import torch
from torchrl.data import Categorical, OneHot, Unbounded

import marl


class Countdown(marl.Game):
    """Counts down from 1, 2 or 3, and pays the number. The time limit cuts off a count from 3."""

    max_steps = 2
    width: int = 1
    messages = ("counter.action.say",)

    def specs(self):
        seen = {"left": Categorical(4), "wide": Unbounded(self.width)}
        return {"counter": marl.Agents(seen, {"say": Categorical(3), "hand": OneHot(2)}, n=2)}

    def reset(self, rng):
        start = 1 + rng.integers(3)
        return {"start": start, "left": start}

    def step(self, state, actions, rng):
        return marl.Step({**state, "left": state["left"] - 1}, state["left"], terminated=state["left"] == 1)

    def observe(self, state):
        left = state["left"][:, None].expand(-1, 2)
        return {"counter": {"left": left, "wide": (left[..., None] / 3).expand(-1, -1, self.width)}}

    def attributes(self):
        return {"a_b & 5%": ["=1+1", "<script>", 'caf\\u00e9, "x"\\n']}

    def meaning(self, state):
        return state["start"][:, None] - 1
'''


@pytest.fixture
def record(cli):
    Path("countdown.py").write_text(COUNTDOWN)

    def run(line, out="out", gif=0):
        code, _, err = cli(f"record {line} --out {out} --gif-episodes {gif}")
        assert code == 0, err
        return marl.load_recording(out), pd.read_csv(f"{out}/steps.csv", dtype={"message": str})

    return run


def test_episodes_are_whole_and_in_order_though_they_outnumber_the_envs(record, monkeypatch):
    monkeypatch.setattr("marl.evaluation.evaluator.MAX_ENVS", 4)
    monkeypatch.setattr("marl.analysis.recording.CHUNK_BYTES", 500)
    steps, table = record("task=countdown.py --episodes 23")
    starts = (steps["meaning"][steps["is_init"][:, 0], 0] + 1).tolist()
    assert len(starts) == 23 and set(starts) == {1, 2, 3}
    expected = [(episode, t, start - t) for episode, start in enumerate(starts) for t in range(min(start, 2))]
    left = steps["counter", "observation", "left"][:, 0]
    assert torch.stack([steps["episode"], steps["step"], left], 1).tolist() == list(map(list, expected))
    assert torch.equal(steps["next", "counter", "observation", "left"][:, 0], left - 1)
    for agent in (0, 1):
        own = table[table.agent == f"counter_{agent}"]
        assert list(zip(own.episode, own.step, own.reward, strict=True)) == expected
        assert own.ending.dropna().tolist() == ["truncated" if start == 3 else "terminated" for start in starts]
        assert own.message.astype(int).tolist() == steps["counter", "action", "say"][:, agent].tolist()
        assert own["action.hand"].tolist() == steps["counter", "action", "hand"][:, agent].long().argmax(-1).tolist()
        assert np.array_equal(own["observation.wide"].astype(np.float32), left / 3)


def test_users_text_stays_text_in_the_table(record):
    _, table = record("task=countdown.py --episodes 20")
    assert set(table["meaning.a_b & 5%"]) == {"'=1+1", "<script>", '\'café, "x"\\x0a'}


def test_a_runs_recording_holds_the_episodes_that_eval_scores(brief, record):
    run = brief(run_dir="algo=mappo", **{"task.variable_length": True, "task.vocab_size": 3, "task.message_length": 4})
    steps, table = record("algo=mappo --episodes 8", gif=2)
    assert table[table.agent == "listener"].success.mean() == run.summary["eval"]["success"]
    assert Image.open("out/episodes.gif").n_frames == 2 * 3
    replayed = marl.load(run)(steps.exclude(("speaker", "action"), ("listener", "action")))
    assert all(torch.equal(replayed[name, "action"], steps[name, "action"]) for name in ("speaker", "listener"))
    assert table[table.active == 0][["action", "message"]].isna().all(axis=None)


def test_a_message_in_the_table_stops_at_its_end(record):
    steps, table = record("task.variable_length=true task.vocab_size=3 task.message_length=4 --episodes 9")
    said = steps["speaker", "action"][::2, 0].tolist()
    assert any(0 in row[:-1] for row in said)
    assert table.message.dropna().tolist() == [" ".join(map(str, row[: [*row, 0].index(0) + 1])) for row in said]


def test_a_recording_loads_into_a_replay_buffer_and_holds_no_pickle(record):
    steps, _ = record("task=spread task.max_steps=5 --episodes 3")
    assert {path.suffix for path in Path("out/steps").rglob("*") if path.is_file()} == {".json", ".memmap"}
    buffer = ReplayBuffer(storage=LazyTensorStorage(15), sampler=SliceSampler(slice_len=4, traj_key="episode"))
    buffer.extend(steps)
    sample = buffer.sample(4)
    assert torch.equal(sample["agent", "observation"][1:], sample["next", "agent", "observation"][:-1])
    steps["episode"].zero_()
    assert marl.load_recording("out")["episode"].max() == 2


def test_the_seed_decides_the_episodes(record):
    a, b, c = (
        record(f"task=reference task.max_steps=2 --seed {seed}", out)[1] for out, seed in zip("abc", "112", strict=True)
    )
    assert a.equals(b) and not a.equals(c)


@pytest.mark.slow
def test_ten_times_the_steps_take_the_same_memory(record, cli, monkeypatch):
    monkeypatch.setattr("marl.evaluation.evaluator.MAX_ENVS", 16)
    monkeypatch.setattr("marl.analysis.recording.CHUNK_BYTES", 2**20)
    record("task=countdown.py")
    peaks = []
    for episodes in (32, 320):
        # The steps pass through NumPy, whose memory this sees. The longer recording has 17 MB.
        tracemalloc.start()
        _, out, _ = cli(f"record task=countdown.py task.width=2000 --episodes {episodes} --gif-episodes 0")
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < peaks[0] + 3e6
    assert "recording-2" in out and "leaves out observations of over 256 numbers" in out


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("", "Give one run folder"),
        ("nowhere", "is no folder"),
        ("full task=spread", "Give one run folder"),
        ("task=spread algo=maddpg", "algo has no effect"),
        ("task=spread --episodes 0", "--episodes should be"),
        ("task=spread --gif-episodes 21", "--gif-episodes should be"),
        ("task=spread --out full", "never overwrites"),
        ("task=spread --out full/notes.txt/x", "Cannot record into"),
    ],
)
def test_bad_requests_are_refused_and_write_nothing(line, words, cli):
    Path("full").mkdir()
    Path("full/notes.txt").write_text("mine")
    code, _, err = cli(f"record {line}")
    assert code == 1 and words in err
    assert sorted(map(str, Path().rglob("*"))) == ["full", "full/notes.txt"]


def test_an_interrupted_recording_leaves_nothing(cli, monkeypatch):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    monkeypatch.setattr("marl.analysis.step_table.StepTable.write", interrupt)
    assert cli("record task=lever --gif-episodes 1")[0] == 130 and not list(Path().iterdir())


def test_a_newer_or_damaged_recording_is_refused(record):
    record("task=lever")
    Path("out/steps/episode.memmap").write_bytes(b"")
    with pytest.raises(marl.UserError, match="damaged"):
        marl.load_recording("out")
    Path("out/recording.json").write_text(json.dumps({"format_version": 3}))
    with pytest.raises(marl.UserError, match="format version 3"):
        marl.load_recording("out")
