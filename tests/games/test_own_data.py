import csv
import shutil
from pathlib import Path

import pytest

import marl
from marl.data import source

TINY = "num_envs=4 frames=8 eval.episodes=8 device=cpu progress=false"


@pytest.fixture
def animals():
    return Path(shutil.copy(Path(__file__).parents[2] / "experiments/animals.csv", "animals (1).csv"))


def test_meanings_come_in_the_tables_own_words(animals):
    env = marl.make_env("referential", 20, path=animals)
    env.reset()
    table = {row.pop("id"): row for row in csv.DictReader(animals.read_text().splitlines())}
    names = env.game.attributes()
    for line, meaning in zip(env.game.describe(env.state), env.game.meaning(env.state), strict=True):
        said = {name: names[name][value] for name, value in zip(names, meaning, strict=True)}
        assert said == table[line.removeprefix("target ").partition("  ")[0]]


@pytest.mark.parametrize("chdir", [[], ["hydra.job.chdir=true", "hydra.run.dir=elsewhere"]])
def test_training_reads_and_explains_the_file_once_and_saves_shared_splits(cli, animals, chdir, monkeypatch):
    reads, read_table = [], source.read_table
    monkeypatch.setattr(source, "read_table", lambda *arguments: reads.append(1) or read_table(*arguments))
    code, _, told = cli(["train", f"task.path={animals}", "seeds=[0,1]", "run_dir=r", *TINY.split(), *chdir])
    assert code == 0 and len(reads) == 1 and told.count("28 train, 6 validation, 6 test") == 1
    first, second = marl.Run("r/seed_0"), marl.Run("r/seed_1")
    assert first.config["task"]["path"] == str(animals.absolute())
    assert first.data == second.data and len(first.data["ids"]["test"]) == 6


def test_a_sweep_goes_over_files(cli, animals):
    shutil.copy(animals, "b.csv")
    assert cli(["train", "-m", f"task.path={animals},b.csv", "run_dir=r", *TINY.split()])[0] == 0
    assert {Path(marl.Run(job).config["task"]["path"]).name for job in Path("r").glob("task*")} == {
        animals.name,
        "b.csv",
    }


def test_a_run_refuses_changed_or_missing_data_but_not_a_file_saved_again(brief, animals):
    run, text = brief(task="referential", **{"task.path": animals}), animals.read_text()
    animals.write_text(text.replace(",", ";"))
    assert marl.evaluate(marl.load(run)) == run.summary["eval"]
    assert marl.resume(run, frames=96).summary["frames"] == 96
    animals.write_text(text.replace("four,large,meat,grassland", "four,tiny,meat,grassland"))
    for message in ("have changed since the run began", "there is no file or folder"):
        with pytest.raises(marl.UserError, match=message):
            marl.evaluate(marl.load(run))
        with pytest.raises(marl.UserError, match=message):
            marl.resume(run, frames=128)
        animals.unlink(missing_ok=True)


@pytest.mark.parametrize(
    ("with_file", "options", "message"),
    [
        (True, {"n_attributes": 3}, "task.n_attributes applies only without task.path"),
        (True, {"image_size": 8}, "task.image_size applies only"),
        (True, {"split_attribute": "diet"}, "task.split_attribute applies only"),
        (True, {"distractors": "other_class"}, "needs labels"),
        (False, {"ignore_columns": "name"}, "task.ignore_columns applies only"),
        (False, {"split_seed": 1}, "task.split_seed applies only"),
        (False, {"speaker_sees": "same_class"}, "needs task.distractors=other_class"),
        (False, {"zipf": 1, "distractors": "hard"}, "does not combine"),
        (False, {"split_by": "random", "n_values": 1000}, "at most 1,000,000 objects"),
    ],
)
def test_an_option_that_cannot_apply_is_refused(animals, with_file, options, message):
    with pytest.raises(marl.UserError, match=message):
        marl.make_env("referential", path=animals if with_file else None, **options)
