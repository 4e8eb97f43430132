"""Hyperparameters as arguments of the compiled update."""

import jax
import numpy as np
import pytest
from goal_tasks import Tagged
from helpers import JAX_TASKS, TASKS, WALK, collect, new_pipeline, opened, rows, tiny
from jax.experimental.compilation_cache import compilation_cache

import canter
from canter import extend as x
from canter.config.layers import SettingLayers
from canter.config.resolve import resolve
from canter.config.settings import each_setting
from canter.core.hyperparameters import bind, split_hyperparameters, unbind
from canter.core.settings import merge
from canter.core.tensors import to_tensors
from canter.learners.kinds import LEARNERS, is_offline, keeps_replay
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


@pytest.mark.slow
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


SECTIONS = ("learner.", "rewards.", "cloning.", "replay.", "hindsight.")
HOST_ONLY = ("learner.updates_per_step", "learner.held_out")
"""The update reads neither, but for hindsight, where the first is a size."""


@pytest.mark.parametrize("kind", LEARNERS.built_in)
def test_every_real_number_of_the_built_in_parts_is_traced(kind):
    sections = {"rewards": {"gail": {}, "curiosity": {}, "rnd": {}}}
    if not LEARNERS[kind].refuses_cloning:
        sections["cloning"] = {}
    if keeps_replay(kind) and kind != "dqn":
        sections["hindsight"] = {"strategy": "model"}
    settings = tiny(kind, **({} if is_offline(kind) else sections))
    layers = SettingLayers()
    layers.add(settings, "")
    changed = SettingLayers()
    changed.add(settings, "")
    for key, _, value in each_setting(resolve(layers)):
        is_refused = is_offline(kind) and key.startswith("cloning.")
        is_read = key.startswith(SECTIONS) and key not in HOST_ONLY and not is_refused
        if is_read and isinstance(value, float):
            changed.add({key: 0.9 * value}, "")
    with opened(f"{TASKS}:Doors" if kind in ("dqn", "pqn") else Tagged, 1) as envs:
        (one, values), (other, other_values) = (
            split_hyperparameters(Pipeline.create(resolve(each), envs.env_info.behaviour))
            for each in (layers, changed)
        )
    assert jax.tree.structure(one) == jax.tree.structure(other)
    assert (other_values != values).any()


@pytest.fixture
def compiled(tmp_path):
    """A function that lists the programs compiled so far, into an empty compile cache."""

    def use_cache(folder):
        jax.config.update("jax_compilation_cache_dir", folder)
        compilation_cache.reset_cache()

    usual = jax.config.values["jax_compilation_cache_dir"]
    use_cache(str(tmp_path / "cache"))
    yield lambda: {file.name for file in tmp_path.glob("cache/*-cache")}
    use_cache(usual)


OTHER_VALUES = {
    "ppo": {"clip": 0.1, "entropy": 0.03, "gae_lambda": 0.8, "max_grad_norm": 0.3},
    "sac": {"tau": 0.1, "initial_temperature": 0.5, "target_entropy_share": 0.5},
    "dqn": {"tau": 0.1, "epsilon": 0.5, "final_epsilon": 0.2, "exploration": 0.9},
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", OTHER_VALUES)
@pytest.mark.parametrize("env", [f"{TASKS}:Doors", f"{JAX_TASKS}:JaxDoors"], ids=["host", "jax"])
def test_a_second_run_with_other_values_compiles_nothing(kind, env, compiled, tmp_path):
    settings = tiny(kind, evaluation={"every": 256}, learner={"schedule": "constant"})
    canter.train(env, steps=256, settings=settings)
    assert (programs := compiled())
    learner = OTHER_VALUES[kind] | {"learning_rate": 0.002}
    rewards = {"extrinsic": {"gamma": 0.5, "weight": 2}}
    settings = merge(settings, {"learner": learner, "rewards": rewards})
    canter.train(env, steps=256, out=tmp_path / "run", settings=settings)
    assert rows(tmp_path / "run")[-1]["policy/learning_rate"] == pytest.approx(0.002)
    assert compiled() == programs
    canter.resume(tmp_path / "run", steps=384, settings={"learner.learning_rate": 0.003})
    assert rows(tmp_path / "run")[-1]["policy/learning_rate"] == pytest.approx(0.003)
    # Only the small programs that copy the stored tape back are new.
    assert all("update_slice" in name for name in compiled() - programs)


def test_a_discount_that_rounds_to_one_leaves_a_learned_reward_finite():
    with opened(WALK, 1) as envs:
        settings = tiny(rewards={"rnd": {"gamma": 1 - 1e-9}})
        reward = new_pipeline(envs.env_info.behaviour, settings).rewards.streams["rnd"]
    assert np.isfinite(bind(*split_hyperparameters(reward)).later_steps)
