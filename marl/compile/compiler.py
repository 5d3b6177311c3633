"""Compile the parts of a training run, such as its rollout and update, check them, and say which must run eagerly."""

import contextlib
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from marl.compile.building import build
from marl.compile.capturing import Graph, Recorder
from marl.compile.errors import Fault, NotCompiled
from marl.compile.python_values import PythonValues
from marl.compile.rehearsing import rehearsed
from marl.compile.simplifying import simplified
from marl.compile.tracing import Function, trace
from marl.compile.verifying import ONE_CALL, Trial, undone, verify
from marl.errors import CannotCompile, Miscompiled, is_device_error
from marl.kernels import fused
from marl.notices import log
from marl.randomness import global_seed
from marl.stopwatch import Stopwatch

BatchFunction = Callable[[TensorDictBase], Mapping[str, Tensor]]


class Compiler:
    """Traces and compiles tensor functions, and runs those eagerly whose compiled form might give another result.

    Args:
        required: whether a part that cannot be compiled is an error. If not, it runs eagerly.
        fused: whether the parts are compiled to machine code.
        cuda_graphs: whether they are replayed as CUDA graphs.

    Attributes:
        eager: the parts that run eagerly, with the reason.
    """

    def __init__(
        self, device: torch.device, stopwatch: Stopwatch, required: bool, fused: bool = True, cuda_graphs: bool = False
    ) -> None:
        self.device, self.stopwatch, self.required, self.fused = device, stopwatch, required, fused
        self.recorder = Recorder(device) if cuda_graphs else None
        self.eager: dict[str, str] = {}
        self._parts: list[Part] = []

    def compile(
        self,
        name: str,
        function: Function,
        inputs: Sequence[Tensor] = (),
        trial: Trial = ONE_CALL,
        times: int = 1,
    ) -> "Part":
        """Return a function that calls `function` `times` times, in compiled code if it can."""
        self._parts.append(part := Part(self, name, function, inputs, trial, times))
        if name not in self.eager:
            with self.stopwatch("compile"), global_seed(0, self.device):
                try:
                    part.build()
                except NotCompiled as cause:
                    self.give_up(name, cause)
        return part

    def on_batches(
        self, name: str, function: BatchFunction, written: Callable[[], Mapping[str, Tensor]] = dict
    ) -> BatchFunction:
        """Wrap `function` so that it is compiled at its first call with each batch size.

        Args:
            written: gives tensors that the function writes, by name, to be compared with eager code one by one.
        """
        versions: dict[torch.Size, BatchFunction] = {}

        def call(batch: TensorDictBase) -> Mapping[str, Tensor]:
            if batch.batch_size not in versions:
                versions[batch.batch_size] = self._for_batches_like(batch, name, function, written)
            return versions[batch.batch_size](batch)

        return call

    def check(self) -> None:
        """Compare each compiled part with eager code on its latest data, and raise `Miscompiled` if one differs."""
        with self.stopwatch("checking"):
            for part in reversed(self._parts):
                if part.is_compiled():
                    try:
                        part.check()
                    except NotCompiled as cause:
                        raise Miscompiled(part.name, str(cause)) from cause

    @property
    def check_seconds(self) -> float:
        """How long `check` is likely to take."""
        return sum(part.check_seconds for part in self._parts if part.name not in self.eager)

    def give_up(self, name: str, cause: NotCompiled) -> None:
        """Run a part eagerly from now on, or stop if compiling is required."""
        if self.required:
            raise CannotCompile(
                f"The {name} cannot be compiled: {cause}. With compile=auto it runs eagerly."
            ) from cause
        self.leave_eager(name, str(cause))

    def leave_eager(self, name: str, cause: str) -> None:
        if name not in self.eager:
            log(f"The {name} runs eagerly: {cause}.")
            self.eager[name] = cause

    def _for_batches_like(
        self, example: TensorDictBase, name: str, function: BatchFunction, written: Callable[[], Mapping[str, Tensor]]
    ) -> BatchFunction:
        keys, size, names = list(example.keys(True, True)), example.batch_size, list[str]()

        def leaves(batch: TensorDictBase) -> list[Tensor]:
            return [batch.get(key).contiguous() for key in keys]

        def flat(*tensors: Tensor) -> list[Tensor]:
            results = function(TensorDict(dict(zip(keys, tensors, strict=True)), size))
            names[:] = results
            return [x.detach() for x in results.values()]

        def call(batch: TensorDictBase) -> Mapping[str, Tensor]:
            results = part(*leaves(batch))
            return dict(zip(names, results, strict=True))

        part = self.compile(name, flat, leaves(example), Trial(lambda: [written()], results=names))
        return call


