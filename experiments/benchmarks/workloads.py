"""What is measured, and against which targets. Sizes live in the presets, and each peer is set up from them."""

from dataclasses import dataclass

OURS, COLD = "marl", "marl, empty caches"
COLUMNS = {
    "default": {},
    "fp32": {"precision": "fp32"},
    "bf16": {"precision": "bf16"},
    "eager": {"compile": False},
}
"""marl's settings in each column of the table."""


@dataclass(frozen=True)
class Target:
    """marl's total rate with `seeds` should be `ratio` times the peer's with one seed."""

    peer: str
    ratio: float
    seeds: int = 1
    column: str = "default"


@dataclass(frozen=True)
class Workload:
    preset: str
    iterations: dict[tuple[str, int], int]
    """The timed iterations of each contender, a name and a number of seeds: about five seconds on two cores."""
    targets: tuple[Target, ...]
    differences: tuple[str, ...]
    """What could not be made equal."""
    threads: int | None = None
    """By default all."""
    unit: str = "frames"
    frames_per_unit: int = 1
    compile_limits: tuple[Target, ...] = ()
    """Ratios that the time to compile with empty caches should not exceed."""


SPREAD = (
    "On spread, BenchMARL steps VMAS's simple_spread (14 inputs, 9 actions); marl and JaxMARL each step their own "
    "copy of MPE's (18 inputs, 5 actions). marl's critic has one more input, whether the agent is active.",
    "JaxMARL runs without its wandb callback. Its span is one compiled call, which also makes the first weights.",
)
NAVIGATION = (
    "On navigation, marl's central critic also sees which agents are active, and has an output for each agent; "
    "BenchMARL's has one output. marl's MADDPG has a target actor and values each agent's action apart.",
)
WORDS = (
    "EGG embeds each symbol before its GRUs, appends an EOS step, ends a message at symbol 0 and runs the listener "
    "after every symbol. It trains on each batch once, whereas marl first "
    "plays the batch in the env and then replays it for the gradient.",
)
OVERCOOKED = (
    "On Overcooked, JaxMARL's feed-forward baseline steps its overcooked_v2, whose rules and 600 inputs marl has, in "
    "place of its first Overcooked, with 520. marl's critic has one more input. marl skips the inputs that are zero, "
    "which its share of the matrix peak counts as work.",
)
SMAX = (
    "On SMAX, both sides' actors and critics have a GRU of 128, and as many weights to within 1%. JaxMARL has a layer "
    "before its GRU, where marl's hidden layer sees the observation beside the memory. JaxMARL runs its critic for "
    "each agent; marl's runs once, and has an output for each.",
)
PQN = ("JaxMARL's PQN runs without its tests and its wandb callback, and steps with RAdam, where marl has Adam.",)

WORKLOADS = {
    "wide": Workload(
        "bench_wide",
        {(OURS, 1): 24, ("BenchMARL", 1): 3, ("JaxMARL", 1): 10},
        (Target("BenchMARL", 5), Target("JaxMARL", 3)),
        SPREAD,
        compile_limits=(Target("JaxMARL", 2),),
    ),
    "narrow": Workload(
        "bench_narrow",
        {(OURS, 1): 160, ("BenchMARL", 1): 5, ("JaxMARL", 1): 80, (OURS, 10): 30},
        (Target("BenchMARL", 22), Target("JaxMARL", 2.5), Target("BenchMARL", 45, 10)),
        SPREAD,
    ),
    "overcooked": Workload(
        "bench_overcooked", {(OURS, 1): 160, ("JaxMARL", 1): 80}, (Target("JaxMARL", 2),), OVERCOOKED
    ),
    "smax": Workload("bench_smax", {(OURS, 1): 3, ("JaxMARL", 1): 3}, (Target("JaxMARL", 2),), SMAX),
    "pqn": Workload("bench_pqn", {(OURS, 1): 25, ("JaxMARL", 1): 12}, (Target("JaxMARL", 2),), PQN),
    "pqn_small": Workload("bench_pqn_small", {(OURS, 1): 120, ("JaxMARL", 1): 40}, (Target("JaxMARL", 2),), PQN),
    # Both sides play the same number of whole episodes, so that resets weigh the same.
    "vmas_mappo": Workload(
        "bench_vmas_mappo", {(OURS, 1): 8, ("BenchMARL", 1): 8}, (Target("BenchMARL", 2),), NAVIGATION
    ),
    "vmas_maddpg": Workload(
        "bench_vmas_maddpg", {(OURS, 1): 10, ("BenchMARL", 1): 10}, (Target("BenchMARL", 2),), NAVIGATION
    ),
    "words": Workload(
        "bench_words",
        {(OURS, 1): 700, ("EGG", 1): 250, (OURS, 10): 100},
        (Target("EGG", 6), Target("EGG", 2, column="eager"), Target("EGG", 8, 10)),
        WORDS,
        threads=1,
        unit="rounds",
        frames_per_unit=2,
    ),
}

GOAL = 0.95
"""The greedy accuracy to reach on words and on the default game."""
SOONER = 4
"""How many times sooner than EGG marl should reach it."""
ACCURACY_CHECKS = ("eval.every=6400", "eval.episodes=1000")
"""After every 25 batches."""
TUNING_SEED = 100
EGG_LR = 6e-3
"""The best of a grid on the tuning seed. marl's is in the preset."""

CURVES = {
    "default game": (),
    "narrow": ("experiment=bench_narrow", "frames=204800", "eval.every=40960"),
}

_SPREAD = ("experiment=bench_wide", "algo.steps=25")
SCALING = {
    "envs": ((_SPREAD, 20), ((*_SPREAD, "num_envs=2560"), 3)),
    "agents": ((_SPREAD, 20), ((*_SPREAD, "task.n_agents=30"), 3)),
    "seeds": ((_SPREAD, 20), ((*_SPREAD, "seeds=[0,1,2,3,4,5,6,7,8,9]"), 3)),
    "vocabulary": ((("experiment=bench_words",), 200), (("experiment=bench_words", "task.vocab_size=200"), 100)),
    "frames": ((_SPREAD, 20), (_SPREAD, 200)),
}
"""The small job and the one with ten times as many, each as overrides and timed iterations."""
