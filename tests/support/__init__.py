"""Games, envs and shortcuts that several test modules use."""
