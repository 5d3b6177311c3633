import numpy as np
import pytest
import torch
from torch._subclasses import FakeTensorMode

import marl
from marl.data.candidates import Zipf, nearest
from marl.data.meanings import FeatureTable
from marl.games.digits import Digits
from marl.games.referential import Referential
from marl.randomness import Random

CPU = torch.device("cpu")


def rounds(game, n):
    game.prepare(CPU, "train")
    state = game.reset(Random.from_seeds([0]).split(n))
    return state, state["candidates"], state["candidates"].gather(1, state["position"][:, None])[:, 0]


@pytest.mark.parametrize("options", [{"zipf": 1.0}, {"zipf": 4.0}, {"distractors": "hard"}])
def test_without_a_message_frequency_centrality_and_place_do_not_find_the_target(options):
    game = Referential(**options)
    state, candidates, target = rounds(game, 40_000)
    assert (candidates.sort().values.diff() > 0).all()
    features = game.meanings.features(candidates)
    share = target.bincount(minlength=64) / candidates.flatten().bincount(minlength=64).clamp_min(1)
    for score in (-candidates, share[candidates], -torch.cdist(features, features).sum(-1), torch.eye(5)[:1]):
        assert (score.argmax(-1) == state["position"]).float().mean() == pytest.approx(0.2, abs=0.012)


def test_targets_follow_zipfs_law():
    _, _, target = rounds(Referential(zipf=1.0, n_values=10), 200_000)
    law = 1 / torch.arange(1, 1001)
    torch.testing.assert_close(target.bincount()[:8] / len(target), (law / law.sum())[:8], rtol=0.08, atol=0)


def test_a_steep_law_can_still_fill_a_round_with_everything():
    drawn = Zipf(6, 6, 4.0, CPU)(Random.from_seeds([0]).split(500))
    assert (drawn.sort().values == torch.arange(6)).all()


def test_hard_candidates_differ_from_one_of_them_in_one_attribute():
    game = Referential(distractors="hard")
    _, candidates, _ = rounds(game, 500)
    values = game.meanings.attributes(candidates)
    differences = (values[:, :, None] != values[:, None]).sum(-1)
    assert (differences.amax(-1).amin(-1) == 1).all()


def test_the_search_in_blocks_finds_neighbours_within_clusters(monkeypatch):
    monkeypatch.setattr("marl.data.candidates.BLOCK", 16)
    cluster = torch.arange(64) % 8
    points = torch.stack([100.0 * cluster, torch.arange(64.0) / 8], -1)
    found = nearest(FeatureTable(points, cluster[:, None], {}, []), 7, CPU).long()
    assert (cluster[found] == cluster[:, None]).all() and (found != torch.arange(64)[:, None]).all()


def test_the_speaker_sees_another_image_of_the_one_digit_that_is_the_target():
    game = Digits(distractors="other_class", speaker_sees="same_class")
    state, candidates, _ = rounds(game, 2000)
    digits, seen = game.meanings.attributes(candidates)[..., 0], game.observe(state)
    assert (digits.sort().values.diff() > 0).all()
    assert torch.equal(game.meaning(state), digits.gather(1, state["position"][:, None]))
    assert not (seen["listener"]["candidates"][:, 0] == seen["speaker"]).all(-1).any()


@pytest.mark.parametrize(
    "options",
    [{"distractors": "hard"}, {"zipf": 1.0}, {"distractors": "other_class", "speaker_sees": "same_class", "zipf": 1.0}],
)
def test_drawing_needs_no_values_on_the_host(options):
    np.savez("x.npz", features=np.arange(100.0)[:, None], labels=np.arange(100) % 10)
    game = Referential(path="x.npz", **options)
    game.prepare(CPU, "train")
    # Fake tensors have no values, so reading one, or a shape that depends on one, raises.
    with FakeTensorMode(allow_non_fake_inputs=True):
        seen = game.observe(game.reset(Random(torch.arange(4), 0)))
    assert seen["listener"]["candidates"].shape == (4, 1, 5, 1)


def test_duplicate_rows_never_meet_in_a_round():
    np.save("x.npy", np.array([0.0, -0.0, 1, 1, 1, 2, 3, 3])[:, None])
    env = marl.make_env("referential", 300, path="x.npy", n_candidates=4, split_by="none")
    assert (env.reset()["listener", "observation", "candidates"][:, 0, :, 0].sort().values.diff() > 0).all()
    assert "duplicates: 4" in env.game.data_account()
