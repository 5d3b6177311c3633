"""Check a task against the data of the runs whose weights play in it, and say which things a score is of."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch

from marl.config.schema import bare_task
from marl.config.targets import describe
from marl.data.corpus import CPU, corpus_like, grid_preparation
from marl.data.dataset import MAX_ROWS
from marl.data.encoding import same_encoder
from marl.data.meanings import AttributeGrid, Subset, digests
from marl.data.preparation import Preparation
from marl.data.records import has_preparation, same_data
from marl.data.seen import SEEN, seen_digests
from marl.envs.game import Split
from marl.envs.tasks import Task, source_of
from marl.errors import UserError
from marl.games.data_keys import SPLIT_KEYS
from marl.games.digits import Digits
from marl.games.objects import Objects
from marl.games.pointing import Pointing
from marl.games.signalling import Signalling
from marl.games.task_and_talk import N_OBJECTS, N_SEEN, TaskAndTalk
from marl.runs.borrowed import Lender

Record = Mapping[str, Any]
"""The content of a `data.json`."""


def things_of(task: Task, split: Split = "test", trained_on: bool = True) -> str:
    """Say what the episodes of a split are about, as in "10 held-out things".

    Args:
        trained_on: whether the policy was trained on this task's data and splits.
    """
    game = bare_task(task)
    unsplit = "with none held out from training" if trained_on else "including any that training used"
    kind = "training" if split == "train" else "held-out"
    if isinstance(game, Objects | Digits) and type(game).load in (Objects.load, Digits.load):
        count = game.load(CPU, split).count
        if isinstance(game, Digits) or game.split_by != "none":
            return f"{count:,} {kind} things"
        return f"all {count:,} things, {unsplit} (task.split_by=none)"
    if isinstance(game, Pointing) and game.data_record():
        if game.split_share:
            return f"{len(game._splits[split]):,} {kind} instances"
        return f"all instances, {unsplit} (task.split_share=0)"
    if isinstance(game, TaskAndTalk):
        return f"{N_OBJECTS - N_SEEN} held-out objects" if split == "test" else f"{N_SEEN} training objects"
    if source_of(game).data_record():
        return f"the {split} split of the game's data"
    return "new episodes of the task"


def require_unseen(task: Task, lenders: Iterable[Lender], allowed: bool) -> str | None:
    """Refuse a task on whose held-out test rows one of these runs trained or validated, or may have.

    If that is `allowed`, return a sentence that says so instead.
    """
    game = bare_task(task)
    for lender in lenders:
        seen = _seen_in_test(game, lender)
        if seen is None:
            leak = f"{lender['run']} had other data, which cannot be compared with these and may hold the test rows"
        elif seen.any():
            leak = f"{lender['run']} trained or validated on {seen.sum():,} of the {len(seen):,} test rows"
        else:
            continue
        if allowed:
            return leak
        theirs = {key: lender["task"].get(key) for key in SPLIT_KEYS if hasattr(game, key)}
        keys = [f"task.{key}={x}" for key, x in theirs.items() if x is not None and x != getattr(game, key)]
        hint = f" (it had {', '.join(keys)})" if keys else ""
        raise UserError(
            f"{leak}, so a score with its weights would not be held out. Give both the same data and split{hint}, or "
            "accept such a score with eval.allow_seen=true (in marl.evaluate, allow_seen=True)."
        )
    return None


def require_same_features(task: Task, lender: Lender, group: str) -> None:
    """Refuse a frozen partner to whom this task's features would mean something else than those of its training."""
    game, theirs = bare_task(task), _preparation(lender)
    if not (theirs and isinstance(game, Signalling) and (ours := game.preparation())):
        return
    ours, theirs = ours.of(group), theirs.of(group)
    if not same_encoder(ours, theirs):
        raise UserError(
            f"The '{group}' of {lender['run']} was trained with another encoder, or another revision of it "
            f"({theirs.revision}, but {ours.revision} here). Give task.encoder a folder with that model."
        )
    if len(ours.mean) != len(theirs.mean):  # The comparison of specs says more.
        return
    here, there = (np.array([*made.offset, *made.mean, *made.scale]) for made in (ours, theirs))
    if ours.columns != theirs.columns:
        cause = "other columns or category values, or another order of them"
    elif here.shape != there.shape or not np.allclose(here, there, rtol=1e-4, atol=1e-6):
        cause = "features that were standardised by other training rows"
    else:
        return
    raise UserError(
        f"The '{group}' of {lender['run']} was trained on {cause}, so it would misread these. Use that run's data and "
        f"split, or let it learn on with groups.{group}.init_from."
    )


