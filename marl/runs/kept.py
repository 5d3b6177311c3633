"""The policies that `checkpoint.keep` stores, as `checkpoints/FRAMES.pt`, and the names by which users give them."""

import glob
import os
from pathlib import Path

from marl.errors import UserError
from marl.runs.folder import BORROWED, RunFolder
from marl.runtime.notices import log

EARLIER = "earlier"
"""The folder below `checkpoints` for those that a run no longer keeps, since it was resumed for longer."""
_NO_POLICIES = (BORROWED, "previous")


def frames_to_keep(count: int | None, frames: int, rollout_frames: int) -> list[int]:
    """Space `count` checkpoints evenly over a run's rollouts, up to its last. There is at most one for each rollout."""
    if not count:
        return []
    rollouts = -(-frames // rollout_frames)
    if count > rollouts:
        log(f"Note: checkpoint.keep is {count}, but this run has only {rollouts} rollouts, and keeps one after each.")
    return sorted({-(-k * rollouts // count) * rollout_frames for k in range(1, count + 1)})


def kept_frames(folder: RunFolder) -> list[int]:
    """List the frames of the policies that a run has kept."""
    return sorted(int(file.stem) for file in (folder.dir / "checkpoints").glob("*.pt") if file.stem.isdecimal())


def respace(folder: RunFolder, frames: int, wanted: list[int]) -> None:
    """Prepare the folder of a run that goes on from `frames`, and that is to keep the `wanted` frames.

    Later policies will be trained again. Of the others, the nearest to each wanted one stays, and the rest move aside.
    """
    home = folder.dir / "checkpoints"
    spare = kept_frames(folder)
    while spare and spare[-1] > frames:
        (home / f"{spare.pop()}.pt").unlink()
    for target in wanted:
        if target <= frames and spare:
            spare.remove(min(spare, key=lambda kept: abs(kept - target)))
    for kept in spare:
        (home / EARLIER).mkdir(exist_ok=True)
        (home / f"{kept}.pt").replace(home / EARLIER / f"{kept}.pt")
    if spare:
        log(f"To keep the checkpoints evenly spaced, {len(spare)} have moved to {home / EARLIER}.")


def split_checkpoint(path: str | os.PathLike[str], default: str = "best") -> tuple[Path, str]:
    """Return the folder and the checkpoint that a path names: a file's own, or the `default` of a folder."""
    file = Path(path)
    if file.suffix != ".pt" or file.is_dir():
        return file, default
    if not file.is_file():
        there = ", ".join(sorted(other.name for other in file.parent.glob("*.pt") if other.stem != BORROWED)[:12])
        raise UserError(f"There is no checkpoint {file}." + (f" That folder has {there}." if there else ""))
    whole = file.resolve()
    home = whole.parent.parent if whole.parent.name == EARLIER else whole.parent
    if home.name != "checkpoints" or not (home.parent / "config.yaml").is_file() or whole.stem == BORROWED:
        raise UserError(
            f"{file} is not a policy in the folder `checkpoints` of a run, whose config.yaml says what its weights "
            "mean. Name the file where training wrote it, or copy the whole run."
        )
    return home.parent, str(whole.relative_to(home).with_suffix(""))


def matches(pattern: str) -> list[str]:
    """Return the run folders and checkpoint files that a glob matches, in order. Any other path stands for itself."""
    text = os.path.expanduser(pattern)
    if glob.escape(text) == text or os.path.exists(text):
        return [pattern]
    # Brackets may be part of a name, as in the folders of a sweep.
    found = glob.glob(text, recursive=True) or glob.glob(text.replace("[", "[[]"), recursive=True)
    paths = [p for p in map(Path, found) if p.is_dir() or (p.suffix == ".pt" and p.stem not in _NO_POLICIES)]
    if not paths:
        raise UserError(f"{pattern} matches no run folder or checkpoint. To keep checkpoints, set checkpoint.keep=N.")
    return [str(path) for path in sorted(paths, key=lambda path: [(len(part), part) for part in path.parts])]
