"""The training loop, rollouts and evaluation."""
