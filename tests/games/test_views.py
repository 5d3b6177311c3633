"""The speaker and the listener see different views of one thing."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import marl
from experiments import perception
from marl.games.referential import Referential
from tests.support.tiny_models import SENTENCES, save_images, save_lines


def targets(env):
    """Each round's target, and what the speaker and the listener see of it."""
    seen, state = env.reset(), env.state
    theirs = seen["listener", "observation", "candidates"][torch.arange(len(seen)), 0, state["position"]]
    return env.game.shown(state), seen["speaker", "observation"][:, 0], theirs


@pytest.mark.parametrize("way", ["pixels", "frozen", "fine_tune"])
def test_speaker_and_listener_never_see_the_same_augmentation(way, image_model):
    save_images(count=5)
    keys = {"image_size": 4} if way == "pixels" else {"encoder": image_model, "fine_tune": way == "fine_tune"}
    env = marl.make_env("referential", 400, path="pics", views="augment", n_views=6, split_by="none", **keys)
    index, ours, theirs = targets(env)
    for thing in range(5):
        counts = [len(own.unique(dim=0)) for own in (ours[index == thing], theirs[index == thing])]
        assert counts == [3, 3]
    assert len(torch.cat([ours, theirs]).unique(dim=0)) == 30


def test_an_augmentation_is_of_its_own_image_and_depends_only_on_that():
    for i in range(5):  # One hue each, which no augmentation but greying changes.
        colour = [(150, 0, 0), (0, 150, 0), (0, 0, 150), (150, 150, 0), (0, 150, 150)][i]
        Path("pics").mkdir(exist_ok=True)
        Image.new("RGB", (8, 8), colour).save(f"pics/{i}.png")

    def pixels(path):
        env = marl.make_env("referential", 200, path=path, views="augment", image_size=1, split_by="none")
        index, *views = targets(env)
        made = env.game.preparation()
        return index, *((own * torch.tensor(made.scale) + torch.tensor(made.mean)).round() for own in views)

    index, *views = pixels("pics")
    bright = torch.tensor([[1, 0, 0], [0, 1, 0], [0, 0, 1], [1, 1, 0], [0, 1, 1]]).bool()[index]
    for own in views:
        grey = own.std(1) == 0
        assert 0 < grey.float().mean() < 0.5 and (own > own.mean(1, keepdim=True))[~grey].equal(bright[~grey])
    shutil.copytree("pics", "renamed")
    Path("renamed/0.png").rename("renamed/9.png")
    assert pixels("renamed")[1].unique(dim=0).equal(views[0].unique(dim=0))


def test_with_an_encoder_the_speaker_can_see_another_image_of_the_class(image_model):
    save_images(count=10, classes=5)
    keys = {"distractors": "other_class", "speaker_sees": "same_class", "split_by": "none"}
    env = marl.make_env("referential", 30, path="pics", encoder=image_model, **keys)
    index, ours, theirs = targets(env)
    assert ours.equal(env.game.meanings.features(index)) and theirs.equal(env.game.meanings.features(index ^ 1))


def test_arrays_of_different_widths_are_paired_by_order_in_every_split():
    x = np.arange(40.0)[:, None] ** 2
    np.save("a.npy", x)
    np.save("b.npy", np.hstack([-3 * x, x + 7]))
    for split in ("train", "test"):
        env = marl.make_env("referential", 20, path="a.npy", listener_path="b.npy", split=split)
        _, ours, theirs = targets(env)
        torch.testing.assert_close(theirs, torch.cat([-ours, ours], 1))
    assert "rows matched by their order" in env.game.data_account()


@pytest.mark.slow
def test_relative_paths_survive_hydras_change_of_folder(cli, text_model):
    shutil.copytree(text_model, "model")
    np.save("x.npy", np.eye(len(SENTENCES)))
    task = f"task.path=x.npy task.listener_path={save_lines()} task.listener_encoder=model"
    assert cli(f"train {task} num_envs=4 frames=8 eval.episodes=8 hydra.job.chdir=true hydra.run.dir=there")[0] == 0


def test_a_pair_is_a_duplicate_if_either_side_repeats():
    np.save("a.npy", np.array([[0], [1], [1], [2], [3]]))
    np.save("b.npy", np.array([[0], [1], [2], [0], [4]]))
    game = Referential(path="a.npy", listener_path="b.npy", split_by="none", n_candidates=2)
    assert game.data_record()["rows"]["train"] == [0, 1, 4]


