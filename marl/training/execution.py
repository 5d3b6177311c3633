"""What the keys `compile` and `precision` came to for one run."""

from dataclasses import dataclass

from marl.runtime.precision import Precision


@dataclass(frozen=True)
class Execution:
    """How a run computes. These are also entries of its summary."""

    compile: bool = False
    compile_reason: str = "requested"
    precision: Precision = "fp32"
    precision_reason: str = "requested"
    cuda_graphs: bool = False

    def __str__(self) -> str:
        lines = ["CUDA graphs: true (compile=false turns them off)"] if self.cuda_graphs else []
        lines.append(f"Compile: {str(self.compile).lower()} ({self.compile_reason})")
        lines.append(f"Precision: {self.precision} ({self.precision_reason})")
        return "\n".join(lines)
