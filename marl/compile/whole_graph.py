"""One CUDA graph of several compiled parts, such as a rollout, the checks of its batch and all gradient steps."""

from collections.abc import Callable, Sequence

from torch import Tensor

from marl.compile.capturing import Graph
from marl.compile.compiler import Compiler
from marl.compile.errors import NotCompiled
from marl.compile.verifying import undone, verify_same
from marl.errors import Miscompiled


class WholeGraph:
    """Records a function that only calls fused parts, which have all run before. Recording changes no tensor."""

    def __init__(self, compiler: Compiler, function: Callable[[], Sequence[Tensor]]) -> None:
        assert compiler.recorder
        self._compiler, self._function = compiler, function
        with compiler.stopwatch("compile"), undone(self._written(), compiler.device), compiler.inlining() as parts:
            self.replay = Graph(compiler.recorder, function, (), ())
        self._parts = list(dict.fromkeys(parts))
        self.check()

    def watch(self) -> None:
        """Have the compiler give up each part that reads a Python value which has changed."""
        for part in self._parts:
            part.is_compiled()

    def check(self) -> None:
        """Raise `Miscompiled` if it differs from its parts, launched one by one."""
        if not all(part.program.repeats_exactly for part in self._parts):
            return  # Two runs would drift apart over the gradient steps. Each part is still checked.
        try:
            with self._compiler.stopwatch("checking"), self._compiler.inlining():
                verify_same(self.replay, self._function, self._written(), self._compiler.device)
        except NotCompiled as cause:
            raise Miscompiled("iteration", str(cause)) from cause

    def _written(self) -> list[Tensor]:
        return [x for part in self._compiler.parts for x in part.written()]
