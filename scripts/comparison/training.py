"""Trains kinds of run with one source tree, many kinds in each process.

The side's folder gets a copy of the source in `src`, and a folder for each kind.
"""

import contextlib
import hashlib
import os
import shutil
import subprocess
import sys
import time
import traceback
from importlib.metadata import version
from pathlib import Path

from comparison.kinds import KINDS, device_count
from comparison.steps import ENVIRONMENT_FILES, PLAYER, ROOT

LOG = "output.log"
FINISHED = "finished.txt"
"""Written when a kind has trained to its end. The file holds the kind's `fingerprint`."""
QUICK_COMPILER = (
    "--xla_backend_optimization_level=0",
    "--xla_cpu_parallel_codegen_split_count=1",
    # Later releases lack this flag, and XLA aborts on a flag that it does not know.
    *["--xla_cpu_use_fusion_emitters=false"] * version("jaxlib").startswith("0.10."),
)


def fingerprint(kind: str) -> str:
    """Changes when the kind's steps, the environments or the main libraries change."""
    files = (*ENVIRONMENT_FILES, *sorted(PLAYER.parent.glob("*.py")))
    libraries = [version(name) for name in ("jaxlib", "numpy", "gymnasium")]
    described = repr((KINDS[kind], [file.read_bytes() for file in files], libraries))
    return hashlib.sha256(described.encode()).hexdigest()


def is_trained(side: Path, kind: str) -> bool:
    marker = side / kind / FINISHED
    return marker.exists() and marker.read_text() == fingerprint(kind)


def train_kinds(side: Path, kinds: list[str], cache: Path, *, optimise: bool) -> None:
    """Starts one process for each number of devices that `kinds` need, and waits for each."""
    for file in ENVIRONMENT_FILES:
        shutil.copy(file, side)
    for kind in kinds:
        shutil.rmtree(side / kind, ignore_errors=True)
    variables = os.environ | {
        "PYTHONPATH": os.pathsep.join([str(side / "src"), str(ROOT / "scripts")]),
        "XDG_CACHE_HOME": str(cache),
        "XLA_FLAGS": "" if optimise else " ".join(QUICK_COMPILER),
        "JAX_PLATFORMS": "cpu",
        "PJRT_NPROC": "1",  # The number of threads decides how sums are rounded.
        "OPENBLAS_NUM_THREADS": "1",
    }
    for count in sorted(set(map(device_count, kinds))):
        chosen = [kind for kind in kinds if device_count(kind) == count]
        subprocess.run(
            [sys.executable, "-m", "comparison.training", *chosen],
            cwd=side,
            env=variables | {"JAX_NUM_CPU_DEVICES": str(count)},
            check=False,  # A kind that did not finish is reported by the comparison.
        )


def train_in_this_process(side: Path, kinds: list[str]) -> None:
    """Each kind's output goes to its log, and a kind that fails does not stop the others."""
    import canter

    if not Path(canter.__file__).is_relative_to(side):
        sys.exit(f"Canter was imported from {canter.__file__}, and not from {side}.")
    terminal = os.fdopen(os.dup(2), "w", buffering=1)
    for kind in kinds:
        (side / kind).mkdir()
        began, outcome = time.monotonic(), "trained"
        with contextlib.chdir(side / kind), Path(LOG).open("w") as log:
            for descriptor in (1, 2):
                os.dup2(log.fileno(), descriptor)
            try:
                for step in KINDS[kind]:
                    step.run()
                Path(FINISHED).write_text(fingerprint(kind))
            except Exception:
                traceback.print_exc()
                outcome = "FAILED"
            sys.stdout.flush()
        print(f"  {kind}: {outcome} in {time.monotonic() - began:.0f} s", file=terminal)


if __name__ == "__main__":
    train_in_this_process(Path.cwd(), sys.argv[1:])
