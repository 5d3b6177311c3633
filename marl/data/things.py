"""Things as a user holds them in Python, such as rows of a table or paths of images, made into features."""

import hashlib
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from marl.data.arrays import array_features, fits
from marl.data.cells import tidy
from marl.data.columns import features_like
from marl.data.corpus import reading
from marl.data.encoded import image_inputs
from marl.data.encoding import Encoder, Inputs, text_inputs
from marl.data.images import ImageFiles
from marl.data.pixels import resized
from marl.data.preparation import Preparation
from marl.data.sheet import Column
from marl.errors import UserError
from marl.settings import shown

ById = Callable[[Sequence[str]], np.ndarray]
"""The features of the rows of the run's data that have these ids."""


def as_list(what: str, things: Any) -> list[Any]:
    """The rows of a list, an array, a tensor or a DataFrame."""
    if hasattr(things, "columns") and hasattr(things, "to_dict"):
        named = any(name is not None for name in things.index.names) and not set(things.index.names) & set(things)
        return list((things.reset_index() if named else things).to_dict("records"))
    things = things.detach().cpu().numpy() if isinstance(things, torch.Tensor) else things
    if (
        is_name(things)
        or isinstance(things, Mapping)
        or not hasattr(things, "__iter__")
        or not getattr(things, "ndim", 1)
    ):
        raise UserError(
            f"{what} must be a list, an array or a DataFrame, got {shown(things)}. Put a single one in a list."
        )
    if not (rows := [x.detach().cpu().numpy() if isinstance(x, torch.Tensor) else x for x in things]):
        raise UserError(f"{what} is empty. Give at least one.")
    return rows


def is_name(thing: Any) -> bool:
    """Whether it can only be an id or a path."""
    return isinstance(thing, str | os.PathLike | int | np.integer)


def could_be_one(thing: Any, like: Preparation) -> bool:
    """Whether this has the form of one thing, which a list of things may have too."""
    if is_name(thing) or _is_record(thing):
        return True
    if like.format in ("images", "text") or hasattr(thing, "columns") or not hasattr(thing, "__len__"):
        return False
    if like.format == "table":
        return len(thing) in (len(like.columns), len(like.header)) and all(map(_is_cell, thing))
    return fits(_array(thing).shape, like.shape) and _array(thing).dtype.kind in "biuf"


def thing_features(what: str, things: list[Any], like: Preparation, by_id: ById, folder: Path | None) -> np.ndarray:
    """`[thing, ...]`, prepared as the run's data were. An image's path may start in `folder`."""
    with reading(what):
        if like.format == "text":
            return _encoded(text_inputs([_text(what, thing, like) for thing in things]), like)
        if like.format == "images":
            paths = [_image_path(what, thing, folder) for thing in things]
            files = ImageFiles(paths, [hashlib.sha256(Path(path).read_bytes()).digest() for path in paths], like.bits)
            if like.encoder:
                return _encoded(image_inputs(files), like)
            pixels = [resized(files.open(row), like.shape[0]).reshape(-1) for row in range(len(paths))]
            return like.standardise(np.array(pixels, dtype=np.float32))
        if all(map(is_name, things)) and (like.id is not None or len(like.columns) != 1):
            return by_id([tidy(str(thing)) for thing in things])
        if like.format == "array":
            return like.standardise(array_features(what, _array(things), like)[0])
        records = [_record(what, number, thing, like) for number, thing in enumerate(things)]
        names = [name for name in records[0] if all(name in record for record in records)]
        lines = list(range(len(records)))
        columns = [Column(what, name, [record[name] for record in records], lines, "row") for name in names]
        return like.standardise(features_like(what, columns, like)[0])


def _is_record(thing: Any) -> bool:
    """A dict, or a row of a DataFrame."""
    return hasattr(thing, "items") and not hasattr(thing, "columns") and any(isinstance(k, str) for k in thing.keys())  # noqa: SIM118


def _is_cell(value: Any) -> bool:
    return isinstance(value, str) or not hasattr(value, "__len__")


def _array(things: Any) -> np.ndarray:
    try:
        return np.array([list(x.values()) if isinstance(x, Mapping) else np.asarray(x) for x in things])
    except (TypeError, ValueError):  # The rows differ in length.
        return np.zeros(0, dtype=object)


def _record(what: str, number: int, thing: Any, like: Preparation) -> dict[str, str]:
    """A sequence holds the feature columns, or all columns, in the order of the run's file."""
    thing = thing._asdict() if hasattr(thing, "_asdict") else [thing] if _is_cell(thing) else thing
    names = [name for name, _ in like.columns]
    if not hasattr(thing, "items"):
        if len(thing) not in (len(names), len(like.header)) or not all(map(_is_cell, thing)):
            raise UserError(f"{what}[{number}] must have a value for each of {', '.join(names)}, got {shown(thing)}.")
        thing = dict(zip(names if len(thing) == len(names) else like.header, thing, strict=True))
    elif not _is_record(thing):  # A DataFrame that was read without a header numbers its columns.
        return _record(what, number, [value for _, value in thing.items()], like)
    return {tidy(str(name)): tidy(str(value)) for name, value in thing.items()}


def _encoded(inputs: Inputs, like: Preparation) -> np.ndarray:
    assert like.encoder
    encoder = Encoder.find(like.encoder, like.revision, inputs.kind, like.encoder_version)
    if like.input_shape:
        return encoder.prepare(inputs, like.input_shape)
    return like.standardise(encoder.encode(inputs, keep=False).features)


def _text(what: str, thing: Any, like: Preparation) -> str:
    """Take a string as it is, and of a table's row the text column."""
    if _is_record(thing) and like.text:
        thing = {tidy(str(name)).casefold(): value for name, value in thing.items()}.get(like.text.casefold(), thing)
    if not isinstance(thing, str) or not tidy(thing):
        raise UserError(f"The run was trained on texts, so {what} must be strings with words. Got {shown(thing)}.")
    return tidy(thing)


def _image_path(what: str, thing: Any, folder: Path | None) -> str:
    if not isinstance(thing, str | os.PathLike):
        raise UserError(f"The run was trained on images, so {what} must be their paths. Got {shown(thing)}.")
    places = [Path(thing).expanduser(), *([folder / thing] if folder else [])]
    if not (path := next(filter(os.path.isfile, places), None)):
        raise UserError(f"There is no image {os.fspath(thing)}, here or in {folder}. Correct the path.")
    return str(path)
