"""`task.encoder`: features of images and texts, their cache, and what a run remembers of them."""

import shutil
import threading
from pathlib import Path

import pytest
import torch

import marl
from marl.data import corpus, encoding, model_files
from marl.data.pretrained import Pretrained
from marl.games.reconstruction import Reconstruction
from marl.games.referential import Referential
from marl.runtime.cache import cache_folder
from tests.support.tiny_models import SENTENCES, save_images, save_lines, save_timm


@pytest.fixture
def computed(monkeypatch):
    """Call it for how many things were encoded since the last call. Data are then read again, as in a new process."""
    things, rows = [], encoding._rows
    monkeypatch.setattr(encoding, "_rows", lambda model, own, device: things.extend(own) or rows(model, own, device))

    def count():
        corpus._file_corpus.cache_clear()
        found = len(things)
        things.clear()
        return found

    return count


def features(path, encoder, **keys):
    meanings = marl.make_env("referential", path=path, encoder=encoder, split_by="none", **keys).game.meanings
    return meanings.features(torch.arange(meanings.count))


@pytest.mark.parametrize("kind", ["image", "text"])
def test_agents_see_the_models_features_centred_on_the_training_rows(kind, request):
    model = Pretrained(request.getfixturevalue(f"{kind}_model"))
    path, things = ("pics", save_images()) if kind == "image" else (save_lines(), SENTENCES)
    game = marl.make_env("referential", path=path, encoder=model.name, split="test").game
    raw, rows = model(model.prepare(things)).detach(), game.data_record()["rows"]
    centred = raw - raw[rows["train"]].mean(0)
    expected = centred[rows["test"]] / centred[rows["train"]].square().mean().sqrt()
    torch.testing.assert_close(game.meanings.features(torch.arange(5)), expected, atol=1e-3, rtol=0)
    assert game.meanings.name(0) in str(things[rows["test"][0]])
    assert (game.meanings.picture(0) is not None) == (kind == "image")


def test_only_new_content_is_computed(image_model, computed, monkeypatch):
    paths = save_images()
    first = features("pics", image_model)
    assert computed() == 20
    with monkeypatch.context() as patch:
        patch.setattr(encoding, "_loaded", None)
        assert features(shutil.copytree("pics", "elsewhere"), image_model).equal(first)
    shutil.copy(save_images("new", 1, seed=1)[0], "pics/new.png")
    shutil.copy(paths[0], "pics/copy.png")
    assert len(features("pics", image_model)) == 21 and computed() == 1
    features("pics", str(save_timm(Path("other"), seed=1)))
    assert computed() == 21


@pytest.mark.parametrize("damage", [lambda x: x[:-50], lambda x: x[:2000] + bytes([x[2000] ^ 1]) + x[2001:]])
def test_a_damaged_shard_is_noticed_and_computed_again(image_model, computed, damage, monkeypatch, capsys):
    monkeypatch.setattr(encoding, "SHARD", 10)
    save_images()
    first, shard = features("pics", image_model), min(cache_folder().rglob("*.npz"))
    shard.write_bytes(damage(shard.read_bytes()))
    assert computed() == 20 and features("pics", image_model).equal(first) and computed() == 10
    assert f"{shard} in the cache is damaged" in capsys.readouterr().err


def test_jobs_that_start_together_compute_each_text_once(text_model, computed):
    encoder, inputs = encoding.Encoder.find(text_model, None, "text"), encoding.text_inputs(SENTENCES)
    jobs = [threading.Thread(target=encoder.encode, args=[inputs]) for _ in range(3)]
    for step in (threading.Thread.start, threading.Thread.join):
        list(map(step, jobs))
    assert computed() == len(SENTENCES)


@pytest.mark.parametrize("encoded", [True, False])
def test_a_changed_truncated_or_missing_image_is_named(brief, image_model, encoded):
    paths = save_images()
    run = brief(**{"task.path": "pics", "task.encoder": image_model if encoded else None})
    assert marl.evaluate(marl.load(run)) == run.summary["eval"]
    for change, message in [
        (lambda path: shutil.copy(save_images("new", 1, seed=1)[0], path), r"changed in task\.path: 07\.png\)"),
        (lambda path: path.write_bytes(path.read_bytes()[:200]), r"07\.png cannot be read"),
        (Path.unlink, r"removed in task\.path: 07\.png\)"),
    ]:
        change(paths[7])
        with pytest.raises(marl.UserError, match=message):
            marl.evaluate(marl.load(run))
        with pytest.raises(marl.UserError, match=message):
            marl.resume(run, frames=128)


