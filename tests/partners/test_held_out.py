"""No way to borrow a run gives a score on rows that it was trained on, and every score says what it is of."""

import itertools
import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import marl
from tests.support.picking import TINY
from tests.support.rivals import Duel

SPLIT = {"task.split_by": "random"}
OTHER_SPLIT = SPLIT | {"task.split_seed": 1}
WAYS = {
    "partner": lambda run: {"groups.speaker.policy": run},
    "pool": lambda run: {"groups.listener.policy": ["random", run]},
    "teacher": lambda run: {"population": {"teacher": str(run.dir), "frozen": ["speaker"]}},
    "start": lambda run: {"init_from": run},
    "one start": lambda run: {"groups.listener.init_from": run},
}


def birds(name, rows):
    """Write some of 200 rows, which have a category and a continuous column."""
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"colour": ["red", "blue"] * 100, "mass": rng.normal(40, 9, 200).round(3)})
    table.iloc[rows].to_csv(name, index=False)
    return {"task.path": name}


@pytest.mark.parametrize("way", WAYS)
def test_no_way_to_train_with_a_run_takes_one_that_saw_the_test_rows(brief, way):
    with pytest.raises(marl.UserError, match=r"of the 10 test rows.*task\.split_seed=1"):
        brief(run_dir="new", **SPLIT, **WAYS[way](brief(**OTHER_SPLIT)))
    assert not Path("new").exists()


def test_a_run_on_the_whole_grid_has_seen_every_test_row(brief):
    whole, split = brief(), brief(**SPLIT)
    with pytest.raises(marl.UserError, match="10 of the 10 test rows"):
        brief(init_from=whole, **SPLIT)
    for partner in (whole, marl.load(whole), ["random", whole]):
        with pytest.raises(marl.UserError, match="10 of the 10 test rows"):
            marl.evaluate(marl.load(split), partners={"listener": partner})
    assert marl.evaluate(marl.load(whole), partners={"listener": split}).things.startswith("all 64 things")
    assert marl.evaluate(marl.load(split), partners={"listener": split}).things == "10 held-out things"


def test_a_leak_that_is_accepted_is_named_beside_each_score(brief, cli):
    whole = brief()
    run = brief(init_from=whole, **SPLIT, **{"eval.allow_seen": True})
    assert "10 of the 10 test rows" in run.summary["eval_things"]
    assert marl.evaluate(marl.load(run)).things == run.summary["eval_things"]
    code, out, _ = cli(f"eval {brief(**SPLIT).dir} partners.speaker={whole.dir} eval.allow_seen=true")
    assert code == 0 and "10 of the 10 test rows" in out


def test_rows_are_recognised_in_another_file_and_through_a_chain_of_runs_that_are_gone(brief):
    first = brief(**birds("a.csv", slice(0, 60)))
    second = brief(init_from=first, **birds("b.csv", slice(60, 120)))
    third = brief(init_from=second, **birds("c.csv", slice(120, 180)))
    seen = {*first.data["rows"]["train"], *first.data["rows"]["validation"]}
    shutil.rmtree(first), shutil.rmtree(second), Path("a.csv").unlink()
    # Fewer rows in another order, so the split and the standardised features differ.
    again = birds("d.csv", slice(49, None, -1))
    test = [49 - row for row in marl.make_env("referential", path="d.csv").game.data_record()["rows"]["test"]]
    with pytest.raises(marl.UserError, match=f"{first.dir} .* {len(seen.intersection(test))} of the {len(test)} test"):
        brief(init_from=third, **again)
    with pytest.raises(marl.UserError, match=f"{first.dir} .* {len(seen.intersection(range(50)))} of the 50 test"):
        marl.evaluate(marl.load(third), task={"path": "d.csv"})


def test_a_frozen_partner_is_not_given_features_on_another_scale(brief):
    with pytest.raises(marl.UserError, match=r"standardised by other.*groups\.speaker\.init_from"):
        brief(**{"groups.speaker.policy": brief(**birds("a.csv", slice(60)))}, **birds("b.csv", slice(60, 120)))


