import pytest


@pytest.fixture
def talk(brief, language_model):
    """A tiny run of task=describe with GRPO, in which these groups are the tiny language model."""

    def train(*groups, task="describe", algo="grpo", name=language_model, **config):
        keys = {"num_envs": 8, "algo.steps": 2, "frames": 32, "task.n_candidates": 2}
        keys |= {"algo.samples": 4} if algo == "grpo" else {}
        for group in groups:
            keys |= {f"groups.{group}.model": "lm", f"groups.{group}.model.name": name}
        return brief(task, algo, **keys | config)

    return train
