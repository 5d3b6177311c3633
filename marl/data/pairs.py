"""Match the rows of the speaker's data with those of the listener's, such as images with their captions."""

import hashlib
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import Literal

import numpy as np

from marl.data.dataset import Attribute, Dataset, listed
from marl.data.image_folders import SUFFIXES
from marl.errors import UserError

PairBy = Literal["order"]


def paired(speaker: Dataset, listener: Dataset, paths: tuple[Path, Path], by: PairBy | None) -> Dataset:
    """Return the speaker's data with the listener's attached. Labels and splits that it lacks are the listener's."""
    counts = len(speaker.features), len(listener.features)
    if counts[0] != counts[1]:
        raise UserError(
            f"{paths[0]} has {counts[0]:,} rows and {paths[1]} has {counts[1]:,}, but task.listener_path needs exactly "
            "one for each of the speaker's. Add or delete rows; empty lines do not count."
        )
    if by is None and speaker.ids and listener.ids:
        rows, how = _by_id(speaker.ids, listener.ids, paths), "rows matched by id or file name"
    else:
        rows, how = np.arange(counts[0]), "rows matched by their order"
        for path, data in zip(paths, (speaker, listener), strict=True):
            if by is None and data.files:
                _require_one_order(path, list(data.files))
    examples = [f"{speaker.name(row)} with {listener.name(rows[row])}" for row in (0, counts[0] - 1)]
    heading = f"the listener sees {paths[1]}, {listener.features.shape[1]:,} features"
    label = speaker.label
    if not label and listener.label:
        label = listener.label[0], Attribute(listener.label[1].values, listener.label[1].codes[rows])
    return replace(
        speaker,
        listener=listener,
        listener_rows=rows,
        label=label,
        folders=listener.folders[rows] if speaker.folders is None and listener.folders is not None else speaker.folders,
        fingerprint=hashlib.sha256(f"{speaker.fingerprint} {listener.fingerprint}".encode()).hexdigest(),
        notes=[*speaker.notes, heading, *(f"  {note}" for note in listener.notes), f"{how}: {'; '.join(examples)}"],
    )


def _by_id(ours: Sequence[str], theirs: Sequence[str], paths: tuple[Path, Path]) -> np.ndarray:
    """Return the listener's row for each of the speaker's."""
    if list(ours) == list(theirs):
        return np.arange(len(ours))
    spellings: list[Callable[[str], str]] = [str, _without_suffix, _stem]
    for spelled in spellings:
        wanted, rows = ({spelled(name): row for row, name in enumerate(ids)} for ids in (ours, theirs))
        if wanted.keys() == rows.keys() and len(wanted) == len(ours):
            return np.array([rows[name] for name in wanted])
    odd = sorted(wanted.keys() ^ rows.keys())
    cause = f"only one of them has {listed(odd)}" if odd else "some occur more than once"
    raise UserError(
        f"{paths[0]} and {paths[1]} are matched by their ids or file names, but {cause}. Give each id once in both or, "
        "if their rows are in the same order, set task.pair_by=order."
    )


def _without_suffix(name: str) -> str:
    name = name.casefold().replace("\\", "/")
    return name.rpartition(".")[0] if name.endswith(SUFFIXES) else name


def _stem(name: str) -> str:
    return PurePosixPath(_without_suffix(name)).name


def _require_one_order(folder: Path, names: Sequence[str]) -> None:
    """Refuse images that a file manager, which puts 2 before 10 and ignores case, may list in another order."""

    def natural(name: str) -> list[str | int]:
        return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"(\d+)", name.casefold()))]

    orders = [sorted(names, key=natural)]
    if len({PurePosixPath(name).name for name in names}) == len(names):
        orders.append(sorted(names, key=lambda name: PurePosixPath(name).name))
    for ours, theirs in (pair for order in orders for pair in zip(names, order, strict=True) if pair[0] != pair[1]):
        raise UserError(
            f"The rows of {folder} would be matched by their order, but it is unclear whether {ours} or {theirs} comes "
            f"first. Give the other data as a table with a column of the file names or, if {ours} does, as when paths "
            "are sorted by their characters, set task.pair_by=order."
        )
