"""JaxMARL's baseline scripts, from its checkout, set up from a marl config."""

import functools
import json
import os
import runpy
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import jax
import yaml
from flax.training.train_state import TrainState
from protocol import Job, serve

Config = dict[str, Any]


def feed_forward_ippo(script: str, env: str, hidden: list[int], folder: Path, ours: Config, frames: int) -> Callable:
    if ours["model"]["hidden"] != hidden:
        raise ValueError(f"JaxMARL's baseline has hidden layers of {hidden}, and the preset has others.")
    config = _read(folder / f"IPPO/config/{script}.yaml") | _ppo_keys(ours, frames) | {"ENV_NAME": env}
    return runpy.run_path(str(folder / f"IPPO/{script}.py"))["make_train"](config)


def ippo_on_overcooked(folder: Path, ours: Config, frames: int) -> Callable:
    if (ours["model"]["hidden"], ours["task"]["observation"]) != ([64, 64], "flat"):
        raise ValueError("JaxMARL's baseline has hidden layers of [64, 64] on the flat grid, and the preset has not.")
    config = _read(folder / "IPPO/config/ippo_ff_overcooked.yaml") | _ppo_keys(ours, frames)
    config |= {"ENV_NAME": "overcooked_v2", "ENV_KWARGS": {"layout": ours["task"]["layout"]}}
    config["REW_SHAPING_HORIZON"] = ours["schedules"]["task.shaping_left"]["frames"][-1]
    return runpy.run_path(str(folder / "IPPO/ippo_ff_overcooked.py"))["make_train"](config)


def recurrent_mappo_on_smax(folder: Path, ours: Config, frames: int) -> Callable:
    width = ours["model"]["memory_size"]
    if ours["model"]["hidden"] != [width]:
        raise ValueError("JaxMARL's baseline has one hidden layer after its GRU, as wide as that.")
    config = _read(folder / "MAPPO/config/mappo_homogenous_rnn_smax.yaml") | _ppo_keys(ours, frames)
    config |= {"MAP_NAME": ours["task"]["scenario"], "FC_DIM_SIZE": width, "GRU_HIDDEN_DIM": width}
    return runpy.run_path(str(folder / "MAPPO/mappo_rnn_smax.py"))["make_train"](config)


def pqn_on_spread(folder: Path, ours: Config, frames: int) -> Callable:
    hidden = ours["model"]["hidden"]
    if len(set(hidden)) != 1:
        raise ValueError("JaxMARL's baseline has hidden layers of one width, and the preset has not.")
    configs = folder / "QLearning/config"
    config = _read(configs / "config.yaml") | _read(configs / "alg/pqn_vdn_ff_mpe.yaml") | _common_keys(ours, frames)
    config |= {"NUM_EPOCHS": ours["algo"]["epochs"], "HIDDEN_SIZE": hidden[0], "NUM_LAYERS": len(hidden)}
    config["TEST_DURING_TRAINING"] = False
    script = runpy.run_path(str(folder / "QLearning/pqn_vdn_ff.py"))
    return script["make_train"](config, script["env_from_config"](config)[0])


BASELINES = {
    ("Spread", "IPPO"): functools.partial(feed_forward_ippo, "ippo_ff_mpe", "MPE_simple_spread_v3", [64, 64]),
    # This one shares its first layer with the critic.
    ("Hanabi", "IPPO"): functools.partial(feed_forward_ippo, "ippo_ff_hanabi", "hanabi", [512, 512]),
    ("Overcooked", "IPPO"): ippo_on_overcooked,
    ("Smax", "MAPPO"): recurrent_mappo_on_smax,
    ("Spread", "PQN"): pqn_on_spread,
}
"""By the classes of marl's game and algorithm: what makes JaxMARL's training function for so many frames."""


def _read(path: Path) -> Config:
    return yaml.safe_load(path.read_text())


def _common_keys(ours: Config, frames: int) -> Config:
    algo = ours["algo"]
    return {
        "TOTAL_TIMESTEPS": frames,
        "NUM_ENVS": ours["num_envs"],
        "NUM_STEPS": algo["steps"],
        "NUM_MINIBATCHES": algo["minibatches"],
        "LR": algo["lr"],
        "GAMMA": algo["gamma"],
        "MAX_GRAD_NORM": algo["max_grad_norm"],
    }


def _ppo_keys(ours: Config, frames: int) -> Config:
    algo = ours["algo"]
    return _common_keys(ours, frames) | {
        "UPDATE_EPOCHS": algo["epochs"],
        "ACTIVATION": ours["model"]["activation"],
        "ANNEAL_LR": False,
        "GAE_LAMBDA": algo["gae_lambda"],
        "CLIP_EPS": algo["clip"],
        "ENT_COEF": algo["entropy"],
    }


def _frames(job: Job) -> int:
    """Of one seed."""
    return job["iterations"] * job["config"]["num_envs"] * job["config"]["algo"]["steps"]


@functools.cache
def compiled(job_text: str) -> tuple[Any, Any, dict[str, Any]]:
    """The whole training run as one compiled function, its argument, and when and how fast it was compiled."""
    job = json.loads(job_text)
    # XLA has no setting for its number of threads: it takes one for each core that it may use.
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: job["threads"]])
    ours = job["config"]
    game, algo = (ours[section]["_target_"].rpartition(".")[2] for section in ("task", "algo"))
    train = BASELINES[game, algo](Path(job["checkout"], "baselines"), ours, _frames(job))
    key = jax.random.PRNGKey(ours["seed"])
    if job["seeds"] > 1:
        train, key = jax.vmap(train), jax.random.split(key, job["seeds"])
    ready = time.time()
    # Its one callback logs to wandb.
    with mock.patch("jax.experimental.io_callback"), mock.patch("jax.debug.callback"):
        run = jax.jit(train).lower(key).compile()
    return run, key, {"ready": ready, "compile_seconds": time.time() - ready}


def answer(job: Job) -> dict[str, Any]:
    run, key, timings = compiled(json.dumps(job))
    start = time.perf_counter()
    result = jax.block_until_ready(run(key))["runner_state"]
    seconds = time.perf_counter() - start
    leaves = jax.tree.leaves(result, is_leaf=lambda x: isinstance(x, TrainState))
    networks = [x for x in leaves if isinstance(x, TrainState)]
    return timings | {
        "rate": job["seeds"] * _frames(job) / seconds,
        "parameters": sum(x.size for network in networks for x in jax.tree.leaves(network.params)) // job["seeds"],
        "updates": int(networks[0].step.max()) // job["iterations"],
    }


if __name__ == "__main__":
    serve(answer, "jaxmarl", "jax")
