"""Recording an agent's episodes as a Minari dataset."""

import dataclasses
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from gymnasium.envs.registration import EnvSpec

from canter.agent.agent import Agent
from canter.agent.evaluation import episode_limit
from canter.collect.chooser import Chooser
from canter.collect.episodes import was_shortened
from canter.collect.recordings import record_episodes
from canter.core.errors import RunError, UsageError
from canter.core.recording import Recording
from canter.demos.minari_files import check_free, write_dataset
from canter.envs.source import Source
from canter.runs.files import restore_folder
from canter.training.draft import Draft
from canter.training.scoring import arena


def record_agent(
    agent: Agent, draft: Draft, out: Path, *, deterministic: bool, force: bool
) -> tuple[np.ndarray, int]:
    """Write the episodes that an evaluation with `draft` would play.

    Gives their returns, and how many a limit ended before the task did.
    """
    restore_folder(out.resolve() / "data")
    check_free(out, force=force)
    returns: list[float] = []
    cut: list[bool] = []
    with arena(agent, draft, None, keeps_info=True) as (settings, source, envs):
        if envs is None:
            raise UsageError(f"{source.label} is a scene of many agents, and a dataset is of one.")
        chooser = Chooser(agent.policy, deterministic=deterministic)
        limit = episode_limit(envs, settings.evaluation.max_steps)
        count, task = settings.evaluation.episodes, envs.task

        def episodes() -> Iterator[Recording]:
            for episode in record_episodes(envs, chooser, count, settings.seed, limit):
                returns.extend(episode.returns)
                length, terminal = len(episode.first) - 1, episode.terminal[-1]
                is_given_up = length >= limit and limit != task.max_steps and not terminal
                cut.append(is_given_up or was_shortened(task, length, terminal, episode.ended_by))
                yield episode
            if not returns:
                raise RunError(f"{source.label} gave NaN or infinity at once, in every episode.")

        learner, step = agent.provenance.learner, agent.provenance.step
        description = (
            f"{source.label}, played by an agent that {learner} trained for {step:,} steps."
        )
        write_dataset(out, episodes(), _spec(source), description)
    return np.array(returns), int(sum(cut))


def _spec(source: Source) -> EnvSpec | None:
    """For Minari's `recover_environment`, if the registry's entry is all there is to it."""
    spec, settings = source.spec, source.settings
    is_changed = settings.wrappers or settings.drop or settings.action_repeat > 1
    if spec is None or is_changed or callable(spec.entry_point):
        return None
    limit = settings.max_steps or spec.max_episode_steps
    return dataclasses.replace(spec, kwargs=spec.kwargs | settings.kwargs, max_episode_steps=limit)
