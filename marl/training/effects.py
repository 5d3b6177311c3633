"""Finds settings for groups that would have no effect."""

from collections.abc import Sequence

from marl.config.groups import algo_of
from marl.config.schema import RunConfig
from marl.errors import UserError, unknown
from marl.nets.models import GRU, TeamModel
from marl.nets.policy import Policy
from marl.notices import log
from marl.training.live_keys import LiveKeys


def require_effect(members: Sequence[RunConfig], live: LiveKeys, policy: Policy) -> None:
    """Refuse keys that no group would use, and name those that do not reach a network of the user's own."""
    config, actors = members[0], {actor.group.name: actor for actor in policy.actors}
    own = {name: config.groups.get(name, {}).get("algo") or {} for name in actors}
    for key in (key.split(".") for key in live.values if key.startswith("groups.")):
        if key[1] not in actors:
            raise unknown(f"group in {'.'.join(key)}:", key[1], actors)
    if frozen := [name for name, actor in actors.items() if actor.frozen and own[name]]:
        raise UserError(f"groups.{frozen[0]}.algo has no effect, because that group is frozen. Leave it out.")
    varied = [key for key in config.algo.stackable if len({getattr(member.algo, key) for member in members}) > 1]
    for key in varied + [key.removeprefix("algo.") for key in live.values if key.startswith("algo.")]:
        if all(node.keys() & {key, "_target_"} for name, node in own.items() if not actors[name].frozen):
            raise UserError(f"algo.{key} is to vary, but every group has its own. Schedule or sweep the groups' keys.")
    for name, model in ((name, actor.model) for name, actor in actors.items() if actor.model.network):
        keys = [f"model.{key}" for key in ("speaker", "listener") if getattr(model, key) != "mlp"]
        keys += [f"model.{key}" for key in ("encoder", "agent_id") if getattr(model, key)]
        keys += [f"model={type(model).__name__.lower()}"] * isinstance(model, GRU | TeamModel)
        keys += [
            f"groups.{name}.model.{key}"
            for key in ("hidden", "activation", "embedding", "message_size")
            if key in (config.groups.get(name, {}).get("model") or {})
        ]
        if keys:
            log(f"Note: your network for '{name}' is not changed by {', '.join(keys)}; only built-in networks are.")


def require_whole_effect(config: RunConfig) -> None:
    """Refuse a new run in which a schedule would pass a group by, or that would end before its first gradient step."""
    for name, group in config.groups.items():
        node = group.get("algo") or {}
        for key in (key.removeprefix("algo.") for key in config.schedules if key.startswith("algo.")):
            has_its_own = key in node or (
                "_target_" in node and hasattr(algo_of(config.groups, name, config.algo), key)
            )
            if has_its_own and f"groups.{name}.algo.{key}" not in config.schedules:
                raise UserError(
                    f"schedules.algo.{key} would not reach '{name}', which has its own algo.{key}. Give it "
                    f"schedules.groups.{name}.algo.{key}: the same again, or one value to keep it constant."
                )
    played = config.frames + -config.frames % (config.num_envs * config.algo.steps)
    algos = [config.algo, *(algo_of(config.groups, name, config.algo) for name in config.groups)]
    if (warm_up := max(getattr(algo, "warmup_frames", 0) for algo in algos)) > played:
        raise UserError(
            f"This run would end after {played:,} frames with no gradient step, since algo.warmup_frames is "
            f"{warm_up:,}. Raise frames, or lower that."
        )
