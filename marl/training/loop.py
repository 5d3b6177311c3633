"""The one training loop. It names no algorithm and no task."""

import math
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor

from marl.config.schema import RunConfig
from marl.envs.spaces import dotted
from marl.envs.tasks import open_env
from marl.errors import UserError
from marl.randomness import Random
from marl.training.episodes import EpisodeScores
from marl.training.evaluation import Evaluator
from marl.training.optimiser import Optimiser
from marl.training.population import renew, settle
from marl.training.records import Records
from marl.training.rollout import make_rollout
from marl.training.transcript import LOGGED_FRAMES, Transcript, speakers_of


class Trainer:
    """Trains a stack of seeds. Building one checks the whole config and writes nothing."""

    def __init__(self, config: RunConfig, seeds: Sequence[int], device: torch.device) -> None:
        self.config = config
        self.rng = rng = Random.from_seeds(seeds, device)
        algo, num_envs = config.algo, config.num_envs
        self.env = open_env(config.task, len(seeds) * num_envs, device, "train", config.guard)
        self.policy = algo.make_policy(rng.fork("policy"), self.env.contract, config.model)
        settle(self.policy, config.population, num_envs * algo.steps)
        self.learner = algo.make_learner(rng.fork("learner"), self.policy, num_envs)
        self.optimiser = Optimiser(self.learner.networks, algo, len(seeds))
        self.rollout = make_rollout(self.env, self.policy, algo.steps, rng.fork("train"))
        self.scores = EpisodeScores(self.env.contract, len(seeds), num_envs, device)
        self.validate = Evaluator(config.task, "validation", config.eval.episodes, rng, num_envs, config.guard)
        self.frames = 0
        self.rollout_frames = num_envs * algo.steps
        self._updates, self._seconds = 0, 0.0

    def run(self, records: Records) -> None:
        config = self.config
        while self.frames < config.frames:
            records.log(self.frames + self.rollout_frames, self.iterate())
            if self._due(config.eval.every):
                self._validate(records)
            if self._due(config.checkpoint.every) or self.frames >= config.frames:
                records.checkpoint(self.state_dict())
        # After the checkpoint, which so holds nothing that a longer run would not have at this point.
        if not self._due(config.eval.every):
            self._validate(records)

    def iterate(self) -> list[dict[str, float]]:
        """Collect a batch and learn from it. Returns each seed's metrics."""
        start = time.perf_counter()
        if (every := self.config.population.reset_every) and self.frames and self._due(every):
            self._renew(self.frames // every - 1)
        self.learner.before_collecting(self.frames)
        batch = self.rollout.collect(self.rng.fork("collect", self.frames))
        self._require_finite({dotted(_key(key)): x for key, x in batch.items(True, True)}, "env")
        projected = self.env.guard.verify(batch, env_dim=1)
        metrics = {f"train/{name}": x for name, x in self.scores.update(batch).items()}
        if self.config.guard == "project":
            metrics["guard/projected"] = projected
        learned = self.update(batch)
        self._require_finite(learned, "update")
        metrics |= learned
        columns = torch.stack([x.float() for x in metrics.values()], 1).tolist()
        self.frames += self.rollout_frames
        if learned:
            self._seconds += (time.perf_counter() - start) * bool(self._updates)
            self._updates += 1
        return [{k: x for k, x in zip(metrics, column, strict=True) if not math.isnan(x)} for column in columns]

    def update(self, batch: TensorDict) -> dict[str, Tensor]:
        """One gradient step for each minibatch. Returns the mean of each term of the loss."""
        self.optimiser.anneal(self.frames)
        history = defaultdict(list)
        for minibatch in self.learner.minibatches(batch, self.rng.fork("update", self.frames)):
            terms = dict(self.learner.loss(minibatch).items())
            terms |= self.optimiser.step(_total(terms, len(self.rng)))
            self.learner.after_step()
            for name, value in terms.items():
                history[name].append(value.detach())
        return {f"update/{name}": torch.stack(values).mean(0) for name, values in history.items()}

    @property
    def frames_per_second(self) -> float | None:
        """Of one seed, over the iterations that updated, without the first. None if there were no others."""
        return (self._updates - 1) * self.rollout_frames / self._seconds if self._seconds else None

    def state_dict(self) -> dict[str, Any]:
        return {
            "frames": self.frames,
            "policy": self.policy.module.state_dict(),
            "learner": self.learner.state_dict(),
            "optimiser": self.optimiser.state_dict(),
            "rollout": self.rollout.state_dict(),
            "running_returns": self.scores.running,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.frames = state["frames"]
        self.learner.load_state_dict(state["learner"])
        self.optimiser.load_state_dict(state["optimiser"])
        if self.rollout.load_state_dict(state["rollout"]):
            self.scores.running.copy_(state["running_returns"])

    def close(self) -> None:
        self.env.close(raise_if_closed=False)
        self.validate.close()

    def _renew(self, count: int) -> None:
        """Before a rollout, not after one, so that validations and checkpoints see agents who have learned."""
        rng, population = self.rng.fork("renew", count), self.config.population
        examples = self.rollout.collect(rng) if population.imitation_steps else None
        if examples is not None:
            self.scores.update(examples)
        renew(self.learner, self.optimiser, population, examples, rng, count)

    def _validate(self, records: Records) -> None:
        heard = Transcript(self.validate.env, LOGGED_FRAMES) if speakers_of(self.env.contract) else None
        scores = self.validate(self.policy, watch=heard)
        language = [heard.metrics(seed) if heard else {} for seed in range(len(scores))]
        records.validated(self.frames, scores, language, self.policy)

    def _due(self, every: int) -> bool:
        return self.frames // every > (self.frames - self.rollout_frames) // every

    def _require_finite(self, tensors: Mapping[str, Tensor], source: str) -> None:
        floats = {name: x for name, x in tensors.items() if x.is_floating_point()}
        # One sum for each tensor and one wait for the device; the search happens only after a failure.
        if not floats or torch.stack([x.sum().float() for x in floats.values()]).isfinite().all():
            return
        bad = [name for name, x in floats.items() if not x.isfinite().all()]
        # What the policy wrote is an effect of bad inputs, so it is named last.
        bad.sort(key=lambda name: "action" in name or "memory" in name)
        fix = "Run `marl check` on the task." if source == "env" else "Lower algo.lr, or scale the rewards down."
        if bad:
            raise UserError(f"{bad[0]} is NaN or infinite after {self.frames:,} frames. Nothing of it was saved. {fix}")


def _key(key: str | tuple[str, ...]) -> tuple[str, ...]:
    return (key,) if isinstance(key, str) else key


def _total(terms: Mapping[str, Tensor], stack: int) -> Tensor:
    losses = [value for name, value in terms.items() if name.startswith("loss")]
    if not losses or any(value.shape != (stack,) for value in terms.values()):
        shapes = {name: list(value.shape) for name, value in terms.items()}
        raise UserError(
            f"A loss must give entries named loss_*, and every entry shape [stack] = [{stack}]; got {shapes}."
        )
    return torch.stack(losses).sum(0)
