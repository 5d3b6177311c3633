import numpy as np
import pytest
from scipy import stats

from marl.report import statistics

NAN = float("nan")


def test_the_iqm_drops_the_outer_quarters():
    assert statistics.iqm([100, 1, 2, 3, 4, 5, 9, -50]).value == pytest.approx((2 + 3 + 4 + 5) / 4)
    assert statistics.iqm([0, 1, 2, 6, 100]).value == pytest.approx(3)
    scores = np.random.default_rng(0).normal(size=(3, 7))
    assert statistics.iqm(*scores).value == pytest.approx(stats.trim_mean(scores, 0.25, axis=None))


def test_a_task_with_more_runs_weighs_no_more():
    # The lower half of the weight is at 0 and the upper at 1. Pooled, the middle runs would all be 0.
    assert statistics.iqm([0] * 6, [1] * 2).value == pytest.approx(0.5)
    assert statistics.share([False] * 6, [True] * 2).value == 0.5


def test_the_bootstrap_resamples_within_tasks():
    assert statistics.iqm([0] * 4, [1] * 4) == pytest.approx((0.5, 0.5, 0.5))
    assert statistics.iqm([0] * 4 + [1] * 4) == pytest.approx((0.5, 0, 1))


def test_with_few_runs_the_iqms_interval_is_students():
    assert statistics.iqm([1, 2, 3]) == pytest.approx(statistics.mean([1, 2, 3]))


def test_an_interval_does_not_depend_on_the_order_of_runs():
    scores = np.random.default_rng(0).normal(size=12)
    assert statistics.iqm(scores) == statistics.iqm(scores[::-1])


def test_one_run_has_no_interval_and_none_no_value():
    for estimate in (statistics.iqm, statistics.mean):
        assert estimate([3.0]) == pytest.approx((3, NAN, NAN), nan_ok=True)
        assert np.isnan(estimate([])).all()


def test_missing_runs_rank_last_until_they_are_too_many():
    assert statistics.iqm_with_missing([NAN, 1, 2, 3, 4]) == pytest.approx(2)
    assert np.isnan(statistics.iqm_with_missing([NAN, NAN, 2, 3, 4]))


def test_the_mean_has_students_interval():
    # The standard error is sqrt(2.5 / 5), and t is 2.776 at 4 degrees of freedom.
    assert statistics.mean([1, 2, 3, 4, 5]) == pytest.approx((3, 3 - 1.963, 3 + 1.963), abs=1e-3)


@pytest.mark.parametrize("hits", [0, 4, 5])
def test_a_share_has_wilsons_interval(hits):
    expected = stats.binomtest(hits, 5).proportion_ci(method="wilson")
    assert statistics.share(np.arange(5) < hits) == pytest.approx((hits / 5, *expected))


def test_a_profile_counts_runs_that_reach_each_threshold():
    profile = statistics.performance_profile([[0.2, 0.6], [1.0, NAN]], [0, 0.6, 0.7, 1.1])
    assert [point.value for point in profile] == [0.75, 0.5, 0.25, 0]


def test_improvement_counts_pairs_within_each_task():
    # First task: 1 beats 0, 2 beats 0 and ties with 2, so 2.5 of 4. Second: only 10 against the failed run, and a tie.
    found = statistics.probability_of_improvement([[1, 2], [10, NAN]], [[0, 2], [20, NAN]])
    assert found.value == pytest.approx((2.5 / 4 + 1.5 / 4) / 2)


def test_a_few_seeds_that_do_not_overlap_are_no_certainty():
    # With one run each this is Wilson's interval for 1 of 1: from 1 / (1 + 1.96 ** 2).
    assert statistics.probability_of_improvement([[2]], [[1]]) == pytest.approx((1, 0.2065, 1), abs=1e-4)
    assert statistics.probability_of_improvement([[1]], [[2]]) == pytest.approx((0, 0, 0.7935), abs=1e-4)


def coverage(truth, estimate, trials):
    return np.mean([low <= truth <= high for _, low, high in (estimate() for _ in range(trials))])


@pytest.mark.slow
@pytest.mark.parametrize(("tasks", "seeds"), [(1, 3), (1, 4), (1, 5), (1, 10), (1, 20), (3, 5)])
def test_the_iqms_interval_covers_at_about_its_rate(tasks, seeds):
    rng, levels = np.random.default_rng(0), np.arange(tasks)[:, None] - (tasks - 1) / 2
    held = coverage(0, lambda: statistics.iqm(*rng.normal(levels, 1, (tasks, seeds)), resamples=1_000), 400)
    assert 0.92 <= held <= 0.985


@pytest.mark.parametrize("seeds", [5, 10, 20])
def test_a_shares_interval_covers_at_about_its_rate(seeds):
    # Exactly, over all outcomes. They are few, so the rate swings with the true share.
    hits, truth = np.arange(seeds + 1), np.linspace(0.1, 0.9, 81)[:, None]
    _, low, high = np.transpose([statistics.share(np.arange(seeds) < k) for k in hits])
    held = (stats.binom.pmf(hits, seeds, truth) * (low <= truth) * (truth <= high)).sum(1)
    assert held.mean() == pytest.approx(0.95, abs=0.015) and held.min() > 0.89


@pytest.mark.parametrize("seeds", [5, 10, 20])
def test_the_other_intervals_cover_at_about_their_rate(seeds):
    rng = np.random.default_rng(0)

    def improvement():
        return statistics.probability_of_improvement(rng.normal(1, 1, (1, seeds)), rng.normal(0, 1, (1, seeds)))

    assert 0.92 <= coverage(0, lambda: statistics.mean(rng.normal(size=seeds)), 400) <= 0.985
    assert 0.92 <= coverage(stats.norm.cdf(1 / np.sqrt(2)), improvement, 400) <= 0.99
