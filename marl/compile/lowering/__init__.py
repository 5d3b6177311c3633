"""Turns a traced graph into steps for either target: fused loops, calls of the layers' kernels, and calls of torch."""
