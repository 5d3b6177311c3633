import itertools
from pathlib import Path

import numpy as np
import pytest
import torch

import marl
from marl.games.reconstruction import Reconstruction
from marl.games.referential import Referential

ANIMALS = Path(__file__).parents[2] / "experiments/animals.csv"


def attributes_by_split(**options):
    game = Referential(**options)
    own = (game.load(torch.device("cpu"), split) for split in ("train", "validation", "test"))
    return [set(map(tuple, meanings.attributes(torch.arange(meanings.count)).tolist())) for meanings in own]


def values_in(rows):
    return {pair for row in rows for pair in enumerate(row)}


@pytest.mark.parametrize("by", ["random", "combinations", "values"])
@pytest.mark.parametrize(("source", "count"), [({}, 64), ({"path": ANIMALS}, 40)])
def test_splits_share_nothing_and_lose_nothing(by, source, count):
    splits = attributes_by_split(split_by=by, **source)
    assert sum(map(len, splits)) == len(set.union(*splits)) == count


@pytest.mark.parametrize("seed", range(5))
def test_unseen_combinations_are_made_of_values_seen_in_training(seed):
    grid = {"n_attributes": 2, "n_values": 8}
    train, validation, test = attributes_by_split(**grid, split_by="combinations", split_share=0.38, split_seed=seed)
    assert values_in(validation | test) <= values_in(train)


def test_rows_with_one_combination_stay_together():
    rows = itertools.product("pqrs", "wxyz", (0.5, 1.5, 2.5))
    Path("t.csv").write_text("a,b,mass\n" + "".join(f"{a},{b},{mass}\n" for a, b, mass in rows))
    splits = attributes_by_split(path="t.csv", split_by="combinations")
    assert sum(map(len, splits)) == 16


def test_each_held_out_row_has_a_value_never_seen_in_training():
    train, validation, test = attributes_by_split(split_by="values", split_attribute="attribute_1")
    unseen = values_in(validation | test) - values_in(train)
    assert [attribute for attribute, _ in unseen] == [1, 1]
    assert all(values_in([row]) & unseen for row in validation | test)


def test_unseen_values_of_features_are_whole_classes():
    np.savez("x.npz", features=np.arange(100.0)[:, None], labels=np.arange(100) % 10)
    train, validation, test = attributes_by_split(path="x.npz", split_by="values")
    assert len(train) == 7 and not train & (validation | test)


def test_the_split_follows_its_own_seed():
    first, again, other = (attributes_by_split(split_by="random", split_seed=seed) for seed in (0, 0, 1))
    assert first == again != other


def test_held_out_splits_of_a_small_table_fill_a_default_round():
    Path("t.csv").write_text("\n".join(ANIMALS.read_text().splitlines()[:31]))
    assert "20 train, 5 validation, 5 test" in Referential(path="t.csv").data_account()


@pytest.mark.parametrize("by", ["random", "combinations", "values"])
def test_the_split_does_not_depend_on_the_game_or_its_candidates(by):
    keys = {"path": ANIMALS, "label_column": "group", "split_by": by, "split_share": 0.1}
    games = [Referential(**keys, n_candidates=n) for n in (2, 5)]
    games += [Reconstruction(**keys), Referential(**keys, n_candidates=2, distractors="other_class")]
    assert all(game.data_record()["rows"] == games[0].data_record()["rows"] for game in games)


def test_more_candidates_than_a_split_has_are_refused_with_a_share_that_works():
    with pytest.raises(marl.UserError, match=r"6 for test.*task\.split_share=0\.24"):
        Referential(path=ANIMALS, n_candidates=10).data_record()
    assert len(Referential(path=ANIMALS, n_candidates=10, split_share=0.24).data_record()["rows"]["test"]) == 10


@pytest.mark.parametrize("side", ["path", "listener_path"])
def test_rows_with_one_id_stay_in_one_split(side):
    np.savez("x.npz", features=np.arange(60.0)[:, None], ids=np.arange(60) % 20)
    np.save("y.npy", np.arange(60.0)[:, None])
    rows = Referential(**{"path": "y.npy", "listener_path": "y.npy", side: "x.npz"}).data_record()["rows"]
    assert [len({row % 20 for row in part}) for part in rows.values()] == [14, 3, 3]


def test_a_split_that_would_part_the_rows_of_an_id_is_refused():
    Path("t.csv").write_text("id,a,b\n" + "".join(f"s{i % 7},a{i // 6},b{i % 6}\n" for i in range(36)))
    with pytest.raises(marl.UserError, match=r"one id into two splits.*task\.split_by=random"):
        Referential(path="t.csv", split_by="combinations").data_record()
    assert Referential(path="t.csv", split_by="combinations", ignore_columns="id").data_record()


def test_duplicates_with_two_labels_are_refused_until_a_key_keeps_the_first():
    np.savez("x.npz", features=[[0], [1], [2], [1]], labels=list("abab"))
    keys = {"path": "x.npz", "split_by": "none", "n_candidates": 2}
    assert Referential(**keys).data_record()["rows"]["train"] == [0, 1, 2]
    np.savez("x.npz", features=[[0], [1], [2], [1]], labels=list("abaa"))
    with pytest.raises(marl.UserError, match=r"row 1.*row 3.*task\.duplicate_labels=first"):
        Referential(**keys).data_record()
    assert Referential(**keys, duplicate_labels="first").data_record()["rows"]["train"] == [0, 1, 2]


def test_each_split_gets_a_round_of_classes():
    options = {"path": ANIMALS, "label_column": "group", "distractors": "other_class", "speaker_sees": "same_class"}
    assert all(len(classes) >= 5 for classes in attributes_by_split(**options))


def test_a_table_too_small_to_split_is_refused_with_a_fix_that_works():
    Path("t.csv").write_text("\n".join(ANIMALS.read_text().splitlines()[:13]))
    with pytest.raises(marl.UserError, match=r"leaves 4 for train.*task\.split_by=none"):
        marl.make_env("referential", path="t.csv")
    assert marl.make_env("referential", path="t.csv", split_by="none").game.meanings.count == 12