def test_a_partner_that_saw_other_things_of_the_same_kind_plays(brief):
    things = pd.DataFrame(itertools.product("abcd", repeat=3), columns=["x", "y", "z"])
    even = things.map(ord).sum(axis=1) % 2 == 0
    things[even].to_csv("even.csv", index=False), things[~even].to_csv("odd.csv", index=False)
    run = brief(**{"task.path": "odd.csv", "groups.speaker.policy": brief(**{"task.path": "even.csv"})})
    assert run.summary["eval_things"] == f"{len(run.data['rows']['test'])} held-out things"


def test_a_table_that_cannot_be_read_as_the_other_was_is_refused(brief):
    first = brief(**birds("a.csv", slice(60)))
    Path("b.csv").write_text(Path("a.csv").read_text() + "green,40.5\n")
    with pytest.raises(marl.UserError, match=r"cannot be compared.*eval\.allow_seen=true"):
        brief(init_from=first, **{"task.path": "b.csv"})


def test_rows_that_keep_their_ids_are_recognised_in_other_units(brief):
    table = pd.read_csv(birds("a.csv", slice(60))["task.path"])
    table.insert(0, "id", [f"bird{i}" for i in range(60)])
    table.to_csv("a.csv", index=False), table.assign(mass=table["mass"] * 1.1)[5:].to_csv("b.csv", index=False)
    with pytest.raises(marl.UserError, match="of the 8 test rows"):
        brief(init_from=brief(**{"task.path": "a.csv"}), **{"task.path": "b.csv"})


def test_images_are_recognised_at_another_size(brief):
    for folder, numbers in (("a", range(20)), ("b", range(5, 20)), ("c", range(20, 40))):
        Path(folder).mkdir()
        for n in numbers:
            Image.fromarray(np.random.default_rng(n).integers(256, size=(4, 4, 3), dtype="u1")).save(
                f"{folder}/{n}.png"
            )
    first = brief(**{"task.path": "a", "task.image_size": 4, "task.n_candidates": 2})
    smaller = {"task.image_size": 2, "task.n_candidates": 2, "init_from": first}
    with pytest.raises(marl.UserError, match=r"validated on \d of the \d test rows"):
        brief(**smaller, **{"task.path": "b"})
    assert brief(**smaller, **{"task.path": "c"}).summary["status"] == "finished"


def first_item(items, indices):
    return float(indices[0] == 0)


def test_instances_of_a_pointer_are_recognised(brief):
    instances = np.random.default_rng(0).random((40, 3, 2))

    def train(rows, **options):
        return brief(
            marl.Pointing(instances=instances[rows], reward=first_item, reward_form="python"), **TINY, **options
        )

    first = train(slice(20))
    with pytest.raises(marl.UserError, match="of the 2 test rows"):
        train(slice(5, 20), init_from=first)
    assert train(slice(20, 40), init_from=first).summary["eval_things"] == "3 held-out instances"


class Recorded(Duel):
    test: int = 0
    listed: bool = True

    def data_record(self):
        ids = {"train": [self.test + 1], "validation": [], "test": [self.test]}
        return {"ids": ids} if self.listed else {"fold": self.test}


def test_a_users_game_is_compared_by_the_ids_that_it_records(brief):
    first = brief(Recorded())
    assert brief(Recorded(test=5), init_from=first).summary["eval_things"] == "the test split of the game's data"
    for game, cause in ((Recorded(test=1), "1 of the 1 test rows"), (Recorded(listed=False), "cannot be compared")):
        with pytest.raises(marl.UserError, match=cause):
            brief(game, init_from=first)


def test_every_command_says_what_its_scores_are_of(brief, cli):
    brief(seeds=[0, 1], run_dir="runs")
    lines = ["train frames=1 num_envs=4 eval.episodes=4 device=cpu", "eval runs/seed_0", "crossplay runs"]
    for line in (*lines, "record runs/seed_0 --episodes 2 --gif-episodes 0", "language runs/seed_0"):
        assert "all 64 things, with none held out from training" in cli(line)[1], line
    assert json.loads(cli("crossplay runs --json")[1])["things"] == marl.load_results("runs/seed_0")["tested_on"][0]
