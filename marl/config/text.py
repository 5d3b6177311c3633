"""Settle what language models and a text game need of each other, and write it into the config that a run stores."""

import dataclasses
from collections.abc import Collection
from typing import Any

from marl.config.groups import GroupConfig, Groups, model_of
from marl.envs.text_channel import TextChannel
from marl.nets.models import ModelConfig
from marl.nets.text_model import TextModel


def with_text_models(
    groups: Groups, game: Any, model: ModelConfig, partners: Collection[str], bf16: bool
) -> dict[str, GroupConfig]:
    """Return the `groups` section with each language model's revision and dtype.

    A game that names no words and no tokenizer gets that of the first language model that speaks, in place.
    """
    groups = dict(groups)
    for name in dict.fromkeys(game.turns) if isinstance(game, TextChannel) else ():  # type: ignore[attr-defined]
        group, chosen = groups.get(name, GroupConfig()), model_of(groups, name, model)
        if not isinstance(chosen, TextModel) or name in partners or group.same_as:
            continue
        revision = chosen.files.revision
        settled = {"revision": revision, "dtype": chosen.dtype or ("bfloat16" if bf16 else "float32")}
        groups[name] = dataclasses.replace(group, model=group.model | settled)
        if f"{name}.action" in game.messages and not (game.words or game.tokenizer):
            game.tokenizer, game.tokenizer_revision = chosen.name, revision
    return groups
