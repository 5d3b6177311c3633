"""What evaluations and the check of a borrowed run ask of a game that is played on a set of data."""

from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np

from marl.data.corpus import grid_preparation
from marl.data.preparation import Preparation
from marl.data.records import has_preparation
from marl.data.seen import SEEN, Rows
from marl.envs.game import Split

Record = Mapping[str, Any]
"""The content of a `data.json`."""
ROLES: dict[Split, str] = {"train": "training", "validation": "held-out", "test": "held-out"}
"""The word for the things of each split."""


class OnData:
    """A base class for a game that knows more of its data than `data_record` says. No method relies on `prepare`."""

    source_keys: ClassVar[tuple[str, ...]] = ()
    """The config keys that say how the data are read."""
    split_keys: ClassVar[tuple[str, ...]] = ()
    """Those that say how they are split."""

    def describe_split(self, split: Split) -> str | None:
        """Count and name the things of a split, as in "10 held-out things", if they are known."""
        return None

    def unsplit_by(self) -> str | None:
        """Return the setting because of which no things are held out, such as `task.split_by=none`, if there is one."""
        return None

    def preparation(self) -> Preparation | None:
        """Return how things become features, if that is known."""
        return None

    def seen_test_rows(self, ours: Record, theirs: Record, their_task: Record) -> np.ndarray | None:
        """Return a boolean for each test row, true if another run saw it, or None if that cannot be known.

        Args:
            ours: this game's `data_record`.
            theirs: that of the other run.
            their_task: the `task` section of its config.
        """
        return seen_by("ids", ours, theirs)

    def training_digests(self) -> np.ndarray | None:
        """Return the digests of the rows of training and validation, or None if those are all possible rows."""
        return np.zeros(0, dtype=np.uint64)

    def use_encoders_of(self, record: Record) -> None:
        """Use the pretrained encoders as the run with this record did, even if there are newer revisions."""

    def file_keys(self) -> tuple[str, ...]:
        """List the config keys that name the data. A game that has any writes the next two methods."""
        return ()

    def has_default_split(self) -> bool:
        raise NotImplementedError

    def play_as_test(self, run: Any, which: Rows) -> str | None:
        """Make these data the test of a run. Returns a note on which rows are played, or None if it cannot be done.

        Args:
            run: its `TrainingData`, with a `record`, a `preparation` and the digests of the rows that it has `seen`.
        """
        raise NotImplementedError

    @classmethod
    def outdated_keys(cls, changes: Mapping[str, Any]) -> list[str]:
        """List the keys of a stored task that applied only with the old values of those that change."""
        return []


def without_language(record: Record | None) -> dict[str, Any]:
    return {key: value for key, value in (record or {}).items() if key != "language"}


def seen_by_name(
    ours: Record, theirs: Record, like: Preparation, same_file: bool, by_id: np.ndarray | None
) -> np.ndarray | None:
    """Match things whose features cannot be compared, as with another encoder or a new category value."""
    made = Preparation.from_dict(ours["preparation"])
    if made.format == like.format == "images":
        files = [record["files"]["path"] for record in (ours, theirs)]
        known = {files[1][name] for split in SEEN for name in theirs["ids"][split]}
        return np.array([files[0][name] in known for name in ours["ids"]["test"]])
    related = made.format == like.format == "text" or dict(made.columns).keys() & dict(like.columns).keys()
    if not (same_file or related):
        return np.zeros(len(ours["rows"]["test"]), dtype=bool)
    if by_id is None and same_file and _count_rows(ours) == _count_rows(theirs):
        return seen_by("rows", ours, theirs)
    return by_id


def _count_rows(record: Record) -> int:
    return int(1 + max(map(max, record["rows"].values())))


def ids_count_rows(record: Record) -> bool:
    """Whether the ids are only row numbers, which start again in each file."""
    count = _count_rows(record)
    return all(name.isdecimal() and int(name) <= count for ids in record.get("ids", {}).values() for name in ids)


def seen_by(key: str, ours: Record, theirs: Record) -> np.ndarray | None:
    """Match things by the `rows` or `ids` that both records list for each split, if they do."""
    try:
        known = {name for split in SEEN for name in theirs[key][split]}
        return np.array([name in known for name in ours[key]["test"]])
    except (KeyError, TypeError):  # A user's game may record anything.
        return None


def grid_of(task: Record, record: Record | None) -> tuple[int, int] | None:
    """Return the size of the grid of attributes that a run played on, if it had no file."""
    on_grid = "split_by" in task and task.get("n_attributes") and not has_preparation(record)
    return (task["n_attributes"], task["n_values"]) if on_grid else None


def preparation_of(task: Record, record: Record | None) -> Preparation | None:
    """Return how a run's things became features, from the `task` section of its config and its record."""
    if size := grid_of(task, record):
        return grid_preparation(*size)
    if record and has_preparation(record) and "format" in record["preparation"]:
        return Preparation.from_dict(record["preparation"])
    return None
