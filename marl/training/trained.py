"""Loading and evaluating trained policies. A run's own final evaluation takes this very path."""

import os
from collections.abc import Mapping
from typing import Any

from marl.config.schema import Episodes, Seed, build_section
from marl.envs.contract import Contract
from marl.envs.tasks import Task
from marl.errors import UserError
from marl.language.interventions import Intervention
from marl.nets.policy import Policy
from marl.randomness import Random
from marl.runs.folder import RunFolder
from marl.settings import checked
from marl.training.device import choose_device
from marl.training.evaluation import Evaluator


def load_policy(run: str | os.PathLike[str], checkpoint: str, device: str) -> Policy:
    folder = RunFolder.open(run)
    stored, config = folder.load(checkpoint), folder.config
    rng = Random.from_seeds([config["seed"]], choose_device(device)[0])
    algo, model = build_section(config, "algo"), build_section(config, "model")
    policy: Policy = algo.make_policy(rng.fork("policy"), Contract.from_dict(stored["contract"]), model)
    try:
        policy.module.load_state_dict(stored["policy"])
    except RuntimeError as error:
        raise UserError(
            f"The weights in {folder.dir} do not fit the model in its config.yaml. Undo changes to that file or to "
            f"your encoder. {str(error).splitlines()[-1].strip()}"
        ) from None
    policy.origin = config
    return policy.eval()


def play(
    policy: Policy,
    episodes: int | None = None,
    seed: int | None = None,
    intervene: Intervention | None = None,
    task: Task | None = None,
) -> tuple[dict[str, float], list[str]]:
    """Scores on test episodes, and a few of them in words. The defaults are those of the policy's run."""
    config: Mapping[str, Any] | None = getattr(policy, "origin", None)
    if config is None:
        raise UserError(f"Expected a policy from marl.load(run), got {type(policy).__name__}.")
    episodes = checked("episodes", config["eval"]["episodes"] if episodes is None else episodes, Episodes)
    seed = checked("seed", config["seed"] if seed is None else seed, Seed)
    rng = Random.from_seeds([seed], next(policy.parameters()).device)
    evaluator = Evaluator(
        task or build_section(config, "task"), "test", episodes, rng, config["num_envs"], config["guard"]
    )
    try:
        (scores,) = evaluator(policy, checked("intervene", intervene, Intervention | None))
    finally:
        evaluator.close()
    return scores | {"episodes": episodes}, evaluator.examples
