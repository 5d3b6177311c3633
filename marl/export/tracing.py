"""From a signature to an ONNX graph with a dynamic batch."""

import contextlib
import io
import logging
import traceback
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import onnx
import torch

from marl.errors import UserError
from marl.export.signature import Named, Signature

OPSET = 18
"""The oldest that torch's exporter writes."""
BATCH = "batch"


@torch.no_grad()
def trace(signature: Signature, inputs: Named) -> onnx.ModelProto:
    """`inputs` is an example of at least one row."""
    # A trace takes a size of 1 for a constant.
    inputs = {name: x[torch.arange(3) % len(x)] for name, x in inputs.items()}
    # This also fills the spaces' caches, which would else be left with a trace's fake tensors.
    outputs = signature(inputs)
    dynamic = ({name: {0: torch.export.Dim.DYNAMIC} for name in inputs},)
    fixed_at: list[str] = []
    try:
        with _quiet():
            with _symbolic_lengths(), _noting_fixed_sizes(fixed_at):
                program = torch.export.export(signature, (inputs,), dynamic_shapes=dynamic)
            converted = torch.onnx.export(
                program, input_names=list(inputs), output_names=list(outputs), opset_version=OPSET, verbose=False
            )
    except Exception as error:
        cause = _root_cause(error)
        if fixed_at and "Constraints violated" in cause:
            cause = f"it turns the number of rows into a Python integer{fixed_at[0]}"
        raise UserError(
            f"The network of '{signature.group.name}' cannot be written as ONNX: {cause}\nAn encoder or "
            "pick_mask of your own must use torch operators that ONNX has, work for any number of rows, and not "
            "branch on a tensor's values: use torch.where instead of `if`."
        ) from error
    assert converted
    model = converted.model_proto
    _strip(model.graph)
    del model.metadata_props[:]
    for value in (*model.graph.input, *model.graph.output):
        example = (inputs | outputs)[value.name]
        shape = [BATCH, *example.shape[1:]]
        value.CopyFrom(onnx.helper.make_tensor_value_info(value.name, value.type.tensor_type.elem_type, shape))
    return model


def _strip(graph: onnx.GraphProto) -> None:
    """The exporter's notes hold paths and source lines of this machine, and its own names for the batch size."""
    del graph.value_info[:]
    for part in (graph, *graph.node, *graph.input, *graph.output, *graph.initializer):
        del part.metadata_props[:]
    for attribute in (attribute for node in graph.node for attribute in node.attribute):
        if attribute.HasField("g"):
            _strip(attribute.g)


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """The exporter warns of its own deprecations and of torchvision's absence, and prints a graph when it fails."""
    level = logging.root.manager.disable
    logging.disable()
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(level)


def _symbolic_lengths() -> contextlib.AbstractContextManager[Any]:
    """Python's `len` must return an integer, which would fix the number of rows."""
    plain = len
    return mock.patch("builtins.len", lambda x: x.shape[0] if isinstance(x, torch.Tensor) and x.ndim else plain(x))


@contextlib.contextmanager
def _noting_fixed_sizes(places: list[str]) -> Iterator[None]:
    """torch complains of a size that was fixed only once the trace is over, when the line is no longer known."""

    def fix(size: torch.SymInt) -> int:
        if place := _place(traceback.extract_stack(limit=2)[:1]):
            places.append(place)
        return plain(size)

    plain = torch.SymInt.__int__
    with mock.patch.multiple(torch.SymInt, __int__=fix, __index__=fix):
        yield


def _place(frames: Sequence[traceback.FrameSummary]) -> str:
    """Describe the last of the frames that is outside torch, marl and Python's own library, if there is one."""
    libraries = [Path(torch.__file__).parent, Path(__file__).parents[1]]
    for frame in reversed(frames):
        path = Path(frame.filename)
        if not (any(map(path.is_relative_to, libraries)) or path.parent == Path(traceback.__file__).parent):
            return f" ({path.name}, line {frame.lineno}: {frame.line})"
    return ""


def _root_cause(error: BaseException) -> str:
    while error.__cause__:
        error = error.__cause__
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line[:300]}{_place(traceback.extract_tb(error.__traceback__))}"