def test_captions_find_their_images_by_file_name(brief, image_model, text_model):
    paths = save_images()
    rows = [f'{path.name.upper()},"{text}"' for path, text in zip(paths, SENTENCES, strict=True)]
    task = {"path": "pics", "encoder": image_model, "listener_encoder": text_model}
    table = {"listener_path": save_lines("c.csv", ["file,caption", *rows[::-1]]), "listener_text_column": "caption"}
    by_name, by_order = (
        marl.make_env("referential", 9, **task, **own) for own in (table, {"listener_path": save_lines()})
    )
    torch.testing.assert_close(targets(by_name), targets(by_order))
    assert "matched by id or file name" in by_name.game.data_account()
    policy = marl.load(run := brief(**{f"task.{key}": value for key, value in (task | table).items()}))
    assert marl.evaluate(policy) == run.summary["eval"]
    assert marl.listen(policy, marl.speak(policy, paths[:2]), SENTENCES).shape == (2,)
    with pytest.raises(marl.UserError, match=r"give task\.path and task\.listener_path together"):
        marl.evaluate(policy, task={"path": "pics"})
    save_images("new", seed=1)
    with pytest.raises(marl.UserError, match="trained or validated on all"):
        marl.evaluate(policy, task={"path": "new", "listener_path": seen_captions(run, rows)})
    save_lines("c.csv", ["file,caption", *rows[1:], '00.png,"A bird runs."'])
    with pytest.raises(marl.UserError, match=r"c\.csv have changed"):
        marl.evaluate(policy)


def seen_captions(run, rows):
    """Captions for new images, all of which the run's listener was trained on."""
    trained = [SENTENCES[row] for row in run.data["rows"]["train"]]
    lines = [f'{i:02d}.png,"{trained[i % len(trained)]}"' for i in range(len(rows))]
    return save_lines("seen.csv", ["file,caption", *lines])


@pytest.mark.parametrize(
    ("task", "keys", "message"),
    [
        ("referential", {"listener_path": "short.npy"}, "has 6 rows and .* has 5"),
        ("referential", {"listener_path": "ids.npz"}, "only one of them has 00, 06"),
        ("referential", {"path": "unpadded", "listener_path": "x.npy"}, "whether 10.png or 9.png comes first"),
        ("referential", {"listener_path": "gone"}, "task.listener_path: there is no file"),
        ("referential", {"listener_path": "x.npy", "views": "augment"}, "views applies only without"),
        ("referential", {"path": "x.npy", "views": "augment"}, "views applies only when"),
        ("referential", {"n_views": 4}, "n_views applies only with"),
        ("reconstruction", {"views": "augment"}, "does not apply to reconstruction"),
        ("reconstruction", {"listener_path": "x.npy"}, "does not apply to reconstruction"),
    ],
)
def test_views_that_cannot_be_matched_are_refused(task, keys, message):
    save_images(count=6)
    np.save("x.npy", np.eye(6))
    np.save("short.npy", np.eye(5))
    np.savez("ids.npz", features=np.eye(6), ids=[f"{i:02d}" for i in range(1, 7)])
    for i, path in enumerate(save_images("unpadded", 6), 9):
        path.rename(path.with_stem(str(i)))
    with pytest.raises(marl.UserError, match=message):
        marl.make_env(task, **{"path": "pics"} | keys)


@pytest.mark.slow
@pytest.mark.parametrize("part", ["photos", "sentences", "views"])
def test_the_experiments_run(part, image_model, text_model, capsys):
    encoder = text_model if part == "sentences" else image_model
    perception.main([part, "--seeds", "2", "--scale", "0.03", "--encoder", encoder])
    assert ("new crops | 31 | 0.0323 |" if part == "photos" else "held out | 5 | 0.2 |") in capsys.readouterr().out


def test_images_whose_names_interleave_across_subfolders_are_not_matched_by_order():
    save_images(count=6, classes=2)
    np.save("x.npy", np.eye(6))
    with pytest.raises(marl.UserError, match=r"class0/02\.png or class1/01\.png comes first"):
        marl.make_env("referential", path="pics", listener_path="x.npy", split_by="none")


def test_files_with_no_id_in_common_are_paired_by_order_only_on_request():
    save_lines("a.csv", ["id,x", *(f"a{i},{i}.5" for i in range(12))])
    save_lines("b.csv", ["name,y", *(f"b{i},{-i}.5" for i in range(12))])
    keys = {"path": "a.csv", "listener_path": "b.csv", "split_by": "none"}
    with pytest.raises(marl.UserError, match=r"task\.listener_table\.id_column=name"):
        marl.make_env("referential", **keys)
    keys["listener_table"] = {"id_column": "name"}
    with pytest.raises(marl.UserError, match=r"task\.pair_by=order"):
        marl.make_env("referential", **keys)
    assert "a0 with b0; a11 with b11" in marl.make_env("referential", **keys, pair_by="order").game.data_account()
