"""Tiny pretrained models with random weights, saved as the libraries save real ones, and data for them."""

import json
import string
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

WORDS = ["red", "green", "blue", "small", "large", "cat", "dog", "bird", "a", "the", "sits", "runs"]
SENTENCES = [
    f"The {size} {colour} {animal} sits." for size in WORDS[3:5] for colour in WORDS[:3] for animal in WORDS[5:8]
]
SENTENCES += ["A dog runs.", "A cat, a dog, a bird and a small red cat."]
TIMM_PREPROCESSING = {"input_size": [3, 16, 16], "crop_pct": 0.8, "mean": [0.4, 0.5, 0.6], "std": [0.3, 0.2, 0.1]}
TIMM_PREPROCESSING["interpolation"] = "bilinear"


def save_timm(folder, seed=0):
    from safetensors.torch import save_file

    timm = pytest.importorskip("timm")
    torch.manual_seed(seed)
    model = timm.create_model("test_resnet")
    folder.mkdir(parents=True, exist_ok=True)
    save_file(model.state_dict(), folder / "model.safetensors")
    config = {"architecture": "test_resnet", "num_classes": 1000, "pretrained_cfg": TIMM_PREPROCESSING}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def save_vit(folder):
    """A classifier, so the folder has a head and no pooler."""
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    config = transformers.ViTConfig(image_size=16, patch_size=8, **_sizes())
    transformers.ViTForImageClassification(config).save_pretrained(folder)
    transformers.ViTImageProcessor(size={"height": 16, "width": 16}, image_std=[0.3, 0.2, 0.1]).save_pretrained(folder)
    return folder


def save_sentence_model(folder, pooling="mean_tokens", steps=("Transformer", "Pooling", "Normalize")):
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    vocabulary = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", ".", ",", *WORDS, *string.digits]
    transformers.BertModel(transformers.BertConfig(vocab_size=len(vocabulary), **_sizes())).save_pretrained(folder)
    numbers = {word: i for i, word in enumerate(vocabulary)}
    transformers.BertTokenizer(vocab=numbers, do_lower_case=True).save_pretrained(folder)
    modules = [{"type": f"sentence_transformers.models.{step}", "path": f"{i}_{step}"} for i, step in enumerate(steps)]
    (folder / "modules.json").write_text(json.dumps(modules))
    (folder / "sentence_bert_config.json").write_text('{"max_seq_length": 20}')
    (folder / "1_Pooling").mkdir()
    (folder / "1_Pooling/config.json").write_text(json.dumps({f"pooling_mode_{pooling}": True}))
    return folder


def save_gpt2(words, folder="tiny-gpt2"):
    transformers, tokenizers = pytest.importorskip("transformers"), pytest.importorskip("tokenizers")
    vocabulary = {word: i for i, word in enumerate(["<unk>", *words])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<unk>"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    sizes = {"n_embd": 32, "n_layer": 1, "n_head": 2, "n_positions": 16, "bos_token_id": 0, "eos_token_id": 0}
    config = transformers.GPT2Config(vocab_size=len(vocabulary), initializer_range=0.2, **sizes)
    torch.manual_seed(0)
    transformers.GPT2Model(config).save_pretrained(folder)
    return str(Path(folder).absolute())


def save_resnet(folder="tiny-resnet"):
    """It has BatchNorm, takes images of 8 by 8 pixels, and gives 8 features."""
    transformers = pytest.importorskip("transformers")
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8, 8], depths=[1, 1], layer_type="basic")
    torch.manual_seed(0)
    transformers.ResNetModel(config).save_pretrained(folder)
    transformers.ViTImageProcessor(size={"height": 8, "width": 8}).save_pretrained(folder)
    return str(Path(folder).absolute())


def save_image_model(folder, family, **config):
    """A transformers model with no head, such as that of the family `IJepa`, for images of 16 by 16 pixels."""
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    settings = getattr(transformers, f"{family}Config")(**config or {"image_size": 16, "patch_size": 4, **_sizes()})
    getattr(transformers, f"{family}Model")(settings).save_pretrained(folder)
    transformers.ViTImageProcessor(size={"height": 16, "width": 16}).save_pretrained(folder)
    return str(Path(folder).absolute())


def _sizes():
    return {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}


def save_images(folder="pics", count=20, classes=0, seed=0):
    """Noise in files called 00.png, 01.png and so on, dealt out to subfolders if there are `classes`."""
    rng, paths = np.random.default_rng(seed), []
    for i in range(count):
        paths.append(Path(folder, f"class{i % classes}" if classes else "", f"{i:02d}.png"))
        paths[-1].parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(rng.integers(256, size=(4, 5, 3), dtype=np.uint8)).resize((30, 24)).save(paths[-1])
    return paths


def save_lines(name="s.txt", lines=SENTENCES):
    Path(name).write_text("\n".join(lines) + "\n", encoding="utf-8")
    return name


def save_language_model(folder, family="Llama", chat=True, seed=0, **config):
    """A causal model whose tokens are the words of task=describe. Its end token has the id 2, and not 0."""
    transformers, tokenizers = pytest.importorskip("transformers"), pytest.importorskip("tokenizers")
    pytest.importorskip("peft")
    words = "small large thin wide red green blue yellow cat car hat tree size colour kind yes no the : , user bot"
    vocabulary = {word: i for i, word in enumerate(["maybe", "<unk>", "<end>", *words.split()])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<unk>"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    fast = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<end>", unk_token="<unk>")
    if chat:
        fast.chat_template = "user {{ messages[0].content }} <end> bot"
    fast.save_pretrained(folder)
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "initializer_range": 0.3}
    sizes |= {"vocab_size": len(vocabulary) + 3, "bos_token_id": 2, "eos_token_id": 2}
    sizes |= {"intermediate_size": 16} if family == "Llama" else {}
    torch.manual_seed(seed)
    settings = getattr(transformers, f"{family}Config")(**sizes | config)
    transformers.AutoModelForCausalLM.from_config(settings).save_pretrained(folder)
    return str(Path(folder).absolute())
