"""Plays JaxMARL's OvercookedV2 at random and saves every step. `overcooked_jaxmarl.py` runs it in JaxMARL's Python."""

import json
import sys
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxmarl.environments.overcooked_v2 import OvercookedV2
from jaxmarl.environments.overcooked_v2.common import DynamicObject, StaticObject
from jaxmarl.environments.overcooked_v2.layouts import Layout

EPISODES, STEPS = 200, 50
CHANCES = (0.15, 0.15, 0.15, 0.15, 0.05, 0.35)
"""Of each action. The last is to interact."""


def record(env: OvercookedV2, state: Any, seen: dict[str, Any]) -> dict[str, Any]:
    return {
        "position": state.agents.pos.y * env.width + state.agents.pos.x,
        "direction": state.agents.dir,
        "held": state.agents.inventory,
        "contents": state.grid[..., 1].flatten(),
        "timer": state.grid[..., 2].flatten(),
        "recipe": state.recipe,
        "delivered": state.new_correct_delivery,
        "observation": jnp.stack([seen[name] for name in env.agents]).astype(jnp.uint8),
    } | ({"names": state.ingredient_permutations} if env.op_ingredient_permutations else {})


def in_full_swing(env: OvercookedV2, state: Any, key: Any) -> Any:
    """Fill hands, counters and pots at random, since random play from the start would hardly ever serve a soup."""
    state = env._randomize_state(state, key)
    tiles, items, timers = jnp.moveaxis(state.grid, -1, 0)
    is_full = jnp.vectorize(DynamicObject.ingredient_count)(items) == 3
    # A full pot that has not begun to cook cannot come about in play.
    idle = (tiles == StaticObject.POT) & is_full & (timers == 0) & (items & DynamicObject.COOKED == 0)
    return state.replace(grid=state.grid.at[..., 1].set(items * ~idle))


def play(env: OvercookedV2, key: Any) -> dict[str, Any]:
    def step(state: Any, key: Any) -> tuple[Any, dict[str, Any]]:
        for_actions, for_step = jax.random.split(key)
        actions = jax.random.choice(for_actions, len(CHANCES), (env.num_agents,), p=jnp.array(CHANCES))
        seen, state, rewards, _, info = env.step_env(for_step, state, dict(zip(env.agents, actions, strict=True)))
        paid = {"reward": rewards, "shaped": info["shaped_reward"]}
        paid = {key: jnp.stack([x[name] for name in env.agents]) for key, x in paid.items()}
        return state, record(env, state, seen) | paid | {"action": actions}

    for_reset, for_filling, for_steps = jax.random.split(key, 3)
    seen, first = env.reset(for_reset)
    _, steps = jax.lax.scan(step, in_full_swing(env, first, for_filling), jax.random.split(for_steps, STEPS))
    return steps | {f"first_{name}": x for name, x in record(env, first, seen).items()}


def main(settings: dict[str, dict[str, Any]], folder: Path) -> None:
    jax.config.update("jax_disable_most_optimizations", True)  # Compiling takes far longer than playing.
    for seed, (name, options) in enumerate(settings.items()):
        if "\n" in options["layout"]:
            options["layout"] = Layout.from_string(options["layout"])
        env, keys = OvercookedV2(**options), jax.random.split(jax.random.PRNGKey(seed), EPISODES)
        np.savez(folder / name, **jax.jit(jax.vmap(lambda key, env=env: play(env, key)))(keys))


if __name__ == "__main__":
    main(json.loads(sys.argv[1]), Path(sys.argv[2]))
