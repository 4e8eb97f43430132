"""Checking, before a run builds many instances, that each behaves as the user's own does.

Users test a single instance. Several instances may share the state of a module or a class, and a
copy of an environment object may lack what the user changed in the original.
"""

import dataclasses
import functools
import logging
from contextlib import ExitStack, closing

import gymnasium
from gymnasium import wrappers

from canter.core.errors import CanterError
from canter.core.spaces import Offsets
from canter.envs.aliases import GymEnv
from canter.envs.building.copies import copies_exactly
from canter.envs.checks.independence import behave_differently, disturb_each_other
from canter.envs.checks.offsets import find_offsets
from canter.envs.checks.trials import (
    Findings,
    examine,
    on_trial,
    random_play,
    trial_factory,
)
from canter.envs.errors import close_all
from canter.envs.factory import EnvFactory
from canter.envs.host.workers import WorkerEnvs
from canter.envs.kinds import is_game, is_single
from canter.envs.workers.pool import in_worker
from canter.envs.wrappers.layers import is_users, layers_of

log = logging.getLogger(__name__)

_KNOWN_PACKAGES = ("gymnasium.", "canter.", "ale_py.", "gymnasium_robotics.")
"""The registered environments of these packages share no state, and need no trial."""
_TAKE_FUNCTIONS = (
    wrappers.TransformObservation,
    wrappers.TransformReward,
    wrappers.TransformAction,
)
_MOST_PROCESSES = 64


def check_instances(
    factory: EnvFactory, count: int, *, may_use_processes: bool = True
) -> EnvFactory:
    """Test spare instances, and return `factory` updated with the results.

    The tests may change its `placement`, `env.masks` and `env.workers`. `count` is the number of
    instances that would be in use at a time. An environment that may be hardware is never tested:
    one with `env.restore` off, or with `max_instances`.
    """
    settings, compares = factory.settings, needs_comparison(factory, count)
    if not settings.restore or _needs_no_trial(factory):
        return factory
    if not (compares or settings.masks == "auto"):
        return factory
    examined = findings_in_worker if factory.builds_in_workers else _examine_here
    findings = examined(factory, compares=compares)
    if findings.has_late_masks:
        factory = factory.with_settings(masks="always")
    if findings.copy_differs:
        return _alone(factory, "a copy of it behaves differently", "Pass a function that builds it")
    if findings.share_state:
        return _kept_apart(factory, count, findings, may_use_processes=may_use_processes)
    is_copied_to_workers = settings.asked_workers and is_single(factory.given)
    if is_copied_to_workers and findings.are_alike and not workers_agree(factory):
        factory = factory.with_settings(workers=0)
    if not compares:
        return factory
    return dataclasses.replace(factory, placement="unproven" if findings.are_alike else "any")


def needs_comparison(factory: EnvFactory, count: int) -> bool:
    """Whether a run with `count` instances must first test that two of them are independent."""
    settings = factory.settings
    # If the user gives each instance its own process, two in one process may not work at all.
    are_apart = factory.builds_in_workers and settings.asked_workers >= settings.count
    return settings.check_instances and count > 1 and not are_apart


def needed_offsets(factory: EnvFactory) -> Offsets:
    """Return the offset for each observation leaf that is too far from zero for float32.

    The result is empty for most environments. The instance is measured where the run will build it:
    in a worker if `env.workers` is a positive number, and otherwise in this process.
    """
    if factory.is_unity or _needs_no_trial(factory):
        return {}
    if factory.spare or not factory.builds_in_workers:
        return find_offsets(factory.peek(), factory)
    measured = [x.offsets for x in factory.worker_findings.values() if x.offsets is not None]
    return measured[0] if measured else in_worker(factory, find_offsets)


def findings_in_worker(factory: EnvFactory, *, compares: bool) -> Findings:
    """Build and test an instance in a short-lived worker, and return its `Findings`.

    If `compares` is true, two instances are also compared. The result is cached in `factory`.
    """
    if compares not in factory.worker_findings:
        examine_there = functools.partial(_examine_in_worker, compares=compares)
        factory.worker_findings[compares] = in_worker(factory, examine_there)
    return factory.worker_findings[compares]


