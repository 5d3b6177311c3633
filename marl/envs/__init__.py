"""Envs: the game base class, the contract read from specs, the action guard, the checker and adapters."""
