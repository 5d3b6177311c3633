"""Ties a task to the data of a run: they are the same, or they are prepared as the run's were and not trained on."""

import contextlib
import functools
import itertools
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from marl.config.schema import bare_task, build_section
from marl.config.targets import describe
from marl.data.cells import printable
from marl.data.corpus import CPU
from marl.data.dataset import listed
from marl.data.meanings import digests
from marl.data.preparation import Preparation
from marl.data.records import file_changes, has_preparation, same_data
from marl.data.seen import SEEN, Rows, seen_digests
from marl.envs.tasks import Task, source_of
from marl.errors import UserError
from marl.games.data_keys import SOURCE_KEYS, SPLIT_KEYS
from marl.games.objects import Objects
from marl.games.pointing import HELD_OUT, Pointing, play_as_test
from marl.games.signalling import Signalling
from marl.notices import log
from marl.runs.migrations.readings import earlier_games


def require_same_data(task: Task, saved: Mapping[str, Any] | None) -> None:
    """Refuse a task whose data or splits have changed, since its test rows could have been trained on."""
    _read_as_in_training(game := bare_task(task), saved)
    try:
        record = source_of(task).data_record()
    except UserError as error:
        raise UserError(f"The run's data are not as they were in its training. {error}") from None
    if record is not None and saved is None:
        raise UserError("The run has no data.json, so its data and splits cannot be checked. Put that file back.")
    if saved is not None and not same_data(record, saved):
        key = "language" if same_data(_without_language(record), _without_language(saved)) else "path"
        changes = list(file_changes(record, saved))
        places = [getattr(game, own, None) for own in ([key, "listener_path"] if key == "path" else [key])]
        files = "; ".join(f"{kind} in task.{own}: {printable(listed(names))}" for own, kind, names in changes)
        raise UserError(
            f"The data in {' or '.join(map(str, filter(None, places))) or 'this task'} have changed since the run "
            f"began: they or their splits differ from the run's data.json{f' ({files})' * bool(files)}. Restore the "
            "data and the run's config.yaml, or train anew."
        )


def _read_as_in_training(game: Any, saved: Mapping[str, Any] | None) -> None:
    """Give the game the run's encoders and, if its keys now lead to others, the run's reading and split."""
    if not saved or not isinstance(game, Objects | Pointing):
        return
    if isinstance(game, Objects) and (game.encoder or game.listener_encoder) and has_preparation(saved):
        game.use_encoders_of(Preparation.from_dict(saved["preparation"]))
    for candidate in itertools.chain([game], earlier_games(game, saved)):
        with contextlib.suppress(UserError):
            if same_data(_without_language(candidate.data_record()), _without_language(saved)):
                state = vars(candidate).copy()
                vars(game).clear()
                vars(game).update(state)
                return


