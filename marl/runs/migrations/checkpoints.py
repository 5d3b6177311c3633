"""Upgrade the checkpoints of version 1. Reports import this module, so torch is imported only on use."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from marl.errors import UserError
from marl.runs.migrations.configs import keep_pooling

Config = Mapping[str, Any]


def upgraded_checkpoint(checkpoint: Mapping[str, Any], config: Config) -> dict[str, Any]:
    """Upgrade `best.pt`, `last.pt` or `previous.pt`, given the upgraded config of its run."""
    checkpoint = {**checkpoint, "contract": _upgraded_contract(checkpoint["contract"])}
    if "rollout" not in checkpoint:
        return _upgraded_best(checkpoint)
    checkpoint = _upgraded_trainer(checkpoint)
    if checkpoint["best"]:
        checkpoint["best"] = _upgraded_best(checkpoint["best"])
    if "ranks" in checkpoint:
        checkpoint["ranks"] = {rank: _upgraded_trainer(state) for rank, state in checkpoint["ranks"].items()}
    return checkpoint


def upgraded_borrowed(checkpoint: Mapping[str, Any], config: Config) -> dict[str, Any]:
    """Upgrade `borrowed.pt`, given the upgraded config of the run that holds it.

    That run never took the others' env statistics, and did not note their tasks. One that has no record of its data
    played on a whole grid, which is taken to be of this task's size.
    """
    grid = {key: config["task"][key] for key in ("n_attributes", "n_values") if key in config["task"]}
    added = {"task": {**grid, "split_by": None}, "statistics": {}, "earlier": [], "in_loss": [], "samples_gates": True}
    runs = {}
    for run, record in checkpoint["runs"].items():
        if "task" not in record:
            for group in record["groups"].values():
                keep_pooling(group["model"])
        runs[run] = {"run": run, **added, **record, "contract": _upgraded_contract(record["contract"])}
    return {"runs": runs}


def copy_of_teacher(config: Config, names: Sequence[str], load: Callable[[str], Mapping[str, Any]]) -> dict[str, Any]:
    """Return the borrowed runs of a run without `borrowed.pt`. The first release kept a teacher in each checkpoint.

    Its frozen groups had the run's own model, and its loss covered them. Nothing is known of the teacher's data.

    Args:
        names: of the run's checkpoints, which `load` reads and upgrades.
    """
    population = config.get("population") or {}
    if not (names and population.get("frozen")):
        return {}
    try:
        checkpoint = load(names[0])
    except UserError:
        if len(names) == 1:
            raise
        return copy_of_teacher(config, names[1:], load)
    teacher, frozen = population["teacher"], list(population["frozen"])
    groups = {}
    for i, group in enumerate(checkpoint["contract"]["groups"]):
        if group["name"] in frozen:
            weights = {key.partition(".")[2]: x for key, x in checkpoint["policy"].items() if key.startswith(f"{i}.")}
            groups[group["name"]] = {"model": config["model"], "weights": weights}
    record = {"run": teacher, "task": {}, "data": None, "earlier": [], "contract": checkpoint["contract"]}
    record |= {"statistics": {}, "groups": groups, "in_loss": frozen, "samples_gates": False}
    return {teacher: record}


def _upgraded_contract(contract: Mapping[str, Any]) -> dict[str, Any]:
    """No memory was cleared when an agent left its slot, and the first release read a stack of images as a vector."""

    def spaces(stored: Any) -> tuple[dict[str, Any], ...]:
        return tuple({"frames": False, **space} for space in stored)

    groups = tuple(
        {"clears_slots": False, **group, "observations": spaces(group["observations"])} for group in contract["groups"]
    )
    return {**contract, "groups": groups, "state": spaces(contract["state"])}


def _upgraded_best(best: Mapping[str, Any]) -> dict[str, Any]:
    return {"merit": best["validation"]["return"], "last": False, **best}


def _upgraded_trainer(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Upgrade the state of one process."""
    import torch

    state = {"validation_due": False, **stored}
    # Without the sides' returns, each side's unfinished episode starts from the team's.
    returns = [state["running_returns"].unsqueeze(-1)]
    if "running_side_returns" in state:
        returns.append(state.pop("running_side_returns"))
    state["running_returns"] = torch.cat(returns, -1)
    if "step" in state["rollout"]:
        state["rollout"] = _upgraded_collector(state["rollout"])
    return state


def _upgraded_collector(state: Mapping[str, Any]) -> dict[str, Any]:
    """Such a run has saved no counters of its env, and has taken every ending as the env reported it."""
    import torch

    from marl.envs.time_limit import MIN_STEPS, TimeLimit
    from marl.runtime.plain_data import encode

    cpu = torch.device("cpu")
    time_limit = encode(vars(TimeLimit(MIN_STEPS, watching=False)), cpu)
    env = {"counters": encode([], cpu), **(state["env"] or {})}
    return {"batches": 0, "time_limit": time_limit, **state, "env": env}
