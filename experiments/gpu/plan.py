"""What is run: in full on a GPU, or small as a rehearsal on the CPU."""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Workload:
    """A job that is timed, with the ratios to JaxMARL that it should reach on an H100."""

    name: str
    overrides: tuple[str, ...]
    seeds: int = 1
    jaxmarl_iterations: int = 0
    """In one timed call. 0 if JaxMARL has nothing like it."""
    rate_target: float = 2
    wait_target: float | None = None
    """The most that compiling with empty caches should take."""


WIDE, NARROW, HANABI, WORDS = ((f"experiment=bench_{name}",) for name in ("wide", "narrow", "hanabi", "words"))
WORKLOADS = (
    Workload("wide", WIDE, 1, 100, rate_target=3.5, wait_target=0.7),
    Workload("narrow", NARROW, 1, 100, rate_target=3.5),
    Workload("wide", WIDE, 10, 40),
    Workload("wide", WIDE, 100, 8),
    Workload("wide, 4,096 envs", (*WIDE, "num_envs=4096"), 1, 30),
    Workload("narrow", NARROW, 100, 30),
    Workload("hanabi", HANABI, 1, 8),
    Workload("words", WORDS),
)
MODES = {"default": (), "compile=graphs": ("compile=graphs",)}


@dataclass(frozen=True)
class Plan:
    device: str
    tests: tuple[str, ...] = ("--all", "-m", "cuda")
    learners: tuple[tuple[str, str], ...] = (
        ("referential", "mappo"),
        ("referential", "maddpg"),
        ("digits", "mappo"),
        ("digits", "maddpg"),
    )
    learning_seeds: int = 5
    stack_seeds: int = 100
    workloads: tuple[Workload, ...] = WORKLOADS
    modes: Mapping[str, tuple[str, ...]] = field(default_factory=lambda: MODES)
    repeats: int = 3
    seconds: float = 0.5
    """Of each repeat."""
    smaller: tuple[str, ...] = ()
    """Overrides for every run."""


REHEARSAL = Plan(
    "cpu",
    tests=("tests/test_randomness.py",),
    learners=(("digits", "maddpg"),),
    learning_seeds=2,
    stack_seeds=2,
    workloads=(Workload("wide", WIDE, 1, 3, wait_target=0.7), Workload("wide", WIDE, 2, 3)),
    modes={"default": ("compile=false",)},
    repeats=1,
    seconds=0.05,
    smaller=("num_envs=8", "frames=2560", "eval.episodes=16"),
)


def seeds_override(count: int) -> str:
    return f"seeds=[{','.join(map(str, range(count)))}]"
