"""JaxMARL's feed-forward IPPO baselines on MPE and Hanabi, from its checkout, set up from a marl config."""

import functools
import json
import os
import runpy
import time
from pathlib import Path
from typing import Any
from unittest import mock

import jax
import yaml
from protocol import Job, serve

BASELINES = {
    "Spread": ("ippo_ff_mpe", "MPE_simple_spread_v3", [64, 64]),
    "Hanabi": ("ippo_ff_hanabi", "hanabi", [512, 512]),
}
"""By marl's game: the script, the env and the hidden layers. That for Hanabi shares its first layer with the critic."""


@functools.cache
def compiled(job_text: str) -> tuple[Any, Any, dict[str, Any]]:
    """The whole training run as one compiled function, its argument, and when and how fast it was compiled."""
    job = json.loads(job_text)
    # XLA has no setting for its number of threads: it takes one for each core that it may use.
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: job["threads"]])
    ours, algo, folder = job["config"], job["config"]["algo"], Path(job["checkout"], "baselines/IPPO")
    script, env, hidden = BASELINES[ours["task"]["_target_"].rpartition(".")[2]]
    if ours["model"]["hidden"] != hidden:
        raise ValueError(f"JaxMARL's baseline has hidden layers of {hidden}, and the preset has others.")
    config = yaml.safe_load((folder / f"config/{script}.yaml").read_text()) | {
        "ENV_NAME": env,
        "NUM_ENVS": ours["num_envs"],
        "NUM_STEPS": algo["steps"],
        "TOTAL_TIMESTEPS": job["iterations"] * ours["num_envs"] * algo["steps"],
        "UPDATE_EPOCHS": algo["epochs"],
        "NUM_MINIBATCHES": algo["minibatches"],
        "ACTIVATION": ours["model"]["activation"],
        "LR": algo["lr"],
        "ANNEAL_LR": False,
        "GAMMA": algo["gamma"],
        "GAE_LAMBDA": algo["gae_lambda"],
        "CLIP_EPS": algo["clip"],
        "ENT_COEF": algo["entropy"],
        "MAX_GRAD_NORM": algo["max_grad_norm"],
    }
    train = runpy.run_path(str(folder / f"{script}.py"))["make_train"](config)
    key = jax.random.PRNGKey(ours["seed"])
    if job["seeds"] > 1:
        train, key = jax.vmap(train), jax.random.split(key, job["seeds"])
    ready = time.time()
    # Its one callback logs to wandb. The metrics are still computed, since it also returns them.
    with mock.patch("jax.experimental.io_callback"):
        run = jax.jit(train).lower(key).compile()
    return run, key, {"ready": ready, "compile_seconds": time.time() - ready}


def answer(job: Job) -> dict[str, Any]:
    run, key, timings = compiled(json.dumps(job))
    start = time.perf_counter()
    state = jax.block_until_ready(run(key))["runner_state"]
    while isinstance(state, tuple):
        state = state[0]
    seconds, ours = time.perf_counter() - start, job["config"]
    return timings | {
        "rate": job["seeds"] * job["iterations"] * ours["num_envs"] * ours["algo"]["steps"] / seconds,
        "parameters": sum(x.size for x in jax.tree.leaves(state.params)) // job["seeds"],
        "updates": int(state.step.max()) // job["iterations"],
    }


if __name__ == "__main__":
    serve(answer, "jaxmarl", "jax")