def workers_agree(factory: EnvFactory) -> bool:
    """Whether a worker builds the same environment as this process. A difference is logged.

    A worker imports modules afresh, without what the user's script has changed in them.
    """
    with _trial_worker(factory) as remote, ExitStack() as stack:
        stack.callback(close_all, [local := factory.build()])
        remote_play = random_play(remote)
        if not behave_differently(random_play(on_trial(local, factory)), remote_play):
            return True
    log.info(f"{factory.label} behaves differently in a worker process, so none is used.")
    return False


def _examine_in_worker(env: object, factory: EnvFactory, *, compares: bool) -> Findings:
    if not (is_single(env) and factory.settings.restore):
        return Findings(is_game=is_game(env))
    offsets = find_offsets(env, factory) if factory.settings.offsets is None else None
    return examine(env, factory, compares=compares)._replace(offsets=offsets)


def _examine_here(factory: EnvFactory, *, compares: bool) -> Findings:
    first = factory.peek()
    if not isinstance(first, GymEnv) or factory.max_instances or _is_known(first, factory):
        return Findings()
    compares &= not isinstance(first.unwrapped, gymnasium.vector.AsyncVectorEnv)
    factory.spare.clear()  # So that the trial builds others.
    try:
        findings = examine(first, factory, compares=compares)
    finally:
        factory.spare.append(first)
    if findings.share_state and not factory.is_object:
        close_all([factory.spare.pop()])  # Closing the others may have freed what it shares.
    return findings


def _kept_apart(
    factory: EnvFactory, count: int, findings: Findings, *, may_use_processes: bool
) -> EnvFactory:
    """Return `factory` with a placement for instances that disturb each other, and log why.

    The placement is "own process" if separate workers are allowed and cure the problem, and
    otherwise "alone".
    """
    problem, fix = "its instances disturb each other", "Keep all state in `self`"
    if not may_use_processes or count > _MOST_PROCESSES:
        return _alone(factory, problem, fix)
    try:
        with _trial_worker(factory) as one, _trial_worker(factory) as other:
            still_share = disturb_each_other(random_play(one), random_play(other))  # As in a file.
        if still_share or (findings.are_alike and not workers_agree(factory)):
            return _alone(factory, problem, fix)
    except CanterError:  # Workers cannot build it.
        return _alone(factory, problem, fix)
    log.info(f"{factory.label}: {problem}, so each gets a process of its own. {fix} to avoid that.")
    return dataclasses.replace(factory, placement="own process")


def _trial_worker(factory: EnvFactory) -> closing[WorkerEnvs]:
    return closing(WorkerEnvs(trial_factory(factory), 1, 1))


def _alone(factory: EnvFactory, problem: str, fix: str) -> EnvFactory:
    log.info(f"{factory.label}: {problem}, so only one instance is used. {fix} to allow more.")
    return dataclasses.replace(factory, placement="alone")


def _needs_no_trial(factory: EnvFactory) -> bool:
    """Whether the settings alone show that no code of the user's runs in the environment."""
    entry_point = str(factory.spec.entry_point) if factory.spec else ""
    is_known = entry_point.startswith(_KNOWN_PACKAGES) and not factory.has_own_wrapper
    return is_known or factory.backend != "gymnasium"


def _is_known(env: GymEnv, factory: EnvFactory) -> bool:
    """Whether `env` needs no trial.

    That is so if Gymnasium or Canter wrote the environment and all its wrappers and, where the
    user passed an object, a copy of that object is known to be exact.
    """
    layers = layers_of(env)
    if isinstance(layers[-1], gymnasium.vector.SyncVectorEnv):
        layers += layers_of(layers[-1].envs[0])
    if any(is_users(type(layer)) or {"step", "reset"} & vars(layer).keys() for layer in layers):
        return False
    if not factory.is_object:
        return True
    # A copied function still refers to the original's objects.
    has_function = any(type(layer) in _TAKE_FUNCTIONS for layer in layers)
    return not has_function and is_single(env) and copies_exactly(layers[-1])
