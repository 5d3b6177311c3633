"""The CUDA target: `source.py` writes each kernel of the schedule, NVRTC builds it, and Triton runs the layers."""
