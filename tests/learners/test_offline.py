"""A plugin that declares itself offline."""

import jax
import pytest
from demo_tasks import Pier, diver
from helpers import demonstrate, rows

import canter
from canter import extend as x
from canter.learners.kinds import LEARNERS


class Mimic(x.Learner):
    Settings = x.OfflineLearnerSettings
    offline = True

    policy: x.Policy = x.stored("policy")
    optimiser: x.Adam = x.stored("optimiser")

    @classmethod
    def create(cls, settings, problem, policy, rng):
        return cls(policy, x.Adam(policy.weights))

    @property
    def updates(self):
        return self.optimiser.count

    def update(self, batch, progress, key):
        steps = x.Transitions.of(batch)

        def loss(weights):
            policy = self.policy.with_weights(weights)
            distribution = policy.actor.over(policy.read(steps.rows), steps.rows)
            return -x.weighted_mean(distribution.log_prob(steps.action), steps.weights)

        weights = self.policy.weights
        weights, optimiser = self.optimiser.step(weights, jax.grad(loss)(weights), 0.05)
        metrics = {"mimic/reward": x.weighted_mean(steps.total[:, 0], steps.weights)}
        return x.Update(Mimic(self.policy.with_weights(weights), optimiser), metrics)

    def assess(self, demos):
        return {"mimic/held_out_rows": demos.tape.ring.capacity - demos.held_from}


@pytest.fixture(autouse=True)
def registered(monkeypatch):
    monkeypatch.setitem(LEARNERS._parts, "mimic", Mimic)


@pytest.mark.slow
def test_an_offline_plugin_learns_from_demonstrations_and_their_raw_rewards(tmp_path):
    demos = demonstrate(tmp_path / "demos", Pier(), diver, 10)
    settings = {"network.hidden": [4], "learner.batch": 8}
    agent = canter.train(demos, "mimic", 512, out=tmp_path / "run", settings=settings)
    last = rows(tmp_path / "run")[-1]
    assert (last["step"], last["mimic/reward"]) == (512, 1)
    assert last["mimic/held_out_rows"] > 0
    assert [agent.act([place])[0] for place in (0.0, 0.4, 0.8)] == [1, 1, 1]


def test_an_offline_plugin_asks_for_demonstrations():
    with pytest.raises(canter.UsageError, match=r"cloning\.demos: name some"):
        canter.train(Pier, "mimic", 512)
