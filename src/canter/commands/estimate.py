"""`canter.estimate`, and `canter eval` with no environment: judging an agent from logged data."""

from collections.abc import Mapping

import jax.numpy as jnp

from canter.agent.agent import Agent
from canter.config.layers import SettingLayers
from canter.config.resolve import resolve
from canter.core.errors import UsageError, setting_hint
from canter.core.trees import updated
from canter.envs.env_info import EnvInfo
from canter.evaluation.estimates import Estimate, Estimator
from canter.training.build.demonstrations import fit_recordings, read_recordings


def estimate(
    agent: Agent, data: object, *, settings: Mapping[str, object] | None = None
) -> Estimate:
    """Estimate the agent's discounted return from logged episodes, by fitted Q evaluation.

    Args:
        agent: From `train`, `resume` or `load`. It may have been trained in any way.
        data: A table or a dataset with rewards, as `train` takes it. All of it is used, so it
            should be episodes that the agent was not trained on.
        settings: The `data` section for a table, and `rewards.extrinsic.gamma` if that is not 0.99.
    """
    if not isinstance(agent, Agent):
        raise UsageError(f"expected an Agent, not {type(agent).__name__}. Use canter.load first.")
    layers = SettingLayers()
    layers.add({} if settings is None else settings, "settings")
    return estimate_agent(agent, layers, data)


def estimate_agent(agent: Agent, layers: SettingLayers, data: object | None) -> Estimate:
    """Estimate `agent` from all of `data`.

    If `data` is None, `layers` are those of an offline run, whose held-out episodes are used.
    """
    if data is not None:
        kept = {key: layers.get(key) for key in ("data", "rewards.extrinsic.gamma")}
        layers = SettingLayers()
        # The episodes are shuffled, since only so many of a very long log are read.
        layers.add({"learner": {"kind": "bc", "held_out_part": "random"}}, "")
        layers.add_given(kept | {"cloning.demos": data})
    layers.add({"network.frame_padding": agent.policy.settings.frame_padding}, "")
    settings = resolve(layers)
    with layers.locating():
        recordings = read_recordings(settings)
        label, has_rewards = recordings["cloning"].label, recordings["cloning"].has_rewards
        env_info = EnvInfo(agent.behaviour, label)
        demos = fit_recordings(recordings, settings, env_info).tapes["cloning"]
    demos = demos if data is None else updated(demos, held_from=jnp.int32(0))
    if not (has_rewards and demos.held_steps):
        lack = "holds out no steps" if has_rewards else "has no rewards"
        raise UsageError(
            f"there is no environment to play, and {label} {lack} to estimate from. Give other "
            f"data, or an environment with {setting_hint('env.id', 'ID')}."
        )
    return Estimator(demos, settings.rewards["extrinsic"].gamma).estimate(agent.policy)
