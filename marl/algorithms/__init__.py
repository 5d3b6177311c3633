"""Learning algorithms, one family per file."""
