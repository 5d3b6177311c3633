"""Files as other tools and people write them: each reads as the clean one, or stops with the cause."""

import itertools
import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import marl
from marl.data.sheet import TableKeys
from marl.data.source import Source
from marl.data.tables import read_texts
from marl.data.utterances import read_table
from marl.games.referential import Referential

ROWS = [(["red", "green", "blue"][i % 3], ["box", "ball"][i % 2], f"{i * 7 % 24}.5") for i in range(24)]


def table(rows=ROWS, header=("colour", "shape", "mass"), mark=","):
    return "".join(mark.join(map(str, row)) + "\n" for row in [*[header] * bool(header), *rows])


def game(text, name="t.csv", **keys):
    Path(name).write_text(text, encoding="utf-8")
    return Referential(path=name, n_candidates=2, **keys)


def kinds(text, **keys):
    return {name: values and len(values) for name, values in game(text, **keys).preparation().columns}


def with_column(name, cells, place=0):
    rows = [(*row[:place], cell, *row[place:]) for cell, row in zip(cells, ROWS, strict=True)]
    header = ["colour", "shape", "mass"]
    return table(rows + rows[:9], (*header[:place], name, *header[place:]))


@pytest.mark.parametrize("name", ["id", "ID", "", "Unnamed: 0"])
def test_a_column_called_id_or_an_index_is_the_id(name):
    found = game(with_column(name, range(100, 124)))
    assert found.preparation().id == name and sum(map(len, found.data_record()["rows"].values())) == 24


