"""Compiles the kernels in src/canter/native when Canter is installed, or built into a wheel.

With no compiler the install goes on without them. `CXX` names the compiler, which may be a cross
compiler. Running this file compiles the kernels in place, as `make` does after a change to them.
"""

import importlib.util
import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

SOURCES = Path(__file__).parent / "src/canter/native"
FLAGS = ["-std=c++17", "-O3", "-ffp-contract=fast", "-shared", "-fvisibility=hidden", "-w"]
X86_FLAGS = {"avx2": ["-mavx2", "-mfma"], "avx512": ["-mavx512bw", "-mavx512vl", "-mfma"]}
"""The builds beside the baseline, which is SSE2 on x86 and NEON on ARM. Clang 14 crashes on the
foundation of AVX-512 alone, so that build has two of its extensions too."""


def find_compiler() -> list[str] | None:
    """The command of a compiler with GCC's vector extensions, which MSVC lacks."""
    if named := os.environ.get("CXX"):
        return shlex.split(named, posix=os.name == "posix")
    return next(([name] for name in ("c++", "g++", "clang++") if shutil.which(name)), None)


def compile_library(compiler: list[str], flags: list[str], out: Path) -> None:
    """Compile all the sources into the shared library `out`."""
    jaxlib = importlib.util.find_spec("jaxlib")
    assert jaxlib and jaxlib.origin
    headers = Path(jaxlib.origin).with_name("include")
    sources = sorted(SOURCES.glob("*.cc"))
    subprocess.run([*compiler, *FLAGS, *flags, "-I", headers, *sources, "-o", out], check=True)


def compile_all(compiler: list[str], folder: Path) -> None:
    """Compile a library for each instruction set that the compiler's target may have."""
    target = subprocess.check_output([*compiler, "-dumpmachine"], text=True)
    if "mingw" in target:
        # GCC does not align the stack for wide vectors on Windows, where users lack its libraries.
        system = ["-static", "-Wa,-muse-unaligned-vector-move"]
    else:
        system = [] if "windows" in target else ["-fPIC"]
    builds = {"baseline": []} | (X86_FLAGS if target.startswith("x86_64") else {})

    def build(name: str) -> None:
        compile_library(compiler, system + builds[name], folder / f"{name}.bin")

    folder.mkdir()
    with ThreadPoolExecutor() as pool:
        list(pool.map(build, builds))


def try_compiling(folder: Path = SOURCES / "built") -> bool:
    """Replace `folder` by one with the compiled kernels, and return whether that worked."""
    shutil.rmtree(folder, ignore_errors=True)
    try:
        if not (compiler := find_compiler()):
            raise OSError("there is no c++, g++ or clang++")
        compile_all(compiler, folder)
    except (OSError, subprocess.CalledProcessError) as error:
        shutil.rmtree(folder, ignore_errors=True)
        print(f"Canter will be slower without its native kernels: {error}", file=sys.stderr)
    return folder.exists()


class KernelsHook(BuildHookInterface):
    """Puts the kernels in the wheel, which then suits one platform and every version of Python."""

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if version == "editable":
            try_compiling()
            return
        self._scratch = tempfile.TemporaryDirectory()  # It must outlast this call.
        if try_compiling(folder := Path(self._scratch.name, "built")):
            platform = os.environ.get("_PYTHON_HOST_PLATFORM") or sysconfig.get_platform()
            build_data["force_include"][str(folder)] = "canter/native/built"
            build_data["pure_python"] = False
            build_data["tag"] = f"py3-none-{platform.replace('-', '_').replace('.', '_')}"


if __name__ == "__main__":
    sys.exit(not try_compiling())
