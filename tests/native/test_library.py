"""Without the kernels, Canter trains with JAX's own operations and says so."""

import pytest
from numpy._core._multiarray_umath import __cpu_features__

from canter.native import library


def test_the_widest_build_that_the_processor_runs_is_loaded():
    needs = {"avx512": ("AVX512BW", "AVX512VL"), "avx2": ("AVX2", "FMA3"), "baseline": ()}
    widest = next(name for name, each in needs.items() if all(map(__cpu_features__.get, each)))
    assert library.kernels()._name == str(library.FOLDER / f"{widest}.bin")


def test_a_missing_or_damaged_library_is_named_as_the_reason(tmp_path, monkeypatch):
    assert library.why_no_kernels() is None
    monkeypatch.setattr(library, "FOLDER", tmp_path)
    assert "no C++ compiler" in library.why_no_kernels()
    (tmp_path / "baseline.bin").write_text("for another machine")
    assert "cannot be loaded" in library.why_no_kernels()
    assert library.kernels.__wrapped__() is None


@pytest.mark.slow
def test_without_kernels_a_run_learns_from_images_and_its_first_lines_say_so(python):
    script = """
import logging
import numpy as np
from gymnasium import spaces
import canter
from helpers import tiny
from tasks import Quiz

def ask(rng):
    bit = int(rng.integers(2))
    return np.full((20, 20, 1), 200 * bit, np.uint8), bit

space = spaces.Box(0, 255, (20, 20, 1), np.uint8)
task = lambda: Quiz(space, spaces.Discrete(2), ask, lambda bit, action: action == bit)
logging.basicConfig(level=logging.INFO)
agent = canter.train(task, steps=1024, settings=tiny(learner={"learning_rate": 0.001}))
print(canter.evaluate(agent, task, episodes=40).mean_return)
"""
    result = python("-c", script, CANTER_KERNELS="0", JAX_PLATFORMS="cpu")
    assert "slower without the native kernels, as CANTER_KERNELS is 0" in result.err
    assert float(result.out) == 1
