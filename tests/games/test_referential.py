import pytest
import torch

import marl
from marl.data.digits import digit_images


def target_position(step):
    return (step["listener", "observation", "candidates"] == step["speaker", "observation"][..., None, :]).all(-1)


@pytest.mark.parametrize("task", ["referential", "digits"])
def test_candidates_are_distinct_and_the_target_is_equally_likely_to_be_any(task):
    step = marl.make_env(task, 5000).reset()
    candidates = step["listener", "observation", "candidates"][:, 0]
    assert ((candidates[:, :, None] == candidates[:, None]).all(-1).sum(-1) == 1).all()
    torch.testing.assert_close(target_position(step).float().mean((0, 1)), torch.full((5,), 0.2), atol=0.02, rtol=0)


def test_the_listener_sees_the_same_whichever_candidate_is_the_target():
    env = marl.make_env("referential", 8)
    env.reset()
    before = env.game.observe(env.state)["listener"]
    after = env.game.observe({**env.state, "position": (env.state["position"] + 1) % 5})["listener"]
    assert before.keys() == {"message", "candidates"} and all(torch.equal(before[key], after[key]) for key in before)


def test_a_round_is_a_message_then_a_pick():
    def script(td):
        right = target_position(td).int().argmax(-1)
        td["listener", "action"] = (right + torch.tensor([[0], [1]])) % 5
        return td.set(("speaker", "action"), torch.tensor([3, 15]).expand(2, 1, 2))

    game = marl.make_env("referential", 2).rollout(9, script)
    assert game["speaker", "active"][0].flatten().tolist() == [True, False]
    assert game["listener", "active"][0].flatten().tolist() == [False, True]
    assert game["listener", "observation", "message"][0, 1].tolist() == [[3, 15]]
    assert game["next", "speaker", "reward"].flatten(1).tolist() == [[0, 1], [0, 0]]
    assert game["next", "terminated"].flatten(1).tolist() == [[False, True]] * 2


def test_a_huge_object_space_costs_nothing():
    step = marl.make_env("referential", 3, n_attributes=6, n_values=100).reset()
    assert step["speaker", "observation"].sum(-1).flatten().tolist() == [6] * 3


def test_more_candidates_than_objects_is_refused():
    with pytest.raises(marl.UserError, match="only 64"):
        marl.make_env("referential", n_candidates=65)


def test_digit_splits_share_no_image_and_each_env_draws_from_its_own():
    images = {}
    for split in ("train", "validation", "test"):
        table = digit_images(split, torch.device("cpu"))
        images[split] = set(map(tuple, table.features(torch.arange(table.count)).tolist()))
        shown = marl.make_env("digits", 200, split=split).reset()["listener", "observation", "candidates"]
        assert set(map(tuple, shown.flatten(0, 2).tolist())) <= images[split]
    assert [len(own) for own in images.values()] == [1257, 270, 270]
    assert len(set.union(*images.values())) == 1797
