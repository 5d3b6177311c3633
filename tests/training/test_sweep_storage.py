import optuna
import pytest

SEARCH = "train -m task=matrix algo.lr=interval(0.001,0.1) num_envs=4 algo.steps=4 frames=1 eval.episodes=4 run_dir=s"
SEARCH += " hydra/sweeper=optuna hydra.sweeper.n_trials=1 hydra.sweeper.n_jobs=1 hydra.sweeper.study_name=rates"
STORAGE = "sqlite:///s/study.db"


@pytest.mark.slow
def test_a_stored_study_goes_on_with_new_trials(cli):
    for _ in range(2):
        assert "1 finished" in cli(f"{SEARCH} hydra.sweeper.storage={STORAGE}")[1]
    trials = optuna.load_study(study_name="rates", storage=STORAGE).trials
    assert len({trial.params["++algo.lr"] for trial in trials if trial.state.name == "COMPLETE"}) == 2


def test_storage_that_cannot_work_is_refused_with_the_fix(cli, monkeypatch):
    monkeypatch.setattr("marl.sweeps.multirun.version", {"optuna": "2.10.1", "sqlalchemy": "2.0.0"}.get)
    code, _, err = cli(f"{SEARCH} hydra.sweeper.storage={STORAGE}")
    assert code == 1 and "pip install '.[sweeps]'" in err
