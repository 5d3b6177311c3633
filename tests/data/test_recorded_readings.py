"""Stored runs keep the reading and the split that they were trained with.

`recorded_readings.json` has the data.json that release 7a578a9 wrote for each of these cases. It is never made anew.
"""

import json
import struct
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from PIL import Image

import marl
from marl.data.encoding import same_encoder
from marl.data.preparation import Preparation
from marl.evaluation.other_data import require_same_data
from marl.games.referential import Referential
from tests.support.tiny_models import save_image_model, save_images

ROWS = [f"{['red', 'green', 'blue'][i % 3]},{['box', 'ball'][i % 2]},{i * 7 % 24}.5" for i in range(24)]


def table(header, rows, name="t.csv", **keys):
    Path(name).write_text("\n".join([header, *rows]) + "\n")
    return {"path": name, "n_candidates": 2, **keys}


def numbered(name, cells, **keys):
    return table(f"{name},colour,shape,mass", map("{},{}".format, cells, ROWS), **keys)


def tiff(grey, bits):
    """One pixel, written by hand, as a fingerprint is of the bytes and Pillow's may vary with its version."""
    tags = {256: 1, 257: 1, 258: bits, 262: 1, 273: 8, 279: bits // 8}
    entries = b"".join(struct.pack("<HHII", tag, 3, 1, value) for tag, value in tags.items())
    return b"II*\0" + struct.pack("<IHH", 10, grey, len(tags)) + entries + bytes(4)


def images(top="pics", deep=False, clutter=None, linked=False):
    for i in range(20):
        (folder := Path(top, ["train", "test"][i % 2], "ab"[i // 10])).mkdir(parents=True, exist_ok=True)
        (folder / f"{i}.tif").write_bytes(tiff(200 * i, 16) if deep else tiff(12 * i, 8))
    if clutter:
        Path("pics", clutter).mkdir()
    if linked:
        Path("pics/train/b").rename("b"), Path("pics/train/b").symlink_to(Path("b").absolute())
    return {"path": "pics", "image_size": 1, "n_candidates": 2, "split_by": "random"}


def pairs():
    table("name,size", [f"b{i},{i}.25" for i in range(24)], "b.csv")
    return numbered("id", [f"a{i}" for i in range(24)], listener_path="b.csv")


CASES = {
    "a year as the id": lambda: numbered("year", range(1980, 2004)),
    "rows of an id in two splits": lambda: numbered("id", [i // 2 for i in range(24)]),
    "a split grown for its candidates": lambda: table("colour,shape,mass", ROWS, n_candidates=8),
    "a grid grown for its candidates": lambda: {"split_by": "random", "n_candidates": 16},
    "duplicates with two labels": lambda: table("colour,shape,mass", [*ROWS, "red,ball,0.5"], label_column="shape"),
    "a total at the top": lambda: table("colour,shape,mass", ["Total,all,288", *ROWS]),
    "a header in a comment": lambda: table("# a b", [f"{i * 37 % 101} {i * i}" for i in range(24)]),
    "a row taken for the header": lambda: table("0,1,2", [",".join(map(str, x)) for x in np.ndindex(3, 3, 3)]),
    "a quote over two rows": lambda: table("a,b", [f"{a},b{b}" for a, b in np.ndindex(4, 4)] + ['1,"x', '2,y"']),
    "pairs by order": pairs,
    "train and test as classes": lambda: images(clutter="__MACOSX"),
    "one folder as the class": lambda: images("pics/all"),
    "a link left out": lambda: images(linked=True),
    "a guessed depth": lambda: images(deep=True),
    "first release: an id as a feature": lambda: numbered("id", [i // 2 for i in range(24)]),
    "first release: a name as the id": lambda: numbered("# name", [f"n{i}" for i in range(24)]),
    "first release: images": lambda: images(deep=True),
}


@pytest.mark.parametrize("case", CASES)
def test_a_stored_run_gets_the_features_labels_and_split_of_its_training(case):
    stored = json.loads(Path(__file__).with_name("recorded_readings.json").read_text())[case]
    game = Referential(**CASES[case]())
    require_same_data(game, stored["record"])
    test = game.load(torch.device("cpu"), "test")
    assert game.data_record()["rows"] == stored["record"]["rows"] and json.dumps(test.names) == stored["names"]
    assert test.features(torch.tensor(0)).tolist() == pytest.approx(stored["features"], abs=1e-5)
    if case == "a year as the id":
        numbered("year", range(1981, 2005))
        with pytest.raises(marl.UserError, match="not as they were"):
            require_same_data(Referential(path="t.csv", n_candidates=2), stored["record"])


@pytest.mark.slow
@pytest.mark.parametrize("fine_tune", [False, True])
def test_a_stored_run_keeps_the_pooling_of_its_encoder(brief, fine_tune):
    paths, folder = save_images(), save_image_model("m", "IJepa")
    run = brief(algo="gumbel", **{"task.path": "pics", "task.encoder": folder, "task.fine_tune": fine_tune})
    record, config = run.data, run.config
    del record["preparation"]["encoder_version"], config["task"]["quotes"]
    (run.dir / "data.json").write_text(json.dumps(record))
    (run.dir / "config.yaml").write_text(yaml.safe_dump(config))
    (run.dir / "summary.json").write_text(json.dumps(run.summary | {"format_version": 1}))
    transformers, policy = pytest.importorskip("transformers"), marl.load(run)
    inputs = transformers.AutoImageProcessor.from_pretrained(folder)([*map(Image.open, paths)], return_tensors="pt")
    first_patch = transformers.AutoModel.from_pretrained(folder)(**inputs).last_hidden_state[:, 0]
    require_same_data(game := Referential(path="pics", encoder=folder, fine_tune=fine_tune), policy.data_record)
    assert game.preparation().mean == pytest.approx(first_patch[record["rows"]["train"]].mean(0).tolist(), abs=1e-4)
    assert not same_encoder(game.preparation(), Preparation.from_dict(record["preparation"] | {"encoder_version": 2}))
    assert not fine_tune or policy.origin["groups"]["speaker"]["network"]["version"] == 1
