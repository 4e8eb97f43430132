"""Several seeds from Python."""

import pytest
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
    assert weights(agents[0]) != weights(agents[1]) == weights(alone)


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
