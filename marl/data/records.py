"""Comparing the records that runs keep of their data. Reports use this, so it must not import torch."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

DERIVED = ("preparation", "digests", "files")
"""Entries that follow from the others. Their last digits may vary by machine."""


def has_preparation(record: Mapping[str, Any] | None) -> bool:
    """Whether it has the `DERIVED` entries of a built-in game. A user's game may record anything."""
    return record is not None and isinstance(record.get("preparation"), Mapping) and "digests" in record


def data_identity(record: Mapping[str, Any] | None) -> dict[str, Any]:
    """The part of a record that is equal for all runs on the same data and splits."""
    ours = has_preparation(record)
    return json.loads(json.dumps({key: x for key, x in (record or {}).items() if not (ours and key in DERIVED)}))


def same_data(first: Mapping[str, Any] | None, second: Mapping[str, Any] | None) -> bool:
    # A fingerprint is of the features less their offsets, so it misses a column that was shifted as a whole.
    # Of images, it misses which subfolders were taken as the classes.
    made = [record["preparation"] for record in (first, second) if record and has_preparation(record)]
    rest = [(x.get("offset"), x.get("listener", {}).get("offset"), x.get("labels")) for x in made]
    return data_identity(first) == data_identity(second) and all(x == rest[0] for x in rest)


def file_changes(
    now: Mapping[str, Any] | None, saved: Mapping[str, Any] | None
) -> Iterator[tuple[str, str, list[str]]]:
    """Yield a config key, `changed`, `added` or `removed`, and the names of such images in that key's folder."""
    if not (now and saved and has_preparation(now) and has_preparation(saved)):
        return
    for key, old in saved.get("files", {}).items():
        new = now.get("files", {}).get(key, {})
        changed = [name for name in old if new.get(name, old[name]) != old[name]]
        kinds = {"changed": changed, "added": new.keys() - old.keys(), "removed": old.keys() - new.keys()}
        yield from ((key, kind, sorted(names)) for kind, names in kinds.items() if names)
