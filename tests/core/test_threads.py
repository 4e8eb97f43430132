"""A run keeps XLA's thread count, and asks a GPU to be deterministic."""

import logging

import jax
import pytest
from helpers import WALK, tiny

import canter
from canter.core.system import runtime, threads

RESUME = """
import os, shutil, jax.numpy as jnp, numpy as np, canter
from pathlib import Path
from canter.core.system.threads import thread_count, using_threads
from helpers import WALK, tiny

def sums():
    values = jnp.asarray(np.random.default_rng(0).standard_normal((300, 3001), np.float32))
    return np.asarray(values.sum(0)).tobytes()

seen = []
watch = lambda report: seen.append((thread_count(), sums()))
os.environ["PJRT_NPROC"] = "3"
canter.train(WALK, steps=128, out="run", settings=tiny(), callback=watch)
os.environ["PJRT_NPROC"] = "1"
with using_threads(None):
    mine = jnp.arange(3.0)
    assert thread_count() == 1
canter.resume("run", steps=256, callback=watch)
assert seen[0] == seen[1] and seen[0][0] == 3
assert (mine + 1).tolist() == [1, 2, 3] and os.environ["PJRT_NPROC"] == "1"
canter.resume("run", steps=384, settings={"threads": 2}, callback=watch)
assert seen[2][0] == 2
"""


@pytest.mark.slow
def test_a_resume_computes_with_the_runs_threads_though_jax_has_started_with_others(python):
    result = python("-c", RESUME, JAX_PLATFORMS="cpu")
    assert result.code == 0, result.err
    assert "Keeping the run's CPU thread count of 3" in result.err
    assert "threads change from 3 to 2" in result.err


@pytest.mark.slow
def test_where_jax_cannot_restart_a_resume_says_that_it_is_not_exact(tmp_path, monkeypatch, caplog):
    canter.train(WALK, steps=128, out=tmp_path, settings=tiny())
    count = threads.thread_count()
    monkeypatch.setattr(threads._pool, "threads", count + 1)
    with jax.default_device(jax.devices()[0]), caplog.at_level(logging.WARNING):
        canter.resume(tmp_path, steps=256)
    assert f"count is {count}, but JAX has already started with {count + 1}" in caplog.text


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("", "--xla_gpu_deterministic_ops=true"),
        ("--other=1", "--other=1 --xla_gpu_deterministic_ops=true"),
        ("--xla_gpu_deterministic_ops=false", "--xla_gpu_deterministic_ops=false"),
        ("flags.txt", "flags.txt"),
    ],
)
def test_the_gpu_is_made_deterministic_unless_the_user_says_otherwise(before, after, monkeypatch):
    monkeypatch.setenv("XLA_FLAGS", before)
    monkeypatch.setattr(runtime, "has_jax_started", lambda: False)
    runtime._make_gpu_deterministic()
    assert runtime.os.environ["XLA_FLAGS"] == after


def test_the_quick_compiler_gives_way_to_the_users_flags(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "cpu")
    monkeypatch.setenv("XLA_FLAGS", "--other=1")
    assert runtime.quick_compiler() == {"xla_backend_optimization_level": 1}
    monkeypatch.setenv("XLA_FLAGS", "--xla_backend_optimization_level=3")
    assert runtime.quick_compiler() == {}
