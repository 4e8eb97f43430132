"""Tiny environments with Brax's and Playground's interfaces, which compile at once."""

import jax
import jax.numpy as jnp
import mujoco
from brax import envs
from ml_collections import config_dict
from mujoco import mjx
from mujoco_playground import MjxEnv, State


class Counter(envs.Env):
    """Observes its age and a number drawn at reset. It pays 1, and a positive action ends it."""

    observation_size, action_size, backend = 2, 1, "none"

    def reset(self, rng):
        seen = jnp.array([0, jax.random.uniform(rng)])
        return envs.State(None, seen, jnp.zeros(()), jnp.zeros(()), {"age": 0}, {"rng": rng})

    def step(self, state, action):
        seen, done = state.obs.at[0].add(1), jnp.float32(action[0] > 0)
        state.metrics.update(age=seen[0])  # In place, as Brax's own environments do.
        return state.replace(obs=seen, reward=jnp.ones(()), done=done)


class Guess(MjxEnv):
    """Pays for an action near `state`. The privileged state adds the ball's mass, and the age."""

    xml_path, action_size = "", 1

    def __init__(self, impl="jax", **changes):
        config = config_dict.create(ctrl_dt=0.1, sim_dt=0.1, episode_length=6, action_repeat=1)
        super().__init__(config, changes)
        self._mj_model = mujoco.MjModel.from_xml_string(
            "<mujoco><worldbody><body><joint/><geom size='1' mass='2'/></body></worldbody></mujoco>"
        )
        self._mjx_model = mjx.put_model(self._mj_model, impl=impl)

    mj_model = property(lambda self: self._mj_model)
    mjx_model = property(lambda self: self._mjx_model)

    def reset(self, rng):
        assert self.mjx_model.impl.value == "jax"
        return self._state(rng, jnp.zeros(()), jnp.zeros(()))

    def step(self, state, action):
        reward = -jnp.abs(action[0] - state.obs["state"][0])
        return self._state(state.info["rng"], state.data + 1, reward, state.info)

    def _state(self, rng, age, reward, info=()):
        rng, key = jax.random.split(rng)
        target = jax.random.uniform(key, (1,), minval=-1)
        known = jnp.array([target[0], self.mjx_model.body_mass[1], age])
        seen = {"state": target, "privileged_state": known}
        return State(age, seen, reward, jnp.zeros(()), {}, dict(info, rng=rng))
