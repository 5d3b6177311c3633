"""Compares trained hummingbirds with one that flies straight to the nearest flower, on each run's test episodes.

python experiments/scripted_bird.py runs/bird/seed_*
"""

import argparse

import torch

import marl


def scripted(observation):
    """Flies at the top speed that the action's bounds allow, and sips whenever the flower is in reach."""
    direction, in_reach = observation[..., :3], observation[..., 4]
    fly = direction / direction.abs().amax(-1, keepdim=True).clamp_min(1e-6)
    return {"fly": fly, "sip": in_reach.to(torch.int64)}


def successes(bird):
    """Those of a trained bird and of the scripted one, on the same episodes."""
    return [marl.evaluate(bird, partners=partners)["success"] for partners in (None, {"bird": scripted})]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="+")
    parser.add_argument("--trust-code", action="store_true", help="for runs with an encoder of your own")
    arguments = parser.parse_args()
    for run in arguments.runs:
        bird = marl.load(run, trust_code=arguments.trust_code)
        ours, theirs = successes(bird)
        print(f"{run}: trained {ours:.3f}, scripted {theirs:.3f}, ratio {ours / theirs:.3f}")
