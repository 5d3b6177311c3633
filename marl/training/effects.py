"""Refuse schedules and settings of groups that could have no effect."""

from collections.abc import Sequence

from marl.config.groups import algo_of
from marl.config.schema import RunConfig
from marl.errors import UserError, unknown
from marl.nets.models import GRU, ModelConfig, TeamModel
from marl.nets.policy import Policy
from marl.runtime.notices import log
from marl.training.live_keys import LiveKeys


def require_effect(members: Sequence[RunConfig], live: LiveKeys, policy: Policy) -> None:
    """Refuse keys that no group would use, and name those that do not reach a network of the user's own."""
    config, actors = members[0], {actor.group.name: actor for actor in policy.actors}
    for key in live.values:
        if key.startswith("groups.") and (name := key.split(".")[1]) not in actors:
            raise unknown(f"group in {key}:", name, actors)
    if frozen := [name for name, actor in actors.items() if actor.frozen and config.group(name).algo]:
        raise UserError(f"groups.{frozen[0]}.algo has no effect, because that group is frozen. Leave it out.")
    varied = [key for key in config.algo.stackable if len({getattr(member.algo, key) for member in members}) > 1]
    for key in varied + [key.removeprefix("algo.") for key in live.values if key.startswith("algo.")]:
        if all(config.group(name).has_algo_key(key) for name, actor in actors.items() if not actor.frozen):
            raise UserError(f"algo.{key} is to vary, but every group has its own. Schedule or sweep the groups' keys.")
    for name, actor in actors.items():
        if actor.model.network and (keys := _keys_of_built_in_networks(config, name, actor.model)):
            log(f"Note: your network for '{name}' is not changed by {', '.join(keys)}; only built-in networks are.")


def _keys_of_built_in_networks(config: RunConfig, group: str, model: ModelConfig) -> list[str]:
    """Return the keys that were set for a group's actor, and that only a built-in actor follows."""
    keys = [f"model.{key}" for key in ("speaker", "listener") if getattr(model, key) != "mlp"]
    keys += [f"model.{key}" for key in ("encoder", "body", "agent_id") if getattr(model, key)]
    if isinstance(model, GRU | TeamModel):
        keys.append(f"model={type(model).__name__.lower()}")
    sizes = ("hidden", "activation", "embedding", "message_size")
    return keys + [f"groups.{group}.model.{key}" for key in sizes if key in config.group(group).model]


def require_whole_effect(config: RunConfig) -> None:
    """Refuse a new run in which a schedule would pass a group by, or that would end before its first gradient step."""
    algos = {name: algo_of(config.groups, name, config.algo) for name in config.groups}
    for name, algo in algos.items():
        for key in (key.removeprefix("algo.") for key in config.schedules if key.startswith("algo.")):
            has_its_own = config.group(name).has_algo_key(key) and hasattr(algo, key)
            if has_its_own and f"groups.{name}.algo.{key}" not in config.schedules:
                raise UserError(
                    f"schedules.algo.{key} would not reach '{name}', which has its own algo.{key}. Give it "
                    f"schedules.groups.{name}.algo.{key}: the same again, or one value to keep it constant."
                )
    played = config.frames + -config.frames % (config.num_envs * config.algo.steps)
    if (warm_up := max(getattr(algo, "warmup_frames", 0) for algo in (config.algo, *algos.values()))) > played > 0:
        raise UserError(
            f"This run would end after {played:,} frames with no gradient step, since algo.warmup_frames is "
            f"{warm_up:,}. Raise frames, or lower that."
        )
