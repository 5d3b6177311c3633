import itertools
import math
import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch
from scipy.spatial.distance import pdist
from scipy.stats import spearmanr

from marl import UserError, language
from marl.language import bosdis, causal_influence, context_independence, permutation_baseline, posdis, topsim

GRID = list(itertools.product(range(4), repeat=2))
SQUARE = [[0, 0], [0, 1], [1, 0], [1, 1]]
COMPOSITIONAL = [(a + 1, b + 5) for a, b in GRID]
ENTANGLED = [((a + b) % 4 + 1, b + 1) for a, b in GRID]
PAIRED = [
    topsim,
    posdis,
    bosdis,
    context_independence,
    language.mutual_information,
    language.speaker_consistency,
    language.length_frequency,
]


@pytest.mark.parametrize("form", [list, np.array, torch.tensor])
@pytest.mark.parametrize(
    ("messages", "expected"),
    [
        (COMPOSITIONAL, [1, 1, 1]),
        ([(a + 1, b + 1) for a, b in GRID], [1, 1, 0]),
        (ENTANGLED, [0.166667, 0.5, 0.113455]),
        ([(a + 1,) for a, _ in GRID], [0.612372, 1, 1]),
    ],
)
def test_codes_on_a_grid_have_their_reference_values(form, messages, expected):
    values = [metric(form(GRID), form(messages), eos=0) for metric in (topsim, posdis, bosdis)]
    assert values == pytest.approx(expected, abs=1e-6) and {type(value) for value in values} == {float}


@pytest.mark.parametrize("metric", [topsim, posdis, bosdis, context_independence])
def test_a_constant_code_is_nan_with_a_reason(metric):
    value = pickle.loads(pickle.dumps(metric(GRID, [(1, 1)] * 16, eos=0)))
    assert math.isnan(value) and "message" in value.reason and value.reason in str(value)


def test_one_attribute_cannot_be_disentangled():
    assert "two attributes" in posdis([0, 1, 2], [[1], [2], [3]]).reason
    assert "meanings are equally far" in topsim([0, 1, 2], [[1], [2], [2]]).reason


def test_edit_distance_sees_shifts_that_hamming_does_not():
    cube = np.array(list(itertools.product(range(4), repeat=3)))
    assert topsim(cube, cube + 1, eos=0) == pytest.approx(0.937275, abs=1e-6)
    assert topsim(cube, cube + 1, eos=0, message_distance="hamming") == pytest.approx(1)


def test_the_chosen_distances_are_the_ones_used():
    def opposite(first, second):
        return 2 - (first != second).sum()

    assert topsim(SQUARE, SQUARE, message_distance="hamming") == pytest.approx(1)
    assert topsim(SQUARE, SQUARE, message_distance=opposite) == pytest.approx(-1)
    assert topsim(SQUARE, SQUARE, meaning_distance=opposite) == pytest.approx(-1)


def test_edit_distance_is_relative_to_length():
    # Meanings are 1, 3 and 2 apart; messages 1, 3 and 2 edits, which over mean length is 2/3, 6/5 and 2/3.
    arguments = {"meanings": [0, 1, 3], "messages": [[1], [1, 1], [1, 1, 1, 1]], "meaning_distance": "cityblock"}
    assert topsim(**arguments, message_distance="levenshtein") == pytest.approx(1)
    assert topsim(**arguments) == pytest.approx(math.sqrt(3) / 2)


@pytest.mark.parametrize("distance", ["euclidean", "cityblock", "cosine"])
def test_topsim_of_features_agrees_with_scipy(distance):
    features = np.random.default_rng(0).normal(size=(30, 4))
    expected = spearmanr(pdist(features, distance), pdist(features > 0, "hamming")).statistic
    found = topsim(features, (features > 0) * 1, meaning_distance=distance, message_distance="hamming")
    assert found == pytest.approx(expected)


def test_a_large_input_is_sampled_by_seed():
    first, again, other = (topsim(GRID, ENTANGLED, max_rows=8, seed=seed) for seed in (0, 0, 1))
    assert first == again != other
    assert topsim(GRID, COMPOSITIONAL, max_rows=8) == pytest.approx(1)


def test_eos_counts_as_a_symbol_sent():
    messages = [[1, 2, 3], [1, 2, 0], [0, 2, 3]]
    assert language.lengths(messages, eos=0).tolist() == [3, 3, 1]
    assert language.lengths(messages).tolist() == [3, 3, 3]


def test_zero_is_an_ordinary_symbol_unless_it_is_named_as_eos():
    assert language.entropy([[1, 0, 3], [1, 0, 2]], eos=0) == 0
    assert language.entropy([[1, 0, 3], [1, 0, 2]]) == 1


@pytest.mark.parametrize("metric", PAIRED)
def test_nothing_after_eos_reaches_a_metric(metric):
    meanings = GRID + GRID[:3]
    ragged = [[b % 2 + 5] + [a] * a + [0] for a, b in meanings]
    padded = [row + [i % 7] * (6 - len(row)) for i, row in enumerate(ragged)]
    assert metric(meanings, padded, eos=0) == metric(meanings, ragged, eos=0) != metric(meanings, padded)


@pytest.mark.parametrize("shape", [(16, 8), (16, 2, 4)])
def test_one_hot_attributes_score_as_their_labels(shape):
    one_hot = torch.eye(4)[torch.tensor(GRID)].reshape(shape)
    assert [metric(one_hot, ENTANGLED) for metric in (topsim, posdis, bosdis)] == pytest.approx(
        [0.166667, 0.5, 0.113455], abs=1e-6
    )


