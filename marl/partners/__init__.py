"""Agents that do not learn, and weights from other runs: loading them, checking them and seating them."""
