"""IQL does better than its log, in any units, and is the learner for data with rewards."""

import numpy as np
import pytest
from demo_tasks import Pier, diver
from helpers import assert_resumes_exactly, demonstrate, rows, tiny
from offline_tasks import DATA, Corridor, log_of, moves_forward
from pytest import approx

import canter

FORWARD = [True] * Corridor.LENGTH


def trained(log, steps=60_000, out=None, seed=0, **sections):
    settings = tiny("iql", data=DATA, evaluation={"every": 0}, **sections)
    return canter.train(log, steps=steps, out=out, seed=seed, settings=settings)


@pytest.mark.slow
@pytest.mark.parametrize("continuous", [False, True])
def test_a_late_reward_is_found_in_a_log_that_mostly_goes_the_other_way(continuous):
    log = log_of(Corridor(continuous), forward=0.4)
    assert moves_forward(trained(log, learner={"expectile": 0.8})) == FORWARD
    assert moves_forward(trained(log, learner={"beta": 0}))[:2] == [False, False]


@pytest.mark.slow
@pytest.mark.parametrize(("scale", "offset"), [(1e6, 0), (1e-6, 0), (1, -1000)])
def test_the_units_of_the_rewards_do_not_matter(scale, offset):
    assert moves_forward(trained(log_of(Corridor(scale=scale, offset=offset)))) == FORWARD


@pytest.mark.slow
@pytest.mark.parametrize("offset", [1, -1])
def test_a_termination_is_avoided_if_steps_pay_and_sought_if_they_cost(offset):
    agent = trained(log_of(Corridor(cliff=True, offset=offset), forward=0.5 + offset / 10))
    assert moves_forward(agent)[-1] == (offset < 0)


@pytest.mark.slow
def test_the_expectile_values_a_state_by_its_better_actions_in_the_logs_units(tmp_path):
    """From the first place the log has two steps, and the second pays 100 or 300."""
    second = np.arange(400) // 2 % 2
    log = {"place": np.arange(400) % 2, "move": second, "episode": np.arange(400) // 2}
    log |= {"reward": log["place"] * (100 + 200 * second), "ended": log["place"]}
    for expectile in (0.5, 0.9):
        run = tmp_path / str(expectile)
        trained(log, out=run, learner={"expectile": expectile, "held_out": 0})
        value = canter.load_critic(run).values([[0.0]], [0])
        assert value == approx([0.99 * (100 + 200 * expectile)], rel=0.04)


@pytest.mark.slow
def test_a_log_in_which_no_action_is_better_is_cloned():
    log = log_of(Corridor(scale=0, offset=3), forward=0.75)
    chances = np.exp(trained(log).log_prob(np.float32([[0], [1], [2], [3]]), [1] * 4))
    assert chances == approx(0.75, abs=0.12)


@pytest.mark.slow
def test_it_is_evaluated_in_an_environment_that_is_named_and_then_holds_nothing_out(tmp_path):
    settings = tiny("iql", data=DATA, cloning={"demos": log_of(Corridor())})
    settings |= {"evaluation": {"every": 30_000}, "checkpoint": {"every": 30_000}}
    canter.train(Corridor, steps=60_000, out=tmp_path, settings=settings)
    last = rows(tmp_path)[-1]
    assert last["eval/mean_return"] == 9
    assert not {"eval/estimated_return", "cloning/held_out_loss"} & last.keys()
    assert_resumes_exactly(tmp_path, Corridor)


@pytest.mark.slow
def test_data_with_rewards_gets_iql_and_other_data_is_cloned(tmp_path):
    class Unpaid(Pier):
        def step(self, action):
            observation, _, *rest = super().step(action)
            return observation, 0.0, *rest

    def learner_for(target, **settings):
        small = {"network.hidden": [4], "evaluation.every": 0}
        return canter.train(target, steps=1, settings=small | settings).provenance.learner

    log = log_of(Corridor(), episodes=3)
    assert learner_for(log, data=DATA) == "iql"
    assert learner_for(log, data=DATA | {"reward": None}) == "bc"
    assert learner_for(demonstrate(tmp_path / "paid", Pier(), diver)) == "iql"
    assert learner_for(demonstrate(tmp_path / "unpaid", Unpaid(), diver)) == "bc"


def test_data_without_rewards_is_refused():
    with pytest.raises(canter.UsageError, match=r"iql learns from rewards.*data\.reward.*use bc"):
        canter.train(
            log_of(Corridor(), episodes=3), "iql", settings={"data": DATA | {"reward": None}}
        )


@pytest.mark.parametrize(
    "flags", [["--algo=dqn"], ["--algo=dqn", "--set=env.id=CartPole-v1"], ["--algo=sac"]]
)
def test_an_online_learner_on_data_is_told_the_ways_that_work(flags, cli, tmp_path):
    result = cli("train", demonstrate(tmp_path / "demos", Pier(), diver, 1), *flags)
    assert result.code == 2
    assert all(way in result.err for way in ("leave out --algo", "--from RUN", "replay.demos"))
