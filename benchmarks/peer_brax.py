"""One run of Brax's PPO. Prints its steady rate and its final score as JSON."""

import functools
import json
import statistics
import sys
from typing import Any

import jax
import jax.numpy as jnp
from brax import envs
from brax.training.agents.ppo import networks
from brax.training.agents.ppo import train as ppo


def replicated(tree: Any, devices: list[Any]) -> Any:
    """Brax 0.14 calls `jax.device_put_replicated`, which JAX 0.10 has removed."""
    mesh = jax.sharding.Mesh(devices, ("i",))
    stacked = jax.tree.map(lambda x: jnp.stack([x] * len(devices)), tree)
    return jax.device_put(stacked, jax.NamedSharding(mesh, jax.P("i")))


jax.device_put_replicated = replicated
settings = json.loads(sys.argv[1])
library, name = settings.pop("task").split(":")
if library == "brax":
    env = envs.get_environment(name)
    env.sys = env.sys.replace(mj_model=None)  # Brax's check of that model fails on MuJoCo 4.2.
else:
    from mujoco_playground import registry, wrapper

    env = registry.load(name, config_overrides={"impl": "jax"})  # Warp is far slower on a CPU.
    settings["wrap_env_fn"] = wrapper.wrap_for_brax_training
if hidden := settings.pop("hidden", None):
    settings["network_factory"] = functools.partial(
        networks.make_ppo_networks,
        policy_hidden_layer_sizes=hidden,
        value_hidden_layer_sizes=hidden,
    )
reports: list[dict[str, Any]] = []
ppo.train(
    env,
    **settings,
    episode_length=1000,
    normalize_observations=True,
    num_eval_envs=20,
    deterministic_eval=True,
    progress_fn=lambda step, metrics: reports.append(metrics),
)
# The first report precedes training, and the second includes compiling. None counts evaluation.
rate = statistics.harmonic_mean(float(report["training/sps"]) for report in reports[2:])
print(json.dumps({"rate": rate, "score": float(reports[-1]["eval/episode_reward"])}))
