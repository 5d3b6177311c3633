"""The `population` section: who plays, who is replaced, and who does not learn."""

from dataclasses import field
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, Field

from marl.settings import MAX_STEPS, BadSetting, Count, Positive, Settings, nameable


class PopulationConfig(Settings):
    sizes: dict[str, Annotated[int, Field(ge=1, le=1024)]] = field(default_factory=dict)
    """For a group of one agent, how many agents take turns in that role, one in each episode."""
    reset: tuple[str, ...] = ()
    """Groups whose oldest agent is replaced by a new one every `reset_every` frames."""
    reset_every: Count | None = None
    imitation_steps: Annotated[int, Field(ge=0, le=MAX_STEPS)] = 0
    """For iterated learning: how long a new speaker first learns its predecessor's messages."""
    imitation_examples: Count | None = None
    """The bottleneck: from how many envs of one extra rollout, which counts as no frames, the examples come. By
    default from all."""
    imitation_lr: Positive = 3e-3
    teacher: Annotated[str, AfterValidator(nameable)] | None = None
    """With `frozen`, another spelling of `groups.NAME.policy=RUN`."""
    frozen: tuple[str, ...] = ()

    def validate(self) -> None:
        for first, second in (("reset", "reset_every"), ("teacher", "frozen")):
            if bool(getattr(self, first)) != bool(getattr(self, second)):
                raise BadSetting(f"{first} and population.{second} go together. Set both or neither.")
        if self.imitation_steps and not self.reset:
            raise BadSetting("imitation_steps is for new agents. Set population.reset and reset_every too.")
        if both := set(self.reset) & set(self.frozen):
            raise BadSetting(f"reset and population.frozen both name {sorted(both)}. A group can be only one of them.")
        self.teacher = self.teacher and str(Path(self.teacher).absolute())

    def idle_keys(self) -> dict[str, str]:
        """Return the keys that have no effect, each with what it would need."""
        if self.imitation_steps:
            return {}
        return dict.fromkeys(("imitation_lr", "imitation_examples"), "population.imitation_steps")
