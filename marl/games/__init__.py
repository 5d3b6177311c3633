"""Built-in games, one per file."""
