"""Decode an image file into 8-bit RGB pixels, and augment it as SimCLR does (Chen et al. 2020), but more mildly."""

import contextlib
import io
import math
import random
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image, ImageEnhance, ImageOps

from marl.errors import UserError

LEAST_AREA = 0.3
JITTER = 0.4
GREY_SHARE = 0.2


@contextlib.contextmanager
def decoding(path: Path) -> Iterator[None]:
    """Turn Pillow's errors into one that names the file."""
    try:
        yield
    except Image.DecompressionBombError as error:
        raise UserError(f"{path} is too large. {str(error).partition(',')[0]}. Scale it down.") from None
    except (OSError, ValueError, SyntaxError) as error:
        raise UserError(f"{path} cannot be read as an image ({type(error).__name__}). Replace or remove it.") from None


def open_image(path: Path, content: bytes | None = None, bits: int = 16) -> Image.Image:
    """Decode a file, or its `content`, upright and with 8 bits. `bits` says how many of a 16-bit pixel are in use."""
    with decoding(path):
        image = ImageOps.exif_transpose(Image.open(io.BytesIO(path.read_bytes() if content is None else content)))
    # Pillow's conversion to RGB would clip every value above 255.
    if image.mode.startswith("I;16"):
        if (values := np.asarray(image)).max() >= 2**bits:
            raise UserError(
                f"{path} has pixels up to {values.max()}, which need more than {bits} bits. Rescale it, or raise "
                "task.image_bits."
            )
        return Image.fromarray((values >> (bits - 8)).astype(np.uint8))
    if image.mode in ("I", "F"):
        raise UserError(f"{path} has 32-bit pixels, of unknown range. Save it with 8 bits, or the set as a .npy file.")
    return image


def on_white(image: Image.Image) -> Image.Image:
    """Convert to RGB, with white behind whatever is transparent."""
    if not image.has_transparency_data:
        return image.convert("RGB")
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")


def resized(image: Image.Image, size: int) -> np.ndarray:
    """Return the pixels of the image as a square, uint8 `[size, size, 3]`."""
    return np.asarray(on_white(image.convert("RGBA").resize((size, size), Image.Resampling.BILINEAR)))


def augmented(image: Image.Image, seed: bytes) -> Image.Image:
    """Crop to 30-100% of the area, mirror half, jitter brightness, contrast and saturation, and turn a fifth grey."""
    draw = random.Random(seed).random  # The one method whose numbers Python keeps the same across versions.
    area, aspect = LEAST_AREA + (1 - LEAST_AREA) * draw(), (4 / 3) ** (2 * draw() - 1)
    width = max(1, round(image.width * min(1, math.sqrt(area * aspect))))
    height = max(1, round(image.height * min(1, math.sqrt(area / aspect))))
    left, top = round(draw() * (image.width - width)), round(draw() * (image.height - height))
    image = on_white(image.crop((left, top, left + width, top + height)))
    if draw() < 0.5:
        image = ImageOps.mirror(image)
    for enhancer in (ImageEnhance.Brightness, ImageEnhance.Contrast, ImageEnhance.Color):
        image = enhancer(image).enhance(1 + JITTER * (2 * draw() - 1))
    return image.convert("L").convert("RGB") if draw() < GREY_SHARE else image


def views_by_group(n_views: int) -> dict[str, range]:
    """Number each group's augmentations. The groups share none, and more views only add to those of fewer."""
    return {"speaker": range(0, n_views, 2), "listener": range(1, n_views, 2)} if n_views else {}
