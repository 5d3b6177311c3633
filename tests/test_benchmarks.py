import json
import sys
from pathlib import Path

import pandas as pd
import pytest

from experiments import reference_curves
from experiments.benchmarks import release, tables
from experiments.benchmarks.__main__ import parse, peers_of
from experiments.benchmarks.commands import commands_table
from experiments.benchmarks.processes import Driver, Peer, Watch
from experiments.benchmarks.workloads import WORKLOADS


def runs(who, rates, seeds=1, column=None):
    """One run a repeat. A rate that is text is a problem."""
    facts = {"precision": "fp32", "compile": True, "parameters": 7, "updates": 1, "peak_mb": 300}
    return [
        {"who": who, "seeds": seeds, "column": column, "repeat": repeat}
        | ({"problem": rate} if isinstance(rate, str) else facts | {"rate": rate, "compile_seconds": 30 / 10**repeat})
        for repeat, rate in enumerate(rates)
    ]


def speed(name, *groups):
    facts = {
        "config": {"num_envs": 5, "algo": {"steps": 2}},
        "cost": {"parameters": 9, "flops": 1_000},
        "peak": {"fp32": 400_000},
    }
    return {name: facts | {"runs": [run for group in groups for run in group]}}


def rows(table):
    return [[cell.strip() for cell in line[1:-1].split(" | ")] for line in table.splitlines() if line[:1] == "|"][2:]


def test_ratios_are_taken_within_each_repeat():
    # The medians of the rates, 60 and 20, would give 3 and miss the target.
    results = speed(
        "wide",
        runs("marl", [50, 60, 120], column="default"),
        runs("BenchMARL", [10, 20, 20]),
        runs("JaxMARL", [60] * 3),
    )
    assert rows(tables.ratios_table(results)) == [
        ["wide", "BenchMARL", "5.00 (3.00 to 6.00)", "5", "met"],
        ["wide", "JaxMARL", "1.00 (0.83 to 2.00)", "3", "missed"],
    ]


def test_a_failed_repeat_gives_no_ratio_and_shifts_no_other():
    assert tables.ratios(runs("marl", ["failed: x", 60, 90]), runs("EGG", [10, 20, "failed: y"])) == [3]


def test_only_its_own_column_can_meet_a_target():
    results = speed(
        "vmas_mappo", runs("marl", [10], column="default"), runs("marl", [20], column="bf16"), runs("BenchMARL", [10])
    )
    assert rows(tables.ratios_table(results)) == [["vmas_mappo", "BenchMARL", "1.00", "2.00", "2", "missed"]]


def test_words_is_shown_in_rounds_with_the_share_of_the_peak_and_both_compile_times():
    # 1,000 frames/s at 100 FLOPs a frame is a quarter of 400,000.
    (row,) = rows(tables.runs_table(speed("words", runs("marl", [800, 1_200], column="default"))))
    assert row[1:] == [
        "marl default (fp32, compiled)",
        "500 (400 to 600) rounds/s",
        "9",
        "1",
        "",
        "30.0",
        "3.0",
        "300",
        "25%",
    ]


def test_a_peer_that_was_not_given_is_reported_as_missing_with_its_flag():
    peer = peers_of(parse(["--egg-python", sys.executable]))["EGG"]
    problem = Driver(peer, threads=1, timeout=30).ask()["problem"]
    results = speed("words", runs("marl", [10], column="default"), runs("EGG", [problem]))
    assert rows(tables.ratios_table(results))[0] == ["words", "EGG", "missing", "6", "not measured"]
    assert "| words | EGG | missing: give --egg-checkout |" in tables.runs_table(results)


def test_a_path_that_does_not_exist_is_named(tmp_path):
    peer = peers_of(parse(["--benchmarl-python", str(tmp_path / "python")]))["BenchMARL"]
    assert peer.missing() == f"missing: --benchmarl-python names {tmp_path / 'python'}, which does not exist"


@pytest.mark.parametrize(
    ("source", "timeout", "problem"),
    [
        (
            "input(); import absent_peer",
            60,
            "failed: ModuleNotFoundError: No module named 'absent_peer' (exit status 1)",
        ),
        ("input(); input()", 0.05, "failed: no answer within 0.05 s"),
    ],
)
def test_a_peer_that_crashes_or_hangs_is_reported_in_every_repeat(tmp_path, source, timeout, problem):
    (tmp_path / "peer.py").write_text(source)
    driver = Driver(Peer(str(tmp_path / "peer.py"), {"--python": Path(sys.executable)}), 1, timeout)
    assert [driver.ask(), driver.ask()] == [{"problem": problem}] * 2


def reaching(who, seconds):
    return [
        {"who": who, "lr": 0.01, "limit": 1_000, "best": 0.5, "frames": x and 100 * x}
        | ({"training_seconds": x, "wall_seconds": x + 6} if x else {"wall_seconds": 1})
        for x in seconds
    ]


