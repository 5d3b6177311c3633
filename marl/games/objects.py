"""What signalling games are about."""

import copy
import dataclasses
import functools
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, Self, cast

import numpy as np
import torch
from torch import Tensor
from torchrl.data import TensorSpec

from marl.data.corpus import CPU, Corpus, corpus_like, file_corpus, grid_corpus, grid_preparation
from marl.data.meanings import AttributeGrid, Meanings
from marl.data.model_files import find_model
from marl.data.preparation import FORMAT_NAMES, Preparation
from marl.data.seen import Rows, rows_to_play
from marl.data.source import Source
from marl.data.splits import Splitting
from marl.data.views import Views
from marl.envs.game import Split, State
from marl.errors import UserError
from marl.games.data_keys import DataKeys
from marl.randomness import Random

GROUPS = ("speaker", "listener")
Readings = Callable[[Source], Iterable[Source]]


class Objects(DataKeys):
    """A signalling game on the data that its keys name: it loads them, and gives each group its view of them."""

    # Without annotations, which would make them config keys.
    _views = cast(Mapping[str, Views], {})
    _trained = cast(Preparation | None, None)

    def load(self, device: torch.device, split: Split) -> Meanings:
        return self._corpus.meanings(device, split) if self._corpus else AttributeGrid(*self._grid, device)

    def prepare(self, device: torch.device, split: Split) -> None:
        super().prepare(device, split)
        found = {group: self._corpus and self._corpus.views(group, device, split) for group in GROUPS}
        self._views = {group: views for group, views in found.items() if views}

    def draw_views(self, rng: Random) -> State:
        return {f"{group}_view": rng.integers(own.count) for group, own in self._views.items() if own.count > 1}

    def view(self, group: str, index: Tensor, state: State) -> Tensor:
        if group not in self._views:
            return super().view(group, index, state)
        return self._views[group](index, state.get(f"{group}_view"))

    def view_spec(self, group: str, *count: int) -> TensorSpec:
        return self._views[group].spec(*count) if group in self._views else super().view_spec(group, *count)

    def encoder_to_train(self, group: str) -> tuple[str, str] | None:
        """Return the name and revision of the model that is fine-tuned on what this group sees, if there is one."""
        if not self.fine_tune or group not in GROUPS:
            return None
        source = self._source(self._trained)
        side = source.listener if group == "listener" and source.listener else source
        return (side.encoder, side.revision or find_model(side.encoder).revision) if side.encoder else None

    def use_encoders_of(self, trained: Preparation) -> None:
        """Use the encoders as a run did, even if there are newer revisions."""
        if (corpus := vars(self).get("_corpus")) and self._source(corpus.preparation) != self._source(trained):
            del self._corpus
        self._trained = trained

    def as_recorded(self, rows: Sequence[Sequence[int]], readings: Readings) -> Iterator[Self]:
        """Yield copies of the game with these rows as train, validation and test, one for each reading of its file."""
        splitting = dataclasses.replace(self._splitting, rows=tuple(map(tuple, rows)))
        for source in readings(self._source(self._trained)) if self.path else [None]:
            vars(game := copy.copy(self)).pop("_language", None)
            try:
                game._corpus = self._divided(source, splitting)
            except UserError:
                continue
            yield game

    def preparation(self) -> Preparation | None:
        return self._corpus.preparation if self.path and self._corpus else grid_preparation(*self._grid)

    def data_account(self) -> str | None:
        own = self._corpus.account if self._corpus else None
        return "\n".join(filter(None, [own, super().data_account()])) or None

    def data_record(self) -> Mapping[str, Any] | None:
        return {**(self._corpus.record() if self._corpus else {}), **(super().data_record() or {})} or None

    def with_id(self, wanted: Sequence[str], group: str) -> tuple[Callable[[Tensor], Tensor], list[list[int]]]:
        """A function from rows of the file to what the group sees of them, and for each id the rows that have it."""
        rows = defaultdict(list)
        for row, name in enumerate((self._corpus and self._corpus.ids) or ()):
            rows[name].append(row)
        whole = self._corpus.whole(CPU) if self._corpus else self.load(CPU, "train")
        views = self._corpus and self._corpus.views(group, CPU, None)
        return views or whole.features, [rows[name] for name in wanted]

    def test_like(self, like: Preparation, seen: np.ndarray | None, seen_ids: Collection[str], which: Rows) -> None:
        """Play these data as a test of a run.

        Args:
            like: how that run's data were prepared.
            seen: the digests of the rows that it trained or validated on, or None if that is every possible row.
            seen_ids: their ids.
        """
        splitting = self._splitting if which == "split" else dataclasses.replace(self._splitting, by="none")
        if self.path:
            corpus = corpus_like(self._source(), splitting, self.demands()[2], like)
        elif like.columns == grid_preparation(*self._grid).columns:
            corpus = grid_corpus(*self._grid, splitting)
        else:
            raise UserError(
                f"A grid of {self.n_attributes} attributes with {self.n_values} values does not have the features of "
                f"the run's data ({FORMAT_NAMES[like.format]}). Keep task.path, n_attributes and n_values."
            )
        rows, test = corpus.parts["test"], corpus.meanings(CPU, "test")
        things = corpus.identities("test")
        known = np.asarray(np.isin(things, things if seen is None else seen).any(1))
        # File names, and ids that only count the rows, start again in each file.
        if corpus.ids and like.format != "images" and not _count_rows(corpus.ids):
            known |= np.array([corpus.ids[row] in seen_ids for row in rows])
        played, note = rows_to_play(known, which, "rows", "task.split_by=none")
        kinds = test.labels.numpy() if splitting.by_class and test.labels is not None else rows
        if (count := len(np.unique(kinds[played]))) < splitting.need:
            raise UserError(
                f"A round needs {splitting.need} different {'classes' if splitting.by_class else 'things'}, but the "
                f"rows to play have {count} ({note}). Lower task.n_candidates or add rows"
                + (", or set task.split_by=none to score on training rows too." if which == "unseen" else ".")
            )
        vars(self).pop("_language", None)
        self._corpus = corpus.only(rows[played], [note])

    @functools.cached_property
    def _corpus(self) -> Corpus | None:
        """Kept, so that a run ends on the data that it began with even if the file is edited meanwhile."""
        if self.path is None and self.split_by == "none":
            return None
        return self._divided(self._source(self._trained) if self.path else None, self._splitting)

    def _divided(self, source: Source | None, splitting: Splitting) -> Corpus:
        return file_corpus(source, splitting, self.demands()[2]) if source else grid_corpus(*self._grid, splitting)


def _count_rows(ids: Sequence[str]) -> bool:
    return any(set(ids) == set(map(str, range(first, first + len(ids)))) for first in (0, 1))