def _seen_in_test(game: Any, lender: Lender) -> np.ndarray | None:
    """Return a boolean for each held-out test row, true if the run saw it, or None if that cannot be known."""
    ours, theirs = (
        {key: x for key, x in (record or {}).items() if key != "language"}
        for record in (source_of(game).data_record(), lender["data"])
    )
    unsplit = getattr(game, "split_by", None) == "none" or (isinstance(game, Pointing) and not game.split_share)
    if not ours or unsplit or same_data(ours, theirs) or not (theirs or _grid(lender)):
        return np.zeros(0, dtype=bool)
    if isinstance(game, Objects) and "rows" in ours:
        return _seen_things(game, ours, theirs, lender)
    if isinstance(game, Pointing) and has_preparation(theirs):
        return np.isin(game._stored.digests[game._splits["test"]], seen_digests(theirs))
    return _seen_by("ids", ours, theirs)


def _seen_things(game: Objects, ours: Record, theirs: Record, lender: Lender) -> np.ndarray | None:
    if "rows" in theirs and theirs.get("fingerprint") == ours["fingerprint"]:
        return _seen_by("rows", ours, theirs)
    assert game._corpus
    as_prepared_here = game._corpus.identities("test")
    if size := _grid(lender):
        grid = AttributeGrid(*size, CPU)
        if grid.n_features != game.load(CPU, "test").n_features or grid.count > MAX_ROWS:
            return np.zeros(0, dtype=bool)
        rows = [row for split in SEEN for row in theirs["rows"][split]] if theirs else range(grid.count)
        return np.asarray(np.isin(as_prepared_here, digests(Subset(grid, torch.tensor(rows), CPU))).any(1))
    if not (like := _preparation(lender)):
        return _seen_by("ids", ours, theirs)
    known = seen_digests(theirs)
    seen = np.asarray(np.isin(as_prepared_here, known).any(1))
    if game.path is None:
        return seen
    same_file = describe(game.path) == lender["task"].get("path")
    # The names of images, and ids that only count the rows, start again in each file.
    ids_compare = same_file or not (like.format == "images" or _ids_count_rows(ours))
    if (by_id := _seen_by("ids", ours, theirs) if ids_compare else None) is not None:
        seen |= by_id
    try:
        # A digest is of standardised features, so these rows are read once more, prepared as the other run's were.
        whole = corpus_like(game._source(), dataclasses.replace(game._splitting, by="none"), False, like)
    except UserError:
        by_name = _seen_by_name(ours, theirs, like, same_file, by_id)
        return None if by_name is None else seen | by_name
    as_prepared_there = whole.only(np.array(ours["rows"]["test"]), []).identities("test")
    return np.asarray(seen | np.isin(as_prepared_there, known).any(1))


def _seen_by_name(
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
        return _seen_by("rows", ours, theirs)
    return by_id


def _count_rows(record: Record) -> int:
    return int(1 + max(map(max, record["rows"].values())))


def _ids_count_rows(record: Record) -> bool:
    count = _count_rows(record)
    return all(name.isdecimal() and int(name) <= count for ids in record.get("ids", {}).values() for name in ids)


def _seen_by(key: str, ours: Record, theirs: Record) -> np.ndarray | None:
    """Match things by the `rows` or `ids` that both records list for each split, if they do."""
    try:
        known = {name for split in SEEN for name in theirs[key][split]}
        return np.array([name in known for name in ours[key]["test"]])
    except (KeyError, TypeError):  # A user's game may record anything.
        return None


def _grid(lender: Lender) -> tuple[int, int] | None:
    """Return the size of the grid of attributes that the run played on, if it had no file."""
    task = lender["task"]
    on_grid = "split_by" in task and task.get("n_attributes") and not has_preparation(lender["data"])
    return (task["n_attributes"], task["n_values"]) if on_grid else None


def _preparation(lender: Lender) -> Preparation | None:
    if size := _grid(lender):
        return grid_preparation(*size)
    if has_preparation(record := lender["data"]) and "format" in record["preparation"]:
        return Preparation.from_dict(record["preparation"])
    return None
