"""Results for people: analyses of runs, and their tables."""
