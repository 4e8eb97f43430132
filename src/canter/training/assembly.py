"""Assembling a run's parts from its settings."""

import dataclasses
import logging
from contextlib import ExitStack, closing
from dataclasses import dataclass
from typing import Any

from canter.agent.evaluation import Evaluator, evaluation_lanes
from canter.core.behaviour import Behaviour
from canter.core.errors import SettingError
from canter.core.runtime import configure_jax
from canter.core.settings import merge
from canter.envs.group import close_all
from canter.envs.opening import Envs, open_envs
from canter.envs.source import Source
from canter.envs.workers import WorkerEnvs
from canter.experience.tape import row_bytes
from canter.learners.kinds import LEARNERS
from canter.networks.settings import InputSettings
from canter.training.coach import Coach, open_curriculum
from canter.training.draft import Draft, Values
from canter.training.goal_defaults import goal_defaults
from canter.training.memory import DEFAULT_BUDGET, check_replay_fits
from canter.training.pipeline import Pipeline, problem_of
from canter.training.settings import Settings

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Parts:
    settings: Settings
    """Complete: with the defaults that depend on the environment."""
    envs: Envs
    evaluator: Evaluator | None
    pipeline: Pipeline
    coach: Coach | None


def assemble(draft: Draft, given: Any, defaults: Values, stack: ExitStack) -> Parts:
    """Open the environments, which `stack` then closes, and build a learner that fits them."""
    configure_jax()
    source = Source.find(draft.provisional(defaults).env, given)
    stack.callback(close_all, [] if source.is_object else source.spare)
    defaults = merge(goal_defaults(draft, defaults, source), defaults)
    if source.is_object:
        # An object may be a robot or hold a connection, so it is copied only on request.
        defaults = merge(defaults, {"env": {"count": 1}, "evaluation": {"every": 0}})
        if draft.get("evaluation"):
            defaults["evaluation"] = {}
    settings = draft.resolve(defaults)
    curriculum, openings = None, None
    if settings.curriculum:
        curriculum, openings = open_curriculum(settings.curriculum, source, stack)
    info = settings.hindsight.info if settings.hindsight and settings.relabels else None
    training = dataclasses.replace(source, info=info, openings=openings)
    envs = stack.enter_context(closing(open_envs(training, settings.env.count)))
    if draft.get("env.count") is not None and envs.lanes != settings.env.count:
        problem = (
            f"{source.label} is a vector of {envs.lanes} environments, and sets its own count."
        )
        raise SettingError("env.count", problem)
    settings = _fitted(draft, merge(defaults, {"env": {"count": envs.lanes}}), envs.task.behaviour)
    pipeline = Pipeline.create(settings, envs.task.behaviour, envs.task.info)
    _check_replay(settings, pipeline)
    evaluator = None
    if settings.evaluation.every != 0:
        lanes = evaluation_lanes(settings.evaluation.episodes, envs.lanes)
        workers = envs.workers if isinstance(envs, WorkerEnvs) else 0
        placed = dataclasses.replace(
            source, settings=source.settings.model_copy(update={"workers": workers})
        )
        evaluation_envs = stack.enter_context(closing(open_envs(placed, lanes, fresh=True)))
        evaluator = Evaluator(evaluation_envs, settings.evaluation.max_steps)
    coach = Coach(curriculum, settings) if curriculum else None
    return Parts(settings, envs, evaluator, pipeline, coach)


def announce(parts: Parts) -> None:
    """Say what was picked."""
    settings, task = parts.settings, parts.envs.task
    learner, network = settings.learner, settings.network
    goal = f"{settings.total_steps:,} steps"
    if settings.steps is None and task.reward_threshold is not None and parts.evaluator:
        goal = f"an evaluation reaches {task.reward_threshold:g}, or {goal}"
    layers = "x".join(map(str, network.hidden)) or "no"
    memory = f"an LSTM of {network.memory}, " * bool(network.memory)
    plan = parts.pipeline.policy.preprocessor.plan
    notable = [each for each in plan if each.form != "vector" or each.settings != InputSettings()]
    additions = (
        f" with {settings.hindsight.strategy} hindsight"
        if settings.hindsight and settings.relabels
        else ""
    )
    additions += f", {settings.curriculum.kind} curriculum" if settings.curriculum else ""
    log.info(
        f"{task.label}: {learner.kind}{additions}, seed {settings.seed}, until {goal}\n"
        f"  {settings.env.count} environment{'s' * (settings.env.count > 1)} {parts.envs.placement}"
        f"{', with action masks' * task.behaviour.masked}\n"
        f"  {memory}{layers} {network.activation} layers, rollout {learner.rollout}, "
        f"batch {learner.batch}, learning rate {learner.learning_rate:g}, "
        f"gamma {settings.rewards.extrinsic.gamma:g}" + "".join(f"\n  {each}" for each in notable)
    )


def _fitted(draft: Draft, defaults: Values, behaviour: Behaviour) -> Settings:
    """With the defaults that depend on the spaces, the network and the number of lanes."""
    settings = draft.resolve(defaults)
    fitted = LEARNERS[settings.learner.kind].defaults_for(problem_of(settings, behaviour))
    if "inputs" in defaults.get("network", {}):  # A warm start's weights read them as they are.
        fitted.get("network", {}).pop("inputs", None)
    fitted = merge(fitted, _room_for_sequences(draft, draft.resolve(merge(fitted, defaults))))
    settings = draft.resolve(merge(fitted, defaults))
    if not settings.replay:
        return settings
    layout = Pipeline.create(settings, behaviour, blank=True).row_layout
    size = min(settings.replay.size, DEFAULT_BUDGET // row_bytes(layout))
    return draft.resolve(merge(fitted, {"replay": {"size": size}}, defaults))


def _room_for_sequences(draft: Draft, settings: Settings) -> Values:
    """Defaults under which a training window is as long as `network.sequence` says."""
    if not settings.network.memory:
        return {}
    learner, sequence = settings.learner, settings.network.sequence
    windows_in = {"batch": 4} if settings.replay else {"batch": 4, "rollout": 1}
    for name in (name for name in windows_in if draft.get(f"learner.{name}") is not None):
        if (limit := getattr(learner, name)) < sequence and draft.get("network.sequence"):
            problem = f"a window cannot be longer than learner.{name}, {limit}. Change either."
            raise SettingError("network.sequence", problem)
        sequence = min(sequence, limit)
    sizes = {name: max(getattr(learner, name), n * sequence) for name, n in windows_in.items()}
    return {"network": {"sequence": sequence}, "learner": sizes}


def _check_replay(settings: Settings, pipeline: Pipeline) -> None:
    if replay := settings.replay:
        window = replay.n_step + sum(settings.network.window) + settings.env.frame_stack - 1
        if replay.size < (least := settings.env.count * window):
            problem = f"each environment needs a window of {window} rows. Raise it to {least:,}."
            raise SettingError("replay.size", problem)
        check_replay_fits(replay.size, row_bytes(pipeline.row_layout))
