"""Random programs give torch's results, with GCC and Clang, and touch no memory but their own."""

import functools
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from marl.kernels.toolchain import kernels
from tests.compile.random_programs import compile_for_a_gpu, compile_for_the_cpu, failures

ROOT = Path(__file__).parents[2]


def needs(compiler):
    return pytest.mark.skipif(not shutil.which(compiler), reason=f"needs {compiler}")


@pytest.mark.parametrize(
    ("compiler", "first", "count"),
    [
        pytest.param("g++", 130, 30, marks=needs("g++")),
        pytest.param("g++", 160, 300, marks=[needs("g++"), pytest.mark.slow]),
        pytest.param("clang++", 1000, 200, marks=[needs("clang++"), pytest.mark.slow]),
    ],
)
def test_they_agree_with_eager_torch(compiler, first, count, monkeypatch):
    monkeypatch.setenv("CXX", compiler)
    monkeypatch.setattr("marl.kernels.toolchain.kernels", functools.cache(kernels.__wrapped__))
    assert list(failures(first, count)) == []


@needs("g++")
@pytest.mark.parametrize(
    ("first", "count"), [(3000, 20), (300330, 10), pytest.param(3020, 200, marks=pytest.mark.slow)]
)
def test_so_does_their_cuda_source(first, count):
    assert list(failures(first, count, compile_for_a_gpu)) == []


@needs("g++")
def test_a_wrong_result_is_reported():
    def one_short(function, inputs):
        program = compile_for_the_cpu(function, inputs)
        return lambda *inputs: [x.flatten().roll(1).view_as(x) for x in program(*inputs)]

    assert len(list(failures(130, 10, one_short))) >= 5


@needs("g++")
@pytest.mark.slow
def test_programs_and_kernels_pass_the_address_and_undefined_behaviour_sanitisers():
    libraries = [f"-print-file-name={name}" for name in ("libasan.so", "libstdc++.so")]
    environment = os.environ | {
        "LD_PRELOAD": " ".join(subprocess.check_output(["g++", x], text=True).strip() for x in libraries),
        "ASAN_OPTIONS": "detect_leaks=0",
        "CXX": "g++ -fsanitize=address,undefined -fno-sanitize-recover=all",
    }
    programs, layers = ["tests.compile.random_programs", "2000"], "tests/compile/test_layers.py"
    for arguments in (
        [*programs, "100"],
        [*programs, "40", "gpu"],
        ["pytest", "-q", "--all", layers, "-k", "odd_shapes"],
    ):
        done = subprocess.run(
            [sys.executable, "-m", *arguments], cwd=ROOT, env=environment, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stdout[-2000:] + done.stderr[:4000]
