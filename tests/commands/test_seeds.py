"""Several seeds from Python."""

import jax
import numpy as np
import pytest
from games import Penalties
from helpers import JAX_TASKS, final_state, tiny, weights
from tasks import Walk

import canter

JAX_WALK = f"{JAX_TASKS}:JaxWalk"
TARGETS = {"host": lambda: Walk(), "jax": JAX_WALK}


@pytest.mark.slow
@pytest.mark.parametrize("kind", TARGETS)
def test_each_seed_equals_its_lone_run_and_the_callback_hears_all(kind):
    heard = []
    agents = canter.train(
        TARGETS[kind],
        steps=256,
        seed=3,
        seeds=2,
        settings=tiny(),
        callback=lambda report: heard.append((report.seed, report.step)),
    )
    assert sorted(heard) == [(3, 128), (3, 256), (4, 128), (4, 256)]
    alone = canter.train(TARGETS[kind], steps=256, seed=4, settings=tiny())
    assert weights(agents[0]) != weights(agents[1])
    if kind == "jax" and jax.default_backend() != "cpu":  # One batch of seeds rounds differently.
        for name, values in weights(alone).items():
            found, expected = (np.frombuffer(x, "f") for x in (weights(agents[1])[name], values))
            assert found == pytest.approx(expected, abs=1e-4)
    else:
        assert weights(agents[1]) == weights(alone)


@pytest.mark.slow
@pytest.mark.parametrize("kind", TARGETS)
def test_a_callback_stops_one_seed_and_all_resume_exactly(kind, tmp_path):
    target, arguments = TARGETS[kind], {"steps": 256, "seeds": 2, "settings": tiny()}
    canter.train(target, out=tmp_path / "whole", **arguments)
    agents = canter.train(target, out=tmp_path / "cut", callback=lambda x: x.seed > 0, **arguments)
    assert [agent.provenance.step for agent in agents] == [128, 256]
    agents = canter.resume(tmp_path / "cut", None if kind == "jax" else target)
    assert [agent.provenance.step for agent in agents] == [256, 256]
    for seed in ("seed-0", "seed-1"):
        assert final_state(tmp_path / "cut" / seed) == final_state(tmp_path / "whole" / seed)


@pytest.mark.slow
@pytest.mark.parametrize("kind", TARGETS)
def test_a_seed_that_fails_leaves_the_others_to_finish(kind, tmp_path):
    def callback(report):
        if report.seed == 0:
            raise canter.RunError("broken")

    with pytest.raises(canter.RunError, match=r"seed-0 failed.*canter\.resume"):
        canter.train(TARGETS[kind], "ppo", 256, 0, tmp_path, tiny(), callback, seeds=2)
    assert canter.load(tmp_path / "seed-1").provenance.step == 256


@pytest.mark.parametrize("seeds", [0, [1, 2], True, "3"])
def test_seeds_is_a_count(seeds):
    with pytest.raises(canter.UsageError, match="how many runs"):
        canter.train("CartPole-v1", seeds=seeds)


def test_without_a_folder_a_failed_seed_does_not_lose_the_others():
    def callback(report):
        if report.seed == 0:
            raise canter.RunError("broken")

    with pytest.raises(canter.RunError, match="`results`") as raised:
        canter.train(TARGETS["host"], steps=128, settings=tiny(), callback=callback, seeds=2)
    assert [x and x.provenance.step for x in raised.value.results] == [None, 128]


def test_an_interrupted_seed_names_the_folder_of_all_seeds(tmp_path, capsys):
    def callback(report):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        canter.train(TARGETS["host"], "ppo", 128, 0, tmp_path, tiny(), callback, seeds=2)
    assert f"canter.resume({str(tmp_path)!r})" in capsys.readouterr().err
    with pytest.raises(canter.UsageError, match="Pass it again"):
        canter.resume(tmp_path)


def test_seeds_of_a_scene_that_are_refused_change_nothing(tmp_path):
    with pytest.raises(canter.UsageError, match="cannot learn discrete"):
        canter.train(Penalties, "td3", out=tmp_path / "run", seeds=2)
    assert not (tmp_path / "run").exists()
    canter.train(Penalties, steps=128, out=tmp_path, settings=tiny(), seeds=2)
    before = {file: file.read_bytes() for file in tmp_path.rglob("config.yaml")}
    with pytest.raises(canter.UsageError, match="cannot change on resume"):
        canter.resume(tmp_path, steps=256, settings={"env.agents": {"*": {"behaviour": "other"}}})
    assert {file: file.read_bytes() for file in before} == before


def test_a_callback_must_be_a_function():
    with pytest.raises(canter.UsageError, match="function of a Report"):
        canter.train("CartPole-v1", callback=3)