def test_binary_attributes_are_not_taken_for_one_hot():
    assert posdis(SQUARE, SQUARE) == pytest.approx(1)


def test_meanings_and_symbols_can_be_words():
    meanings = [["red", "box"], ["red", "ball"], ["blue", "box"], ["blue", "ball"]]
    messages = [[*meaning, "</s>", str(i)] for i, meaning in enumerate(meanings)]
    assert [metric(meanings, messages, "</s>") for metric in (topsim, posdis, bosdis)] == pytest.approx([1, 1, 1])


def test_information_is_in_bits():
    halves = [[a] for a, _ in GRID]
    assert language.entropy([1, 1, 2, 3]) == 1.5
    assert language.mutual_information(GRID, COMPOSITIONAL) == 4
    assert language.mutual_information(GRID, halves) == 2
    assert language.speaker_consistency([a % 2 for a, _ in GRID], halves) == 1
    assert language.speaker_consistency([b for _, b in GRID], halves) == 0


def test_long_messages_that_differ_in_one_symbol_are_told_apart():
    assert language.entropy([[first] + [2] * 200 for first in (0, 1)]) == 1


def test_context_independence_needs_a_symbol_for_each_value():
    assert context_independence(GRID, COMPOSITIONAL) == 1
    # Each value of a has its symbol; for a value of b, any symbol gives 1/4 times 1/4.
    assert context_independence(GRID, [[a] for a, _ in GRID]) == (1 + 1 / 16) / 2


def test_short_messages_for_frequent_meanings_correlate_negatively():
    meanings = [1, 1, 1, 2, 2, 3]
    assert language.length_frequency(meanings, [[7] * m for m in meanings]) == pytest.approx(-1)
    assert "equally frequent" in language.length_frequency([1, 2], [[7], [7, 7]]).reason


@pytest.mark.parametrize("k", [2, 5])
def test_a_deaf_listener_has_no_influence_and_a_perfect_one_log_k(k):
    assert causal_influence([[0] * k, [1] * k]) == causal_influence([[[0.3, 0.7]] * k]) == 0
    assert causal_influence([list(range(k))]) == pytest.approx(math.log2(k))
    assert causal_influence([np.eye(k)]) == pytest.approx(math.log2(k))


def test_influence_is_a_mean_over_states_with_messages_weighted():
    assert causal_influence([[0, 1], [1, 0], [0, 0], [1, 1]]) == 0.5
    assert causal_influence([[0, 1, 2]], weights=[2, 1, 1]) == 1.5
    assert causal_influence([[[0.5, 0.5, 0], [0, 0.5, 0.5]]]) == pytest.approx(0.5)


def test_the_baseline_shows_the_bias_of_plug_in_information():
    values = np.arange(1000) % 10
    baseline = permutation_baseline(language.mutual_information, values, values)
    # To first order the bias is 9 * 9 / (2 * 1000 * ln 2) = 0.058 bits.
    assert baseline.mean == pytest.approx(0.06, abs=0.01) and 0 < baseline.std < 0.02
    assert baseline == permutation_baseline(language.mutual_information, values, values)
    assert baseline != permutation_baseline(language.mutual_information, values, values, seed=1)


def test_the_baseline_passes_options_on_and_keeps_the_reason():
    messages = [[0, a] for a, _ in GRID]
    assert "same" in permutation_baseline(posdis, GRID, messages, eos=0).mean.reason


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: topsim(GRID, SQUARE), "16 meanings but 4 messages"),
        (lambda: topsim(SQUARE, np.eye(2)[SQUARE]), "argmax"),
        (lambda: topsim(SQUARE, [[0.5]] * 4), "discrete symbols"),
        (lambda: topsim(SQUARE, ["ab"] * 4), "not a string"),
        (lambda: topsim(SQUARE, SQUARE, eos="0"), "an integer"),
        (lambda: topsim(SQUARE, SQUARE, message_distance="edits"), "Did you mean 'edit'"),
        (lambda: topsim(SQUARE, SQUARE, max_rows=10**6), "3 to 10,000"),
        (lambda: topsim(SQUARE, SQUARE, meaning_distance="cosine"), "all zeros"),
        (lambda: topsim([0.1, 0.2, 0.4, 0.8], SQUARE), "'euclidean'"),
        (lambda: posdis([0.1, 0.2, 0.4, 0.8], SQUARE), "discrete meanings"),
        (lambda: posdis([[0], [0, 1], [1], [1]], SQUARE), "differ in length"),
        (lambda: posdis([0, 1, None, 1], SQUARE), "none missing"),
        (lambda: language.entropy([]), "one or more"),
        (lambda: causal_influence(np.eye(3)), r"pass \[responses\]"),
        (lambda: causal_influence([[[2.0, -1.0]]]), "softmax"),
        (lambda: causal_influence([[0, 1]], [1, 2, 3]), r"shape \[2\]"),
    ],
)
def test_input_that_would_give_a_wrong_number_is_refused(call, message):
    with pytest.raises(UserError, match=message):
        call()


def test_metrics_need_only_import_marl_and_no_torch():
    code = f"import sys, marl; assert marl.language.topsim({SQUARE}, {SQUARE}) > 0.99; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
