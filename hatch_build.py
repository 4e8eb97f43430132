"""Compiles the kernels in src/canter/native when Canter is installed, or built into a wheel.

With no compiler the install goes on without them. `CXX` names the compiler, which may be a cross
compiler. Running this file compiles the kernels in place, as `make` does after a change to them.
"""

import importlib.util
import os
import platform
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
JAXLIB = "jaxlib==0.10.2" if sys.version_info < (3, 15) else "jaxlib"
"""It has the headers for the kernels. XLA refuses a kernel that was built with headers newer than
its own, so this is the oldest release that Canter runs on, where that has a wheel."""
OLDEST_MACOS = "11.0"


def why_no_jax() -> str | None:
    """A message for a Python for which jaxlib has no wheel. pip's own would only list versions."""
    system = sysconfig.get_platform()
    if system.startswith("macosx") and platform.machine() != "arm64":
        return (
            "JAX has no build for Intel Macs, so use Linux there, as in a Docker container. On "
            "Apple silicon, this Python runs under Rosetta: install one for arm64."
        )
    if system in ("win32", "win-arm64"):
        return "on Windows, JAX has a build only for x64. Install the 64-bit (x64) Python."
    return None


def find_compilers() -> list[list[str]]:
    """The commands of the compilers with GCC's vector extensions, which MSVC lacks."""
    if named := os.environ.get("CXX"):
        return [shlex.split(named, posix=os.name == "posix")]
    return [[name] for name in ("c++", "g++", "clang++") if shutil.which(name)]


def system_flags(target: str) -> list[str]:
    """The flags for a compiler's `target`, such as `x86_64-w64-mingw32`."""
    if "mingw" in target:
        # GCC does not align the stack for wide vectors on Windows, where users lack its libraries.
        return ["-static", "-Wa,-muse-unaligned-vector-move"]
    if "windows" in target:  # Clang, with MinGW's libraries or with Microsoft's.
        return ["-static"] if "gnu" in target else []
    return ["-fPIC", *[f"-mmacosx-version-min={OLDEST_MACOS}"] * ("apple" in target)]


def platform_tag() -> str:
    """The part of the wheel's name that says where its kernels run."""
    system = os.environ.get("_PYTHON_HOST_PLATFORM") or sysconfig.get_platform()
    if system.startswith("macosx"):  # Python may be built for two processors. The kernels are not.
        system = f"macosx-{OLDEST_MACOS}-{platform.machine()}"
    return system.replace("-", "_").replace(".", "_")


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
    builds = {"baseline": []} | (X86_FLAGS if target.startswith("x86_64") else {})

    def build(name: str) -> None:
        compile_library(compiler, system_flags(target) + builds[name], folder / f"{name}.bin")

    folder.mkdir()
    with ThreadPoolExecutor() as pool:
        list(pool.map(build, builds))


def try_compiling(folder: Path = SOURCES / "built") -> bool:
    """Replace `folder` by one with the compiled kernels, and return whether that worked."""
    shutil.rmtree(folder, ignore_errors=True)
    problem = "there is no c++, g++ or clang++"
    # On Windows the first may be an old one that came with another program.
    for compiler in find_compilers():
        try:
            compile_all(compiler, folder)
            return True
        except (OSError, subprocess.CalledProcessError) as error:
            shutil.rmtree(folder, ignore_errors=True)
            problem = str(error)
    print(f"Canter will be slower without its native kernels: {problem}", file=sys.stderr)
    return False


class KernelsHook(BuildHookInterface):
    """Puts the kernels in the wheel, which then suits one platform and every version of Python."""

    def dependencies(self) -> list[str]:
        """What the build needs besides Hatchling. Exits with a hint if JAX lacks this system.

        If pyproject.toml asked for jaxlib, pip would fail there before this could give the hint.
        """
        if not importlib.util.find_spec("jaxlib") and (problem := why_no_jax()):
            sys.exit(f"Canter cannot be installed: {problem}")
        return [JAXLIB]

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if version == "editable":
            try_compiling()
            return
        self._scratch = tempfile.TemporaryDirectory()  # It must outlast this call.
        if try_compiling(folder := Path(self._scratch.name, "built")):
            build_data["force_include"][str(folder)] = "canter/native/built"
            build_data["pure_python"] = False
            build_data["tag"] = f"py3-none-{platform_tag()}"


if __name__ == "__main__":
    sys.exit(not try_compiling())
