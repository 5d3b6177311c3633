"""A text game: one agent asks about a secret animal, another answers, and a third names it from their talk.

marl train task=experiments/examples/twenty_questions.py algo=grpo model=lm model.name=distilbert/distilgpt2 \
    num_envs=16 frames=960 eval.episodes=32
"""

import random
from collections.abc import Mapping
from typing import Any, ClassVar

import marl

ANIMALS = ("cat", "dog", "bird", "fish")


class TwentyQuestions(marl.TextGame):
    """Find the secret animal in two questions."""

    turns = ("asker", "answerer", "asker", "answerer", "guesser")
    n_choices: ClassVar[Mapping[str, int]] = {"guesser": len(ANIMALS)}
    message_length = 6

    def start(self, rng: random.Random) -> dict[str, Any]:
        return {"secret": rng.choice(ANIMALS), "talk": "", "guess": None}

    def prompt(self, episode: dict[str, Any], group: str) -> str:
        if group == "asker":
            return f"Ask questions to find out which animal I am.\n{episode['talk']}Question:"
        if group == "answerer":
            return f"You are a {episode['secret']}.\n{episode['talk']}Answer:"
        return f"{episode['talk']}So the animal is a"

    def candidates(self, episode: dict[str, Any], group: str) -> tuple[str, ...]:
        return ANIMALS

    def play(self, episode: dict[str, Any], group: str, text: str) -> float:
        if group == "guesser":
            episode["guess"] = text
        else:
            episode["talk"] += f"{'Question' if group == 'asker' else 'Answer'}: {text}\n"
        return self.won(episode)

    def won(self, episode: dict[str, Any]) -> float:
        return float(episode["guess"] == episode["secret"])
