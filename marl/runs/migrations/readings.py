"""List the ways in which earlier releases may have read a run's data, each with every guess made explicit.

The caller takes the one that gives the fingerprint in the run's data.json. The split is the one recorded there.
"""

import contextlib
import itertools
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from marl.data.cells import NUMBER, tidy, value_of
from marl.data.image_folders import FolderLayout
from marl.data.pairs import PairBy
from marl.data.preparation import Preparation
from marl.data.records import has_preparation
from marl.data.roles import MAX_WHOLE_VALUES, MIN_ROWS_FOR_IDS, given_roles
from marl.data.sheet import TableKeys, read_sheet
from marl.data.source import Source
from marl.data.splits import SPLITS
from marl.data.tables import LIMITS
from marl.errors import UserError
from marl.games.objects import Objects
from marl.games.pointing import Pointing

SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm", ".pgm")


def earlier_games(game: object, record: Mapping[str, Any]) -> Iterator[Objects | Pointing]:
    if isinstance(game, Pointing):
        if not has_preparation(record):
            yield replace(game, reader_version=1)
    elif not isinstance(game, Objects):
        return
    elif isinstance(rows := record.get("rows"), dict) and all(isinstance(rows.get(x), list) for x in SPLITS):
        made = Preparation.from_dict(record["preparation"]) if has_preparation(record) else None
        yield from game.as_recorded([rows[split] for split in SPLITS], lambda source: _sources(source, made))


def _sources(source: Source, made: Preparation | None) -> Iterator[Source]:
    yield source
    with contextlib.suppress(UserError, OSError):
        listeners = list(_files(source.listener, made and made.listener)) if source.listener else [None]
        # Files with no id in common were paired by their order.
        pairings: list[PairBy | None] = [source.pair_by, "order"] if source.listener else [None]
        for speaker, listener, pair_by in itertools.product(_files(source, made), listeners, pairings):
            yield replace(speaker, listener=listener, pair_by=pair_by)


def _files(source: Source, made: Preparation | None) -> Iterator[Source]:
    keys = source.table
    if source.format == "images":
        for layout in _layouts(source.path):
            yield replace(source, layout=layout, image_bits=made.bits if made else 16)
    elif source.format == "table":
        keys = replace(keys, quotes=True, totals=False, repeated_headers=not keys.header)
        keys = replace(keys, header=keys.header is not False)
        if made:
            yield replace(source, table=_with_roles(keys, made))
            yield replace(source, table=_with_roles(replace(keys, header="comment"), made))
        # The first release knew no comments and no spaces between cells, and did not record the roles of columns.
        for first in (replace(keys, comments=False), replace(keys, comments=False, separator="commas")):
            with contextlib.suppress(UserError):
                yield replace(source, table=_with_roles(first, made or _first_roles(source.path, first)))
    else:
        yield replace(source, table=replace(keys, quotes=True)) if keys.text_column else source


def _layouts(folder: Path) -> Iterator[FolderLayout]:
    """Only links at the top were followed. The top folders were the splits or, failing that, the classes."""
    entries = (path for top in folder.iterdir() for path in (top.rglob("*") if top.is_dir() else [top]))
    paths = (path.relative_to(folder) for path in entries if not path.is_dir() and path.suffix.lower() in SUFFIXES)
    names = tuple(sorted(path.as_posix() for path in paths if not any(part[0] == "." for part in path.parts)))
    if names:
        depth = min(name.count("/") for name in names)
        yield FolderLayout(names, None, 0 if depth else None)
        if depth:
            yield FolderLayout(names, 0, 1 if depth > 1 else None)


def _with_roles(keys: TableKeys, made: Preparation) -> TableKeys:
    used = {made.id, made.label, *(name for name, _ in made.columns)}
    categories = [name for name, values in made.columns if values]
    return replace(
        keys,
        id_column=made.id or None,
        ignore_columns=tuple(name for name in made.header if name and name not in used),
        continuous_columns=tuple(name for name, values in made.columns if not values),
        category_columns=(*categories, *(keys.category_columns or ())),
    )


def _first_roles(path: Path, keys: TableKeys) -> Preparation:
    """An id differed in every row, and was called id, or counted up, or was made of words."""
    columns = [column for column in read_sheet(path, LIMITS, tidy, keys).columns if any(column.cells)]
    roles = given_roles([column.name for column in columns], keys)
    for name, cells in ((column.name, column.cells) for column in columns if column.name not in roles):
        plain = (cell.replace(",", ".").replace("\u2212", "-") for cell in cells)
        numbers = [float(cell) for cell in plain if NUMBER.fullmatch(cell)]
        numeric = len(numbers) == len(cells)
        counts_up = all(map(str.isdecimal, cells)) and bool((np.diff(numbers) == 1).all())
        names_rows = name.casefold() in ("", "id") or (len(cells) >= MIN_ROWS_FOR_IDS and (counts_up or not numeric))
        few = len(set(numbers)) <= MAX_WHOLE_VALUES and all(x.is_integer() for x in numbers)
        if len(set(map(value_of, cells))) == 1:
            roles[name] = "ignored"
        elif names_rows and len(set(cells)) == len(cells) and len(columns) > 1:
            roles[name] = "ignored" if "id" in roles.values() else "id"
        else:
            roles[name] = "continuous" if numeric and not few and keys.continuous_columns is None else "category"
    named = {role: name for name, role in roles.items()}
    kinds = {"category": ["any"], "continuous": None}
    features = [(name, kinds[role]) for name, role in roles.items() if role in kinds]
    return Preparation(
        format="table", columns=features, header=list(roles), id=named.get("id"), label=named.get("label")
    )
