"""`marl export` for a text game: a folder for each language model, with what it has learned."""

import json
import tempfile
from pathlib import Path
from typing import Any

from marl.errors import UserError
from marl.evaluation.transcript import agent_name
from marl.export.folder import require_free, write_files
from marl.nets.policy import Policy
from marl.nets.text_actor import TextActor
from marl.runs.migrations import FORMAT_VERSION
from marl.runtime.notices import log


def export_adapters(policy: Policy, folder: Path, checkpoint: str) -> dict[str, dict[str, Any]]:
    """Write `GROUP/` and `GROUP.json` for each language model, and return the descriptions."""
    if not any(isinstance(actor, TextActor) for actor in policy.actors):
        raise UserError("This run has no language model, and networks that read text have no ONNX form. Use marl.load.")
    descriptions: dict[str, dict[str, Any]] = {}
    files: dict[str, bytes] = {}
    for actor in policy.actors:
        if not isinstance(actor, TextActor):
            log(f"Note: '{actor.group.name}' is no language model, so it gets no file.")
            continue
        for member in range(actor.encoder.copies):
            name = actor.group.name if actor.encoder.copies == 1 else agent_name(actor.group, member)
            require_free(folder, name, "")
            with tempfile.TemporaryDirectory() as draft:
                actor.export(member, Path(draft))
                written = {f"{name}/{path.name}": path.read_bytes() for path in sorted(Path(draft).iterdir())}
            vocabulary = actor.group.actions[0].space.vocabulary
            descriptions[name] = {
                "format_version": FORMAT_VERSION,
                "producer": "marl",
                "format": "adapter",
                "checkpoint": checkpoint,
                "group": actor.group.name,
                "model": actor.model.name,
                "revision": actor.model.revision,
                "words": list(vocabulary.words) if vocabulary and vocabulary.words else None,
                "files": list(written),
            }
            files |= {f"{name}.json": json.dumps(descriptions[name], indent=2).encode() + b"\n", **written}
    write_files(folder, files)
    return descriptions
