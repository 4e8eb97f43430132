"""Recording an agent's episodes as a Minari dataset."""

import dataclasses
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from gymnasium.envs.registration import EnvSpec

from canter.agent.agent import Agent
from canter.collect.acting_policy import ActingPolicy
from canter.collect.episodes import was_shortened
from canter.commands.evaluate import arena
from canter.config.layers import SettingLayers
from canter.core.errors import RunError, UsageError
from canter.core.recording import Recording
from canter.demos.minari_files import check_free, write_dataset
from canter.envs.factory import EnvFactory
from canter.evaluation.recordings import record_episodes
from canter.evaluation.scores import episode_limit
from canter.runs.files import restore_folder


def record_agent(
    agent: Agent, layers: SettingLayers, out: Path, *, deterministic: bool, force: bool
) -> tuple[np.ndarray, int]:
    """Write the episodes that an evaluation with `layers` would play.

    Gives their returns, and how many a limit ended before the task did.
    """
    restore_folder(out.resolve() / "data")
    check_free(out, force=force)
    returns: list[float] = []
    cut: list[bool] = []
    with arena(agent, layers, None, keeps_info=True) as (settings, factory, envs):
        if envs is None:
            raise UsageError(f"{factory.label} is a scene of many agents, and a dataset is of one.")
        acting_policy = ActingPolicy(agent.policy, deterministic=deterministic)
        limit = episode_limit(envs, settings.evaluation.max_steps)
        count, env_info = settings.evaluation.episodes, envs.env_info

        def episodes() -> Iterator[Recording]:
            for episode in record_episodes(envs, acting_policy, count, settings.seed, limit):
                returns.extend(episode.returns)
                length, terminal = len(episode.first) - 1, episode.terminal[-1]
                is_given_up = length >= limit and limit != env_info.max_steps and not terminal
                cut.append(
                    is_given_up or was_shortened(env_info, length, terminal, episode.ended_by)
                )
                yield episode
            if not returns:
                raise RunError(f"{factory.label} gave NaN or infinity at once, in every episode.")

        learner, step = agent.provenance.learner, agent.provenance.step
        description = (
            f"{factory.label}, played by an agent that {learner} trained for {step:,} steps."
        )
        write_dataset(out, episodes(), _spec(factory), description)
    return np.array(returns), int(sum(cut))


def _spec(factory: EnvFactory) -> EnvSpec | None:
    """For Minari's `recover_environment`, if the registry's entry is all there is to it."""
    spec, settings = factory.spec, factory.settings
    is_changed = settings.wrappers or settings.drop or settings.action_repeat > 1
    if spec is None or is_changed or callable(spec.entry_point):
        return None
    limit = settings.max_steps or spec.max_episode_steps
    return dataclasses.replace(spec, kwargs=spec.kwargs | settings.kwargs, max_episode_steps=limit)
