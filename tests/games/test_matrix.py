import pytest
import torch

import marl


def play(picks, **options):
    env = marl.make_env("matrix", **options)
    step = env.reset().update({(f"player_{i}", "action"): torch.tensor([[pick]]) for i, pick in enumerate(picks)})
    after = env.step(step)["next"]
    return [after[f"player_{i}", "reward"].item() for i in range(len(picks))], after.get("success", None)


def test_the_default_is_the_climbing_game():
    assert play([0, 0]) == ([11, 11], 1)
    assert play([1, 2]) == ([6, 6], 0)


def test_players_can_have_payoffs_of_their_own():
    assert play([0, 1], payoffs=[[[3, 3], [0, 5]], [[5, 0], [1, 1]]], shared=False) == ([0, 5], None)


def test_each_level_of_the_table_is_a_player():
    assert play([1, 0, 2], payoffs=torch.arange(12).view(2, 2, 3).tolist())[0] == [8, 8, 8]


@pytest.mark.parametrize("payoffs", [[[1, 2], [3]], [["a"]], 3, [], [[float("nan")]]])
def test_a_bad_table_is_refused(payoffs):
    with pytest.raises(marl.UserError, match=r"task.payoffs should"):
        marl.make_env("matrix", payoffs=payoffs)
