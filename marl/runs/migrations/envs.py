"""Upgrade the keys of a stored config that concern envs."""

from typing import Any


def upgrade(config: dict[str, Any]) -> None:
    """Change the config in place."""