def test_a_run_keeps_its_revision_when_the_hub_has_a_newer_one(brief, computed, monkeypatch):
    commits, paths = [save_timm(Path("a" * 40).absolute())], save_images()
    monkeypatch.setattr(model_files, "_on_hub", model_files._on_hub.__wrapped__)
    monkeypatch.setattr(
        "huggingface_hub.snapshot_download", lambda name, revision, **_: Path(revision or commits[-1]).absolute()
    )
    run = brief(**{"task.path": "pics", "task.encoder": "someone/model"})
    made, said = run.data["preparation"], marl.speak(marl.load(run), paths)
    assert (made["encoder"], made["revision"]) == ("someone/model", "a" * 40)
    commits.append(save_timm(Path("b" * 40).absolute(), seed=1))
    shutil.rmtree(cache_folder())
    assert computed() == 20 and marl.speak(marl.load(run), paths).equal(said)
    assert marl.evaluate(marl.load(run)) == run.summary["eval"]
    assert marl.resume(run, frames=96).summary["frames"] == 96
    assert Referential(path="pics", encoder="someone/model").preparation().revision == "b" * 40


def test_a_run_refuses_another_model(brief):
    save_images()
    policy = marl.load(brief(**{"task.path": "pics", "task.encoder": save_timm(Path("m"))}))
    shutil.copytree("m", "moved")
    save_timm(Path("m"), seed=1)
    assert marl.evaluate(policy, task={"encoder": "moved"})
    with pytest.raises(marl.UserError, match=r"model in .* has changed"):
        marl.evaluate(policy)
    with pytest.raises(marl.UserError, match="cannot change"):
        marl.evaluate(policy, task={"encoder": "someone/model"})


@pytest.mark.parametrize("kind", ["image", "text"])
def test_speak_and_listen_agree_with_the_game(brief, kind, request):
    path, things = ("pics", save_images()) if kind == "image" else (save_lines(), SENTENCES)
    task = {"path": path, "encoder": request.getfixturevalue(f"{kind}_model"), "split_by": "none"}
    policy = marl.load(brief(**{f"task.{key}": value for key, value in task.items()}))
    env = marl.make_env("referential", 30, **task)
    start, state = env.reset(), env.state
    said = policy(start)["speaker", "action"][:, 0]
    picks = policy(env.step_mdp(env.step(start)))["listener", "action"][:, 0]
    assert len(said.unique(dim=0)) > 1 and len(picks.unique()) > 1
    assert marl.speak(policy, [things[i] for i in env.game.shown(state)]).equal(said)
    assert marl.listen(policy, said, [[things[i] for i in row] for row in state["candidates"]]).equal(picks)


def test_a_text_counts_as_seen_if_the_model_reads_it_as_a_trained_one(brief, text_model, capsys):
    policy = marl.load(brief(**{"task.path": save_lines(), "task.encoder": text_model, "task.split_by": "none"}))
    other = save_lines("other.txt", [text.upper() for text in SENTENCES[:3]] + [f"Cat {i}." for i in range(6)])
    marl.evaluate(policy, task={"path": other})
    assert "all 9 rows, of which the run trained or validated on 3" in capsys.readouterr().err


def test_a_text_column_is_all_that_agents_see(text_model):
    rows = [f'{i},"{text}",{text.split()[1].strip(",")},' for i, text in enumerate(SENTENCES)]
    keys = {"text_column": "caption", "label_column": "kind"}
    path = save_lines("t.csv", ["\ufeffA title", "ID,Caption,kind,remark", *rows, ",,,"])
    assert features(path, text_model, **keys).equal(features(save_lines(), text_model))
    game = marl.make_env("reconstruction", path=path, encoder=text_model, split_by="none", **keys).game
    assert game.attributes() == {"kind": ["cat", "dog", "large", "small"]} and game.meanings.name(3) == "3"