class TrainingData:
    """What a run knows of its data. Whatever its record lacks is worked out from the data, if they are unchanged."""

    def __init__(self, config: Mapping[str, Any], record: Mapping[str, Any] | None) -> None:
        self.config, self.record = config, record

    @functools.cached_property
    def game(self) -> Any:
        task = build_section(self.config, "task")
        require_same_data(task, self.record)
        return bare_task(task)

    @functools.cached_property
    def preparation(self) -> Preparation | None:
        if has_preparation(record := self.record or {}):
            return Preparation.from_dict(record["preparation"]) if record["preparation"].get("format") else None
        return self.game.preparation() if isinstance(self.game, Signalling) else None

    @property
    def seen(self) -> np.ndarray | None:
        """The digests of the rows that it trained or validated on. None stands for the whole grid."""
        if has_preparation(record := self.record or {}):
            return seen_digests(record)
        if isinstance(game := self.game, Objects) and not game.path and game.split_by == "none":
            return None
        if isinstance(game, Signalling):
            return np.concatenate([digests(game.load(CPU, split)) for split in SEEN])
        record = source_of(game).data_record() or {}
        return seen_digests(record) if has_preparation(record) else np.zeros(0, dtype=np.uint64)

    def tie(self, task: Task, named: Collection[str] | None) -> None:
        """Make `task` a fair test of the run, and say which rows it plays unless they are the run's own test rows.

        Args:
            named: the keys that were changed in the run's task, or None for a task that was given whole.
        """
        game = bare_task(task)
        if isinstance(game, Objects) and (
            type(game).load is Objects.load or type(game).data_record is Objects.data_record
        ):
            self._tie_objects(game, named)
        elif isinstance(game, Pointing):
            self._tie_instances(game, named)
        else:
            self._compare(task, named)

    def _tie_objects(self, game: Objects, named: Collection[str] | None) -> None:
        moved = self._differs(game, SOURCE_KEYS) or bool({"path", "listener_path"} & set(named or ()))
        if game.listener_path and named is not None and ("path" in named) != ("listener_path" in named):
            raise UserError("This run's things are pairs, so give task.path and task.listener_path together.")
        resplit = self._differs(game, SPLIT_KEYS)
        if not (moved or resplit) and self._unchanged(game, named):
            return
        if named is not None and not moved:
            self.game  # noqa: B018 (It refuses data that have changed.)
        if self.preparation is None:
            self._compare(game, named)
            return
        # A task that is given whole has the default split unless its author chose one.
        default = game.split_by in ("random", "folders") and (game.split_share, game.split_seed) == (0.15, 0)
        chosen = resplit and (bool(set(SPLIT_KEYS) & set(named)) if named is not None else not (default and game.path))
        which: Rows = "all" if game.split_by == "none" else "split" if chosen else "unseen"
        ids = {name for split in SEEN for name in (self.record or {}).get("ids", {}).get(split, ())}
        game.test_like(self.preparation, self.seen, ids, which)
        if moved or resplit or named is None:
            log(game.data_account() or "")

    def _tie_instances(self, game: Pointing, named: Collection[str] | None) -> None:
        moved = named is None or bool({"path", "instances"} & set(named))
        if (named is None or not moved) and self._unchanged(game, named):
            return
        if not moved:
            self.game  # noqa: B018 (It refuses data that have changed.)
        chosen = self._differs(game, ["split_share"]) and (named is not None or game.split_share != HELD_OUT)
        which: Rows = "all" if not game.split_share else "split" if chosen else "unseen"
        seen = self.seen if self.record else None
        arrays = self.record["preparation"].get("arrays", ()) if self.record and has_preparation(self.record) else ()
        if note := play_as_test(game, np.zeros(0, dtype=np.uint64) if seen is None else seen, which, arrays):
            log(note)

    def _compare(self, task: Task, named: Collection[str] | None) -> None:
        """For a game whose record only it understands."""
        if self._unchanged(task, named):
            return
        record = source_of(task).data_record()
        if named is not None:
            stored = None
            with contextlib.suppress(Exception):  # The run's own data may be gone.
                stored = source_of(build_section(self.config, "task")).data_record()
            if stored is not None and same_data(stored, record):
                require_same_data(task, self.record)
        log(
            "Warning: this task's data or splits differ from the run's. Its own code prepares and splits them, so "
            "the score may be on training rows, or on features that are scaled otherwise."
        )

    def _differs(self, game: Any, keys: Collection[str]) -> bool:
        return any(describe(getattr(game, key)) != self.config["task"].get(key) for key in keys)

    def _unchanged(self, task: Task, named: Collection[str] | None) -> bool:
        if not (isinstance(game := bare_task(task), Objects) and self._differs(game, SOURCE_KEYS + SPLIT_KEYS)):
            _read_as_in_training(game, self.record)
        try:
            record, saved = source_of(task).data_record(), self.record
        except UserError:  # As when the data are too few to be split for more candidates.
            return False
        if named is None or {"language", "vocab_size", "message_length", "variable_length"} & set(named):
            record, saved = _without_language(record), _without_language(saved)
        return same_data(record, saved)


def _without_language(record: Mapping[str, Any] | None) -> dict[str, Any]:
    return {key: value for key, value in (record or {}).items() if key != "language"}