def test_a_seed_that_never_reaches_the_goal_counts_as_the_slowest():
    results = reaching("marl", [1, 2, None]) + reaching("EGG", [9, 10, 11])
    assert rows(tables.accuracy_table(results))[0][2:5] == ["2 of 3", "100 (50 to never)", "2.0 (1.0 to never)"]
    assert tables.sooner(results).splitlines() == [
        "- Training time: 5.00 times sooner than EGG; target 4, met.",
        "- Wall time: 2.00 times sooner than EGG; target 4, missed.",
    ]


def test_the_target_is_missed_if_most_seeds_never_reach_the_goal():
    assert "met" not in tables.sooner(reaching("marl", [1, None, None]) + reaching("EGG", [9, 10, 11]))


def test_the_first_validation_at_the_goal_is_found_in_a_file_that_is_still_being_written(tmp_path):
    metrics = [{"frames": 1, "train/success": 1.0}]
    metrics += [{"frames": frames, "validation/success": x} for frames, x in ((2, 0.9), (3, 0.95), (4, 0.99))]
    text, watch = "".join(json.dumps(row) + "\n" for row in metrics), Watch(tmp_path / "metrics.jsonl", 0.95)
    watch.path.write_text(text[: text.index("0.95")])
    watch.observe()
    assert watch.found == {"frames": None, "best": 0.9}
    watch.path.write_text(text)
    watch.observe()
    assert watch.found["frames"] == 3


def test_scaling_compares_equally_many_iterations_unless_length_is_what_grows():
    small = {"iterations": 20, "iteration_frames": 100, "rate": 100, "flops": 5, "peak_mb": 400}
    wider = {"iterations": 3, "iteration_frames": 1_000, "rate": 125, "flops": 50, "peak_mb": 600}
    table = tables.scaling_table({"envs": [small, wider], "frames": [small, small | {"iterations": 200}]})
    assert rows(table) == [
        ["envs", "10.00", "8.00", "1.50", "400 to 600"],
        ["frames", "10.00", "10.00", "1.00", "400 to 400"],
    ]


@pytest.mark.parametrize("workload", WORKLOADS.values(), ids=WORKLOADS)
def test_every_target_has_a_preset_and_both_of_its_contenders(workload):
    assert (Path(__file__).parents[1] / f"conf/experiment/{workload.preset}.yaml").is_file()
    for target in workload.targets:
        assert {("marl", target.seeds), (target.peer, 1)} <= workload.iterations.keys()


def test_the_first_compile_is_held_to_its_limit():
    ours, theirs = runs("marl", [1, 1], column="default"), runs("JaxMARL", [1, 1])
    for seconds, ending in ((15, "is 2.00, met."), (10, "is 3.00, missed."), (None, "not measured.")):
        theirs[0]["compile_seconds"] = seconds
        (line,) = tables.compile_ratios(speed("wide", ours, theirs))
        assert line.endswith(ending)


def test_commands_are_shown_beside_the_release_with_their_failures():
    rows = [{"name": "the default command", "size": "usual", "side": "now", "seconds": x} for x in (4, 6, 5)]
    rows += [{"name": "the default command", "size": "large", "side": "release", "problem": "failed: out of time"}]
    assert "| the default command |  | 5.0 (4.0 to 6.0) |  |  |  | failed: out of time |" in commands_table(rows)


def test_curves_count_the_validations_whose_ranges_overlap():
    old, new = [(1, [0, 2]), (2, [3, 4]), (3, [8, 9])], [(1, [2, 5]), (2, [5, 6]), (3, [1, 7])]
    assert "overlap at 1 of 3" in release.curves_table({"game": {"release": {"returns": old}, "now": {"returns": new}}})


def test_reference_curves_put_all_seeds_at_the_same_frames_and_keep_the_other_librarys(tmp_path, monkeypatch):
    monkeypatch.setattr(reference_curves, "POINTS", 2)
    facts = {"command": "train", "metric": "wins", "machine": "here"}

    def log(*wins):
        return pd.DataFrame({"frames": [10, 20, 30, 40], "wins": wins})

    reference_curves.store(tmp_path / "game", "marl", facts, {0: log(9, 9, 9, 9)})
    reference_curves.store(tmp_path / "game", "JaxMARL", facts, {0: log(None, None, 1, 2)})
    reference_curves.store(tmp_path / "game", "marl", facts, {0: log(0, 1, 2, 4), 1: log(1, None, 5, None)})
    assert pd.read_csv(tmp_path / "game.csv").to_numpy().tolist() == [
        ["JaxMARL", 0, 40, 1.5],
        *(["marl", 0, frames, score] for frames, score in ((20, 0.5), (40, 3))),
        *(["marl", 1, frames, score] for frames, score in ((20, 1), (40, 5))),
    ]
    assert json.loads((tmp_path / "game.json").read_text()) == {"marl": facts, "JaxMARL": facts}
