"""Build C++ into a shared library for this machine's processor, and keep it in marl's cache."""

import ctypes
import functools
import os
import platform
import shlex
import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

import torch

from marl.runtime.cache import built_once

FOLDER = Path(__file__).parent
FLAGS = ["-std=c++17", "-O2", "-ftree-vectorize", "-fno-math-errno", "-fno-trapping-math"]
FLAGS += ["-fno-strict-aliasing", "-fno-exceptions", "-fPIC", "-shared", "-pipe", "-w"]
PROCESSOR = ["-march=native", "-mprefer-vector-width=512"] if platform.machine() == "x86_64" else ["-mcpu=native"]
# On macOS the threads are those of torch's own OpenMP library, which is loaded already.
THREADS = ["-Xpreprocessor", "-fopenmp", "-undefined", "dynamic_lookup"] if sys.platform == "darwin" else ["-fopenmp"]


class BuildError(Exception):
    """The compiler failed. The message is its first error."""


def compiler() -> str:
    return os.environ.get("CXX", "").strip() or ("clang++" if sys.platform == "darwin" else "g++")


def missing_compiler() -> str | None:
    """Return an error message if there is no C++ compiler, or else None."""
    return None if shutil.which(shlex.split(compiler())[0]) else f"there is no C++ compiler ({compiler()})"


@functools.cache
def why_no_kernels() -> str | None:
    """Build and load the kernels. Return an error message if that fails, or else None."""
    try:
        kernels()
    except BuildError as error:
        return f"marl's kernels could not be built with {compiler()} ({error}); CXX names another compiler"
    except OSError as error:
        return f"marl's kernels could not be kept in its cache ({error}); XDG_CACHE_HOME names another folder"
    return None


@functools.cache
def kernels() -> ctypes.CDLL:
    """The library of `kernels.cpp`."""
    return load((FOLDER / "kernels.cpp").read_text(), ["-ffp-contract=fast", *THREADS, *PROCESSOR])


def load(source: str, flags: Sequence[str]) -> ctypes.CDLL:
    """Build the source, which may include this folder's headers, unless the cache has it."""
    command = [*shlex.split(compiler()), *FLAGS, *flags]
    headers = [path.read_text() for path in sorted(FOLDER.glob("*.h"))]
    # Machines with other processors and compilers may share a home folder.
    machine = sorted(torch.cpu.get_capabilities().items()), platform.libc_ver(), _version(compiler())

    def build(out: Path) -> None:
        arguments = ["-I", str(FOLDER), "-x", "c++", "-", "-o", str(out)]
        done = subprocess.run([*command, *arguments], input=source, capture_output=True, text=True, errors="replace")
        if done.returncode:
            errors = (line for line in done.stderr.splitlines() if "error" in line)
            raise BuildError(next(errors, f"{compiler()} ended with status {done.returncode}"))

    return ctypes.CDLL(str(built_once(repr((source, headers, command, machine)), ".so", build)))


@functools.cache
def _version(command: str) -> str:
    return subprocess.run([*shlex.split(command), "--version"], capture_output=True, text=True).stdout
