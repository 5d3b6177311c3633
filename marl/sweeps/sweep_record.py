"""Read and write `sweep.json`, which maps the folder name of each job, started or not, to its overrides."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path

from marl.errors import UserError
from marl.runs.folder import replacing
from marl.runs.migrations import FORMAT_VERSION, upgraded


def read_jobs(root: Path) -> dict[str, list[str]]:
    path = root / "sweep.json"
    if not path.is_file():
        return {}
    try:
        record = upgraded(path, json.loads(path.read_bytes()))
        return {name: list(map(str, overrides)) for name, overrides in record["jobs"].items()}
    except (ValueError, KeyError, TypeError, AttributeError, OSError) as error:
        raise UserError(f"{path} cannot be read: {error}. Repair or delete it; no result is in it.") from None


def write_jobs(root: Path, jobs: Mapping[str, Sequence[str]]) -> None:
    record = {"format_version": FORMAT_VERSION, "jobs": dict(sorted(jobs.items()))}
    with replacing(root / "sweep.json") as file:
        file.write(json.dumps(record, indent=2).encode() + b"\n")
