import re

import pytest

from marl.config.choices import choices


def counts(out):
    return {
        name: int(n.replace(",", "")) for name, n in re.findall(r"^  (\S.*?) +([\d,]+)$", out.split("Trained")[1], re.M)
    }


def test_the_speakers_message_is_what_the_listener_sees_and_sizes_are_those_on_paper(cli):
    code, out, _ = cli("explain task=referential algo=mappo model.hidden=[10] task.vocab_size=7")
    (said,) = re.findall(r"does +action: int64 \[2\] = (.*)", out)
    assert code == 0 and f"observation.message: int64 [2] = {said}\n" in out
    assert "12 -> 10 -> 14" in out and "categorical, 2 x 7 values" in out and "state.target [12]" in out
    assert counts(out)["speaker (actor)"] == 13 * 10 + 11 * 14
    (probabilities,) = re.findall(r"probabilities = (.*)", out)
    assert sum(map(float, probabilities.split())) == pytest.approx(1, abs=0.005)


def test_a_central_critic_sees_all_actions_and_a_local_one_its_own(cli):
    central, local = (cli(f"explain task=spread algo={algo} model.hidden=[10]")[1] for algo in ("maddpg", "iddpg"))
    assert "every agent's action -> 15" in central and "the agent's own action -> 5" in local
    # Three agents' 18 numbers, activity and 5 moves; target networks are not trained.
    assert "72 -> " in central and list(counts(central)) == ["agent (actor)", "critic", "total"]


@pytest.mark.slow
@pytest.mark.parametrize("algo", choices("algo"))
def test_every_algorithm_is_explained(algo, cli):
    code, out, err = cli(f"explain task=referential algo={algo}")
    assert code == 0, err
    assert ("critic: none" in out) == (algo in ("dial", "grpo", "gumbel", "pqn", "reinforce", "vdn"))
    assert ("action values" in out) == (algo in ("dial", "iql", "pqn", "qmix", "qplex", "vdn"))


def test_an_env_that_is_no_game_is_explained_with_its_continuous_head(cli):
    code, out, _ = cli("explain task=gymnasium task.env=Pendulum-v1 model=lstm")
    assert code == 0 and "Gaussian" in out and "memory" in out and "observation: float32 [3]" in out


def test_picks_are_explained_under_a_baseline_that_repeats_episodes(cli):
    code, out, err = cli("explain task=tsp algo=reinforce task.n_items=3")
    assert code == 0, err
    assert "3 picks of 3 items" in out
    (probabilities,) = (line.split("=")[1].split() for line in out.splitlines() if "probabilities" in line)
    assert len(probabilities) == 3 and sum(map(float, probabilities)) == pytest.approx(1, abs=0.01)
