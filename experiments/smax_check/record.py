"""Records random legal play in JaxMARL's SMAX. It runs in JaxMARL's venv: `record.py FOLDER SETTINGS`.

SETTINGS is a JSON list of marl's keys, perhaps with the share of their `health` that units start with. For each, FOLDER
gets an npz file of arrays `[step, env, ...]`. Among them are the uniform numbers that JaxMARL drew in each step, so
that marl can be given the same.
"""

import json
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jaxmarl.environments.smax import HeuristicEnemySMAX, map_name_to_scenario

STEPS, STARTS = 103, 1000
PAIRS = 30_000
"""Of units, in all episodes of a setting together."""


def described(env, state):
    units, seen, legal = state.state, env.get_obs(state), env.get_avail_actions(state)
    return {
        "kind": units.unit_types,
        "position": units.unit_positions,
        "health": units.unit_health,
        "cooldown": units.unit_weapon_cooldowns,
        "heading": units.prev_movement_actions,
        "attack": units.prev_attack_actions,
        "observation": jnp.stack([seen[agent] for agent in env.agents]),
        "mask": jnp.stack([legal[agent] for agent in env.agents]) > 0,
        "state": env.get_world_state(state),
    }


def draws(env, key):
    """Split the key of a step as JaxMARL does."""
    uniform = jax.vmap(jax.random.uniform)
    key, for_script = jax.random.split(key)
    chase, attack = jax.vmap(jax.random.split, out_axes=1)(jax.random.split(for_script, env.num_enemies))

    def tick(key, _):
        key, own = jax.random.split(key)
        return key, uniform(jax.random.split(own, env.num_allies + env.num_enemies))

    return {"chase": uniform(chase), "aim": uniform(attack), "jitter": jax.lax.scan(tick, key, length=8)[1]}


def episode(env, state, key):
    """Each episode has its own liking for each move and for attacks, so that some flee, some hide and some win."""
    for_moves, for_attacks, key = jax.random.split(key, 3)
    moves = 2 * jax.random.normal(for_moves, (5,)) + jnp.array([0, 1, 0, 0, 2])
    attacks = 6 + 6 * jax.random.normal(for_attacks) - 2 * jnp.arange(env.num_enemies)

    def step(state, key):
        for_actions, key = jax.random.split(key)
        before = described(env, state)
        action = jax.random.categorical(for_actions, jnp.where(before["mask"], jnp.append(moves, attacks), -jnp.inf))
        _, state, reward, done, _ = env.step_env(key, state, dict(zip(env.agents, action, strict=True)))
        rewards = jnp.stack([reward[agent] for agent in env.agents])
        return state, before | draws(env, key) | {"chosen": action, "reward": rewards, "done": done["__all__"]}

    return jax.lax.scan(step, state, jax.random.split(key, STEPS))[1]


def record(seed, scenario, health=1.0, **keys):
    env = HeuristicEnemySMAX(scenario=map_name_to_scenario(scenario), **keys)
    envs = PAIRS // (env.num_allies + env.num_enemies) ** 2
    for_starts, for_play = jax.random.split(jax.random.PRNGKey(seed))
    starts = jax.jit(jax.vmap(lambda key: env.reset(key)[1]))(jax.random.split(for_starts, STARTS))
    starts = starts.replace(state=starts.state.replace(unit_health=health * starts.state.unit_health))
    play = jax.jit(jax.vmap(lambda state, key: episode(env, state, key), out_axes=1))
    played = play(jax.tree.map(lambda x: np.asarray(x)[:envs], starts), jax.random.split(for_play, envs))
    return played | {"start_position": starts.state.unit_positions, "start_kind": starts.state.unit_types}


if __name__ == "__main__":
    folder, settings = sys.argv[1:]
    for i, setting in enumerate(json.loads(settings)):
        if not (path := Path(folder, f"{i}.npz")).exists():
            np.savez(path, **record(i, **setting))
