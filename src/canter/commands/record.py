"""`canter record`: writing an agent's episodes, or a run's replay, as a Minari dataset."""

import dataclasses
from contextlib import ExitStack
from pathlib import Path

import numpy as np
from gymnasium.envs.registration import EnvSpec

from canter.agent.agent import Agent
from canter.agent.file import find_agent, read_agent
from canter.collect.acting_policy import ActingPolicy
from canter.collect.episodes import Episodes
from canter.commands.evaluate import OtherPolicies, find_environment, open_runner
from canter.commands.replays import episodes_in, read_replay
from canter.config.layers import SettingLayers
from canter.core.errors import RunError, UsageError
from canter.demos.minari_files import check_free, dataset_writer
from canter.envs.factory import EnvFactory
from canter.evaluation.multiagent import SceneEpisodeRunner
from canter.evaluation.play import play_episodes
from canter.evaluation.recordings import EpisodeRecorder, episode_recording
from canter.runs.files import restore_folder


def record_agent(
    agent: Agent,
    layers: SettingLayers,
    others: OtherPolicies,
    out: Path,
    *,
    deterministic: bool,
    force: bool,
) -> Episodes:
    """Write the episodes that `score_agent` would play to the folder `out`, and return them.

    In a scene, the dataset has one episode for each life of an agent of this behaviour.
    """
    restore_folder(out.resolve() / "data")
    check_free(out, force=force)
    settings, factory = find_environment(agent, layers, None)
    evaluation, learner, step = settings.evaluation, agent.provenance.learner, agent.provenance.step
    description = f"{factory.label}, played by an agent that {learner} trained for {step:,} steps."
    with layers.locating(), ExitStack() as stack:
        runner, _ = open_runner(agent.policy, settings, factory, others, stack, keeps_info=True)
        # A scene's steps are laid out for the policy, and a single agent's for the environment.
        env_info = None if isinstance(runner, SceneEpisodeRunner) else runner.env_info
        behaviour = env_info.behaviour if env_info else agent.behaviour
        write = stack.enter_context(dataset_writer(out, _spec(factory), description))
        played = play_episodes(
            runner,
            ActingPolicy(agent.policy, deterministic=deterministic),
            evaluation.episodes,
            settings.seed,
            evaluation.max_steps,
            observers=[EpisodeRecorder(behaviour, factory.label, write)],
        )
        if not played.lengths.any():
            raise RunError(f"{factory.label} gave NaN or infinity at once, in every episode.")
    return played.at(played.lengths > 0)


def record_replay(run: Path, out: Path, *, force: bool) -> np.ndarray:
    """Write the episodes in the replay of `run` to the folder `out`, and return their returns."""
    restore_folder(out.resolve() / "data")
    check_free(out, force=force)
    policy, provenance = read_agent(find_agent(run))
    if not (tapes := read_replay(run, policy.behaviour)):
        raise UsageError(
            f"{run} has no replay. Give the folder of a run that keeps one, such as sac or dqn, "
            "with its checkpoints. Without --replay, the agent plays new episodes."
        )
    description = f"The replay of {provenance.learner} after {provenance.step:,} steps."
    returns = []
    with dataset_writer(out, None, description) as write:
        for rows in episodes_in(tapes):
            write(episode := episode_recording(policy.behaviour, run.name, rows))
            returns.append(episode.returns)
    return np.concatenate(returns)


def _spec(factory: EnvFactory) -> EnvSpec | None:
    """The spec for Minari's `recover_environment`, or None if no spec rebuilds the environment."""
    spec, settings = factory.spec, factory.settings
    is_changed = settings.wrappers or settings.drop or settings.action_repeat > 1
    if spec is None or is_changed or callable(spec.entry_point):
        return None
    limit = settings.max_steps or spec.max_episode_steps
    return dataclasses.replace(spec, kwargs=spec.kwargs | settings.kwargs, max_episode_steps=limit)
