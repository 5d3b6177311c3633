"""`marl.TextGame`, `task=describe`, and how text is shown and measured."""

import csv
import json
import math
from pathlib import Path
from typing import ClassVar

import pytest
import torch

import marl
from marl.analysis.drift import by_round
from marl.games.describe import Describe
from marl.nets.words import WordMatch
from marl.runs.folder import RunFolder
from marl.specs.text import from_bytes, to_bytes
from tests.support import tiny_models

ANIMALS = Path(__file__).parents[2] / "experiments/animals.csv"


class Password(marl.TextGame):
    turns = ("teller", "door")
    n_choices: ClassVar = {"door": 2}
    words = ("süß", "sour")
    message_length = 2
    max_steps = 4

    def start(self, rng):
        return {"secret": rng.choice(self.words), "heard": "", "open": False}

    def prompt(self, episode, group):
        return episode["secret"] if group == "teller" else episode["heard"]

    def candidates(self, episode, group):
        return self.words

    def play(self, episode, group, text):
        if group == "teller":
            episode["heard"] = text
            return 0
        episode["open"] = text == episode["secret"]
        return {"teller": episode["open"], "door": 2 * episode["open"]}

    def is_over(self, episode):
        return episode["open"]

    def won(self, episode):
        return episode["open"]


def act(env, step, **actions):
    step = env.rand_action(step)
    for name, value in actions.items():
        step[name, "action"][:, 0] = torch.as_tensor(value)
    return env.step(step)["next"]


def read(step, group, key="prompt"):
    return from_bytes(step[group, "observation", key])


def test_a_text_game_passes_messages_through_the_channel_and_pays_as_its_rules_say():
    env = marl.make_env(Password(length_cost=0.25), num_envs=16)
    step = env.reset()
    secrets = read(step, "teller")
    assert set(secrets) == {"süß", "sour"} and read(step, "door") == [""] * 16
    step = act(env, step, teller=[1, 0])
    assert read(step, "door") == ["süß"] * 16 and read(step, "door", "candidates")[:2] == ["süß", "sour"]
    assert (step["teller", "reward"] == -0.5).all() and not step["door", "reward"].any()
    step, right = act(env, step, door=0), [secret == "süß" for secret in secrets]
    assert step["door", "reward"].flatten().tolist() == [2 * x for x in right]
    assert step["teller", "active"].flatten().tolist() == [not x for x in right] and not step["done"].any()
    step = act(env, act(env, step, teller=[2, 1]), door=1)
    assert step["terminated"].all() and step["success"].all()
    assert (
        env.game.describe(env.state)[right.index(False)]
        == "teller: 'süß'  door: 'süß'  teller: 'sour süß'  door: 'sour'"
    )
    noisy = marl.make_env(Password(noise=1), num_envs=16)
    assert set(read(act(noisy, noisy.reset(), teller=[1, 0]), "door")) == {"süß", "sour"}


def test_small_networks_learn_a_text_game_and_resume_it_exactly(brief):
    keys = {"num_envs": 32, "algo.steps": 4, "algo.lr": 0.01, "eval.episodes": 100, "task.max_steps": 2}
    whole, part = (brief(Password, "grpo", frames=frames, **keys) for frames in (1280, 640))
    marl.resume(part, frames=1280, trust_code=True)
    torch.testing.assert_close(*(RunFolder(run).load("last")["policy"] for run in (whole, part)), rtol=0, atol=0)
    assert whole.summary["eval"]["success"] == 1


@pytest.mark.parametrize("task", [Password, "describe"])
def test_marl_check_passes(task):
    marl.check(task)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"turns": ()}, "needs `turns`"),
        ({"words": None, "start": lambda *_: {}}, "no words to speak with"),
        ({"start": lambda *_: {"open": False, "seen": {1: 2}}}, "dicts whose keys are text"),
        ({"prompt": lambda *_: None}, "A prompt must be a string"),
        ({"prompt": lambda *_: "é" * 513}, "1,026 bytes.*task.prompt_bytes"),
        ({"candidates": lambda *_: ["one"]}, "a list of 2 texts"),
        ({"play": lambda *_: None}, "play must return a number"),
        ({"won": lambda *_: 2}, "from 0 to 1"),
    ],
)
def test_a_fault_in_a_text_game_is_named(changes, message):
    with pytest.raises(marl.UserError, match=message):
        marl.make_env(type("Faulty", (Password,), changes | {"__annotations__": {}})(), num_envs=2).rollout(4)


def test_describe_reminds_both_agents_of_earlier_rounds():
    env = marl.make_env(Describe(rounds=2, n_attributes=1, n_candidates=3, length_cost=0.1), num_envs=1)
    step, targets = env.reset(), []
    for trial in range(4):
        targets.append(target := read(step, "speaker")[0].partition(": ")[2].split()[0])
        recalled = f"Last time: {target} ({'wrong' if target == targets[0] else 'right'})\n" if trial > 1 else ""
        assert read(step, "speaker") == [f"Describe this thing in a few words: {target}\n{recalled}Description:"]
        step = act(env, step, speaker=[env.game.game_words().index(target) + 1, 0, 0])
        known = "".join(f'"{thing}" meant the {thing}.\n' for thing in dict.fromkeys(targets[:-1]))
        assert read(step, "listener") == [f'{known}Someone says "{target}". They mean the']
        assert step["speaker", "reward"].item() == pytest.approx(-0.2)
        place = read(step, "listener", "candidates").index(target)
        step = act(env, step, listener=place if trial else (place + 1) % 3)
        assert step["listener", "reward"].item() == bool(trial) and step["done"].item() == (trial == 3)
    assert len(set(targets[:2])) == 2 and set(targets[:2]) == set(targets[2:]) and step["success"].item() == 0.75


