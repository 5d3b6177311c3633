"""marl inside a Hydra app of the user's."""

import dataclasses
import subprocess
import sys
from pathlib import Path

import hydra
import pytest
import yaml
from hydra.core.config_store import ConfigStore
from hydra.core.hydra_config import HydraConfig
from hydra.core.singleton import Singleton
from hydra.core.utils import JobRuntime

import marl
from marl.config.compose import compose
from marl.config.schema import RunConfig

EXAMPLE = Path(__file__).parents[2] / "experiments/examples/hydra_app.py"
TINY = ["++num_envs=4", "++algo.steps=2", "++frames=8", "++eval.episodes=4", "++progress=false"]


@pytest.fixture
def composed():
    """Compose as an app does whose primary config has marl's groups."""
    Path("app.yaml").write_text("defaults: [marl, _self_]\nhydra: {searchpath: [pkg://marl.conf]}\n")
    state = Singleton.get_state()
    with hydra.initialize_config_dir(str(Path.cwd()), job_name="mine", version_base="1.3"):
        yield lambda *overrides, **options: hydra.compose("app", list(overrides), **options)
    Singleton.set_state(state)


@pytest.fixture
def started(monkeypatch):
    """`marl.train` returns the config that it would train."""
    monkeypatch.setattr("marl.api.launch.start", lambda config: [config.to_dict()])


@pytest.mark.slow
def test_the_example_sweeps_with_tuned_defaults_into_its_own_folders():
    command = [sys.executable, EXAMPLE, "-m", "algo=mappo,ippo", "test_episodes=4", "hydra.sweep.dir=out", *TINY]
    subprocess.run(command, check=True)
    tuned = compose(["task=speaker_listener"])["algo"]["gamma"]
    for job, algo in enumerate(("MAPPO", "IPPO")):
        config = marl.Run(f"out/{job}").config
        assert config["algo"]["_target_"].endswith(algo) and config["algo"]["gamma"] == tuned != marl.MAPPO.gamma
        assert "Messages add" in Path(f"out/{job}/hydra_app.log").read_text()
        assert yaml.safe_load(Path(f"out/{job}/.hydra/hydra.yaml").read_text())["hydra"]["job"]["name"] == "hydra_app"
    assert len(marl.load_results("out")) == 2


@pytest.mark.parametrize(
    "line", ["task=levers model=commnet", "task=spread algo=maddpg ++algo.critic_lr=${algo.gamma}"]
)
def test_a_composed_config_trains_what_the_command_would(composed, started, line):
    config, expected = composed(*line.split()), RunConfig.from_dict(compose(line.split())).to_dict()
    assert marl.train(config) == marl.train(**config) == expected


def test_keywords_change_a_composed_config_and_what_it_lacks_stays_away(composed, started):
    config = composed("task=spread", "~algo.gamma", "++run_dir=s${seed}-${algo.clip}")
    got = marl.train(config, algo={"lr": 0.5}, logger="wandb", **{"logger.project": "lewis"})
    assert (got["algo"]["gamma"], got["algo"]["lr"], got["logger"]["project"]) == (0.99, 0.5, "lewis")
    assert got["run_dir"] == "s0-0.2" and "seed" not in config
    with pytest.raises(marl.UserError, match="choose it where the config is composed"):
        marl.train(config, "mappo")


def test_a_config_may_name_its_choices(started):
    assert marl.train({"task": "spread", "algo": "maddpg", "seed": 1}, seed=2) == marl.train("spread", "maddpg", seed=2)


def test_a_preset_that_the_command_would_add_is_named(composed, monkeypatch, capsys):
    monkeypatch.setattr("marl.api.RunConfig.from_dict", lambda config: sys.exit())
    for extra, notes in (([], 1), (["preset=fine_tune"], 0)):
        HydraConfig.instance().set_config(composed("++task.fine_tune=true", *extra, return_hydra_config=True))
        with pytest.raises(SystemExit):
            marl.train(composed("++task.fine_tune=true", *extra))
        assert capsys.readouterr().err.count("preset=fine_tune") == notes


def test_the_app_keeps_its_name_its_keys_and_its_schemas(composed, started):
    ConfigStore.instance().store("config", dataclasses.make_dataclass("Schema", [("mine", int, 1)]))
    Path("flat.yaml").write_text("task: a\nalgo: b\n")
    HydraConfig.instance().set_config(composed(return_hydra_config=True))
    assert marl.train(lambda num_envs: None, marl.Gumbel(), seed=3)["seed"] == 3
    assert JobRuntime().get("name") == HydraConfig.get().job.name == "mine"
    assert hydra.compose("flat", ["task=c", "algo=d"]) == {"task": "c", "algo": "d"}


def test_a_folder_that_holds_no_run_is_not_said_to_be_resumable(brief):
    Path("out").mkdir()
    Path("out/notes.txt").touch()
    with pytest.raises(marl.UserError, match=r"Set another run_dir\.$"):
        brief(run_dir="out")


def test_an_experiment_chooses_the_task_and_the_algorithm_unless_they_are_given(monkeypatch):
    monkeypatch.setattr("marl.launch.launch.start", lambda config: [config])
    chosen, given = marl.train(experiment="bench_wide"), marl.train(algo="mappo", experiment="bench_wide")
    assert [type(x).__name__ for x in (chosen.task, chosen.algo, given.algo)] == ["Spread", "IPPO", "MAPPO"]
    assert type(marl.train().task).__name__ == "Referential"
