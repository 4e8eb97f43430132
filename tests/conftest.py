import gc
import os
import subprocess
import sys
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")

MAPPINGS = Path("/proc/self/maps")
QUICK_COMPILER = (
    "--xla_backend_optimization_level=0",
    "--xla_cpu_parallel_codegen_split_count=1",
    "--xla_cpu_multi_thread_eigen=false",  # Handing a small product to a thread costs more than it.
    # Later releases lack this one, and XLA aborts on a flag that it does not know.
    *["--xla_cpu_use_fusion_emitters=false"] * version("jaxlib").startswith("0.10."),
)


def pytest_configure(config):
    # One compile cache for all tests and the processes that they start, apart from the user's.
    for variable in ("XDG_CACHE_HOME", "WIN_PD_OVERRIDE_LOCAL_APPDATA"):
        os.environ[variable] = str(config.rootpath / ".pytest_cache")
    # The processes that tests start can import the shared environments too.
    paths = [str(config.rootpath / "tests/support"), os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    # Tiny tasks spend their time compiling, and these make that four times as quick.
    os.environ.setdefault("XLA_FLAGS", " ".join(QUICK_COMPILER))
    if "PYTEST_XDIST_WORKER" in os.environ:
        # Each worker has one core, on which a pool's idle threads would spin.
        os.environ.setdefault("PJRT_NPROC", "1")
        os.environ["OPENBLAS_NUM_THREADS"] = "1"
    from canter.core.system.runtime import configure_jax

    # As every entry point does. Collecting the tests starts JAX, and then it is too late.
    configure_jax()


def pytest_collection_finish():
    # Tracing makes many objects, and so sets off many garbage collections. Make those rarer, and
    # keep them from walking through all that was imported.
    gc.freeze()
    gc.set_threshold(50_000, 10, 10)


@pytest.fixture
def without_accelerator():
    """Skip a test of something that Canter does only where JAX has no accelerator."""
    import jax

    if jax.default_backend() != "cpu":
        pytest.skip("JAX has an accelerator; set JAX_PLATFORMS=cpu")


@pytest.fixture
def on_cpu():
    """Put new arrays on the CPU, as a run does with a small policy beside an accelerator."""
    import jax

    with jax.default_device(jax.devices("cpu")[0]):
        yield


@pytest.fixture(autouse=True)
def room_for_programs(request):
    """Linux allows a process 65,530 memory mappings, and a compiled program takes hundreds."""
    yield
    is_countable = request.node.get_closest_marker("slow") and MAPPINGS.exists()
    if is_countable and MAPPINGS.read_bytes().count(b"\n") > 45_000:
        import jax  # Not before `pytest_configure` has set its flags.

        jax.clear_caches()
        gc.collect()


@dataclass
class Result:
    code: int
    out: str
    err: str


@pytest.fixture
def cli(monkeypatch, capsys, tmp_path):
    """Run the `canter` command in this process, from an empty folder."""
    from canter.cli import main

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["canter", *map(str, arguments)])
        monkeypatch.setattr(sys, "path", list(sys.path))
        monkeypatch.setattr(sys, "unraisablehook", sys.unraisablehook)
        capsys.readouterr()
        with pytest.raises(SystemExit) as ended:
            main()
        return Result(ended.value.code or 0, *capsys.readouterr())

    monkeypatch.chdir(tmp_path)
    return run


@pytest.fixture
def python(tmp_path):
    """Run a new Python process in an empty folder, with the tests' helpers importable."""

    def run(*arguments, **variables):
        env, text = os.environ | variables, {"encoding": "utf-8", "errors": "replace"}
        command = [sys.executable, *map(str, arguments)]
        done = subprocess.run(
            command, cwd=tmp_path, env=env, capture_output=True, timeout=300, check=False, **text
        )
        return Result(done.returncode, done.stdout, done.stderr)

    return run
