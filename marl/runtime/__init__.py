"""What a running job needs from its process: messages, signals, timing, precision, ranks, the cache and saved state."""
