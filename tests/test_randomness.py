import torch

from marl import Random


def test_a_stream_is_splitmix64():
    # The first outputs of the reference implementation for the state 0.
    expected = [0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4, 0x06C45D188009454F]
    assert [x % 2**64 for x in Random(torch.tensor([0])).bits(3)[0].tolist()] == expected


def test_a_row_draws_the_same_alone_and_among_others():
    assert torch.equal(
        Random.from_seeds([3, 7]).fork("a", 1).uniform(9)[1], Random.from_seeds([7]).fork("a", 1).uniform(9)[0]
    )


def test_forks_seeds_and_successive_draws_all_differ():
    rng = Random.from_seeds(range(100))
    draws = [rng.bits(), rng.bits(), rng.fork(0).bits(), rng.fork(1).bits(), rng.fork("a").bits(), rng.split(3).bits()]
    assert len(torch.cat(draws).unique()) == 800


def test_draws_have_the_right_moments():
    rng = Random.from_seeds([0]).split(100_000)
    uniform, normal = rng.uniform(), rng.normal()
    assert uniform.min() > 0 and uniform.max() < 1
    moments = torch.stack([uniform.mean(), uniform.var(), normal.mean(), normal.var(), (uniform * normal).mean()])
    torch.testing.assert_close(moments, torch.tensor([0.5, 1 / 12, 0, 1, 0]), atol=0.015, rtol=0)


def test_distinct_gives_each_ordered_selection_equally_often():
    rows, counts = Random.from_seeds([0]).split(48_000).distinct(4, 3).unique(dim=0, return_counts=True)
    assert len(rows) == 24 and all(len(set(row)) == 3 for row in rows.tolist())
    assert (counts - 2000).abs().max() < 180
