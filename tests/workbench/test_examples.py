"""The examples in experiments/examples, and the rule that they share with the methods that marl ships."""

import ast
from pathlib import Path

import pytest

import marl
from experiments.examples import (
    curriculum,
    early_stopping,
    own_agents,
    ppo_variant,
    reconstruction_loss,
    social_influence,
    torchrl_loop,
    twenty_questions,
)
from tests.support.shortcuts import always_output

ROOT = Path(__file__).parents[2]
EXAMPLES = sorted(ROOT.glob("experiments/examples/*.py"))
PUBLIC = {line.split()[1].partition("(")[0] for line in (ROOT / "tests/interface.txt").read_text().splitlines()}
PUBLIC |= {"marl", "marl.language", "marl.layers", "marl.parts"}
QUIET = {"progress": False, "device": "cpu", "compile": False}


def private_names(source):
    """What the code takes from marl that tests/interface.txt does not list, and any private attribute of another."""
    nodes, names = list(ast.walk(ast.parse(source))), {}
    for node in nodes:
        if isinstance(node, ast.Import | ast.ImportFrom):
            start = f"{'.' * node.level}{node.module}." if isinstance(node, ast.ImportFrom) else ""
            names |= {alias.asname or alias.name: start + alias.name for alias in node.names}
    used = set(names.values())
    for node in (node for node in nodes if isinstance(node, ast.Attribute)):
        owner = ast.unparse(node.value)
        if owner in names:
            used.add(f"{names[owner]}.{node.attr}")
        elif node.attr.startswith("_") and not node.attr.endswith("__") and owner != "self":
            used.add(f"marl: {owner}.{node.attr}")
    return {name for name in used if name.startswith(("marl", "."))} - PUBLIC


@pytest.mark.parametrize(
    "path", [*EXAMPLES, *ROOT.glob("marl/methods/*.py"), *ROOT.glob("marl/starter/[a-z]*.py")], ids=lambda p: p.stem
)
def test_a_method_or_an_example_uses_only_public_names(path):
    assert private_names(path.read_text()) == set()


@pytest.mark.parametrize(
    "source", ["from marl.nets.actor import Actor", "import marl\nmarl.nets", "training._trainer", "from . import x"]
)
def test_a_private_name_would_be_found(source):
    assert private_names(source)


def test_the_examples_are_short():
    assert len(EXAMPLES) == 9 and max(len(path.read_text().splitlines()) for path in EXAMPLES) < 60


@pytest.mark.slow
def test_own_agents_learn_the_default_game_with_gumbel_and_mappo():
    scores = own_agents.main()
    assert list(map(len, scores.values())) == [2, 2] and min(*scores["gumbel"], *scores["mappo"]) >= 0.95


@pytest.mark.slow
def test_a_ppo_variant_and_its_baseline_differ_in_nothing_else_and_share_a_report():
    ppo_variant.main("study", seeds=[0, 1], frames=8192, **QUIET)
    baseline, variant = (marl.Run(f"study/{name}/seed_0") for name in ("baseline", "penalty"))
    assert variant.config["algo"] == baseline.config["algo"] | {
        "beta": 1,
        "_target_": f"{ppo_variant.__name__}.PenaltyPPO",
    }
    assert variant.metrics[0]["update/loss_policy"] != baseline.metrics[0]["update/loss_policy"]
    page = Path("study_report/index.html").read_text()
    assert "algo=mappo" in page and "PenaltyPPO" in page


@pytest.mark.slow
def test_the_curriculum_raises_the_noise_only_after_mastery():
    rows = [row for row in curriculum.main(frames=150_000, **QUIET).metrics if "train/success" in row]
    first = next(i for i, row in enumerate(rows) if row["train/success"] > 0.7)
    assert first > 3 and {row["noise"] for row in rows[:first]} == {0}
    assert rows[first]["noise"] == 0.05 and rows[-1]["noise"] > 0.05


@pytest.mark.slow
def test_the_reconstruction_loss_falls_in_every_seed():
    for run in reconstruction_loss.main(seeds=[0, 1], frames=80_000, **QUIET):
        losses = [row["update/loss_reconstruction"] for row in run.metrics if "update/loss_policy" in row]
        assert losses[-1] < 0.8 * losses[0]


class Deafen(marl.Callback):
    def on_start(self, training):
        always_output(training.policy.actors[1].body, 1.0)


class SpeakersReward(marl.Callback):
    def on_batch(self, training, batch):
        training.log(paid=batch["next", "speaker", "reward"][:, 0::2].mean())


@pytest.mark.parametrize("deaf", [False, True])
def test_social_influence_pays_the_speaker_only_if_the_listener_listens(brief, deaf):
    callbacks = [social_influence.SocialInfluence(weight=2), SpeakersReward()]
    first = brief(callbacks=[Deafen(), *callbacks] if deaf else callbacks).metrics[0]
    assert (abs(first["influence"]) < 1e-6) == deaf and first["paid"] == pytest.approx(2 * first["influence"])


@pytest.mark.slow
def test_early_stopping_ends_runs_that_are_good_enough():
    for run in early_stopping.main(**QUIET, eval={"every": 50_000, "episodes": 1000}):
        assert (
            run.summary["stopped_early"] and run.summary["frames"] < 600_000 and run.summary["eval"]["success"] > 0.85
        )


def test_a_text_game_of_under_fifty_lines_trains_three_language_models(brief, language_model):
    assert len(Path(twenty_questions.__file__).read_text().splitlines()) < 50
    keys = {"model": "lm", "model.name": language_model, "algo.steps": 5, "num_envs": 16, "frames": 80}
    run = brief(twenty_questions.TwentyQuestions, "grpo", **keys)
    assert run.metrics[0]["update/grad_norm_actor"] > 0 and run.summary["eval"]["length"] == 5


def test_the_transformer_speaker_and_listener_learn_the_default_game():
    model = {"speaker": "transformer", "listener": "transformer"}
    run = marl.train("referential", "gumbel", model=model, num_envs=256, frames=16_000, **QUIET, eval={"episodes": 500})
    assert run.summary["eval"]["success"] > 0.55  # Chance is 0.2.


@pytest.mark.slow
def test_the_plain_torchrl_loop_learns():
    assert torchrl_loop.main(150_000) > 0.6
