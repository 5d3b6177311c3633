"""What makes two jobs of a sweep the same: their resolved configs, whichever overrides spelled them."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from marl.runs.migrations import KEPT_KEYS
from marl.specs.spaces import unnest

FREE_KEYS = ("frames", "device", "progress")
"""Keys that a job can change and go on in its folder, unless the sweep varies them."""


@dataclass(frozen=True)
class Identity:
    """A job's resolved config, in a form that can be compared and hashed.

    Attributes:
        fixed: the keys that its runs can never change, with their values as text.
        free: the same for `FREE_KEYS`, the lists of `seeds` and `stack`, and what a warm start may set.
        values: its first run's config, by dotted key.
    """

    fixed: frozenset[tuple[str, str]]
    free: frozenset[tuple[str, str]]
    values: Mapping[str, Any] = field(compare=False)

    @classmethod
    def of(cls, config: Mapping[str, Any], members: Sequence[str]) -> "Identity":
        """`members` are the folders of the job's runs below its own, and `config` is that of any of the runs."""
        values = flat(config)
        stacked = re.findall(r"([\w.]+)=", members[0]) + re.findall(r"(?:^|/)(seed)_\d+$", members[0])
        free = {key: repr(values.get(key)) for key in (*FREE_KEYS, *keys_from_start(values))}
        free["seeds"] = repr(sorted({seed for member in members for seed in re.findall(r"seed_\d+$", member)}))
        free["stack"] = repr(sorted({variant for member in members for variant in re.findall(r"[^/]+=[^/]+", member)}))
        apart = {"run_dir", "import_path", *KEPT_KEYS, *free}
        # A key that an earlier release did not store is None.
        fixed = {key: repr(value) for key, value in values.items() if value is not None and key not in apart}
        return cls(frozenset((fixed | dict.fromkeys(stacked, "stacked")).items()), frozenset(free.items()), values)


def flat(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return a config's values by dotted key."""
    values = {".".join(map(str, key)): value for key, value in unnest(config, ()).items()}
    if values.get("checkpoint.every") == 250_000:  # What None stands for, and what earlier releases stored.
        values["checkpoint.every"] = None
    return values


def keys_from_start(values: Mapping[str, Any]) -> list[str]:
    """Return the keys that a run's `init_from` may have switched on, since a start brings its normaliser."""
    if any(key.endswith("init_from") and value for key, value in values.items()):
        return [key for key in values if key.endswith("model.normalise")]
    return []
