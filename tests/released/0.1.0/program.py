"""A user's program, which calls on each part of Canter 0.1.0's interface. It never changes."""

import math
import uuid

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np

import canter
from canter import extend as x
from canter import motion


@x.register("ripples")
class Ripples(x.Encoder):
    layer: x.Dense = x.stored("layer")

    def __init__(self, shape, rng, width=4):
        self.layer = x.Dense(math.prod(shape), width, rng)

    def __call__(self, values):
        return jnp.sin(self.layer(values.reshape(len(values), -1)))


@x.export_rule(Ripples)
def export_ripples(encoder, values):
    return x.emit(encoder.layer, values.reshape(0, -1)).op("Sin")


@x.register("thrift")
class Thrift(x.Reward):
    settings: x.RewardSettings = x.static()

    @classmethod
    def create(cls, settings, context, rng):
        return cls(settings)

    def __call__(self, window):
        return -abs(window.rows.action.continuous[1:]).sum(-1)


@x.register("plain")
class Plain(x.Learner):
    class Settings(x.RolloutLearnerSettings):
        critic_weight: float = x.setting(0.5, "The weight of the critic's loss.", ge=0)

    policy: x.Policy = x.stored("policy")
    critic: x.Critic = x.stored("critic")
    optimiser: x.Adam = x.stored("optimiser")
    settings: Settings = x.static()

    @classmethod
    def create(cls, settings, problem, policy, rng):
        critic = x.Critic(policy, problem.streams, rng)
        return cls(policy, critic, x.Adam((policy.weights, critic), 1.0), settings)

    @property
    def updates(self):
        return self.optimiser.count

    @property
    def critic_trunks(self):
        return [self.critic.trunk]

    def values(self, inputs, rows, action):
        return self.critic.over(inputs, rows)

    def update(self, batch, progress, key):
        rows, samples, counted = x.Rollout.of(batch, self, self.settings).whole(self)

        def loss(weights):
            policy = self.policy.with_weights(weights[0])
            inputs = policy.read(rows)
            error = ((weights[1].over(inputs, rows) - samples.target) ** 2).mean(-1)
            gain = policy.actor.over(inputs, rows).log_prob(samples.action) * samples.advantage
            return x.weighted_mean(self.settings.critic_weight * error - gain, counted)

        before, rate = (self.policy.weights, self.critic), self.settings.rates(progress)[0]
        (actor, critic), optimiser = self.optimiser.step(before, jax.grad(loss)(before), rate)
        policy = self.policy.with_weights(actor)
        return x.Update(x.updated(self, policy=policy, critic=critic, optimiser=optimiser), {})


@x.register("patches")
class Patches(x.ImageEncoder):
    layer: x.Convolution = x.stored("layer")

    def __init__(self, shape, rng):
        self.layer = x.Convolution(shape[-1], 2, 5, rng, stride=5)

    def __call__(self, images):
        return self.layer(images).reshape(len(images), -1)


@x.register("sarsa")
class Sarsa(x.Learner):
    Settings = x.ReplayLearnerSettings

    policy: x.Policy = x.stored("policy")
    critic: x.QCritic = x.stored("critic")
    optimiser: x.Adam = x.stored("optimiser")

    @classmethod
    def create(cls, settings: x.LearnerSettings, problem: x.Problem, policy, rng):
        if problem.streams > 1:
            raise x.SettingError("rewards", "sarsa takes one.")
        critic = x.QCritic(policy, problem.streams, rng)
        return cls(policy, critic, x.Adam(critic))

    @property
    def updates(self):
        return self.optimiser.count

    def update(self, batch: x.Batch, progress, key):
        steps = x.Transitions.of(batch)

        def value(critic, rows):
            features, _ = critic.trunk(self.policy.read(rows), rows.critic_memory[0])
            return critic(
                features, steps.action.continuous, jnp.eye(3)[steps.action.discrete[:, 0]]
            )

        def loss(critic):
            errors = value(critic, steps.rows) - steps.targets(value(self.critic, steps.later))
            return x.weighted_mean((errors**2).sum(-1), steps.weights)

        critic, optimiser = self.optimiser.step(self.critic, jax.grad(loss)(self.critic), 1e-3)
        return x.Update(x.updated(self, critic=critic, optimiser=optimiser), {})


@x.register("echo")
class Echo(x.SideChannel):
    id = uuid.UUID(int=1)

    def receive(self, payload):
        self.send(payload)


def stop_half_way(report):
    report.log("mine", report.agent.act([1, 0, 0])[0][0])
    if report.metrics["step"] == report.step == 64:
        report.stop()


def make():
    return gymnasium.make("Pendulum-v1", max_episode_steps=10)


settings = {
    "learner": {"rollout": 16, "critic_weight": 1},
    "network": {"hidden": [4], "inputs": {"observation": {"kind": "ripples"}}},
    "rewards": {"thrift": {"weight": 0.1}},
    "evaluation": {"every": 64, "episodes": 2},
    "metrics": {"every": 32},
}
first = canter.train(make, "plain", 128, 1, "run", settings, stop_half_way, envs=2, progress=False)
agent = canter.resume("run", make, steps="160", settings={"learner.learning_rate": 0.01})
assert (first.provenance.step, agent.provenance.step) == (64, 160)
assert isinstance(canter.load("run", best=True, behaviour=None), canter.Agent)

seen = np.float32([[1, 0, 0], [0, 1, 2]])
action, memory = agent.act(seen[0], memory=None, mask=None, deterministic=True)
assert make().action_space.contains(action) and memory is None
agent.seed(0)
drawn = agent.act_batch(seen, deterministic=False)[0]
assert agent.log_prob(seen, drawn).shape == (2,)
assert canter.load_critic("run").values(seen, stream="thrift").shape == (2,)

agent.save("agent.safetensors")
assert canter.load("agent.safetensors").act(seen[0])[0] == action
assert agent.export("agent.onnx", target="any").action < 1e-5

score = canter.evaluate(agent, make, episodes=2, seed=3, deterministic=True)
assert isinstance(score, canter.Score) and score.success_rate is None
assert score.as_dict()["mean_return"] == score.mean_return < 0 <= score.std_return
assert len(score.returns) == score.episodes == 2

composed = canter.compose(["runs/softq", "runs/seeds/seed-1"], None, [1, 2], updates=2, seed=0)
assert composed.act([0, 0])[0].shape == (2,)

small = {"learner": {"warmup": 8, "batch": 4}, "replay.size": 100, "evaluation.every": 0}
small |= {"network": {"hidden": [4], "vision": "patches"}, "env.max_entities": 2}
assert canter.train("senses.py:Senses", "sarsa", 64, settings=small).provenance.learner == "sarsa"

echo = Echo()
echo.receive(b"hello")
assert echo.flush().endswith(b"hello")

walk = motion.generated_walk(speed=0.8)
motion.write_bvh(motion.Clip(walk.poses, loops=True).towards(1, 2), "walk.bvh")
assert math.isclose(motion.load_clip("walk.bvh", loop=False).seconds, walk.seconds, abs_tol=0.1)

try:
    canter.train(make, out="run", warm_start="agent.safetensors", force=False)
except canter.UsageError as error:
    assert isinstance(error, canter.CanterError) and not isinstance(error, canter.RunError)
else:
    raise AssertionError("a run was replaced without `force`")
