"""A user's program, which calls on what Canter 0.2.0 added to the interface. It never changes."""

import math

import gymnasium
import numpy as np

import canter


def make(g=10.0):
    return gymnasium.make("Pendulum-v1", max_episode_steps=10, g=g)


small = {"network.hidden": [4], "evaluation": {"every": 64, "episodes": 2, "patience": 5}}
small |= {"learner": {"rollout": 16, "batch": 16, "schedule": [[0, 3e-4], [128, 1e-4]]}}
first = canter.train(make, steps=64, settings=small, envs=2, eval_env=lambda: make(g=9.0))
agent = canter.resume(first, steps=128)
assert [row["step"] for row in agent.history if "eval/mean_return" in row] == [64, 128]
assert canter.evaluate(agent, make, episodes=2).cut == 0
canter.make_report(agent).save("agent.html")
assert len(canter.train(make, steps=32, settings=small, envs=2, seeds=2)) == 2

rng = np.random.default_rng(0)
log = {
    "seen": rng.uniform(-1, 1, (200, 3)),
    "torque": rng.uniform(-1.5, 1.5, 200),
    "paid": rng.random(200),
    "day": np.arange(200) // 10,
}
data = {"observation": "seen", "action": "torque", "reward": "paid", "episode": "day"}
settings = {"data": data, "network.hidden": [4], "learner": {"beta": 1, "expectile": 0.8}}
learned = canter.train(log, steps="8k", settings=settings, out="offline")
assert learned.provenance.learner == "iql"
assert math.isfinite(learned.history[-1]["eval/estimated_return"])

estimate = canter.estimate(canter.load("offline", latest=True), log, settings={"data": data})
assert isinstance(estimate, canter.Estimate) and estimate.action_disagreement is None
assert 0 < estimate.logged_return < 9 and 0 <= estimate.estimated_return <= 9
assert 0 < estimate.action_distance < 1

online = {"learner": {"warmup": 32, "batch": 8}, "replay": {"demo_share": 0.25, "anchor": 1}}
assert (
    canter.train(make, steps=96, warm_start="offline", settings=online).provenance.learner == "sac"
)

action, _ = canter.load("runs/words").act({"x": 0.5, "mode": "eco"})
assert -1 <= action["torque"] <= 1 and action["gear"] in ("low", "high")
