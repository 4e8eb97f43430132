"""Saying what was picked for a run."""

import logging

from canter.core.ranks import rank_count
from canter.envs.scene import Role
from canter.networks.settings import InputSettings
from canter.training.assembly import Parts
from canter.training.placement import describe_devices
from canter.training.selection import reward_threshold
from canter.training.settings import Settings

log = logging.getLogger(__name__)


def announce(parts: Parts) -> None:
    settings, task = parts.settings, parts.task
    goal = f"{settings.total_steps:,} steps"
    threshold, limit = reward_threshold(task, settings), _shortened_limit(parts)
    if threshold is not None and not limit:
        goal = f"an evaluation reaches {threshold:g}, or {goal}"
    lines = [f"{task.label}: {_method(settings)}, seed {settings.seed}, until {goal}"]
    if limit:
        lines += [
            f"episodes are cut after {limit:,} steps, before the task's own limit, "
            "so the best agent is picked in whole ones"
        ]
    if parts.envs:
        count, masks = parts.envs.lanes, ", with action masks" * task.behaviour.masked
        noun = "agent" if isinstance(parts.envs, Role) else "environment"
        lines += [f"{count} {noun}{'s' * (count > 1)} {parts.envs.placement}{masks}"]
        lines[-1] += ", on each rank" * (rank_count() > 1)
    lines += [describe_devices(parts.shards, parts.actor), _sizes(settings)]
    if parts.envs and list(settings.streams) != ["extrinsic"]:
        streams = settings.streams.items()
        lines += ["rewards: " + ", ".join(f"{name} times {x.weight:g}" for name, x in streams)]
    for key, shown in parts.shown.tapes.items():
        lines += [f"{key}: {shown}"]
    plan = parts.pipeline.policy.preprocessor.plan
    lines += [str(x) for x in plan if x.form != "vector" or _says_more(x.settings)]
    log.info("\n  ".join(lines))


def _shortened_limit(parts: Parts) -> int | None:
    """The length at which evaluations cut episodes, if the task's own are longer."""
    task, evaluation = parts.task, parts.settings.evaluation
    if not (evaluation.every and task.max_steps):
        return None
    limit = min(task.max_steps, evaluation.max_steps or task.max_steps)
    return limit if limit < (task.own_limit or task.max_steps) else None


def _method(settings: Settings) -> str:
    method = settings.learner.kind
    if settings.hindsight and settings.relabels:
        method += f" with {settings.hindsight.strategy} hindsight"
    method += " with self-play" * bool(settings.self_play)
    return method + (f", {settings.curriculum.kind} curriculum" if settings.curriculum else "")


def _sizes(settings: Settings) -> str:
    learner, network = settings.learner, settings.network
    widths = "x".join(map(str, network.hidden))
    layers = f"{network.activation} layers of {widths}" if widths else "no hidden layers"
    memory = f"an LSTM of {network.memory}, " * bool(network.memory)
    return (
        f"{memory}{layers}, rollout {learner.rollout}, "
        f"batch {learner.batch}, learning rate {learner.learning_rate:g}, "
        f"gamma {settings.rewards['extrinsic'].gamma:g}"
    )


def _says_more(settings: InputSettings) -> bool:
    return settings not in (InputSettings(), InputSettings(kind="vector"))
