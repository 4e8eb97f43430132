"""One run of Rejax's PPO, in the peers' own environment. Prints its steady rate as JSON."""

import json
import sys
import time
from typing import Any

import gymnax
import jax
import rejax


class OneFlag:
    """Rejax expects the step of an earlier gymnax, which had one flag for both kinds of end."""

    def __init__(self, env: Any) -> None:
        self.reset, self.default_params, self._step = env.reset, env.default_params, env.step
        self.observation_space, self.action_space = env.observation_space, env.action_space

    def step(self, *arguments: Any) -> tuple[Any, ...]:
        *results, terminated, truncated, info = self._step(*arguments)
        return *results, terminated | truncated, info


settings = json.loads(sys.argv[1])
settings["env"] = OneFlag(gymnax.make(settings["env"])[0])
steps = settings["total_timesteps"]
algorithm = rejax.PPO.create(**settings, eval_freq=steps, skip_initial_evaluation=True)
algorithm = algorithm.replace(eval_callback=lambda *_: ())
train = jax.jit(algorithm.train).lower(key := jax.random.PRNGKey(0)).compile()
began = time.perf_counter()
jax.block_until_ready(train(key))
print(json.dumps({"rate": steps / (time.perf_counter() - began)}))
