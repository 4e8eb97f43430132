"""From an offline run into a replay learner: the policy is kept, and so is the data."""

import functools

import pytest
import yaml
from goal_tasks import Bits
from helpers import GOAL_TASKS, assert_resumes_exactly, demonstrate, rows, tiny
from offline_tasks import DATA, Corridor, log_of, moves_forward

import canter

pytestmark = pytest.mark.slow
FORWARD = [True] * Corridor.LENGTH
CASES = [("dqn", False), ("sac", False), ("sac", True), ("td3", True)]


@pytest.fixture(scope="module")
def offline(tmp_path_factory):
    @functools.cache
    def run(continuous):
        folder = tmp_path_factory.mktemp("offline")
        settings = tiny("iql", data=DATA, learner={"expectile": 0.8})
        agent = canter.train(
            log_of(Corridor(continuous)), steps=60_000, out=folder, settings=settings
        )
        assert moves_forward(agent) == FORWARD
        return folder

    return run


def online(kind, env, start, steps, out=None, **sections):
    settings = tiny(kind, **sections)
    return canter.train(env, None, steps, 0, out, settings, warm_start=start)


@pytest.mark.parametrize(("kind", "continuous"), CASES)
def test_the_anchor_holds_the_policy_while_the_new_critics_learn(kind, continuous, offline):
    """Online, the far end has become a bad place, so the offline policy is wrong."""
    env, start = functools.partial(Corridor, continuous, prize=-1), offline(continuous)

    def moves_with(anchor):
        return moves_forward(
            online(kind, env, start, 2500, replay={"demos": None, "anchor": anchor})
        )

    assert moves_with(10) == FORWARD
    assert moves_with(1e-9) != FORWARD


@pytest.mark.parametrize(("kind", "continuous"), [("dqn", False), ("sac", True)])
def test_the_data_stays_a_share_of_every_batch_and_the_run_resumes(
    kind, continuous, offline, tmp_path
):
    """Only the data knows of the prize, and it would soon be overwritten in so small a replay."""
    env = functools.partial(Corridor, continuous, prize=0)
    replay = {"size": 200, "anchor": 0, "priority": "td"}
    few = {"replay": replay, "checkpoint": {"every": 2500}, "learner": {"updates_per_step": 0.5}}
    agent = online(kind, env, offline(continuous), 3000, tmp_path, **few)
    assert moves_forward(agent)[1:] == FORWARD[1:]
    assert_resumes_exactly(tmp_path, env)
    without = online(
        kind, env, offline(continuous), 3000, **few | {"replay": replay | {"demos": None}}
    )
    assert moves_forward(without)[1:] != FORWARD[1:]


@pytest.mark.parametrize(("kind", "continuous"), [("dqn", False), ("sac", True)])
def test_with_no_settings_a_replay_learner_takes_over(kind, continuous, offline, tmp_path):
    env = functools.partial(Corridor, continuous)
    settings = {"checkpoint.every": 1200}
    agent = canter.train(
        env, steps=1500, out=tmp_path, warm_start=offline(continuous), settings=settings
    )
    replay = yaml.safe_load((tmp_path / "config.yaml").read_text())["replay"]
    assert (agent.provenance.learner, replay["demo_share"]) == (kind, 0.5)
    assert rows(tmp_path)[-1]["updates"] > 0 and rows(tmp_path)[-1]["eval/mean_return"] == 9
    assert_resumes_exactly(tmp_path, env)


def test_a_share_of_demonstrations_goes_with_hindsight_and_memory(tmp_path):
    demos = demonstrate(tmp_path, Bits(), lambda env: env.action_space.sample(), 5)
    network = {"memory": 4, "sequence": 4, "burn_in": 2}
    settings = tiny("dqn", replay={"demos": demos, "demo_share": 0.5}, network=network)
    last = canter.train(f"{GOAL_TASKS}:Bits", steps=600, settings=settings).history[-1]
    assert last["updates"] > 0 and last["critic/loss"] > 0


def test_an_anchor_needs_a_policy_to_stay_near():
    with pytest.raises(canter.UsageError, match=r"replay\.anchor: there is no policy"):
        canter.train(Corridor, "dqn", settings={"replay.anchor": 1})
