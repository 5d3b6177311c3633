"""Return freed memory to the system, after eager code has run beside its compiled form."""

import ctypes


def release_freed_memory() -> None:
    """glibc keeps freed tensors but seldom reuses their aligned blocks, so each eager call would add to the peak."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
