"""The normalising transforms of an env as modules, so that an exported file takes observations without them."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn
from torchrl.envs import ClipTransform, DTypeCastTransform, EnvBase, ObservationNorm, SerialEnv, TransformedEnv

from marl.envs.statistics import normalisers
from marl.errors import UserError
from marl.specs.contract import Group
from marl.specs.spaces import Key, dotted


class Normaliser(nn.Module):
    """Computes `(x - loc) / scale`, clipped to `bounds`. Both tensors are `[agent, ...]`, or `[1, ...]` if alike."""

    loc: Tensor
    scale: Tensor

    def __init__(self, loc: Tensor, scale: Tensor, bounds: tuple[Tensor | None, Tensor | None]) -> None:
        super().__init__()
        agents = 1 if (loc == loc[:1]).all() and (scale == scale[:1]).all() else len(loc)
        self.loc, self.scale = (nn.Buffer(x[:agents].float().clone()) for x in (loc, scale))
        self.low, self.high = (None if x is None else nn.Buffer(x.float().clone()) for x in bounds)

    def forward(self, raw: Tensor) -> Tensor:
        value = (raw - self.loc) / self.scale
        return value if self.low is None and self.high is None else value.clamp(self.low, self.high)

    def undo(self, value: Tensor) -> Tensor:
        return (value.double() * self.scale + self.loc).to(value.dtype)


def normalisers_of(env: EnvBase, group: Group) -> dict[Key, Normaliser]:
    """Return one for each of the group's observations that the env normalises, by its key in a batch."""
    fitted = [copies[0] for copies in normalisers(env).values()]
    maps: dict[Key, tuple[Tensor, Tensor]] = {}
    bounds: dict[Key, tuple[Tensor | None, Tensor | None]] = {}
    reworked: dict[Key, str] = {}
    for transform in _transforms(env):
        sources, targets = ([_key(key) for key in keys or ()] for keys in (transform.in_keys, transform.out_keys))
        if isinstance(transform, DTypeCastTransform) and sources == targets:
            continue
        if transform in fitted and not (bounds.keys() | reworked.keys()) & set(sources):
            for source, target in zip(sources, targets, strict=False):
                (loc, scale), (first_loc, first_scale) = _moments(transform, source), maps.get(source, (0.0, 1.0))
                maps[target] = first_loc + loc * first_scale, first_scale * scale
        elif isinstance(transform, ClipTransform) and sources == targets and not bounds.keys() & set(sources):
            bounds |= {key: (transform.low, transform.high) for key in sources if key in maps}
        elif (maps.keys() | reworked.keys()) & set(sources):
            reworked |= dict.fromkeys(targets, type(transform).__name__)
    found = {}
    for space in group.observations:
        if space.env_key in reworked:
            raise UserError(
                f"{reworked[space.env_key]} makes {dotted(space.env_key)} from normalised values, so the file cannot "
                "normalise it. Put the normalising transform last. For a file that takes the observation as the env "
                "gives it, add --normalised-inputs (in Python, normalised_inputs=True)."
            )
        if space.env_key in maps:
            shape = (*env.batch_size, *space.env_shape)
            loc, scale = (x.expand(shape).reshape(-1, group.n_agents, *space.shape)[0] for x in maps[space.env_key])
            found[space.key] = Normaliser(loc, scale, bounds.get(space.env_key, (None, None)))
    return found


def _transforms(env: EnvBase) -> Iterator[Any]:
    """Yield an env's transforms in the order in which an observation passes them."""
    if isinstance(env, TransformedEnv):
        yield from _transforms(env.base_env)
        yield from (
            part for part in env.transform.modules() if not hasattr(part, "transforms") and hasattr(part, "in_keys")
        )
    elif isinstance(env, SerialEnv):
        yield from _transforms(env._envs[0])


def _moments(transform: Any, key: Key) -> tuple[Tensor, Tensor]:
    if not isinstance(transform, ObservationNorm):
        return transform.loc[key].double(), transform.scale[key].double()
    loc, scale = transform.loc.double(), transform.scale.double()
    return (loc, scale) if transform.standard_normal else (-loc / scale, 1 / scale)


def _key(key: str | Key) -> Key:
    return (key,) if isinstance(key, str) else key
