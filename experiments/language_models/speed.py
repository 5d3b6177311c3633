"""Episodes a second of `task=describe algo=grpo` beside TRL's GRPOTrainer, in an interpreter that has both.

    python -m experiments.language_models.speed [MODEL ...]

Both train the speaker alone, in fp32 on the CPU: the same prompts, LoRA layers, groups, message length and learning
rate, no KL, and a listener that takes words literally. TRL's gradient checkpointing is off, which makes it faster.
The first update warms up and the next ones are timed. They are marl's slowest, since messages still differ most.
"""

import argparse
import re
import tempfile
import time
from pathlib import Path

import datasets
import pandas as pd
import peft
import transformers
import trl

import marl
from marl.specs.text import from_bytes

TIMED = 4
EPISODES, SAMPLES, TOKENS, LR = 64, 16, 3, 2e-3


class MarlClock(marl.Callback):
    times: list[float] = []  # noqa: RUF012

    def on_update(self, training: marl.Training, metrics: dict) -> None:
        self.times.append(time.perf_counter())


class TrlClock(transformers.TrainerCallback):
    def __init__(self) -> None:
        self.times: list[float] = []

    def on_step_end(self, *arguments, **options) -> None:
        self.times.append(time.perf_counter())


def time_marl(name: str, updates: int, folder: str) -> list[float]:
    keys = {"groups.speaker.model": "lm", "groups.speaker.model.name": name, "groups.listener.policy": listener}
    keys |= {"num_envs": EPISODES, "algo.samples": SAMPLES, "task.message_length": TOKENS, "algo.lr": LR}
    MarlClock.times.clear()
    quiet = {"device": "cpu", "progress": False, "eval.episodes": 1, "run_dir": f"{folder}/marl"}
    marl.train("describe", "grpo", frames=2 * EPISODES * updates, callbacks=[MarlClock()], **keys, **quiet)
    return MarlClock.times


def time_trl(name: str, updates: int, folder: str) -> list[float]:
    tokenizer, clock = transformers.AutoTokenizer.from_pretrained(name), TrlClock()
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    env = marl.make_env("describe", num_envs=256)
    step, chats = env.reset(), bool(tokenizer.chat_template)
    prompts = from_bytes(step["speaker", "observation", "prompt"])
    episodes = {
        "prompt": [[{"role": "user", "content": prompt}] if chats else prompt for prompt in prompts],
        "candidates": [from_bytes(row) for row in step["listener", "observation", "candidates"]],
        "target": step["listener", "answer"].flatten().tolist(),
    }

    def reward(completions: list, candidates: list, target: list, **_) -> list[float]:
        texts = [completion[0]["content"] if chats else completion for completion in completions]
        return [float(pick(*pair) == right) for *pair, right in zip(texts, candidates, target, strict=True)]

    settings = trl.GRPOConfig(
        f"{folder}/trl",
        per_device_train_batch_size=EPISODES,
        num_generations=SAMPLES,
        max_completion_length=TOKENS,
        learning_rate=LR,
        max_steps=updates,
        beta=0.0,
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        disable_dropout=True,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        model_init_kwargs={"dtype": "float32"},
    )
    adapter = peft.LoraConfig(task_type="CAUSAL_LM", r=8, lora_alpha=8)
    data = datasets.Dataset.from_dict(episodes)
    trl.GRPOTrainer(
        name, reward, settings, data, processing_class=tokenizer, peft_config=adapter, callbacks=[clock]
    ).train()
    return clock.times


def pick(heard: str, candidates: list[str]) -> int:
    words = set(re.findall(r"\w+", heard.lower()))
    return max(range(len(candidates)), key=lambda i: len(words & set(candidates[i].split())))


def listener(observation: dict) -> list[int]:
    return list(map(pick, from_bytes(observation["prompt"]), map(from_bytes, observation["candidates"])))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=["distilbert/distilgpt2"])
    rows = []
    for name in parser.parse_args().models:
        row = {"model": name, "updates": TIMED, "trl_version": trl.__version__}
        for side, run in (("marl", time_marl), ("trl", time_trl)):
            with tempfile.TemporaryDirectory() as folder:
                times = run(name, TIMED + 1, folder)
            row[side] = EPISODES * TIMED / (times[-1] - times[0])
        rows.append(row | {"ratio": row["marl"] / row["trl"]})
        print(rows[-1], flush=True)
    pd.DataFrame(rows).round(2).to_csv(Path(__file__).with_name("speed.csv"), index=False)
