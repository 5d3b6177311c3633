"""One function of a run, in the fastest form that gives what its eager code would."""

import contextlib
import time
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from marl.compile.capturing import Graph
from marl.compile.errors import Fault, NotCompiled
from marl.compile.python_values import PythonValues
from marl.compile.rehearsing import rehearsed
from marl.compile.simplifying import simplified
from marl.compile.target import Target
from marl.compile.tracing import Function, Trace, trace
from marl.compile.verifying import Trial, undone, verify, verify_same
from marl.errors import Miscompiled, is_device_error
from marl.runtime.precision import PRECISION, products_in

if TYPE_CHECKING:
    from marl.compile.compiler import Compiler

ROUNDS_AT_ONCE = 25
"""The most rounds in a CUDA graph of torch's operations. More take longer to record, and fewer need more launches."""


class Part:
    """A function that runs in compiled code for as long as it can. Its next call may overwrite its results.

    Args:
        rounds: if not 0, the function's one input is the number of a round, and a call runs that many, from round 0.

    Attributes:
        inputs: those of its latest call.
        fused: whether it is machine code of marl's own.
        draws: whether it may draw from torch's generator.
    """

    def __init__(
        self,
        compiler: "Compiler",
        name: str,
        function: Function,
        inputs: Sequence[Tensor],
        trial: Trial,
        target: Target,
        rounds: int,
    ) -> None:
        self.name, self._compiler, self.inputs, self._trial = name, compiler, inputs, trial
        self._target, self._rounds, self._precision = target, rounds, PRECISION.get()
        self._function: Function = torch.set_grad_enabled(torch.is_grad_enabled())(function)
        self._values, self.check_seconds, self.fused = PythonValues(), 0.0, False
        self.draws = True
        self._changed, self._changed_inputs = list[Tensor](), list[int]()
        self._originals, self._captured, self._addresses = list[Tensor](), list[Tensor](), list[int]()

    def __call__(self, *inputs: Tensor, watched: bool = True) -> Sequence[Tensor]:
        """Unless `watched`, the caller knows that no Python value has changed since the last call."""
        compiler = self._compiler
        if not (self.is_compiled() if watched else self.name not in compiler.eager):
            return self._in_rounds(self._function, self._rounds)(*inputs)
        self.inputs = inputs
        if compiler.inlined is not None:
            compiler.inlined.append(self)
            return self._launch(*inputs)
        try:
            return self._replay(*inputs)
        except Fault as fault:
            self._in_rounds(self._function, self._rounds)(*inputs)  # Raises torch's own error, with the line at fault.
            raise Miscompiled(self.name, str(fault)) from fault

    def is_compiled(self) -> bool:
        """Whether it still is, which ends as soon as a Python value that it reads has changed."""
        compiler = self._compiler
        if self.name in compiler.eager:
            return False
        if changed := self._values.changed():
            compiler.give_up(
                self.name, NotCompiled(f"it depends on {changed}, which changes in Python, not in a tensor")
            )
        elif self._is_stale():
            compiler.give_up(self.name, NotCompiled("the `.data` of a tensor that it uses was replaced. Use `copy_`"))
        return self.name not in compiler.eager

    def build(self) -> None:
        """Compile and check it, or raise `NotCompiled`. Either way, all is left as it was."""
        compiler = self._compiler
        with rehearsed(self._function, self.inputs, compiler.device, self._trial) as self._values:
            try:
                self._build(compiler.fused and self.name not in compiler.plain)
            except NotCompiled as cause:
                if not (self.fused and compiler.recorder) or compiler.required:
                    raise
                self._build(fused=False)
                compiler.leave_plain(self.name, str(cause))

    def check(self, thorough: bool = False) -> None:
        """Raise `NotCompiled` if it differs from eager code on its latest inputs.

        Args:
            thorough: whether to compare a CPU's rounds in one call with single ones, which no data can affect.
        """
        inputs, changed, device, start = self.inputs, self.written(), self._compiler.device, time.perf_counter()
        single = self._once if self._rounds else self._faulting(self._replay)
        try:
            with products_in(self._precision):
                verify(single, self._function, inputs, changed, device, self._trial, self._target.tf32 and self.fused)
                if self._rounds and (thorough or self._compiler.recorder):
                    singly = self._in_rounds(self._once, self._rounds)
                    verify_same(lambda: self._replay(*inputs), lambda: singly(*inputs), changed, device)
        except Fault as fault:
            raise NotCompiled(str(fault)) from fault
        self.check_seconds = time.perf_counter() - start

    def undone(self) -> contextlib.AbstractContextManager[None]:
        """Return a context at whose end all that the function changes is put back."""
        return undone(self.written(), self._compiler.device)

    def written(self) -> list[Tensor]:
        """Return the tensors that it changes in place."""
        return [*self._changed, *(self.inputs[i] for i in self._changed_inputs)]

    def _is_stale(self) -> bool:
        """Whether a tensor has been given other memory than that which the trace holds."""
        if (addresses := list(map(Tensor.data_ptr, self._originals))) == self._addresses:
            return False
        self._addresses = addresses
        return addresses != [x.data_ptr() for x in self._captured]

    def _build(self, fused: bool) -> None:
        compiler, inputs, self.fused = self._compiler, self.inputs, fused
        traced = trace(self._function, inputs, compiler.device, self._target if fused else None)
        self._originals, self._captured = traced.originals, traced.captured
        self.draws = any(torch.Tag.nondeterministic_seeded in getattr(x.target, "tags", ()) for x in traced.graph.nodes)
        self._changed, self._changed_inputs = traced.changed(), traced.changed_inputs()
        if compiler.recorder and self._changed_inputs:
            raise NotCompiled("it changes one of its inputs")
        with _failing_as("the compiler failed" if fused else "its CUDA graph could not be recorded"), self.undone():
            (self._as_program if fused else self._as_plain_graph)(traced)
        self.check(thorough=True)

    def _as_program(self, traced: Trace) -> None:
        compiler, rounds = self._compiler, self._rounds
        self.program = program = compiler.program(traced, self.inputs, self._target, counted=rounds > 0)
        self._once: Function = program
        self._launch: Function = lambda *inputs: program.run(inputs, 0, rounds or 1)
        self._replay: Function = self._launch
        program(*self.inputs)  # Kernels may fail only when they are launched.
        if compiler.recorder and not program.is_empty:  # torch warns of an empty graph.
            graph = Graph(compiler.recorder, lambda: program.launch(0, rounds or 1), (), ())

            def replay(*inputs: Tensor) -> Sequence[Tensor]:
                program.take(inputs)
                return graph()

            self._replay = replay

    def _as_plain_graph(self, traced: Trace) -> None:
        recorder, rounds = self._compiler.recorder, self._rounds
        assert recorder
        self._once = once = simplified(traced)
        once(*self.inputs)
        if not rounds:
            self._replay = Graph(recorder, once, self.inputs, once.used_inputs())
            return
        at_once, clock = max(n for n in range(1, ROUNDS_AT_ONCE + 1) if rounds % n == 0), self.inputs[0] * 0

        def some_rounds() -> list[Tensor]:
            for _ in range(at_once):
                once(clock)
                clock.add_(1).remainder_(rounds)
            return []

        def all_rounds(*_: Tensor) -> list[Tensor]:
            clock.zero_()
            for _round in range(0, rounds, at_once):
                graph()
            return []

        graph, self._replay = Graph(recorder, some_rounds, (), ()), all_rounds

    def _faulting(self, function: Function) -> Function:
        def call(*inputs: Tensor) -> Sequence[Tensor]:
            results = function(*inputs)
            if self.fused:
                self.program.raise_if_faulted()
            return results

        return call

    @staticmethod
    def _in_rounds(function: Function, rounds: int) -> Function:
        def call(clock: Tensor) -> Sequence[Tensor]:
            for i in range(rounds):
                function(torch.full_like(clock, i))
            return []

        return call if rounds else function


@contextlib.contextmanager
def _failing_as(failure: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if isinstance(error, NotCompiled) or is_device_error(error):
            raise
        first_line = (str(error).strip() or type(error).__name__).splitlines()[0]
        raise NotCompiled(first_line if isinstance(error, Fault) else f"{failure} ({first_line[:200]})") from error