@pytest.mark.parametrize(
    ("name", "cells", "place"),
    [
        ("year", range(1980, 2004), 0),
        ("year", range(1980, 2004), 2),
        ("ItemID", [i * 37 % 101 for i in range(24)], 1),
        ("subject_no", [i // 2 for i in range(24)], 3),
        ("code", [f"{i * 37 % 101:04}" for i in range(24)], 1),
        ("sample", [i * i for i in range(24)], 0),
        ("name", ["frog", "frog", *"abcdefghijklmnopqrstuv"], 0),
    ],
)
def test_a_column_that_could_be_the_id_is_refused_until_a_key_says_what_it_is(name, cells, place):
    text = with_column(name, cells, place)
    with pytest.raises(marl.UserError, match=rf"column '{name}'.*task\.id_column={name}"):
        kinds(text)
    assert list(kinds(text, id_column=name)) == list(kinds(text, ignore_columns=name)) == ["colour", "shape", "mass"]
    assert kinds(text, category_columns=name)[name] == len(set(cells))


def test_the_advice_for_a_measure_keeps_the_other_measures_continuous():
    with pytest.raises(marl.UserError, match=r"task\.continuous_columns=\[mass,year\]"):
        kinds(with_column("year", range(1980, 2004)))


def test_whole_numbers_that_measure_stay_features():
    rows = [(*row, i * 37 % 101, i % 4) for i, row in enumerate(ROWS)]
    text = table(rows, ("colour", "shape", "mass", "age", "group_id"))
    assert kinds(text) == {"colour": 3, "shape": 2, "mass": None, "age": None, "group_id": 4}


@pytest.mark.parametrize(
    ("text", "keys"),
    [
        (table(mark=" "), {}),
        (table(mark="   ").replace("\n", " \n  "), {}),
        ("# " + table(mark=" "), {}),
        ("# made by me, in May, twice\n#\n" + table(), {}),
        ("# made by me\n# " + table(), {}),
        (table(mark=" ").replace(".", ","), {"separator": "spaces"}),
        ("# made by me, in May, twice\n" + table(), {}),
        ("# " + table(), {"header": "comment"}),
        (table([*ROWS, ("Total", "", 288)]), {"totals": True}),
        (table([*ROWS[:9], ("Subtotal", "", 1), *ROWS[9:], ("Total", "", 288)]), {"totals": True}),
        (table([*ROWS, ("Mittel", "", 12)]), {"totals": True}),
    ],
)
def test_spaces_comments_and_totals_read_as_the_clean_file(text, keys):
    assert game(text, "t.data", **keys).data_record() == game(table()).data_record()


def test_the_header_key_says_what_the_first_line_is():
    numbered = game(table(header=("column_1", "column_2", "column_3"))).data_record()
    for text in (table(header=()), "# a b c\n" + table(header=(), mark=" ")):
        assert game(text, "t", header=False).data_record() == numbered
    assert kinds(table(header=(2020, 2021, 2022)), header=True) == {"2020": 3, "2021": 2, "2022": None}
    own = game(table([row[:2] for row in ROWS[:6]], ("red", "box")), header=True, split_by="none")
    assert len(own.data_record()["rows"]["train"]) == 6


def test_a_workbook_reads_as_its_table():
    clean, frame = game(table()).data_record(), pd.read_csv("t.csv")
    frame.to_excel("t.xlsx", index=False, startrow=2, startcol=1)
    assert Referential(path="t.xlsx", n_candidates=2).data_record() == clean
    with pd.ExcelWriter("two.xlsx") as writer:
        frame[:3].to_excel(writer, sheet_name="a"), frame.to_excel(writer, sheet_name="b", index=False)
    assert Referential(path="two.xlsx", sheet="b", n_candidates=2).data_record() == clean
    Path("broken.xlsx").write_text(table())
    for name, message in {"two.xlsx": "has the sheets", "broken.xlsx": "no readable workbook"}.items():
        with pytest.raises(marl.UserError, match=message):
            Referential(path=name).data_record()


@pytest.mark.parametrize(
    ("text", "message", "keys", "expected"),
    [
        (table(header=()), "line 1 looks like data.*task.header=false", {"header": False}, [3, 2, None]),
        (table().replace("red", "null"), "task.category_columns", {"category_columns": "colour"}, [3, 2, None]),
        (table().replace(".5", " kg"), "'0 kg', but must be a plain number", {"category_columns": "mass"}, [3, 2, 24]),
        (
            table([(*row[:2], "NA" if i % 3 else i) for i, row in enumerate(ROWS)]),
            "line 3: .*'NA'",
            {"category_columns": "mass"},
            [3, 2, 9],
        ),
        ("My things\n" + table(mark=" "), "task.separator=spaces", {"separator": "commas"}, [25]),
        ("made by me,in May,twice\n" + table([(*row[:2], "x") for row in ROWS]), "another header", None, None),
        (table([*ROWS, ("Total", "all", 288)]), "line 26 looks like a total", {"totals": False}, [4, 3, None]),
        (table([("Total", "all", 288), *ROWS]), "line 2 .*task.totals=true", {"totals": True}, [3, 2, None]),
        (
            table([(*row[:2], f"{i % 4}.5 kg") for i, row in enumerate(ROWS)]),
            "'0.5 kg', but must be a plain number",
            {"category_columns": "mass"},
            [3, 2, 4],
        ),
        (
            "# sales, by, year\n" + table([(i / 2, i / 4, i / 8) for i in range(24)], (2020, 2021, 2022)),
            "line 2 looks like data.*task.header=comment",
            {"header": True},
            [None] * 3,
        ),
        (table(np.ndindex(3, 3, 3), (0, 1, 2)), "line 1 looks like data", {"header": True}, [3, 3, 3]),
        (
            table(itertools.product("pqrs", "wxyz"), ("u", "v")).replace("q,z\nr,w", 'q,"z\nr,w"'),
            "line 9: .*task.quotes=true",
            {"quotes": True},
            [4, 5],
        ),
        (table([*ROWS, ("Summe", "alle", 288)]), "line 26 looks like a total", None, None),
        (
            table([(f"n{i}", "ab"[i % 2]) for i in range(12)], ("id", "kind")),
            "Only 2 of the 12 rows .*id: id",
            None,
            None,
        ),
    ],
)
def test_an_unclear_table_is_refused_with_the_cause_and_the_key_settles_it(text, message, keys, expected):
    with pytest.raises(marl.UserError, match=message):
        kinds(text)
    if keys:
        assert list(kinds(text, **keys).values()) == expected


@pytest.mark.parametrize(
    "text",
    [
        'meaning,message\n"[np.int64(0), np.int64(1)]","[np.int64(3), np.int64(7)]"\n',
        """meaning,message\n"array([0, 1], dtype=int32)","tensor([3, 7], device='cuda:0')"\n""",
        "# meaning; message\nmeaning;message_0;message_1\n0 1;3,0;7,00\n",
    ],
)
def test_messages_are_read_without_what_python_and_spreadsheets_add(text):
    Path("t.csv").write_text(text)
    found = read_table(Path("t.csv"))
    assert (found.meanings, found.messages) == ({"attribute_0": ["0"], "attribute_1": ["1"]}, ["3 7"])


def test_padding_and_fractions_are_no_symbols():
    for cell, message in {"NA": "missing value", "None": "missing value", "2,5": "must be discrete"}.items():
        Path("t.csv").write_text(f"a;message_0;message_1\nx;3;{cell}\n")
        with pytest.raises(marl.UserError, match=message):
            read_table(Path("t.csv"))
    Path("t.csv").write_text("a,message\nx,ka na\n")
    assert read_table(Path("t.csv")).messages == ["ka na"]


def images(*folders):
    for i, name in enumerate(f"pics/{folder}/{kind}/{n}.png" for folder in folders for kind in "ab" for n in range(5)):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (2, 2), 5 * i).save(name)


@pytest.mark.parametrize(
    ("folders", "expected"),
    [
        (("train", "test"), ("train", "train", "test")),
        (("Train", "val"), ("Train", "Train", "val")),
        (("train", "valid", "test"), ("train", "valid", "test")),
        (("training_set", "test_set"), ("training_set", "training_set", "test_set")),
        (("train2017", "val2017"), ("train2017", "train2017", "val2017")),
    ],
)
def test_folders_called_train_and_test_are_splits(folders, expected):
    images(*folders)
    own = Referential(path="pics", image_size=2, n_candidates=2)
    assert own.preparation().labels == ["a", "b"]
    assert [{name.partition("/")[0] for name in ids} for ids in own.data_record()["ids"].values()] == [
        {name} for name in expected
    ]
    assert len({name for ids in own.data_record()["ids"].values() for name in ids}) == 10 * len(folders)


@pytest.mark.parametrize("pattern", ["{split}/{kind}", "unzipped/{split}/{kind}/images", "{kind}/{split}"])
def test_splits_and_classes_are_found_at_any_level_and_beside_folders_without_images(pattern):
    for i, (split, kind, n) in enumerate(itertools.product(("train", "test"), "ab", range(5))):
        (folder := Path("pics", pattern.format(split=split, kind=kind))).mkdir(parents=True, exist_ok=True)
        Image.new("L", (2, 2), 5 * i).save(folder / f"{n}.png")
    for clutter in ("__MACOSX/train/._0.png", "annotations/boxes.json"):
        Path("pics", clutter).parent.mkdir(parents=True)
        Path("pics", clutter).touch()
    found = Referential(path="pics", image_size=2, n_candidates=2)
    test = found.data_record()["ids"]["test"]
    assert found.preparation().labels == ["a", "b"] and len(test) == 10 and all("test/" in name for name in test)


def test_links_are_followed_at_any_depth_but_not_in_a_circle():
    images("train", "test")
    Path("pics/train/b").rename("elsewhere")
    Path("pics/train/b").symlink_to(Path("elsewhere").absolute())
    Path("pics/test/a/up").symlink_to(Path("pics").absolute())
    assert len(Source(Path("pics"), image_size=1).read().ids) == 20
    Path("elsewhere").rename("gone")
    with pytest.raises(marl.UserError, match="b is a link to nothing"):
        Source(Path("pics"), image_size=1).read()


def test_held_out_images_without_classes_and_images_beside_the_splits_are_refused():
    images("train", "test", "extra")
    with pytest.raises(marl.UserError, match=r"outside its split folders \(extra/a/0"):
        Referential(path="pics").data_record()
    shutil.rmtree("pics/extra"), shutil.rmtree("pics/test/b"), Path("pics/test/a").rename("pics/test/unknown")
    with pytest.raises(marl.UserError, match="'unknown', which is none of training's classes"):
        Referential(path="pics").data_record()


def test_a_quotation_over_two_sentences_between_tabs_stays_text():
    rows = [("a", '"Go on.'), ("b", 'Now."'), ("a", '"No," I said.'), ("b", '"I said ""no""."')]
    Path("t.tsv").write_text(table(rows, ("mood", "text"), "\t"))
    texts = read_texts(Path("t.tsv"), TableKeys(text_column="text"), None).texts
    assert texts == ['"Go on.', 'Now."', '"No," I said.', 'I said "no".']
    pd.DataFrame({"mood": ["a", "b"], "text": ["Go on.\nNow.", "No"]}).to_csv("t.tsv", sep="\t", index=False)
    assert read_texts(Path("t.tsv"), TableKeys(text_column="text"), None).texts == ["Go on. Now.", "No"]


def deep_images():
    Path("pics").mkdir()
    for i in range(16):
        Image.fromarray(np.full((2, 2), 68 * i, dtype=np.uint16)).save(f"pics/{i:02}.tif")


def test_dark_sixteen_bit_images_need_their_depth():
    deep_images()
    with pytest.raises(marl.UserError, match=r"up to 1,020.*task\.image_bits=10"):
        Source(Path("pics"), image_size=1).read()
    assert Source(Path("pics"), image_size=1, image_bits=10).read().features[:, 0].tolist() == [*range(0, 256, 17)]
    Image.fromarray(np.full((2, 2), 2**16 - 1, dtype=np.uint16)).save("pics/16.tif")
    assert Source(Path("pics"), image_size=1).read().features[-2:, 0].tolist() == [3, 255]


def first_items(items, indices):
    return items[indices[0], 0]


def pointing(**keys):
    return marl.Pointing(reward=first_items, reward_form="python", n_picks=1, **keys)


def shown(task, split):
    return marl.make_env(task, 256, split=split).reset()["agent", "observation", "items"][:, 0]


INSTANCES = np.random.default_rng(0).random((20, 4, 2))


def test_copies_of_an_instance_do_not_reach_the_test():
    task = pointing(instances=np.tile(INSTANCES, (5, 1, 1)))
    train, test = (set(shown(task, split)[:, 0, 0].tolist()) for split in ("train", "test"))
    assert (len(train), len(test), train & test) == (14, 3, set()) and "left out: 80" in task.data_account()


@pytest.mark.slow
def test_named_arrays_are_features_and_match_by_name(brief):
    np.savez("a.npz", weights=INSTANCES[..., 0], values=INSTANCES[..., 1])
    assert shown(pointing(path="a.npz"), "test").tolist() == shown(pointing(instances=INSTANCES), "test").tolist()
    run = brief(pointing(path="a.npz"), "reinforce", num_envs=8)
    np.savez("b.npz", values=INSTANCES[..., 1], weights=INSTANCES[..., 0])
    assert marl.evaluate(marl.load(run), task={"path": "b.npz"}) == run.summary["eval"]
    np.savez("c.npz", **dict(zip("abcdefgh", INSTANCES, strict=False)))
    with pytest.raises(marl.UserError, match=r"task\.arrays=instances"):
        shown(pointing(path="c.npz"), "test")
    assert shown(pointing(path="c.npz", arrays="instances"), "test").shape[1:] == (4, 2)


def test_values_that_float32_would_merge_are_refused():
    assert shown(pointing(instances=INSTANCES * 1e9), "test").shape[1:] == (4, 2)
    for instances in (INSTANCES * 100 + 1.7e9, lambda rng: rng.random((4, 1)) + 1e8):
        with pytest.raises(marl.UserError, match="equal in float32"):
            shown(pointing(instances=instances), "test")


def test_no_built_in_hook_is_taken_for_a_misspelt_one():
    assert not marl.make_env(pointing(instances=INSTANCES)).contract.remarks


@pytest.mark.slow
def test_a_run_of_the_first_release_keeps_the_duplicates_among_its_instances(brief):
    np.save("x.npy", np.tile(INSTANCES, (2, 1, 1)))
    run = brief(pointing(path="x.npy", reader_version=1), "reinforce", num_envs=8)
    config, record = run.dir / "config.yaml", run.data
    config.write_text(config.read_text().replace("  reader_version: 1\n", ""))
    (run.dir / "data.json").write_text(json.dumps({key: record[key] for key in ("split_share", "fingerprint")}))
    assert marl.evaluate(marl.load(run)) == run.summary["eval"]
    assert marl.resume(run, frames=128).config["task"]["reader_version"] == 1
