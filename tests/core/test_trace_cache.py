"""Traced programs are reused by later processes, and never when the code may differ."""

import functools
import sys
from datetime import datetime
from pathlib import Path

import equinox as eqx
import jax
import numpy as np
import pytest

from canter.core.system import code_identity, trace_cache
from canter.maths import moments
from canter.maths.moments import RunningMoments
from canter.networks import body, heads


def deviation_after(state, values):
    deviation_after.traces += 1
    state = state.including(values, np.ones(len(values), bool))
    return state, {"deviation": state.deviation}


def noisy(values):
    return (values + jax.random.normal(jax.random.key(0), values.shape),)


@pytest.fixture(autouse=True)
def without_other_tests_plugins(monkeypatch):
    """Other tests register their own export rules, and a user's function turns the cache off."""
    needed = "canter.core", "canter.maths", "canter.native", "canter.networks"
    for name in list(sys.modules):
        if name.startswith("canter.") and not name.startswith(needed):
            monkeypatch.delitem(sys.modules, name)


@pytest.fixture
def run(tmp_path, monkeypatch, without_accelerator):
    """Calls the function as a new process would. Returns its result, and whether it was traced."""
    monkeypatch.setattr(trace_cache, "local_cache_folder", functools.partial(Path, tmp_path))
    monkeypatch.setattr(trace_cache, "source_files", functools.partial(list, ["a file"]))

    def call(state=None, count=3):
        deviation_after.traces = 0
        state = jax.device_put(state or RunningMoments.empty(1))
        compiled = trace_cache.cached_jit.__wrapped__(deviation_after, 1)
        after, results = compiled(state, np.full((count, 1), 2, np.float32))
        assert jax.tree.structure(after) == jax.tree.structure(state)
        return float(results["deviation"][0]), deviation_after.traces > 0

    assert call() == (pytest.approx(1e-4), True)
    return call


def test_a_program_is_traced_once_for_each_structure_and_shape(run):
    assert run() == (pytest.approx(1e-4), False)
    assert run(count=4)[1]
    assert run(RunningMoments.empty(1, normalizer="robust"))[1]
    assert not run(RunningMoments.empty(1, normalizer="robust"))[1]


def test_a_changed_constant_is_noticed(run, monkeypatch):
    monkeypatch.setattr(moments, "_EPSILON", 0.25)
    assert run() == (0.5, True)


def test_a_replaced_method_is_always_traced(run, monkeypatch):
    for variance in (4, 9):
        replacement = lambda self, *_, v=variance: eqx.tree_at(  # noqa: E731
            lambda x: x.variance, self, self.variance * v
        )
        monkeypatch.setattr(RunningMoments, "including", replacement)
        assert run() == (pytest.approx(variance**0.5), True)


class OwnMoments(RunningMoments):
    pass


def test_a_users_class_is_always_traced(run):
    assert [run(OwnMoments.empty(1))[1] for _ in range(2)] == [True, True]


def test_another_source_file_or_option_is_noticed(run, monkeypatch):
    with jax.default_matmul_precision("bfloat16"):
        assert [run()[1] for _ in range(2)] == [True, False]
    monkeypatch.setattr(trace_cache, "source_files", functools.partial(list, ["another file"]))
    assert [run()[1] for _ in range(2)] == [True, False]


def test_nothing_is_cached_if_a_file_changed_after_it_may_have_been_imported(monkeypatch):
    monkeypatch.setattr(code_identity, "IMPORTED_AT", datetime(2000, 1, 1))
    with pytest.raises(code_identity.UnknownCodeError):
        code_identity.source_files.__wrapped__()


def test_without_jit_the_python_code_runs(run):
    with jax.disable_jit():
        assert run() == (pytest.approx(1e-4), True)


def test_a_change_inside_a_tuple_or_a_dict_is_noticed(monkeypatch):
    seen = {code_identity.definitions()}
    monkeypatch.setattr(heads, "LOG_STD_RANGE", (-10.0, -3.0))
    seen.add(code_identity.definitions())
    monkeypatch.setitem(body.ACTIVATIONS, "tanh", jax.nn.leaky_relu)
    assert len(seen | {code_identity.definitions()}) == 3


@pytest.mark.parametrize("wrap", [property, classmethod, functools.partial, lambda x: {"a": [x]}])
def test_a_users_function_is_found_inside_a_wrapper(wrap, monkeypatch):
    monkeypatch.setattr(RunningMoments, "divisor", wrap(lambda _: 1))
    with pytest.raises(code_identity.UnknownCodeError):
        code_identity.definitions()


@pytest.mark.usefixtures("without_accelerator")
def test_a_program_is_exported_with_the_cache_or_without(tmp_path, monkeypatch):
    """Or the two would round differently under some versions of JAX."""
    monkeypatch.setattr(trace_cache, "source_files", functools.partial(list, ["a file"]))
    texts = []
    for cache_folder in (functools.partial(Path, tmp_path), lambda: None):
        monkeypatch.setattr(trace_cache, "local_cache_folder", cache_folder)
        compiled = trace_cache.cached_jit.__wrapped__(noisy)
        texts.append(compiled.lower(np.ones(3, np.float32)).as_text())
    assert list(tmp_path.glob("*-traced"))
    assert texts[0] == texts[1]


def test_a_program_that_cannot_be_exported_runs(capsys):
    def printing(value):
        jax.debug.print("got {}", value)
        return (value + 1,)

    assert trace_cache.cached_jit(printing)(2) == (3,)
    jax.effects_barrier()
    assert capsys.readouterr().out == "got 2\n"


def test_a_damaged_file_is_replaced(run, tmp_path):
    [file] = tmp_path.glob("*-traced")
    file.write_bytes(file.read_bytes()[:-9])
    assert [run()[1] for _ in range(2)] == [True, False]


@pytest.mark.slow
def test_a_second_process_traces_no_update_and_ends_with_the_same_weights(python, tmp_path):
    script = """
import hashlib, jax, pickle
import canter
from helpers import WALK, tiny, weights
export, exports = jax.export.export, []
jax.export.export = lambda *x, **named: exports.append(x) or export(*x, **named)
agent = canter.train(WALK, steps=256, settings=tiny(network={"previous_action": True}))
print(len(exports), hashlib.sha256(pickle.dumps(weights(agent))).hexdigest())
"""
    cache = {"JAX_COMPILATION_CACHE_DIR": str(tmp_path / "cache"), "JAX_PLATFORMS": "cpu"}
    first, second = (python("-c", script, PYTHONHASHSEED=n, **cache).out.split() for n in "12")
    assert (first[0], second[0]) == ("2", "0")
    assert first[1] == second[1]


def test_a_file_beside_the_environments_own_folders_is_not_taken_for_a_library():
    with pytest.raises(code_identity.UnknownCodeError):
        code_identity._check_is_installed(str(Path(sys.prefix, "mine.py")))
