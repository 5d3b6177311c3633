"""From Hydra overrides and stored YAML to typed settings, and back. This file imports no torch, for `marl list`."""

from pathlib import Path

CONF = (Path(__file__).parent.parent / "conf").resolve()
"""Inside the package in a wheel. In a clone, that is a link to the folder beside the package."""


def built_in_choices(group: str) -> list[str]:
    return sorted(path.stem for path in (CONF / group).glob("*.yaml"))


def users_choices(group: str) -> list[str]:
    """Return the choices in the working folder's `conf/`, unless that folder holds the built-in ones."""
    folder = Path("conf", group)
    return [] if folder.resolve() == (CONF / group).resolve() else sorted(path.stem for path in folder.glob("*.yaml"))
