"""`canter.estimate`, and `canter eval` with no environment: judging an agent from logged data."""

from collections.abc import Mapping
from pathlib import Path

import jax.numpy as jnp

from canter.agent.agent import Agent
from canter.config.layers import SettingLayers
from canter.config.resolve import resolve
from canter.core.errors import SettingError, UsageError, for_caller, setting_hint
from canter.core.trees import updated
from canter.demos.tables.sources import is_table
from canter.envs.env_info import EnvInfo
from canter.evaluation.estimates import Estimate, Estimator
from canter.runs.folder import RunFolder
from canter.training.build.demonstrations import DemoData, fit_recordings, read_recordings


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
    own = layers if data is None else _layers_for(data, layers)
    own.add({"network.frame_padding": agent.policy.settings.frame_padding}, "")
    settings = resolve(own)
    other_data = for_caller(command="--data PATH", python="canter.estimate")
    with own.locating():
        try:
            recordings = read_recordings(settings)
        except SettingError as error:
            error.problem += f" Or give data with {other_data}." * (data is None)
            raise
        recording = recordings["cloning"]
        fitted = fit_recordings(recordings, settings, EnvInfo(agent.behaviour, recording.label))
    demos = fitted.tapes["cloning"]
    if data is not None:
        demos = updated(demos, held_from=jnp.int32(0))
    has_changed = data is None and _has_changed(layers, fitted)
    lacks = {
        "has changed since the run, whose held-out episodes are now unknown": has_changed,
        "has no rewards": not recording.has_rewards,
        "pays every step alike, and has no termination": recording.pays_alike,
        "has no held-out steps": not demos.held_steps,
    }
    if lack := next((text for text, is_so in lacks.items() if is_so), None):
        raise UsageError(
            f"nothing can be estimated, as {recording.label} {lack}. Give other data with "
            f"{other_data}, or an environment to play with {setting_hint('env.id', 'ID')}."
        )
    return Estimator(demos, settings.rewards["extrinsic"].gamma).estimate(agent.policy)


def _layers_for(data: object, given: SettingLayers) -> SettingLayers:
    """Return settings that read `data` with the columns and the discount of the `given` ones."""
    layers = SettingLayers()
    # The episodes are shuffled, since only so many of a very long log are read.
    layers.add({"learner": {"kind": "bc", "held_out_part": "random"}, "cloning.demos": data}, "")
    columns = given.get("data") if is_table(Path(str(layers.get("cloning.demos")))) else None
    gamma = "rewards.extrinsic.gamma"
    layers.add_given({"data": columns, gamma: given.get(gamma)})
    return layers


def _has_changed(layers: SettingLayers, data: DemoData) -> bool:
    """Whether `data` differs from that of the run whose `config.yaml` the `layers` hold."""
    body = RunFolder(layers.file.parent).checkpoints.newest_body() if layers.file else {}
    return body.get("demonstrations", data.checksums) != data.checksums
