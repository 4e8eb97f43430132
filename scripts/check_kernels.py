"""Run the native kernels' tests under the address sanitiser, with every shape of tile.

A machine uses only one shape, but the compiler can emulate vectors of any width. It needs GCC on
Linux. Run it after a change to the C++ sources.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[1]
sys.path.append(str(ROOT))

from hatch_build import X86_FLAGS, compile_library  # noqa: E402

TILES = {"AVX-512": (16, 8), "AVX2": (8, 6), "NEON": (4, 6), "SSE2": (4, 3)}
"""The floats in a vector, and the rows of a tile."""
TESTS = """
import pathlib, sys, pytest
from canter.native import library
library.FOLDER = pathlib.Path(sys.argv[1])
sys.exit(pytest.main(["-q", "-m", "not slow", "tests/native"]))
"""


def main() -> None:
    runtimes = (
        subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    )
    variables = os.environ | {"LD_PRELOAD": " ".join(runtimes), "ASAN_OPTIONS": "detect_leaks=0"}
    for name, (width, rows) in TILES.items():
        print(name, flush=True)
        flags = ["-fPIC", "-O1", "-fsanitize=address", f"-DWIDTH={width}", f"-DROWS={rows}"]
        with tempfile.TemporaryDirectory() as scratch:
            compile_library(["g++"], flags, library := Path(scratch, "baseline.bin"))
            for instructions in X86_FLAGS:  # Whichever the loader picks is this build.
                Path(scratch, f"{instructions}.bin").symlink_to(library)
            command = [sys.executable, "-c", TESTS, scratch]
            subprocess.run(command, cwd=ROOT, env=variables, check=True)


if __name__ == "__main__":
    main()
