"""The build: its choice of compiler, the wheel's tag and extras, and systems that JAX lacks."""

import importlib.util
import platform
import re
import subprocess
import sys
import tomllib

import pytest
from hatchling.builders.wheel import WheelBuilder
from manual import ROOT
from packaging.requirements import Requirement

EXTRAS = WheelBuilder(str(ROOT)).metadata.core.optional_dependencies
"""As the wheel lists them, which may differ from what pyproject.toml says."""


@pytest.fixture
def build():
    spec = importlib.util.spec_from_file_location("hatch_build", ROOT / "hatch_build.py")
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


@pytest.mark.parametrize(
    ("system", "machine", "hint"),
    [
        ("macosx-10.13-universal2", "x86_64", "Intel Macs"),
        ("macosx-10.13-universal2", "arm64", None),
        ("win-arm64", "ARM64", "x64"),
        ("win32", "AMD64", "x64"),
        ("win-amd64", "ARM64", None),
        ("linux-aarch64", "aarch64", None),
    ],
)
def test_an_install_where_jax_has_no_wheel_says_so(system, machine, hint, build, monkeypatch):
    monkeypatch.setattr(build.sysconfig, "get_platform", lambda: system)
    monkeypatch.setattr(platform, "machine", lambda: machine)
    hook = build.KernelsHook(ROOT, {}, None, None, "", "wheel")
    assert hook.dependencies() == [build.JAXLIB]  # A jaxlib from elsewhere, such as conda's.
    monkeypatch.setitem(sys.modules, "jaxlib", None)
    if hint:
        with pytest.raises(SystemExit, match=hint):
            hook.dependencies()
    else:
        assert hook.dependencies() == [build.JAXLIB]


def test_a_macs_wheel_is_tagged_for_the_kernels_and_not_for_python(build, monkeypatch):
    monkeypatch.setattr(build.sysconfig, "get_platform", lambda: "macosx-10.13-universal2")
    monkeypatch.setattr(platform, "machine", lambda: "arm64")
    assert build.platform_tag() == "macosx_11_0_arm64"


def test_a_compiler_that_fails_gives_way_to_the_next(build, tmp_path, monkeypatch):
    def compile_all(compiler, folder):
        folder.mkdir()
        (folder / compiler[0]).touch()
        if compiler != ["g++"]:
            raise subprocess.CalledProcessError(1, compiler)

    monkeypatch.delenv("CXX", raising=False)
    monkeypatch.setattr(build.shutil, "which", lambda name: name)
    monkeypatch.setattr(build, "compile_all", compile_all)
    assert build.try_compiling(tmp_path / "built")
    assert [file.name for file in (tmp_path / "built").iterdir()] == ["g++"]
    monkeypatch.setenv("CXX", "clang++")
    assert not build.try_compiling(tmp_path / "built")


@pytest.mark.skipif(sys.version_info >= (3, 15), reason="that jaxlib has no wheel for this Python")
def test_the_kernels_are_built_for_the_oldest_jax_that_canter_accepts(build):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    assert build.JAXLIB.replace("jaxlib==", "jax>=") in project["dependencies"]


@pytest.mark.parametrize(
    ("python", "machine", "has_wheel"),
    [("3.13", "x86_64", True), ("3.14", "x86_64", False), ("3.11", "aarch64", False)],
)
def test_all_holds_box2d_only_where_it_has_a_wheel(python, machine, has_wheel):
    system = {"python_version": python, "platform_machine": machine}
    wanted = [
        x for x in map(Requirement, EXTRAS["all"]) if not x.marker or x.marker.evaluate(system)
    ]
    assert any("box2d" in x.extras for x in wanted) == has_wheel


def test_the_newest_releases_are_tested_with_every_extra_but_gymnax():
    listed = re.search(r"--editable \.\[(.*)\]", (ROOT / "tests/newest.txt").read_text())[1]
    assert set(listed.split(",")) == set(EXTRAS) - {"all", "gymnax"}
