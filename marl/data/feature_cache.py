"""Keep one model's features on disk, by the content that they were computed from.

The cache is a folder of shards. Each is a `.npz` file that appears whole and never changes, and its checksums show
damage.
"""

import contextlib
import io
import uuid
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from filelock import FileLock

from marl.data.storage import writing_to
from marl.runtime.cache import cache_folder
from marl.runtime.notices import log

KEY_SIZE = 16


class FeatureCache:
    """Maps keys of `KEY_SIZE` bytes to the rows of a structured array."""

    def __init__(self, revision: str, version: int) -> None:
        self.folder = cache_folder() / "features" / f"{revision}-{version}"

    def find(self, keys: Sequence[bytes]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield, shard by shard, indices into `keys` and the rows stored for them. A damaged shard is deleted."""
        wanted: dict[bytes, list[int]] = {}
        for index, key in enumerate(keys):
            wanted.setdefault(key, []).append(index)
        for path in sorted(self.folder.glob("*.npz")):
            try:
                with zipfile.ZipFile(path) as shard:
                    stored = _member(shard, "keys")
                    pairs = [(i, row) for row, key in enumerate(stored) for i in wanted.get(key.tobytes(), ())]
                    if not pairs:
                        continue
                    indices, rows = np.array(pairs).T
                    found = _member(shard, "rows")[rows]
            except Exception as error:  # What zipfile raises depends on which bytes are wrong.
                self._discard(path, error)
                continue
            yield indices, found

    def add(self, keys: Sequence[bytes], rows: np.ndarray) -> None:
        draft = self.folder / f"{uuid.uuid4().hex}.tmp"
        with writing_to(self.folder, rows.nbytes):
            try:
                with draft.open("wb") as file:
                    np.savez(file, keys=np.frombuffer(b"".join(keys), np.uint8).reshape(-1, KEY_SIZE), rows=rows)
                draft.replace(draft.with_suffix(".npz"))
            finally:
                draft.unlink(missing_ok=True)

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Wait for other jobs that compute with this model, so that all of them get the very same features."""
        lock = FileLock(self.folder / "lock")
        with writing_to(self.folder, 0):
            try:
                lock.acquire(timeout=1)
            except TimeoutError:
                log("Waiting for another job that is computing features with the same encoder.")
                lock.acquire()
        try:
            yield
        finally:
            lock.release()

    def _discard(self, path: Path, error: Exception) -> None:
        log(f"{path} in the cache is damaged ({type(error).__name__}), so its features are computed again.")
        with contextlib.suppress(OSError):
            path.unlink()


def _member(shard: zipfile.ZipFile, name: str) -> np.ndarray:
    # Read to its end, since only then does zipfile compare the checksum.
    return np.load(io.BytesIO(shard.read(f"{name}.npy")), allow_pickle=False)
