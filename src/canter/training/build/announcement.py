"""The summary that is logged when a run starts or resumes."""

import logging

from canter.config.settings import Settings
from canter.core.ranks import rank_count
from canter.envs.building.registries import atari_spec
from canter.envs.multiagent.base import BehaviourInfo
from canter.learners.settings import LearnerSettings
from canter.networks.settings import InputSettings, NetworkSettings
from canter.training.build.learner_advice import expected_step_interval, slow_steps_advice
from canter.training.build.parts import JobParts
from canter.training.build.placement import describe_devices
from canter.training.selection import reward_threshold

log = logging.getLogger(__name__)


def announce(parts: JobParts, *, is_resumed: bool = False) -> None:
    """Log the job's method, stopping rule, environments, devices, sizes and inputs."""
    settings, env_info = parts.settings, parts.env_info
    goal = f"{settings.total_steps:,} steps"
    threshold, limit = reward_threshold(parts.evaluation_info, settings), _shortened_limit(parts)
    if threshold is not None and not limit:
        goal = f"an evaluation reaches {threshold:g}, or {goal}"
    lines = [f"{env_info.label}: {_method(settings)}, seed {settings.seed}, until {goal}"]
    if limit:
        lines += [
            f"episodes are cut after {limit:,} steps, before the task's own limit, "
            "so the best agent is picked in whole ones"
        ]
    lines += _evaluation(settings)
    if parts.envs:
        count, masks = parts.envs.lanes, ", with action masks" * env_info.behaviour.masked
        noun = "agent" if isinstance(parts.envs, BehaviourInfo) else "environment"
        lines += [f"{count} {noun}{'s' * (count > 1)} {parts.envs.placement}{masks}"]
        lines[-1] += ", on each rank" * (rank_count() > 1)
    if atari := env_info.behaviour.atari:
        lines += [f"Atari: {atari}; returns are whole games' scores"]
    elif settings.env.backend == "gymnasium" and settings.env.id and atari_spec(settings.env.id):
        lines += ["Atari: the standard preprocessing is off; it needs env.backend ale"]
    lines += [describe_devices(parts.shards, parts.actor), _sizes(settings)]
    if parts.envs and list(settings.streams) != ["extrinsic"]:
        streams = settings.streams.items()
        lines += ["rewards: " + ", ".join(f"{name} times {x.weight:g}" for name, x in streams)]
    lines += [f"{key}: {tape}" for key, tape in parts.demonstrations.tapes.items()]
    if not (parts.envs or settings.env.id or settings.evaluation.every):
        lines += ["there are no evaluations, nor estimates from held-out steps"]
    plan = parts.pipeline.policy.preprocessor.plan
    lines += [str(x) for x in plan if x.form != "vector" or _is_customised(x.settings)]
    advice = slow_steps_advice(parts, expected_step_interval(parts))
    if advice and not is_resumed:  # A resume keeps its learner.
        lines += [advice]
    log.info("\n  ".join(lines))


def _evaluation(settings: Settings) -> list[str]:
    """Lines on how the best agent is picked, if that is not as by default."""
    evaluation, lines = settings.evaluation, []
    if evaluation.env and evaluation.every:
        keys = ["environment"] if evaluation.has_own_env else list(evaluation.env)
        lines += [f"evaluations have their own {' and '.join(keys)}"]
    if not evaluation.goes_by_return:
        extreme = "highest" if evaluation.goal == "max" else "lowest"
        lines += [f"the best agent is the one with the {extreme} {evaluation.metric}"]
    return lines


def _shortened_limit(parts: JobParts) -> int | None:
    """Return the length at which evaluations cut episodes, if it is below the task's own limit.

    Returns None otherwise, and for a run that does not evaluate.
    """
    env_info, evaluation = parts.evaluation_info, parts.settings.evaluation
    if not (evaluation.every and env_info.max_steps):
        return None
    limit = min(env_info.max_steps, evaluation.max_steps or env_info.max_steps)
    return limit if limit < (env_info.own_limit or env_info.max_steps) else None


def _method(settings: Settings) -> str:
    method = settings.learner.kind
    if settings.hindsight and settings.relabels:
        method += f" with {settings.hindsight.strategy} hindsight"
    method += " with self-play" * bool(settings.self_play)
    return method + (f", {settings.curriculum.kind} curriculum" if settings.curriculum else "")


def _sizes(settings: Settings) -> str:
    learner, network = settings.learner, settings.network
    critics = f", critics with {_layers(network.for_critic)}" if network.critic else ""
    return (
        f"{_layers(network)}{critics}, rollout {learner.rollout}, "
        f"batch {learner.batch}, learning rate {_rate(learner)}, "
        f"gamma {settings.rewards['extrinsic'].gamma:g}"
    )


def _rate(learner: LearnerSettings) -> str:
    if isinstance(learner.schedule, str):
        return f"{learner.learning_rate:g}"
    return f"{learner.schedule[0][1]:g} to {learner.schedule[-1][1]:g} by the schedule's points"


def _layers(network: NetworkSettings) -> str:
    widths = "x".join(map(str, network.hidden))
    kind = "residual blocks" if network.residual else f"{network.activation} layers"
    layers = f"{kind} of {widths}" if widths else "no hidden layers"
    return f"an LSTM of {network.memory}, " * bool(network.memory) + layers


def _is_customised(settings: InputSettings) -> bool:
    return settings not in (InputSettings(), InputSettings(kind="vector"))
