import os
from pathlib import Path

import pytest

from marl.kernels import toolchain
from marl.runtime import cache

SOURCE = 'extern "C" int answer() { return ANSWER; }'


@pytest.fixture(autouse=True)
def empty_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.mark.skipif(bool(toolchain.missing_compiler()), reason="needs a C++ compiler")
def test_a_compiler_may_have_arguments_and_each_version_of_it_builds_anew(monkeypatch):
    monkeypatch.setenv("CXX", f"{toolchain.compiler()} -DANSWER=42")
    first = toolchain.load(SOURCE, [])
    assert first.answer() == 42 and toolchain.load(SOURCE, [])._name == first._name
    monkeypatch.setattr(toolchain, "_version", lambda command: "the next")
    assert toolchain.load(SOURCE, [])._name != first._name


@pytest.mark.parametrize("damage", [b"", b"compi", b"compilxd"])
def test_a_damaged_file_is_built_again(damage):
    def build(path):
        builds.append(path.write_bytes(b"compiled"))

    builds = []
    cache.built_once("recipe", ".so", build)
    cache.built_once("recipe", ".so", build).write_bytes(damage)
    assert len(builds) == 1
    assert cache.built_once("recipe", ".so", build).read_bytes() == b"compiled" and len(builds) == 2


def test_what_has_been_unused_for_longest_is_evicted(monkeypatch):
    def built(recipe):
        return cache.built_once(recipe, ".so", lambda path: path.write_bytes(bytes(100)))

    monkeypatch.setattr(cache, "MOST_COMPILED", 250)
    paths = [built(recipe) for recipe in "abc"]
    for age, path in enumerate(paths):
        os.utime(path, (age, age))
    built("a"), built("d")
    assert list(map(Path.exists, paths)) == [True, False, True]


def test_a_library_that_another_node_has_just_built_is_not_replaced():
    inodes = []

    def build(out):
        inodes.append(cache.built_once("raced", ".so", lambda theirs: theirs.write_bytes(b"code")).stat().st_ino)
        out.write_bytes(b"code")

    assert [cache.built_once("raced", ".so", build).stat().st_ino] == inodes
