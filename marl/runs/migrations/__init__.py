"""Gives a stored config the keys that were added since, with the values that keep its run what it was."""

from typing import Any

from marl.runs.migrations import data, envs, scores, teams

ADDED: list[tuple[set[str], dict[str, Any]]] = [
    ({"env", "options", "workers"}, {"state": True, "reader_version": 1}),
    ({"mixer_size"}, {"hypernetworks": "shared"}),
    ({"straight_through", "final_temperature"}, {"ignore_reward": True}),
    ({"supervised_listener", "baseline"}, {"ignore_reward": True, "truncate_episodes": True}),
]
"""The keys that tell a class or a user's subclass of it, and what it gets if it lacks the first of its added keys.

A key whose default is None, and right for stored runs too, need not be here.
"""
_TEAM_LEARNERS = ("marl.algorithms.q_learning.VDN", "marl.algorithms.q_learning.QMIX", "marl.algorithms.dial.DIAL")


def migrated(config: dict[str, Any]) -> dict[str, Any]:
    groups = config.get("groups")
    sections = [config, *(groups.values() if isinstance(groups, dict) else ())]
    for node in (node for section in sections if isinstance(section, dict) for node in section.values()):
        for marks, added in ADDED if isinstance(node, dict) and "_target_" in node else ():
            if marks <= node.keys() and next(iter(added)) not in node:
                node |= added
        if isinstance(node, dict) and str(node.get("_target_")).endswith(_TEAM_LEARNERS):
            node.setdefault("unequal_rewards", True)
    for topic in (data, envs, scores, teams):
        topic.upgrade(config)
    return config
