"""Telling the user of a slow environment that a replay learner would need fewer steps."""

from canter.config.settings import problem_of
from canter.core.system.machine import core_count
from canter.envs.host.sync_envs import SyncEnvs
from canter.envs.host.workers import WorkerEnvs
from canter.training.build.parts import JobParts

_SLOW_SECONDS = 2e-3
"""Steps that come further apart than this are slow: a million of them take over half an hour."""


def expected_step_interval(parts: JobParts) -> float | None:
    """The seconds between steps, by the timing that `env.workers: auto` took, or None if none."""
    envs = parts.envs
    if not isinstance(envs, SyncEnvs | WorkerEnvs) or envs.step_seconds is None:
        return None
    in_parallel = min(envs.workers, core_count()) if isinstance(envs, WorkerEnvs) else 1
    return envs.step_seconds / in_parallel


def slow_steps_advice(parts: JobParts, interval: float | None) -> str | None:
    """A line that recommends SAC or DQN to a PPO run with slow steps, or None for any other run.

    `interval` is the seconds between steps, over all of the run's environments, if that is known.
    """
    settings, behaviour = parts.settings, parts.env_info.behaviour
    if settings.learner.kind != "ppo" or interval is None or interval <= _SLOW_SECONDS:
        return None
    # SAC cannot take unbounded actions, and a warm start's weights may suit only their own learner.
    if behaviour.codec.unbounded or settings.warm_start:
        return None
    # With memory or images, a replay learner's updates may cost more than the steps that it saves.
    if settings.network.has_memory or problem_of(settings, behaviour).has_images:
        return None
    kind = "sac" if behaviour.codec.continuous else "dqn"
    return (
        f"steps are slow, at one every {1000 * interval:,.1f} ms: "
        f"{kind} usually needs fewer of them than ppo"
    )