class Part:
    """A function that runs in compiled code for as long as that gives what its eager code would."""

    def __init__(
        self, compiler: Compiler, name: str, function: Function, inputs: Sequence[Tensor], trial: Trial, times: int
    ) -> None:
        self.name, self._compiler, self._inputs, self._trial, self._times = name, compiler, inputs, trial, times
        self._function: Function = torch.set_grad_enabled(torch.is_grad_enabled())(function)
        self._eager: Function = fused.switched(False)(self._function)
        self._values, self.check_seconds = PythonValues(), 0.0

    def __call__(self, *inputs: Tensor) -> Sequence[Tensor]:
        if not self.is_compiled():
            return _repeated(self._eager, self._times)(*inputs)
        self._inputs = inputs
        try:
            return self._compiled(*inputs)
        except Fault as fault:
            self._eager(*inputs)  # Which raises torch's own error, with the line at fault.
            raise Miscompiled(self.name, str(fault)) from fault

    def is_compiled(self) -> bool:
        """Whether it still is, which ends as soon as a Python value that it reads has changed."""
        compiler = self._compiler
        if self.name not in compiler.eager and (changed := self._values.changed()):
            compiler.give_up(
                self.name, NotCompiled(f"it depends on {changed}, which changes in Python, not in a tensor")
            )
        return self.name not in compiler.eager

    def build(self) -> None:
        """Compile and check it, or raise `NotCompiled`. Either way, all is left as it was."""
        compiler, inputs = self._compiler, self._inputs
        with rehearsed(self._eager, inputs, compiler.device, self._trial) as self._values:
            traced = trace(self._function, inputs, compiler.device, compiler.fused)
            self._changed, self._changed_inputs = traced.changed(), traced.changed_inputs()
            try:
                if compiler.recorder:
                    traced = simplified(traced, compiler.fused)
                self._once = build(traced, inputs, compiler.device) if compiler.fused else traced
                with self.undone():
                    self._once(*inputs)  # Kernels may fail only when they are launched.
                self._compiled = _repeated(self._once, self._times)
                if compiler.recorder:
                    if self._changed_inputs:
                        raise NotCompiled("it changes one of its inputs")
                    with self.undone():
                        self._compiled = Graph(compiler.recorder, self._compiled, inputs, traced.used_inputs())
            except Exception as error:
                if isinstance(error, NotCompiled) or is_device_error(error):
                    raise
                failure = "the compiler failed" if compiler.fused else "its CUDA graph could not be recorded"
                first_line = (str(error).strip() or type(error).__name__).splitlines()[0]
                raise NotCompiled(f"{failure} ({first_line[:200]})") from error
            self.check()

    def check(self) -> None:
        """Raise `NotCompiled` if it differs from eager code on its latest inputs."""
        inputs, changed, device = self._inputs, self._written(), self._compiler.device
        start = time.perf_counter()
        try:
            verify(
                self._compiled if self._times == 1 else self._once, self._eager, inputs, changed, device, self._trial
            )
            if self._times > 1 and self._compiler.recorder:
                verify(self._compiled, _repeated(self._once, self._times), inputs, changed, device)
        except Fault as fault:
            raise NotCompiled(str(fault)) from fault
        self.check_seconds = time.perf_counter() - start

    def undone(self) -> contextlib.AbstractContextManager[None]:
        """Return a context at whose end all that the function changes is put back."""
        return undone(self._written(), self._compiler.device)

    def _written(self) -> list[Tensor]:
        return [*self._changed, *(self._inputs[i] for i in self._changed_inputs)]


def _repeated(function: Function, times: int) -> Function:
    """Return a function that calls `function` `times` times and returns the results of the last call."""

    def call(*inputs: Tensor) -> Any:
        for _ in range(times - 1):
            function(*inputs)
        return function(*inputs)

    return function if times == 1 else call
