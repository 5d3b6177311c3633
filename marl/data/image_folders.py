"""Find the images in a folder, and the subfolders that give their splits and their classes."""

import contextlib
import itertools
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from marl.data.dataset import MAX_ROWS, Attribute, listed
from marl.errors import UserError

SUFFIXES: tuple[str, ...] = (".png", ".jpg", ".jpeg", ".jfif", ".jp2", ".avif", ".bmp", ".gif", ".tif", ".tiff")
# Pillow cannot read the last four. They are listed so that they are refused, and not skipped.
SUFFIXES += (".webp", ".tga", ".ppm", ".pgm", ".pbm", ".heic", ".heif", ".jxl", ".dcm")
_SPLIT = re.compile(
    r"(.*[ _-])?((?P<train>train(ing)?)|(?P<test>test(ing)?)|(?P<validation>val|valid|validation|dev))"
    r"(?:[ _-]?(?:set|data|images|split|\d+))?",
    re.IGNORECASE,
)


class FolderLayout(NamedTuple):
    """The paths of the images within a folder, and the levels of subfolders that are splits and classes, if any."""

    names: tuple[str, ...]
    split_level: int | None
    label_level: int | None

    def splits(self) -> np.ndarray | None:
        if self.split_level is None:
            return None
        return np.array([_split_of(name.split("/")[self.split_level]) for name in self.names])

    def label(self) -> tuple[str, Attribute] | None:
        if self.label_level is None:
            return None
        values, codes = np.unique([name.split("/")[self.label_level] for name in self.names], return_inverse=True)
        return "label", Attribute(values.tolist(), codes)


def image_names(folder: Path) -> list[str]:
    """Return the images' paths within `folder`, in the same order on every system. Links are followed."""
    names = sorted(itertools.islice(_images_below(folder, ()), MAX_ROWS + 1))
    if len(names) > MAX_ROWS:
        raise UserError(f"{folder} holds over {MAX_ROWS:,} images, which is the limit. Use fewer.")
    return names


def _images_below(folder: Path, above: tuple[Path, ...]) -> Iterator[str]:
    if (real := folder.resolve()) in above:
        return
    with os.scandir(folder) as entries:
        for entry in (entry for entry in entries if not entry.name.startswith(".")):
            if entry.is_symlink() and not os.path.exists(entry):
                raise UserError(f"{entry.path} is a link to nothing. Put its target back, or remove the link.")
            if entry.is_dir():
                yield from (f"{entry.name}/{name}" for name in _images_below(Path(entry), (*above, real)))
            elif entry.name.lower().endswith(SUFFIXES):
                yield entry.name


def has_split_folders(folder: Path) -> bool:
    with contextlib.suppress(OSError, UserError):  # Reading the images reports it.
        return _split_level([name.split("/")[:-1] for name in image_names(folder)]) is not None
    return False


def layout_of(folder: Path) -> FolderLayout:
    """The classes are the first subfolders, other than splits, in which the images differ."""
    if not (names := image_names(folder)):
        raise UserError(f"{folder} holds no images ({listed(SUFFIXES)}). For a table or array, name the file.")
    paths = dict(zip(names, (name.split("/")[:-1] for name in names), strict=True))
    split = _split_level(list(paths.values()))
    if split is not None and (odd := [x for x, path in paths.items() if not _split_of("".join(path[split:][:1]))]):
        raise UserError(f"{folder} has images outside its split folders ({listed(odd)}). Move each into one, or away.")
    levels = [i for i in range(max(map(len, paths.values()))) if i != split]
    varying = [i for i in levels if len({tuple(path[i : i + 1]) for path in paths.values()}) > 1]
    label = next(iter(varying or levels[::-1]), None)
    if label is not None and (loose := [name for name, path in paths.items() if len(path) <= label]):
        raise UserError(
            f"{folder} has images both in subfolders, which are labels, and outside them ({listed(loose)}). Move "
            "each image into the subfolder of its class, or give only the training folder as task.path."
        )
    if split is not None and label is not None:
        classes: dict[str | None, set[str]] = {}
        for path in paths.values():
            classes.setdefault(_split_of(path[split]), set()).add(path[label])
        for name, found in classes.items():
            if len(found) == 1 and not found <= classes["train"]:
                raise UserError(
                    f"The {name} images of {folder} are all in a subfolder '{min(found)}', which is none of training's "
                    f"classes ({listed(sorted(classes['train']))}), so they have no labels. Sort them into the "
                    "subfolders of their classes, or give only the training folder as task.path."
                )
    return FolderLayout(tuple(names), split, label)


def _split_of(folder: str) -> str | None:
    match = _SPLIT.fullmatch(folder)
    return match and next(name for name, found in match.groupdict().items() if found)


def _split_level(paths: Sequence[list[str]]) -> int | None:
    """Return the first level at which half of the folders or more are called train and test, val or both."""
    for level in range(max(map(len, paths), default=0)):
        splits = [_split_of(name) for name in {path[level] for path in paths if len(path) > level}]
        if "train" in splits and {"test", "validation"} & set(splits) and 2 * splits.count(None) <= len(splits):
            return level
    return None
