"""Where marl keeps compiled code, features and memory-mapped data."""

import contextlib
import hashlib
import os
import tempfile
from collections.abc import Callable
from pathlib import Path

MOST_COMPILED = 2**29
"""Bytes of compiled code that are kept. What has been unused for longest goes first."""


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "marl"


def built_once(recipe: str, suffix: str, build: Callable[[Path], object]) -> Path:
    """Return the file of compiled code that `build` writes, from the cache if the same `recipe` has been built.

    A file's name ends with the hash of its content, since loading a damaged one can kill the process.
    """
    folder, key = cache_folder() / "compiled", _digest(recipe.encode())
    for path in folder.glob(f"{key}-*{suffix}"):
        with contextlib.suppress(FileNotFoundError):  # Another process has just removed it.
            if path.stem == f"{key}-{_digest(path.read_bytes())}":
                with contextlib.suppress(PermissionError):
                    os.utime(path)
                return path
            path.unlink()
    folder.mkdir(parents=True, exist_ok=True)
    _evict(folder)
    with tempfile.TemporaryDirectory(dir=folder) as drafts:
        build(draft := Path(drafts, key + suffix))
        path = folder / f"{key}-{_digest(draft.read_bytes())}{suffix}"
        try:
            os.link(draft, path)
        except FileExistsError:
            pass  # Another node has built it too. On NFS, replacing a library that it has loaded would kill it.
        except OSError:  # A file system without hard links.
            draft.replace(path)
        return path


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]


def _evict(folder: Path) -> None:
    with contextlib.suppress(FileNotFoundError):  # Another process is doing the same.
        files = [(path.stat(), path) for path in folder.iterdir() if path.is_file()]
        kept = 0
        for status, path in sorted(files, key=lambda file: -file[0].st_mtime):
            if (kept := kept + status.st_size) > MOST_COMPILED:
                path.unlink()
