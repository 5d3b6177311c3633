"""`Pretrained` against what timm and transformers give by themselves."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from PIL import Image

from marl import UserError
from marl.data.model_files import find_model
from marl.data.pretrained import PADDING, Pretrained
from tests.support.tiny_models import (
    SENTENCES,
    TIMM_PREPROCESSING,
    save_image_model,
    save_images,
    save_sentence_model,
    save_vit,
)


def by_timm(model, images, **settings):
    data = pytest.importorskip("timm").data
    transform = data.create_transform(**data.resolve_model_data_config(model, settings))
    return model.eval().forward_head(model.forward_features(torch.stack([*map(transform, images)])), pre_logits=True)


def test_a_timm_model_gives_timms_features_and_draws_no_global_numbers(image_model):
    paths, before = save_images(count=3), torch.get_rng_state()
    model = Pretrained(image_model)
    assert torch.get_rng_state().equal(before)
    torch.manual_seed(0)
    saved = pytest.importorskip("timm").create_model("test_resnet")
    prepared, expected = model.prepare(paths), by_timm(saved, map(Image.open, paths), **TIMM_PREPROCESSING)
    assert (model.kind, prepared.dtype, prepared.shape) == ("image", torch.uint8, (3, 16, 16, 3))
    assert model.n_features == expected.shape[1] and not expected[0].allclose(expected[1], atol=1e-3)
    torch.testing.assert_close(model(prepared), expected)


def test_an_image_model_without_a_trained_pooler_gives_its_class_token():
    transformers, folder = pytest.importorskip("transformers"), save_vit(Path("vit"))
    images = [Image.open(path) for path in save_images(count=3)]
    inputs = transformers.AutoImageProcessor.from_pretrained(folder)(images, return_tensors="pt")
    expected = transformers.ViTForImageClassification.from_pretrained(folder).vit(**inputs).last_hidden_state[:, 0]
    model = Pretrained("vit")
    torch.testing.assert_close(model(model.prepare(images)), expected, atol=1e-4, rtol=0)


SEGFORMER = {"num_encoder_blocks": 1, "depths": [1], "sr_ratios": [1], "hidden_sizes": [8], "patch_sizes": [3]}


@pytest.mark.parametrize(
    ("family", "config", "pooled"),
    [
        ("IJepa", {}, lambda hidden: hidden.mean(1)),
        ("ViTMAE", {}, lambda hidden: hidden[:, 0]),
        ("Segformer", SEGFORMER, lambda hidden: hidden.mean((2, 3))),
    ],
)
def test_an_image_model_without_a_pooler_gives_features_of_the_whole_image(family, config, pooled):
    transformers, folder = pytest.importorskip("transformers"), save_image_model("m", family, **config)
    images = [Image.open(path) for path in save_images(count=2)]
    inputs = transformers.AutoImageProcessor.from_pretrained(folder)(images, return_tensors="pt")
    whole = transformers.AutoModel.from_pretrained(folder, **{"mask_ratio": 0.0} if family == "ViTMAE" else {})
    expected, model, before = pooled(whole(**inputs).last_hidden_state), Pretrained(folder), torch.get_rng_state()
    torch.testing.assert_close(model(model.prepare(images)), expected, atol=1e-4, rtol=0)
    assert torch.get_rng_state().equal(before)


def test_a_model_whose_features_are_random_is_refused(image_model, monkeypatch):
    monkeypatch.setattr("marl.data.pretrained._Normalise.forward", lambda _, x: torch.rand(len(x), 3, 16, 16))
    with pytest.raises(UserError, match="other features at each call"):
        Pretrained(image_model)


@pytest.mark.parametrize("saved_as", ["T5EncoderModel", "T5ForConditionalGeneration", "BartModel"])
def test_an_encoder_decoder_gives_the_mean_of_its_encoders_states(text_model, saved_as):
    transformers = pytest.importorskip("transformers")
    kind, sizes = getattr(transformers, saved_as), {"vocab_size": 32, "d_model": 16}
    sizes |= {"d_ff": 8, "num_layers": 1} if "T5" in saved_as else {"encoder_layers": 1, "decoder_layers": 1}
    (saved := kind(kind.config_class(**sizes)).eval()).save_pretrained("m")
    transformers.AutoTokenizer.from_pretrained(text_model).save_pretrained("m")
    tokens = (model := Pretrained("m")).prepare(["A dog runs.", "A cat, a dog and a bird."])
    expected = saved.encoder(input_ids=tokens[:1, :6]).last_hidden_state.mean(1)
    torch.testing.assert_close(model(tokens)[:1], expected, atol=1e-4, rtol=0)


def test_a_saved_truncate_dim_cuts_the_features(text_model):
    shutil.copytree(text_model, "m")
    Path("m/config_sentence_transformers.json").write_text('{"truncate_dim": 3}')
    assert Pretrained("m").example.equal(Pretrained(text_model).example[:, :3])


def test_timm_converts_weights_that_were_saved_under_older_names():
    timm, save_file = pytest.importorskip("timm"), pytest.importorskip("safetensors.torch").save_file
    sizes = {"img_size": 16, "window_size": 2, "embed_dim": 4, "depths": [1, 1], "num_heads": [1, 1]}
    saved = timm.create_model(name := "swin_tiny_patch4_window7_224", **sizes)
    weights = {
        key.replace("head.fc", "head").replace("layers.1.downsample", "layers.0.downsample"): x
        for key, x in saved.state_dict().items()
    }
    Path("m").mkdir(), save_file(weights, "m/model.safetensors")
    config = {"architecture": name, "num_classes": 1000, "model_args": sizes, "pretrained_cfg": TIMM_PREPROCESSING}
    Path("m/config.json").write_text(json.dumps(config))
    model, paths = Pretrained("m"), save_images(count=2)
    expected = by_timm(saved, map(Image.open, paths), **TIMM_PREPROCESSING)
    torch.testing.assert_close(model(model.prepare(paths)), expected)


@pytest.mark.parametrize(("pooling", "unit"), [("mean_tokens", True), ("cls_token", False)])
def test_a_sentence_is_pooled_as_the_model_says_whatever_its_padding(pooling, unit):
    transformers = pytest.importorskip("transformers")
    folder = save_sentence_model(Path("m"), pooling, ["Transformer", "Pooling", *["Normalize"] * unit])
    alone = transformers.AutoTokenizer.from_pretrained(folder)("A dog runs.", return_tensors="pt")
    hidden = transformers.AutoModel.from_pretrained(folder)(**alone).last_hidden_state[0]
    model = Pretrained("m")
    tokens = model.prepare(["A dog runs.", "cat " * 50])
    assert tokens.shape == (2, 20) and tokens[0].tolist() == alone["input_ids"][0].tolist() + [PADDING] * 14
    torch.testing.assert_close(model(tokens)[0], hidden.mean(0) / hidden.mean(0).norm() if unit else hidden[0])


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        ("model.safetensors", lambda path: path.rename("m/pytorch_model.bin"), "never loaded"),
        ("model.safetensors", lambda path: path.write_bytes(path.read_bytes()[:-99]), "cannot be loaded"),
        ("config.json", lambda path: edit(path, num_hidden_layers=2, layer_types=None), "lacks 16 weights"),
        ("config.json", lambda path: edit(path, model_type="own", auto_map={"AutoConfig": "own.C"}), "code of their"),
        ("1_Pooling/config.json", lambda path: path.write_text('{"pooling_mode": "max"}'), "max pooling"),
        ("modules.json", lambda path: path.write_text('[{"type": "a.Dense", "path": ""}]'), "uses Dense"),
        ("preprocessor_config.json", lambda path: path.write_text("{}"), "both an image processor and"),
    ],
)
def test_a_model_that_would_give_wrong_features_or_run_code_is_refused(text_model, file, change, message):
    shutil.copytree(text_model, "m")
    Path("m/own.py").write_text(f"open({str(Path('ran').absolute())!r}, 'w')")
    change(Path("m", file))
    with pytest.raises(UserError, match=message):
        Pretrained("m")
    assert not Path("ran").exists()


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_a_missing_model_or_extra_says_how_to_supply_it(image_model, monkeypatch):
    def offline(*_, **__):
        raise ConnectionError

    monkeypatch.setattr("huggingface_hub.snapshot_download", offline)
    with pytest.raises(UserError, match="hf download nobody/nothing --local-dir FOLDER"):
        Pretrained("nobody/nothing")
    with pytest.raises(UserError, match="no model folder"):
        Pretrained("./nothing")
    monkeypatch.setitem(sys.modules, "timm", None)
    with pytest.raises(UserError, match=r"pip install '\.\[encoders\]'"):
        Pretrained(image_model)


@pytest.mark.slow
def test_the_libraries_are_imported_only_for_an_encoder():
    script = "import sys, marl; marl.make_env('referential'); print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", script], check=True, capture_output=True, text=True).stdout.split()
    assert "marl.data.pretrained" in loaded and not {"timm", "transformers", "huggingface_hub"} & set(loaded)


def real(name):
    try:
        find_model(name)
    except UserError as error:
        if "could not be downloaded" not in str(error):
            raise
        pytest.skip(str(error))
    return Pretrained(name)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "width"), [("timm/resnet18.a1_in1k", 512), ("facebook/dinov2-small", 384)])
def test_real_image_models_give_their_libraries_features(name, width):
    from sklearn.datasets import load_sample_images

    model, images = real(name), [Image.fromarray(own) for own in load_sample_images().images]
    folder = find_model(name).folder
    if name.startswith("timm"):
        expected = by_timm(pytest.importorskip("timm").create_model(f"hf-hub:{name}", pretrained=True), images)
    else:
        transformers = pytest.importorskip("transformers")
        inputs = transformers.AutoImageProcessor.from_pretrained(folder)(images, return_tensors="pt")
        expected = transformers.AutoModel.from_pretrained(folder)(**inputs).pooler_output
    assert model.n_features == width and len(model.revision) == 40
    torch.testing.assert_close(model(model.prepare(images)), expected, atol=1e-3, rtol=0)


@pytest.mark.slow
def test_the_real_sentence_model_gives_what_sentence_transformers_does():
    """The expected values are from sentence-transformers 6.3."""
    model = real("sentence-transformers/all-MiniLM-L6-v2")
    features = model(model.prepare(SENTENCES[-2:]))
    torch.testing.assert_close(
        features[:, :3], torch.tensor([[0.03391, 0.00376, 0.02312], [0.0874, 0.03699, 0.00273]]), atol=1e-4, rtol=0
    )
