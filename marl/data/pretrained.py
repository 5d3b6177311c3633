"""Pretrained encoders of images and of text, from timm and transformers, each with its own preprocessing."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn

from marl.data.model_files import Kind, ModelFiles, find_model
from marl.data.pixels import on_white, open_image
from marl.errors import UserError, import_extra

PADDING = -1
"""Fills a row of token ids. A tokenizer's own padding token may be missing, or may also occur in the text."""


class Pretrained(nn.Module):
    """A pretrained model without its head: `model(model.prepare(things))` gives `[thing, n_features]`.

    It starts in evaluation mode. No code from the model's repository runs, and no weights are unpickled.

    Args:
        name: a timm, transformers or sentence-transformers model on the Hugging Face Hub, or a folder that holds one.
        revision: a commit on the Hub, or the hash that a local model's files must have. By default, the newest.
    """

    def __init__(self, name: str, revision: str | None = None) -> None:
        super().__init__()
        files = find_model(name, revision)
        self.name, self.revision = name, files.revision
        self.kind: Kind = files.kind
        family = _Timm if files.is_timm else _Vision if self.kind == "image" else _Sentences
        # Layers draw initial weights before the stored ones replace them.
        with torch.random.fork_rng(devices=[]):
            try:
                self.network: _Timm | _Vision | _Sentences = family(files).eval()
                example = self.prepare([Image.new("RGB", (64, 48))] if self.kind == "image" else ["a"])
                with torch.no_grad():
                    self.n_features: int = self(example).shape[1]
            except UserError:
                raise
            except Exception as error:  # Each architecture, and safetensors, fails in its own way.
                raise UserError(
                    f"{name} cannot be loaded as an encoder ({type(error).__name__}: {str(error).splitlines()[:1]}). "
                    f"If its files in {files.folder} are damaged, fetch them again. Models that need code of their "
                    "own are not supported."
                ) from None
        self.max_tokens = self.network.max_tokens if isinstance(self.network, _Sentences) else None
        self.eval()

    def prepare(self, things: Sequence[Any]) -> Tensor:
        """Resize and crop images to uint8 `[n, height, width, 3]`, or tokenise texts to int64 `[n, token]`.

        An image is a path or a PIL image. Texts are cut at the model's limit, and rows are filled with `PADDING`.
        """
        if isinstance(self.network, _Sentences):
            return self.network.tokenise(things)
        images = (open_image(Path(x)) if isinstance(x, str | os.PathLike) else x for x in things)
        crops = [self.network.crop(on_white(image)).permute(1, 2, 0) for image in images]
        if len({crop.shape for crop in crops}) > 1:
            raise UserError(f"{self.name} does not bring images to one size. Choose an encoder that does.")
        return torch.stack(crops)

    def forward(self, prepared: Tensor) -> Tensor:
        """Return the features `[n, n_features]` of what `prepare` gave. Pixels, from 0 to 255, may be floats."""
        return self.network(prepared)


class _Normalise(nn.Module):
    """Turn pixels `[n, height, width, 3]` into a network's input `[n, 3, height, width]`."""

    mean: Tensor
    std: Tensor

    def __init__(self, factor: float, mean: Any, std: Any) -> None:
        super().__init__()
        self.factor = factor
        self.register_buffer("mean", torch.tensor(mean, dtype=torch.float32), persistent=False)
        self.register_buffer("std", torch.tensor(std, dtype=torch.float32), persistent=False)

    def forward(self, pixels: Tensor) -> Tensor:
        return ((pixels.float() * self.factor - self.mean) / self.std).permute(0, 3, 1, 2)


class _Timm(nn.Module):
    """The pooled features before a timm model's classifier."""

    def __init__(self, files: ModelFiles) -> None:
        super().__init__()
        timm = import_extra("timm", "encoders")
        self.model = timm.create_model(f"local-dir:{files.folder}", pretrained=False)
        # timm itself may unpickle a file in the folder.
        self.model.load_state_dict(
            import_extra("safetensors.torch", "encoders").load_file(files.folder / "model.safetensors")
        )
        self.model.reset_classifier(0)
        config = timm.data.resolve_model_data_config(self.model)
        self.crop = timm.data.create_transform(**config, normalize=False)
        self.normalise = _Normalise(1 / 255, config["mean"], config["std"])

    def forward(self, pixels: Tensor) -> Tensor:
        return self.model(self.normalise(pixels))


