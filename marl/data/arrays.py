"""Features from a `.npy` file, or features, labels and ids from a `.npz` file. Nothing is ever unpickled."""

import math
import zipfile
import zlib
from collections.abc import Callable
from pathlib import Path

import numpy as np

from marl.data.dataset import CHUNK, MAX_NUMBERS, Attribute, Dataset, fingerprint_of, listed, require_size
from marl.data.preparation import Preparation
from marl.data.storage import allocate
from marl.errors import UserError

_LAYOUT = "Save it with np.savez(file, features=..., labels=..., ids=...), where labels and ids are optional."
_SMALLER = "Use fewer rows, or fewer features (for example by PCA)."


def read_arrays(path: Path, like: Preparation | None = None) -> Dataset:
    def check(shape: tuple[int, ...]) -> None:
        require_size(path, shape[0], math.prod(shape[1:]), _SMALLER, mapped=True)

    arrays = _by_role(path, load_arrays(path, check))
    features, made = array_features(path, arrays["features"], like)
    notes = [f"{features.shape[1]:,} continuous features, standardised"]
    label = None
    if "labels" in arrays:
        values, codes = np.unique(_per_row(path, "labels", arrays["labels"], len(features)), return_inverse=True)
        label = ("label", Attribute(values.astype(str).tolist(), codes))
        notes.append(f"labels: {label[1].summary('classes')}")
    ids = _per_row(path, "ids", arrays["ids"], len(features)).astype(str).tolist() if "ids" in arrays else None
    if unused := [name for name in arrays if name not in ("features", "labels", "ids")]:
        notes.append(f"not used, as they are not called features, labels or ids: {listed(unused)}")
    fingerprint = fingerprint_of(features, label, ids)
    return Dataset(features=features, label=label, ids=ids, fingerprint=fingerprint, notes=notes, preparation=made)


def load_arrays(path: Path, check: Callable[[tuple[int, ...]], None]) -> dict[str, np.ndarray]:
    """Load a file's arrays. `check` gets the shape of each large one before it is unpacked, and may refuse it."""
    try:
        # Mapped, so that the size is known before anything is read.
        stored = np.load(path, mmap_mode="r", allow_pickle=False)
        if isinstance(stored, np.ndarray):
            return {"features": stored}
        with stored:
            members = stored.zip.infolist()
            if (size := sum(member.file_size for member in members)) > 8 * MAX_NUMBERS:
                raise UserError(
                    f"{path} unpacks to {size / 2**30:.1f} GiB, and the limit is {MAX_NUMBERS >> 27} GiB. {_SMALLER} A "
                    ".npy file may be larger."
                )
            for member in (member for member in members if member.file_size > 2**24):
                with stored.zip.open(member) as file:
                    np.lib.format.read_magic(file)
                    check(np.lib.format.read_array_header_1_0(file)[0] or (1,))
            return {name: np.asarray(stored[name]) for name in stored.files}
    except UserError:
        raise
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise UserError(
            f"{path} is damaged, is no NumPy file, or holds Python objects, which are never loaded "
            f"({str(error).split('. ')[0]}). Save features with .astype(float) and words with .astype(str)."
        ) from None


def _by_role(path: Path, arrays: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Arrays with other names, such as X and y, are told apart by shape if that leaves no doubt."""
    if "features" in arrays:
        return arrays
    matrices = [array for array in arrays.values() if array.ndim > 1]
    vectors = [array for name, array in arrays.items() if array.ndim <= 1 and name != "ids"]
    if len(matrices) != 1 or len(vectors) > 1:
        shapes = ", ".join(f"{name} {list(array.shape)}" for name, array in arrays.items())
        raise UserError(f"{path} holds {shapes or 'nothing'}, so it is unclear which are the features. {_LAYOUT}")
    named = {"features": matrices[0]} | ({"labels": vectors[0]} if vectors else {})
    return named | ({"ids": arrays["ids"]} if "ids" in arrays else {})


def array_features(path: object, stored: np.ndarray, like: Preparation | None) -> tuple[np.ndarray, Preparation]:
    """Flat rows less their offsets, which are those of `like` if it is given."""
    if stored.ndim < 2 or not stored.size or stored.dtype.kind not in "biuf":
        raise UserError(
            f"{path}: features must be real numbers of shape [row, feature], got {stored.dtype} "
            f"{list(stored.shape)}. For one feature use reshape(-1, 1), and for words a CSV file."
        )
    if like and not fits(stored.shape[1:], like.shape):
        raise UserError(
            f"{path}: each row has shape {list(stored.shape[1:])}, but the run was trained on rows of shape "
            f"{list(like.shape)}. Give the same features, in the same order."
        )
    require_size(path, len(stored), stored[0].size, _SMALLER, mapped=True)
    features = allocate((len(stored), stored[0].size))
    # Without its offset, a feature such as a timestamp keeps its digits in float32.
    offset = np.nan_to_num(np.median(stored[:99].astype(np.float64), 0), posinf=0, neginf=0).reshape(-1)
    offset = np.array(like.offset) if like else offset
    for start in range(0, len(stored), CHUNK):
        chunk = stored[start : start + CHUNK].reshape(-1, len(offset)).astype(np.float64)
        if not (usable := np.abs(chunk) < 1e37).all():
            row, column = np.argwhere(~usable)[0]
            raise UserError(
                f"{path}: features[{start + row}, {column}] is {chunk[row, column]}. Features must be finite in "
                "float32; fill in or drop such rows."
            )
        features[start : start + CHUNK] = chunk - offset
    return features, like or Preparation(format="array", shape=stored.shape[1:], offset=offset.tolist())


def fits(shape: tuple[int, ...], trained: tuple[int, ...]) -> bool:
    """Whether a row has the trained shape, or one of the two is the other flattened."""
    return shape == trained or (math.prod(shape) == math.prod(trained) and 1 in (len(shape), len(trained)))


def _per_row(path: Path, name: str, array: np.ndarray, rows: int) -> np.ndarray:
    if array.shape not in ((rows,), (rows, 1)):
        raise UserError(f"{path}: {name} must have shape [{rows}], one for each row, got {list(array.shape)}.")
    array = array.reshape(-1)
    if array.dtype.kind == "S":
        return np.strings.decode(array, "utf-8", "backslashreplace")
    if array.dtype.kind != "f":
        return array
    if len(odd := np.flatnonzero(~np.isfinite(array) | (array != array.round()))):
        raise UserError(f"{path}: {name} must be words or whole numbers, but {name}[{odd[0]}] is {array[odd[0]]}.")
    return array.astype(np.int64)
