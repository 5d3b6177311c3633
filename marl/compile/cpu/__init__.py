"""The CPU target: `loops.py` writes each loop as plain C++, and `program.py` builds and runs them."""
