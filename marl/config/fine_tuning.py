"""Give the groups that see raw images or tokens the networks that fine-tune the task's pretrained encoder."""

import dataclasses
from collections.abc import Collection, Mapping
from typing import Any

from marl.config.groups import GroupConfig, Groups
from marl.errors import UserError
from marl.nets.models import ModelConfig
from marl.shipped import targets_of

NETWORKS = targets_of("fine_tune")


def with_encoders(groups: Groups, task: Any, model: ModelConfig, partners: Collection[str]) -> dict[str, GroupConfig]:
    """Return the `groups` section with those networks written out, so that a stored run needs no task to build them.

    Keys of a `network` without a class go to them, and are taken out of `model`. A user's own class stays.
    """
    groups, for_all = dict(groups), dict(model.network) if isinstance(model.network, Mapping) else {}
    if for_all:
        model.network = None
    used = False
    for name, target in NETWORKS.items():
        group = groups.get(name, GroupConfig())
        node, wanted = group.network or {}, getattr(task, "encoder_to_train", lambda group: None)(name)
        classes = [group.model.get(key, getattr(model, key)) for key in ("network", "encoder")]
        replaced = node.get("_target_", target) != target or (not node and any(classes))
        if wanted is None or replaced or name in partners or group.same_as:
            continue
        _require_plain_model(name, group, model)
        encoder = dict(zip(("encoder", "revision"), wanted, strict=True))
        if (other := (for_all | node).get("encoder", wanted[0])) != wanted[0]:
            raise UserError(
                f"groups.{name}.network.encoder is {other}, but the task prepares its inputs for {wanted[0]}. Leave "
                "that key out, and choose the model with task.encoder."
            )
        groups[name] = dataclasses.replace(group, network={"_target_": target, **encoder, **for_all, **node})
        if "_target_" in group.model:
            groups[name].model = group.model | {"network": None}
        used = True
    idle = ["model"] if for_all and not used else []
    idle += [f"groups.{name}" for name, group in groups.items() if group.network and "_target_" not in group.network]
    if idle:
        raise UserError(f"{idle[0]}.network has keys but no class to give them to. Add {idle[0]}.network=NAME.")
    return groups


def _require_plain_model(name: str, group: GroupConfig, model: ModelConfig) -> None:
    unused = [f"model.{key}" for key in ("speaker", "listener") if group.model.get(key, getattr(model, key)) != "mlp"]
    if model.cell:
        unused.append(f"model={model.cell}")
    if unused:
        raise UserError(
            f"{unused[0]} has no effect with task.fine_tune, whose networks are in marl/methods/fine_tuning.py. "
            f"Leave it out, or give a changed copy of those as groups.{name}.network."
        )


def fine_tuning_groups(groups: Groups) -> list[str]:
    """Return the names of the groups that learn with one of those networks."""
    networks = {name: group.network for name, group in groups.items() if group.network and not group.policy}
    return [name for name, network in networks.items() if network.get("_target_") in NETWORKS.values()]
