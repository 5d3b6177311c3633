"""Give a config of version 1 the keys that were added since, with the values that keep its run what it was."""

from typing import Any

KEPT_KEYS = ("task.reader_version", "groups.speaker.network.version", "groups.listener.network.version")
"""The keys that only an upgrade sets. A run that has them is still the job that its overrides describe."""

_ADDED: list[tuple[set[str], dict[str, Any]]] = [
    ({"env", "options", "workers"}, {"state": True, "reader_version": 1}),
    ({"mixer_size"}, {"hypernetworks": "shared"}),
    ({"straight_through", "final_temperature"}, {"ignore_reward": True}),
    ({"supervised_listener", "baseline"}, {"ignore_reward": True, "truncate_episodes": True}),
]
"""The keys that tell a class or a user's subclass of it, and what it gets if it lacks the first of its added keys."""
_TEAM_LEARNERS = ("marl.algorithms.q_learning.VDN", "marl.algorithms.q_learning.QMIX", "marl.algorithms.dial.DIAL")
_SHARED_GOAL = ("simple_speaker_listener", "simple_reference", "simple_adversary", "simple_push")
"""The VMAS scenarios that were played with one goal for all envs."""


def upgraded_config(config: dict[str, Any]) -> dict[str, Any]:
    """Change the config in place, and return it.

    A second upgrade must change nothing, since a process can be killed after it has written the upgraded config and
    before it has written the summary.
    """
    groups = _sections(config.get("groups"))
    for node in (node for section in (config, *groups) for node in _sections(section) if "_target_" in node):
        for marks, added in _ADDED:
            if marks <= node.keys() and next(iter(added)) not in node:
                node |= added
        if str(node["_target_"]).endswith(_TEAM_LEARNERS):
            node.setdefault("unequal_rewards", True)
    if isinstance(task := config.get("task"), dict):
        _upgrade_env(task)
        _upgrade_data(task, groups)
    logger = config.get("logger")
    if isinstance(logger, dict) and "project" in logger and "artifact" not in logger:
        logger |= {"tags": [], "artifact": False, "examples": False, "full_config": False}
        if logger.get("video_episodes") == 4:  # The default then, so nobody had asked for a GIF.
            logger["video_episodes"] = None
    return config


def _sections(node: Any) -> list[dict[str, Any]]:
    """List the sections in a node, which may have been edited into anything."""
    return [child for child in node.values() if isinstance(child, dict)] if isinstance(node, dict) else []


def _upgrade_env(task: dict[str, Any]) -> None:
    if task.get("_target_") == "marl.games.traffic_junction.TrafficJunction":
        task.setdefault("agent", "slot")
    if "find_time_limit" in task:
        return
    if task.keys() >= {"scenario", "continuous_actions", "options"}:
        task |= {"shared_goal": task["scenario"] in _SHARED_GOAL, "find_time_limit": True}
    elif task.keys() >= {"env", "options", "workers"}:
        task["find_time_limit"] = True  # A checkpoint that has looked for none goes on without one.
    elif task.keys() >= {"python", "player", "time_scale"} and "window" not in task:
        task |= {"window": [84, 84], "quality_level": None}


def _upgrade_data(task: dict[str, Any], groups: list[dict[str, Any]]) -> None:
    if "split_by" not in task:
        return
    task.pop("reader_version", None)  # `readings.py` finds how the run read its files.
    if "quotes" not in task:
        for group in groups:
            keep_pooling(group)


def keep_pooling(section: dict[str, Any]) -> None:
    """Make the `network` of a group or a model, if it fine-tunes an encoder, pool its features as release 0.1 did."""
    network = section.get("network")
    if isinstance(network, dict) and str(network.get("_target_")).startswith("marl.methods.fine_tuning."):
        network["version"] = 1
