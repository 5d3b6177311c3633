"""The folder of each job of a sweep: one that holds its config, or else `key=value,...` for the keys that vary."""

import collections
import functools
import hashlib
import json
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from hydra.errors import HydraException

from marl.config.overrides import NAMES_A_CLASS
from marl.sweeps.job_configs import key_of, parsed
from marl.sweeps.job_identity import FREE_KEYS, Identity

_LONGEST = 100


@dataclass
class Request:
    """A job that needs a folder.

    Attributes:
        overrides: as a user types them.
        identity: None if its config is not valid.
        identity_with: gives the identity that it would have with only the overrides of some keys.
    """

    overrides: list[str]
    identity: Identity | None = None
    identity_with: Callable[[Collection[str]], Identity | None] | None = None


class JobNames:
    """Gives jobs their folders' names. A job keeps its folder however a later command spells it.

    Args:
        varied: the keys that the command sweeps over.
        recorded: the overrides of earlier jobs, started or not, by name. They are compared, and never evaluated.
        stored: the identities of the jobs that have runs, by name.
    """

    def __init__(
        self, varied: Collection[str], recorded: Mapping[str, Sequence[str]], stored: Mapping[str, Identity]
    ) -> None:
        self.stored = stored
        parts = (part for name in recorded for part in name.split(","))
        self._keys = {short_key(key) for key in (*varied, *parts)}
        self._alike = collections.defaultdict(list)
        for name, identity in stored.items():
            self._alike[identity.fixed].append(name)
        self._recorded: dict[frozenset[tuple[str, str]], str] = {}
        self._unstarted: set[frozenset[str]] = set()
        for name, overrides in recorded.items():
            self._recorded[frozenset((texts := self._naming(overrides)).items())] = name
            if name not in stored:
                self._unstarted.add(frozenset(texts))

    def __call__(self, jobs: Sequence[Request]) -> list[str]:
        """Return each job's name. Jobs have the same name only if they have the same config."""
        tokens = [job.identity or tuple(job.overrides) for job in jobs]
        distinct: dict[Any, Request] = {}
        for token, job in zip(tokens, jobs, strict=True):
            distinct.setdefault(token, job)
        names: dict[Any, str] = {}
        taken: set[str] = set()
        for candidates in (self._same, self._continued, self._planned, self._new):
            for token, job in distinct.items():
                if token not in names and (free := [name for name in candidates(job) if name not in taken]):
                    names[token] = free[0] if len(free) == 1 or self._new(job)[0] not in free else self._new(job)[0]
                    taken.add(names[token])
        return [names[token] for token in tokens]

    def _same(self, job: Request) -> list[str]:
        alike = self._alike.get(job.identity.fixed, []) if job.identity else []
        return [name for name in alike if self.stored[name] == job.identity]

    def _continued(self, job: Request) -> list[str]:
        """Return the folders that differ only in keys such as `frames`, which the sweep does not vary."""
        if not job.identity:
            return []
        found = []
        for name in self._alike.get(job.identity.fixed, ()):
            changed = {key for key, _ in self.stored[name].free ^ job.identity.free}
            if not any(key in changed or key.partition(".")[0] in changed for key in self._keys):
                found.append(name)
        return found

    def _planned(self, job: Request) -> list[str]:
        """Return the job that was recorded with these overrides, or one without a run whose overrides mean the same."""
        texts = self._naming(job.overrides)
        if name := self._recorded.get(frozenset(texts.items())):
            return [name]
        if not (job.identity and job.identity_with):
            return []
        values = {key: _text(value) for key, value in job.identity.values.items()} if self._unstarted else {}
        for keys in self._unstarted:
            name = self._recorded.get(frozenset((key, texts.get(key, values.get(key, ""))) for key in keys))
            if name and name not in self.stored and job.identity_with({*keys, *FREE_KEYS}) == job.identity:
                return [name]
        return []

    def _new(self, job: Request) -> list[str]:
        """Return the job's name by its overrides, and another for when a different job has that."""
        texts = {key: text for key, text in sorted(self._naming(job.overrides).items()) if key in self._keys}
        exact = ",".join(f"{key}={text}" for key, text in texts.items()) or "job"
        name = ",".join(f"{_safe(key)}={_safe(text)[-40:]}" for key, text in texts.items())[:_LONGEST] or "job"
        # Some file systems ignore case, so a capital letter also needs the hash.
        return [name if name.lower() == exact else f"{name}~{_hash(exact)}", f"{name}~{_hash(repr(job.overrides))}"]

    def _naming(self, overrides: Sequence[str]) -> dict[str, str]:
        """Return the text of each override's value, but for free keys that the sweep does not vary."""
        texts = map(_key_and_text, overrides)
        return {key: text for key, text in texts if key in self._keys or key not in FREE_KEYS}


def short_key(override: str) -> str:
    """Return an override's key, without the `_target_` that stands for a class's short name."""
    key = key_of(override)
    return short if NAMES_A_CLASS.fullmatch(short := key.removesuffix("._target_")) else key


@functools.lru_cache(maxsize=16_384)
def _key_and_text(override: str) -> tuple[str, str]:
    try:
        return short_key(override), "~" if override.startswith("~") else _text(parsed(override).value())
    except (HydraException, TypeError):  # An edited `sweep.json` may hold anything.
        return override, ""


def _hash(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:8]


def _text(value: Any) -> str:
    """Format a value canonically: 1e3 and 1000 give the same text, and the string '1000' a different one."""
    if isinstance(value, str) and re.fullmatch(r"[a-z_][\w.+-]*", value) and value not in ("true", "false", "null"):
        return value
    whole = isinstance(value, float) and value.is_integer() and abs(value) < 1e15
    return json.dumps(int(value) if whole else value, ensure_ascii=False)


def _safe(text: str) -> str:
    return re.sub(r"[^a-zA-Z0-9._+-]+", "_", text).strip("_.")