def test_lines_may_be_saved_in_any_common_way_and_long_ones_are_reported(text_model):
    Path("odd.TXT").write_bytes(("\ufeff" + " \r\n\r\n".join(SENTENCES)).encode())
    odd, clean = (Referential(path=path, encoder=text_model) for path in ("odd.TXT", save_lines()))
    assert odd.data_record() == clean.data_record() and "limit" not in clean.data_account()
    long = Referential(path=save_lines(lines=[*SENTENCES, "cat " * 30]), encoder=text_model)
    assert "1 texts reach the model's limit" in long.data_account()


@pytest.mark.parametrize(
    ("path", "kind", "keys", "message"),
    [
        ("pics", "text", {}, "encodes texts, but is given images"),
        ("s.txt", "image", {}, "encodes images, but is given texts"),
        ("s.txt", None, {}, "needs a text encoder"),
        ("t.csv", None, {"separator": "commas"}, "If it holds texts"),
        ("t.csv", None, {"text_column": "text"}, "text_column needs a text encoder"),
        ("t.csv", "text", {}, "name the column that holds the texts"),
        ("t.csv", "text", {"text_column": "txt"}, "no header with a 'txt' column"),
        ("tabs.txt", "text", {}, "line 1 has tabs"),
        ("wide.txt", "text", {}, "not UTF-8"),
        ("s.txt", "text", {"label_column": "a"}, "has no columns"),
        ("pics", "image", {"image_size": 8}, "image_size applies only"),
        ("pics", None, {"fine_tune": True}, "fine_tune applies only with task.encoder"),
        (None, "image", {}, "encoder applies only when task.path"),
    ],
)
def test_data_without_a_fitting_encoder_are_refused(path, kind, keys, message, request):
    save_images(count=1), save_lines(), save_lines("t.csv", ["text", *SENTENCES[:-1]]), save_lines("tabs.txt", ["a\tb"])
    Path("wide.txt").write_bytes("A cat.".encode("utf-16-le"))
    with pytest.raises(marl.UserError, match=message):
        marl.make_env("referential", path=path, encoder=kind and request.getfixturevalue(f"{kind}_model"), **keys)


@pytest.mark.parametrize("kind", ["image", "text"])
def test_to_fine_tune_agents_observe_the_models_inputs(kind, request):
    model = Pretrained(request.getfixturevalue(f"{kind}_model"))
    path, things = ("pics", save_images()) if kind == "image" else (save_lines(), SENTENCES)
    task = {"path": path, "encoder": model.name, "split_by": "none"}
    env, prepared = marl.make_env("referential", 6, fine_tune=True, **task), model.prepare(things)
    seen = env.reset()
    assert env.observation_spec.is_in(seen.select(*env.observation_spec.keys(True, True)))
    assert seen["speaker", "observation"][:, 0].equal(prepared[env.game.shown(env.state)])
    assert seen["listener", "observation", "candidates"][:, 0].equal(prepared[env.state["candidates"]])
    assert env.game.encoder_to_train("listener") == (model.name, model.revision)
    assert Referential(**task).encoder_to_train("speaker") is None
    assert Reconstruction(fine_tune=True, **task).encoder_to_train("listener") is None


def test_a_partner_that_learned_on_another_encoder_is_refused(brief, image_model):
    save_images()
    other = Path(shutil.copytree(image_model, "other"))
    (other / "config.json").write_text((other / "config.json").read_text() + " ")
    keys = {"task.path": "pics", "task.split_by": "none"}
    teacher = brief(**keys, **{"task.encoder": image_model})
    with pytest.raises(marl.UserError, match="trained with another encoder"):
        brief(**keys, **{"task.encoder": "other", "groups.speaker.policy": teacher})


@pytest.mark.parametrize(
    ("keys", "message"),
    [({"model.speaker": "vq"}, "model.speaker has no effect"), ({"task.channel": "continuous"}, "messages of symbols")],
)
def test_fine_tuning_refuses_other_speakers_and_channels(brief, image_model, keys, message):
    save_images()
    with pytest.raises(marl.UserError, match=message):
        brief(algo="gumbel", **keys, **{"task.path": "pics", "task.encoder": image_model, "task.fine_tune": True})
