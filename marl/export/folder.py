"""Writes an export's files, all or none, and replaces only those of an earlier export."""

import contextlib
import json
import os
import re
from collections.abc import Mapping
from pathlib import Path

from marl.errors import UserError
from marl.runs.folder import CannotWrite, replacing


def require_free(folder: Path, name: str, suffix: str) -> None:
    """Refuse a folder in which the group's file, or its description, is not from an earlier export."""
    if not re.fullmatch(r"\w[\w .-]{0,199}", name):
        raise UserError(f"The group {name!r} cannot be the name of a file. Use letters, digits, '_', '-' and '.'.")
    if os.path.lexists(folder) and not os.path.isdir(folder):
        raise UserError(f"{folder} is not a folder. Choose another --out.")
    description = folder / f"{name}.json"
    if taken := [path for path in (folder / f"{name}{suffix}", description) if os.path.lexists(path)]:
        with contextlib.suppress(OSError, ValueError, TypeError):
            if dict(json.loads(description.read_bytes())).get("producer") == "marl":
                return
        raise UserError(f"{taken[0]} is not from an earlier export, so it is left alone. Choose another --out.")


def write_files(folder: Path, files: Mapping[str, bytes]) -> None:
    try:
        # No file takes its place before all are written, so a full disk leaves an earlier export whole.
        with contextlib.ExitStack() as drafts:
            for name, content in reversed(list(files.items())):
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                file = drafts.enter_context(replacing(folder / name))
                file.write(content)
                file.flush()
    except (OSError, CannotWrite) as error:
        reason = getattr(error.__cause__ or error, "strerror", error)
        raise UserError(f"Cannot write the export to {folder}: {reason}. Choose another --out.") from None
