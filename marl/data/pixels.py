"""Decode an image file into 8-bit RGB pixels."""

import contextlib
import io
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from marl.errors import UserError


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
