"""Read a folder of images, with subfolders as labels. Without an encoder, each image is resized and flattened."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from PIL import Image

from marl.data.dataset import Dataset
from marl.data.image_folders import FolderLayout, layout_of
from marl.data.pixels import augmented, decoding, open_image, resized, views_by_group
from marl.data.preparation import Preparation
from marl.data.storage import allocate
from marl.errors import UserError


@dataclass(frozen=True)
class ImageFiles:
    """Image files with the SHA-256 of each, and how many bits of their 16-bit pixels are in use."""

    paths: Sequence[str]
    digests: Sequence[bytes]
    bits: int

    def open(self, row: int, view: int | None = None) -> Image.Image:
        """Decode an image, or make its augmentation of that number, which depends only on the file's content."""
        path = Path(self.paths[row])
        with decoding(path):
            content = path.read_bytes()
        if hashlib.sha256(content).digest() != self.digests[row]:
            raise UserError(f"{path} has changed since it was first read. Start again once the folder is complete.")
        image = open_image(path, content, self.bits)
        return image if view is None else augmented(image, self.digests[row] + str(view).encode())


def list_images(path: Path, bits: int | None = None, layout: FolderLayout | None = None) -> tuple[Dataset, ImageFiles]:
    """Return a folder's data, as yet without features, and its files. `bits` of a 16-bit pixel are in use."""
    layout = layout or layout_of(path)
    names, label, split = list(layout.names), layout.label(), layout.split_level == 0
    paths = [f"{path}/{name}" for name in names]
    bits = bits or _full_depth(path, paths)
    # Of the files, because decoders may round differently from one machine to the next.
    whole, digests = hashlib.sha256(repr(names if bits == 16 and not split else (names, bits, split)).encode()), []
    for file in paths:
        whole.update(content := Path(file).read_bytes())
        digests.append(hashlib.sha256(content).digest())
    data = Dataset(
        one_scale=True,
        label=label,
        ids=names,
        fingerprint=whole.hexdigest(),
        notes=[f"labels from subfolders: {label[1].summary('classes')}"] if label else [],
        preparation=Preparation(format="images", bits=bits),
        folders=layout.splits(),
        files={name: digest[:6].hex() for name, digest in zip(names, digests, strict=True)},
    )
    return data, ImageFiles(paths, digests, bits)


def with_pixels(data: Dataset, files: ImageFiles, size: int, n_views: int = 0) -> Dataset:
    """Make features of the pixels, and of `n_views` augmentations of each image."""
    groups, features = views_by_group(n_views), allocate((len(files.paths), 3 * size**2))
    views = {group: allocate((len(features), len(numbers), 3 * size**2)) for group, numbers in groups.items()}
    for row in range(len(features)):
        features[row] = resized(files.open(row), size).reshape(-1)
        for group, numbers in groups.items():
            views[group][row] = [resized(files.open(row, view), size).reshape(-1) for view in numbers]
    notes = [f"images resized to {size} x {size} RGB, flattened and standardised", *data.notes]
    made = replace(data.preparation, shape=(size, size, 3))
    return replace(data, features=features, views=views, notes=notes, preparation=made)


def _full_depth(folder: Path, paths: list[str]) -> int:
    """Return 16, unless the 16-bit images are so dark that a camera may have filled fewer of their bits."""
    brightest = 0
    for path in paths:
        with decoding(Path(path)), Image.open(path) as image:
            brightest = max(brightest, int(np.asarray(image).max()) if image.mode.startswith("I;16") else 0)
        if brightest >= 2**14:
            return 16
    if brightest:
        raise UserError(
            f"The 16-bit images in {folder} have pixels up to {brightest:,}, so they are dark or use fewer bits. Say "
            f"how many the camera has, as with task.image_bits={max(8, -(-brightest.bit_length() // 2) * 2)}."
        )
    return 16