class _Vision(nn.Module):
    """The pooled output of a transformers image model, or its class token if it has no trained pooler."""

    def __init__(self, files: ModelFiles) -> None:
        super().__init__()
        self.model = _transformer(files)
        processors = import_extra("transformers", "encoders").AutoImageProcessor
        own = self.processor = processors.from_pretrained(files.folder, trust_remote_code=False)
        statistics = (own.image_mean, own.image_std) if getattr(own, "do_normalize", False) else (0.0, 1.0)
        self.normalise = _Normalise(own.rescale_factor if own.do_rescale else 1.0, *statistics)
        # Some processors have further steps, which the division into `crop` and `normalise` would lose.
        example = Image.merge("RGB", [Image.linear_gradient("L").rotate(90 * turns) for turns in range(3)])
        whole = own(example, return_tensors="pt")["pixel_values"]
        if not torch.allclose(self.normalise(self.crop(example).permute(1, 2, 0)[None]), whole, atol=0.02):
            raise UserError(f"The image processor of {files.name} is not supported. Try timm's version of the model.")

    def crop(self, image: Image.Image) -> Tensor:
        pixels = self.processor(image, do_rescale=False, do_normalize=False, return_tensors="pt")["pixel_values"]
        return pixels[0].float().round().clamp(0, 255).to(torch.uint8)

    def forward(self, pixels: Tensor) -> Tensor:
        output = self.model(pixel_values=self.normalise(pixels))
        pooled = getattr(output, "pooler_output", None)
        return output.last_hidden_state[:, 0] if pooled is None else pooled.flatten(1)


class _Sentences(nn.Module):
    """Token embeddings, pooled and normalised as the sentence-transformers files say. Without those, their mean."""

    def __init__(self, files: ModelFiles) -> None:
        super().__init__()
        steps = {step["type"].rpartition(".")[2]: step["path"] for step in files.settings("modules.json")}
        pooling = files.settings(f"{steps['Pooling']}/config.json") if "Pooling" in steps else {"pooling_mode": "mean"}
        modes = [key.split("_", 2)[2] for key, on in pooling.items() if key.startswith("pooling_mode_") and on]
        self.pooling = pooling.get("pooling_mode") or "+".join(modes).removesuffix("s").removesuffix("_token")
        unsupported = sorted(set(steps) - {"Transformer", "Pooling", "Normalize"})
        unsupported += [f"{self.pooling} pooling"] * (self.pooling not in ("mean", "cls"))
        unsupported += ["a prompt"] * bool(
            files.settings("config_sentence_transformers.json").get("default_prompt_name")
        )
        if unsupported:
            raise UserError(
                f"{files.name} uses {' and '.join(unsupported)}, which is not supported. Choose another model, or save "
                "its embeddings as a .npy file and give that as task.path."
            )
        self.unit_length = "Normalize" in steps
        self.model = _transformer(files)
        if hasattr(self.model, "pooler"):
            self.model.pooler = None
        tokenizers = import_extra("transformers", "encoders").AutoTokenizer
        self.tokenizer = tokenizers.from_pretrained(files.folder, trust_remote_code=False)
        own = files.settings("sentence_bert_config.json")
        positions = getattr(self.model.config, "max_position_embeddings", 512)
        self.max_tokens: int = own.get("max_seq_length") or min(self.tokenizer.model_max_length, positions)
        self.lower_case = bool(own.get("do_lower_case"))

    def tokenise(self, texts: Sequence[str]) -> Tensor:
        texts = [text.strip().lower() if self.lower_case else text.strip() for text in texts]
        rows = self.tokenizer(texts, truncation=True, max_length=self.max_tokens)["input_ids"]
        return nn.utils.rnn.pad_sequence([torch.tensor(row) for row in rows], batch_first=True, padding_value=PADDING)

    def forward(self, tokens: Tensor) -> Tensor:
        mask = tokens != PADDING
        ids = torch.where(mask, tokens.long(), self.tokenizer.pad_token_id or 0)
        hidden = self.model(input_ids=ids, attention_mask=mask.long()).last_hidden_state
        mean = (hidden * mask[..., None]).sum(1) / mask.sum(1, keepdim=True).clamp(min=1)
        pooled = hidden[:, 0] if self.pooling == "cls" else mean
        return nn.functional.normalize(pooled, dim=1) if self.unit_length else pooled


def _transformer(files: ModelFiles) -> Any:
    """Load a transformers model in float32, and refuse it if any weight in use would be random."""
    transformers = import_extra("transformers", "encoders")
    logging = transformers.logging
    verbosity, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    # It would print a table of the head's weights, which are left out on purpose.
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        model, report = transformers.AutoModel.from_pretrained(
            files.folder, trust_remote_code=False, use_safetensors=True, dtype=torch.float32, output_loading_info=True
        )
    finally:
        logging.set_verbosity(verbosity)
        if bars:
            logging.enable_progress_bar()
    if missing := sorted(key for key in report["missing_keys"] if not key.startswith("pooler.")):
        raise UserError(f"{files.name} lacks {len(missing)} weights, such as {missing[0]}. Save or download it again.")
    if report["missing_keys"]:
        model.pooler = None
    return model
