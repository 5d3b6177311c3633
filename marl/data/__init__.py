"""Sets of things to talk about."""
