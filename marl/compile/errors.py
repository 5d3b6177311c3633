"""The reasons for which code runs eagerly, and the line of that code to blame."""

import traceback
from pathlib import Path

import tensordict
import torch
import torchrl

_MARL = Path(__file__).parent.parent
_STANDARD_LIBRARY = Path(traceback.__file__).parent
_NEVER_AT_FAULT = [_MARL / "compile", *(Path(str(library.__file__)).parent for library in (torch, tensordict, torchrl))]
ON_THE_HOST = "it uses a tensor on the CPU. Make that on the run's device; in a game, in `prepare`"


class NotCompiled(Exception):
    """Raised when a function cannot be compiled. The message is the reason, worded as the end of a sentence."""


class Fault(Exception):
    """Raised by compiled code where torch's own operations would raise an error."""


def place_of(frames: traceback.StackSummary) -> str:
    """Describe the innermost line of traced code that is outside marl or, failing that, outside torch."""
    frame = (lines_outside_marl(frames) or _suspects(frames) or frames)[-1]
    return f"{Path(frame.filename).name}, line {frame.lineno}: {frame.line}"


def lines_outside_marl(frames: traceback.StackSummary) -> list[traceback.FrameSummary]:
    return [frame for frame in _suspects(frames) if not Path(frame.filename).is_relative_to(_MARL)]


def _suspects(frames: traceback.StackSummary) -> list[traceback.FrameSummary]:
    start = max((i for i, frame in enumerate(frames) if frame.name == "_traced_call"), default=0)
    paths = {frame.filename: Path(frame.filename) for frame in frames}
    innocent = {name for name, path in paths.items() if any(map(path.is_relative_to, _NEVER_AT_FAULT))}
    innocent |= {name for name, path in paths.items() if path.parent == _STANDARD_LIBRARY}
    return [frame for frame in frames[start:] if frame.filename not in innocent]