def test_describe_plays_on_a_table_and_is_tested_on_rows_that_were_held_out(talk):
    keys = {"task.path": str(ANIMALS), "task.speaker_prompt": "{record}", "task.split_by": "random"}
    run = talk(**keys)
    (prompt,) = read(marl.make_env(run.config["task"], num_envs=1).reset(), "speaker")
    assert prompt.startswith("group: ") and ", legs: " in prompt and "held-out" in run.summary["eval_things"]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"n_values": 9}, "at most 4, and n_values 8"),
        ({"speaker_prompt": "{object}"}, r"must have \{record\} or \{thing\}"),
        ({"words": ["a b"]}, "no spaces"),
        ({"n_targets": 3, "n_candidates": 2}, "at most n_candidates"),
        ({"channel": "continuous"}, "played in words"),
    ],
)
def test_describe_refuses_keys_that_do_not_fit(keys, message):
    with pytest.raises(marl.UserError, match=message):
        Describe(**keys)


def test_an_untrained_listener_counts_shared_words_and_those_of_the_last_line_most():
    def texts(*lines):
        return to_bytes(lines, 32, torch.device("cpu"), "", "")

    scores = WordMatch(marl.Random.from_seeds([0]))(
        texts("a hat\nRed, red CAT!"), texts("red cat", "red hat", "car")[None]
    )
    assert scores.tolist() == [[16, 10, 0]]


def test_all_who_speak_need_one_tokenizer_but_a_listener_may_have_any(talk, language_model):
    other = tiny_models.save_language_model("other", "GPT2", chat=False)
    Path("other/tokenizer.json").write_text(Path("other/tokenizer.json").read_text().replace("maybe", "perhaps"))
    run = talk("speaker", "listener", **{"groups.listener.model.name": other})
    assert run.config["task"]["tokenizer"] == language_model
    with pytest.raises(marl.UserError, match="has another tokenizer"):
        talk("speaker", **{"task.tokenizer": other})


def test_no_frames_evaluate_and_store_the_untrained_policy_which_can_be_trained_on(brief):
    untrained, trained = brief(frames=0), brief()
    assert untrained.summary["status"] == "finished" and untrained.summary["frames"] == 0
    assert [row["frames"] for row in untrained.metrics] == [0]
    assert marl.evaluate(marl.load(untrained)) == untrained.summary["eval"]
    marl.resume(untrained, frames=64)
    torch.testing.assert_close(*(RunFolder(x).load("last")["policy"] for x in (untrained, trained)), rtol=0, atol=0)
    assert untrained.metrics == trained.metrics and brief(algo="iql", frames=0, **{"algo.warmup_frames": 64})


def test_reuse_is_compared_with_that_of_episodes_with_no_shared_history():
    said = {(0, "x"): [["a", "b"], ["a"]], (1, "x"): [["c", "d", "e", "f"], ["c", "a"]], (0, "y"): [["z"] * 3]}
    first, second = by_round(said)
    assert first == {"round": 1, "words": 3, "reuse": None, "shuffled": None}
    assert second == {"round": 2, "words": 1.5, "reuse": 0.75, "shuffled": 0.25}
    assert not list(by_round({(0, "x"): [["a"]]}))


def test_an_untrained_model_has_not_drifted(talk, cli):
    run = talk("speaker", frames=0, **{"task.words": ["red"], "task.message_length": 1, "task.n_attributes": 1})
    measures = json.loads(cli(f"language {run.dir} --json")[1])["drift"]["measures"]
    assert measures["speaker kl"] == 0 and measures["success"] == measures["success, all untrained"]
    # The likelier of two symbols has a probability of a half or more.
    assert 1 < measures["speaker perplexity"] == measures["speaker perplexity, untrained"] <= 2


@pytest.mark.slow
def test_every_output_shows_messages_as_text_and_the_drift(talk, cli):
    keys = {"task.words": ["red", "cat"], "task.rounds": 2, "task.n_attributes": 1, "algo.steps": 8, "algo.lr": 0.1}
    runs = talk("speaker", seeds=[0, 1], frames=128, run_dir="both", **keys)
    report = json.loads(cli(f"language {runs[0].dir} --json")[1])
    said = {word for entry in report["speakers"]["speaker"]["lexicon"] for word in entry["message"].split()}
    assert said and said <= {"red", "cat"} and [row["round"] for row in report["drift"]["rounds"]] == [1, 2]
    measures = report["drift"]["measures"]
    crossed = marl.crossplay(*runs)["success"]["matrix"]
    assert [measures["success"], measures["success, other seeds' listeners"]] == crossed[0]
    assert math.isfinite(measures["speaker kl"]) and measures["speaker kl"] != 0
    assert "success, untrained listener" in cli(f"language {runs[0].dir}")[1]
    assert cli(f"language {runs[0].dir}/language.csv")[0] == cli("report both --out report")[0] == 0
    assert "speaker perplexity" in Path("report/index.html").read_text() and Path("report/rounds_1.csv").exists()
    assert cli(f"record {runs[0].dir} --out recording --episodes 2")[0] == 0
    (table,) = Path("recording").glob("*.csv")
    rows = [row for row in csv.DictReader(table.open(encoding="utf-8-sig")) if row["group"] == "speaker"]
    assert "Describe this thing" in rows[0]["observation.prompt"] and not any(c.isdigit() for c in rows[0]["message"])
    code, out, _ = cli(
        [
            "explain",
            "task=describe",
            "algo=grpo",
            "model=lm",
            f"model.name={runs[0].config['groups']['speaker']['model']['name']}",
        ]
    )
    assert code == 0 and "Describe this thing" in out and "LanguageModel" in out
