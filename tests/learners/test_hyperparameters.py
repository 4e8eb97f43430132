"""Hyperparameters as arguments of the compiled update."""

import jax
import numpy as np
import pytest
from helpers import WALK, collect, new_pipeline, opened, tiny

from canter import extend as x
from canter.core.hyperparameters import bind, split_hyperparameters, unbind
from canter.core.tensors import to_tensors
from canter.training.pipeline import Pipeline
from canter.training.replay_updater import UpdateArgs


class Knobs(x.LearnerSettings):
    noise: float = x.setting(0.5, "Zero switches it off.", traced="unless zero")
    limits: tuple[float, float] = x.setting((-1.0, 1.0), "Two numbers.", traced=True)
    width: float = x.setting(3.0, "A constant.")


class OptedIn(x.Reward):
    settings: Knobs = x.traced()
    optimiser: x.Adam = x.stored("optimiser")

    create = __call__ = None


class Constant(x.Reward):
    settings: Knobs = x.static()
    optimiser: x.Adam = x.stored("optimiser")

    create = __call__ = None


def structure(kind=OptedIn, max_norm=1.0, **values):
    module = kind(Knobs(**values), x.Adam(np.zeros(2), max_norm))
    return jax.tree.structure(split_hyperparameters(module)[0])


def test_only_traced_numbers_leave_the_structure():
    assert structure() == structure(max_norm=2.0, learning_rate=0, noise=0.1, limits=(0, 5))
    for switch in ({"noise": 0}, {"max_grad_norm": None}, {"width": 4}, {"batch": 8}):
        assert structure() != structure(**switch)


def test_a_module_with_static_settings_stays_constant_with_all_its_parts():
    module = Constant(Knobs(), x.Adam(np.zeros(2), 1.0))
    template, values = split_hyperparameters(module)
    assert (template.settings, template.optimiser.settings.max_norm, values.size) == (Knobs(), 1, 0)


def test_a_compiled_function_reads_the_values_that_it_is_given():
    traces = []

    @jax.jit
    def inner(module):
        settings = module.settings
        return settings.rates(0.5)[0], settings.limits[1], module.optimiser.settings.max_norm

    def outer(template, values):
        traces.append(1)
        module = bind(template, values)
        return unbind(module), inner(module)

    compiled = jax.jit(outer)
    # The last is a new trace, which must not meet the first one's tracers in the cache of `inner`.
    for function, rate in ((compiled, 1), (compiled, 2), (jax.jit(lambda *a: outer(*a)), 3)):
        module = OptedIn(Knobs(learning_rate=rate, limits=(0, 7)), x.Adam(np.zeros(2), 2 * rate))
        template, values = split_hyperparameters(module)
        after, read = function(template, values)
        assert read == (rate / 2, 7, 2 * rate)
        assert jax.tree.structure(after) == jax.tree.structure(template)
    assert len(traces) == 2


def test_a_traced_update_is_that_of_its_settings_and_stores_nothing_more():
    def pipeline_for(**learner):
        return new_pipeline(envs.env_info.behaviour, tiny(learner=learner))

    with opened(WALK, 4) as envs:
        pipeline = pipeline_for(clip=0.1, entropy=0.02, max_grad_norm=0.1)
        steps = collect(envs, 32, pipeline.policy)
    args, store = UpdateArgs(0.5, 0, np.uint32([1, 2])), pipeline.empty_store(4)
    expected = to_tensors(jax.jit(Pipeline.learn)(pipeline, store, steps, args)[0])
    template = split_hyperparameters(pipeline_for())[0]
    args = args._replace(hyperparameters=split_hyperparameters(pipeline)[1])
    found = to_tensors(jax.jit(Pipeline.learn)(template, store, steps, args)[0])
    assert found.keys() == expected.keys()
    for name, tensor in found.items():
        assert tensor == pytest.approx(expected[name], abs=1e-4), name
