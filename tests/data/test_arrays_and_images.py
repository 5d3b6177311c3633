from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import marl
from marl.data.arrays import read_arrays
from marl.data.source import Source

FEATURES = np.random.default_rng(0).normal(5, 3, (60, 4))


def test_features_are_standardised_with_the_training_rows_alone():
    np.save("x.npy", FEATURES)
    game = marl.make_env("referential", path="x.npy", split="test").game
    rows = game.data_record()["rows"]
    train = FEATURES[rows["train"]]
    expected = (FEATURES[rows["test"]] - train.mean(0)) / train.std(0)
    np.testing.assert_allclose(game.meanings.features(torch.arange(9)), expected, atol=1e-5)
    assert game.attributes() == {}


@pytest.mark.parametrize("names", [("features", "labels"), ("X", "y")])
def test_labels_are_the_meaning_of_features(names):
    np.savez("x.npz", **dict(zip(names, (FEATURES, np.where(FEATURES[:, 0] > 5, "high", "low")), strict=True)))
    env = marl.make_env("referential", 200, path="x.npz")
    first = env.reset()["speaker", "observation"][:, 0, 0]
    high = env.game.meaning(env.state)[:, 0] == 0
    assert env.game.attributes() == {"label": ["high", "low"]}
    assert first[high].min() > first[~high].max()


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"features": FEATURES.astype(object)}, "Python objects"),
        ({"features": np.array([[1, 2], [3, np.nan]])}, r"features\[1, 1\] is nan"),
        ({"features": FEATURES[:, 0]}, r"shape \[row, feature\]"),
        ({"features": FEATURES, "labels": np.arange(3)}, r"labels must have shape \[60\]"),
        ({"features": FEATURES, "labels": FEATURES[:, 0]}, "words or whole numbers"),
        ({"a": FEATURES, "b": FEATURES}, "unclear which"),
        ({"features": np.zeros((1, 20_000))}, "The limits are"),
    ],
)
def test_unusable_arrays_are_refused_with_the_cause(arrays, message):
    np.savez("x.npz", **arrays)
    with pytest.raises(marl.UserError, match=message):
        read_arrays(Path("x.npz"))


def test_an_array_with_too_many_rows_is_refused_before_it_is_unpacked(monkeypatch):
    np.savez_compressed("x.npz", features=np.zeros((1_100_000, 16), dtype=np.uint8))
    monkeypatch.setattr(np.lib.npyio.NpzFile, "__getitem__", None)
    with pytest.raises(marl.UserError, match=r"^x\.npz has 1,100,000 rows"):
        read_arrays(Path("x.npz"))


def save(name, image):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    image.save(name)


def test_images_of_any_size_and_mode_become_rgb_rows_labelled_by_folder():
    save("pics/cat/a.PNG", Image.new("RGB", (9, 5), (255, 0, 0)))
    save("pics/cat/b.png", Image.new("RGBA", (3, 3), (0, 0, 0, 0)))
    save("pics/dog/c.png", Image.fromarray(np.full((4, 4), 100 * 256, dtype=np.uint16)))
    Path("pics/dog/._c.png").write_text("what macOS leaves behind")
    data = Source(Path("pics"), image_size=2).read()
    assert data.features.tolist() == [[255, 0, 0] * 4, [255] * 12, [100] * 12]
    assert data.label[1].values == ["cat", "dog"] and data.label[1].codes.tolist() == [0, 0, 1]
    env = marl.make_env("referential", path="pics", image_size=2, n_candidates=2, split_by="none")
    assert env.reset()["speaker", "observation"].shape == (1, 1, 12)


def test_a_broken_or_unlabelled_image_is_named():
    save("pics/cat/a.png", Image.new("L", (2, 2)))
    Path("pics/cat/b.png").write_text("not an image")
    with pytest.raises(marl.UserError, match=r"b\.png cannot be read"):
        Source(Path("pics"), image_size=2).read()
    save("pics/loose.png", Image.new("L", (2, 2)))
    with pytest.raises(marl.UserError, match=r"outside them \(loose\.png\)"):
        Source(Path("pics"), image_size=2).read()
