from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, ImageSequence

import marl
from marl.envs.canvas import SIZE, draw_tensors

RED, GREEN = (0xD6, 0x45, 0x45), (0x2E, 0x9E, 0x5B)
SHORT = "task.max_steps=3"
TASKS = ["referential", "reconstruction", "digits", "lever", "matrix", "task_and_talk", "switch_riddle"]
TASKS += ["tsp", "knapsack", "shopping"]
TASKS += [f"{name} {SHORT}" for name in ("speaker_listener", "reference", "spread", "hummingbird")]
TASKS += [f"spread {SHORT} channel.vocab_size=4", "referential +population.sizes.speaker=2 task.n_candidates=30"]
TASKS += [f"reference {SHORT} task.continuous_actions=true", "matrix task.payoffs=[[[1,2],[3,4]],[[5,6],[7,8]]]"]
TASKS += [f"overcooked {SHORT} task.layout=grounded_coord_simple", f"rware {SHORT}"]


def scenes(cli, task):
    code, out, err = cli(f"record task={task} --episodes 1 --gif-episodes 1")
    assert code == 0, err
    frames = ImageSequence.Iterator(Image.open("recording/episodes.gif"))
    return [np.asarray(frame.convert("RGB"))[:SIZE] for frame in frames], out


def colour_at(canvas, x, y):
    return canvas.picture().getpixel((x, y))


def drawn(env, **changes):
    canvas = marl.Canvas()
    env.game.draw({name: x[0] for name, x in env.state.items()} | changes, canvas)
    return canvas


@pytest.mark.slow
@pytest.mark.parametrize("task", TASKS)
def test_a_game_has_a_picture_of_its_own_for_each_step(task, cli, monkeypatch):
    monkeypatch.delattr(marl.Game, "draw")
    pictures, _ = scenes(cli, task)
    assert len(pictures) == len(marl.load_recording("recording")) + 1
    assert not np.array_equal(pictures[0], pictures[-1])


def test_a_view_has_y_upwards_and_one_scale():
    canvas = marl.Canvas()
    canvas.view((-2, -1), (2, 1))
    canvas.circle(torch.tensor([1.0, 0.5]), 0.1, 0)
    canvas.box((-1, 0), (-2, -1), "blue")
    assert colour_at(canvas, 300, 150) == colour_at(canvas, 307, 150) == RED
    assert colour_at(canvas, 313, 150) == (255, 255, 255) and colour_at(canvas, 50, 250) == (0, 0, 255)


def test_a_pick_is_green_if_right_and_red_if_wrong():
    env = marl.make_env("referential", n_candidates=2)
    # The left edge of the frame around the first of two candidates.
    edges = [colour_at(drawn(env, pick=torch.tensor(0), position=torch.tensor(at)), 121, 304) for at in (0, 1)]
    assert edges == [GREEN, RED]


def test_a_tour_is_drawn_through_its_picks_and_closed():
    env, square = marl.make_env("tsp", n_items=4), torch.tensor([[0.0, 0], [1, 0], [1, 1], [0, 1]])
    # The middles of the square's left edge, and of the square.
    for picks, inked in (([0, 1, 2, 3], [True, False]), ([0, 2, 3, 1], [False, True])):
        canvas = drawn(env, items=square, picks=torch.tensor(picks))
        assert [colour_at(canvas, x, 216)[0] < 200 for x in (33, 200)] == inked


def test_images_are_shown_in_their_own_colours():
    Path("images").mkdir()
    for i in range(30):
        Image.new("RGB", (4, 4), (8 * i, 200, 255 - i)).save(f"images/{i}.png")
    env = marl.make_env("referential", path="images", n_candidates=2, image_size=4)
    i = int(Path(env.game.meanings.name(int(env.game.shown(env.state)))).stem)
    assert colour_at(drawn(env), 200, 84) == (8 * i, 200, 255 - i)


def test_a_game_without_draw_shows_its_state(cli):
    cli("new mine")
    pictures, _ = scenes(cli, "mine task.max_steps=2")
    assert pictures[0].min() < 100 and not np.array_equal(pictures[0], pictures[-1])


def test_any_tensor_can_be_shown():
    for shape in [(), (1, 1), (9,), (3, 5, 5), (5, 5, 3), (2, 3, 4, 5)]:
        canvas = marl.Canvas()
        draw_tensors({"名前\n": torch.arange(float(np.prod(shape))).reshape(shape), "empty": torch.zeros(0)}, canvas)
        assert np.asarray(canvas.picture())[:, 140:].min() < 100


def test_a_long_episode_is_cut_short_in_the_gif_only(cli, monkeypatch):
    monkeypatch.setattr("marl.evaluation.video.MAX_PICTURES", 3)
    pictures, out = scenes(cli, "spread")
    assert len(pictures) == 3 and "only the first 2 steps" in out and len(marl.load_recording("recording")) == 25


def test_a_pettingzoo_env_renders_itself(cli):
    pictures, out = scenes(cli, "pettingzoo task.env=mpe2.simple_spread_v4 task.options.max_cycles=2")
    red, _, blue = pictures[0].astype(int).transpose(2, 0, 1)
    assert "Note" not in out and len(pictures) == 3 and (blue - red > 80).mean() > 0.002


def test_an_env_that_cannot_render_says_so_and_shows_its_observations(cli, monkeypatch):
    def fail(*arguments, **options):
        raise ImportError("Library EGL not found")

    marl.make_env("vmas")
    monkeypatch.setattr("vmas.simulator.environment.Environment.render", fail)
    pictures, out = scenes(cli, "vmas task.max_steps=2")
    assert "cannot draw itself" in out and "EGL not found" in out and len(pictures) == 3
