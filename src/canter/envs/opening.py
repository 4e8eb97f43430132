"""Opening a single-agent environment: choosing its adapter, and where its instances run."""

import dataclasses
import inspect
import logging
import math
from collections.abc import Callable
from contextlib import closing

import gymnasium

from canter.core.errors import CanterError, SettingError, UsageError
from canter.core.settings import Values
from canter.core.system.capacity import instances_that_fit
from canter.core.system.machine import core_count
from canter.envs.aliases import GymEnv
from canter.envs.checks.instances import workers_agree
from canter.envs.checks.trials import step_seconds
from canter.envs.env_info import EnvInfo
from canter.envs.errors import blamed_on, close_all
from canter.envs.factory import EnvFactory
from canter.envs.host.atari import open_atari
from canter.envs.host.base import HostEnvs
from canter.envs.host.batched import BatchedEnvs
from canter.envs.host.envpool import open_envpool
from canter.envs.host.sync_envs import SyncEnvs
from canter.envs.host.vector import VectorEnvs
from canter.envs.host.workers import WorkerEnvs
from canter.envs.jax.brax import BraxEnv, make_brax, make_playground
from canter.envs.jax.gymnax import as_gymnax, make_gymnax
from canter.envs.jax.jax_envs import JaxEnv, JaxEnvs
from canter.envs.kinds import attribute_of, is_brax, is_env_object, is_single
from canter.envs.settings import EnvSettings
from canter.envs.starts.episode_starts import ParameterStarts, SuppliedStarts
from canter.tasks import is_batched, is_built_in

log = logging.getLogger(__name__)

Envs = HostEnvs | JaxEnvs

_WORKER_SECONDS = 200e-6
"""There is a worker for about each such share of a tick. Messaging one costs up to half of it."""
_QUICK_STEP_SECONDS = 25e-6
"""A task with quicker steps is often learned in about the time that starting workers takes."""
_LANES_PER_BATCH = 32
"""With fewer lanes, most of a batched simulator's step is a cost that every worker would repeat."""
_NOT_FOR_A_BATCH = {
    "wrappers": "a wrapper wraps one environment, and this is a whole batch of environments",
    "action_repeat": "a batch steps all its environments together, even one whose episode is over",
}
"""Why a vector environment, EnvPool and ale-py take none of these settings of `env`."""
_ON_THREADS = {"envpool": ("EnvPool", open_envpool), "ale": ("ale-py", open_atari)}
"""The backends that step a vector on threads of their own: each one's name, and its opener."""
COMPILED_BACKENDS: dict[str, Callable[[str, EnvSettings], JaxEnv]] = {
    "gymnax": make_gymnax,
    "brax": make_brax,
    "playground": make_playground,
}
"""The backends that are written in JAX, each with the function that builds one of its ids."""


def open_envs(factory: EnvFactory, count: int, *, fresh: bool = False) -> Envs:
    """Open `count` lanes, or as many as a vector environment has. The caller closes them.

    If the user passed an environment object, that object is the first lane. If `fresh` is true,
    only copies of it are used.
    """
    settings = factory.settings
    if factory.backend in _ON_THREADS:
        library, open_vector = _ON_THREADS[factory.backend]
        _check_takes_options(None, factory)
        _refuse_settings(factory, **_NOT_FOR_A_BATCH)
        _refuse_workers(
            factory, f"runs on {library}'s threads, which env.kwargs.num_threads counts"
        )
        return open_vector(factory.id, settings, count)
    if make := COMPILED_BACKENDS.get(factory.backend):
        with blamed_on(factory.label):
            return _open_jax(make(factory.id, settings), factory, count)
    if is_batched(factory.spec) and not settings.wrappers and settings.action_repeat == 1:
        return _open_batch(factory, count)
    if factory.placement == "own process":
        return WorkerEnvs(factory, count, count)
    given = factory.given
    may_be_single = is_single(given) if is_env_object(given) else not _is_bare_task(factory)
    if settings.asked_workers and may_be_single:  # The workers refuse any other kind.
        return WorkerEnvs(factory, count, min(settings.asked_workers, count))

    built = factory.build(fresh=fresh)
    owned = fresh or not factory.is_object
    if (jax_env := as_jax_env(built, factory)) is not None:
        return _open_jax(jax_env, factory, count)
    if is_single(built):
        return _open_singles(factory, built, count, owned=owned)
    if isinstance(built, gymnasium.vector.VectorEnv):
        try:
            _check_takes_options(None, factory)
            resets = "a vector environment resets its environments itself"
            _refuse_settings(factory, **_NOT_FOR_A_BATCH, max_steps=resets)
            _refuse_workers(factory, "is a vector, which decides itself where its lanes run")
            return VectorEnvs(built, settings, factory.label, owned=owned, info=factory.info)
        except BaseException:
            close_all([built] if owned else [])
            raise
    raise UsageError(
        f"{factory.label} gave {type(built).__name__}, which is not an environment. Return a "
        "subclass of gymnasium.Env or gymnasium.vector.VectorEnv, or a PettingZoo or JAX one."
    )


def as_jax_env(built: object, factory: EnvFactory) -> JaxEnv | None:
    """The pure-JAX environment in an instance that `factory` has built, or None if it has none."""
    if isinstance(built, GymEnv):
        return attribute_of(built.unwrapped, "task") if _is_bare_task(factory) else None
    with blamed_on(factory.label):
        env = BraxEnv(built) if is_brax(built) else as_gymnax(built, factory.settings) or built
    if isinstance(env, JaxEnv) and len(inspect.signature(env.step).parameters) >= 3:
        return env
    return None


def _is_bare_task(factory: EnvFactory) -> bool:
    """Whether this is a built-in JAX task without wrappers, so that it can be compiled."""
    return is_built_in(factory.spec) and not factory.settings.wrappers


def _open_batch(factory: EnvFactory, count: int) -> HostEnvs:
    """Open a batched simulator: here, or divided among workers if there are enough lanes.

    Here only the physics uses several threads. A worker also observes, rewards and acts.
    """
    settings, workers = factory.settings, min(factory.settings.asked_workers, count)
    if settings.workers == "auto" and not settings.kwargs.get("threads"):
        most = min(core_count(), count // _LANES_PER_BATCH)
        workers = most if most > 1 else 0
    with closing(factory.build()) as single:
        if not workers:
            return BatchedEnvs(single.unwrapped, factory, count)
        factory = factory.with_settings(kwargs=single.unwrapped.worker_kwargs)
        return WorkerEnvs(factory, count, workers, as_batches=True)


def _open_singles(
    factory: EnvFactory, first: gymnasium.Env, count: int, *, owned: bool
) -> HostEnvs:
    """Open `count` Gymnasium environments: in workers if `auto` finds that faster, else here."""
    settings, envs, seconds = factory.settings, [first], None
    try:
        # A built-in task's adapter passes no options on, but a user's own wrapper may read them.
        reads_task = is_built_in(factory.spec) and not factory.has_own_wrapper
        base = first.unwrapped
        _check_takes_options(attribute_of(base, "task") if reads_task else base, factory)
        # Timing takes random actions, which `restore: false` forbids, in an extra instance.
        may_time = settings.workers == "auto" and settings.restore and owned
        if may_time and min(core_count(), count) > 1:
            envs.append(factory.build())
            seconds = step_seconds(envs[-1])
            workers = useful_workers(seconds, count, core_count())
            close_all([envs.pop()])
            if workers and (spread := _try_workers(factory, count, workers)):
                close_all(envs)
                spread.step_seconds = seconds
                return spread
        for _ in instances_that_fit(count - len(envs)):
            envs.append(factory.build())
        here = SyncEnvs(envs, factory, borrowed=0 if owned else 1)
        here.step_seconds = seconds
        return here
    except BaseException:
        close_all(envs if owned else envs[1:])
        raise


def _try_workers(factory: EnvFactory, count: int, workers: int) -> WorkerEnvs | None:
    """Return `WorkerEnvs`, or None if workers fail or build a different environment. Logs why."""
    try:
        is_same = factory.placement != "unproven" or workers_agree(factory)
        return WorkerEnvs(factory, count, workers) if is_same else None
    except CanterError as error:
        report_failed_workers(factory, error)
        return None


def report_failed_workers(factory: EnvFactory, error: CanterError) -> None:
    """Log that `env.workers: auto` steps in process, because starting workers raised `error`."""
    log.debug(f"The workers failed: {error}")
    reason = repr(error.__cause__) if error.__cause__ else str(error).splitlines()[-1]
    log.info(f"Stepping in process, because workers cannot build {factory.label}: {reason}")


def useful_workers(seconds: float, count: int, cores: int) -> int:
    """Return how many workers to use for `count` instances whose step takes `seconds` each.

    Returns 0 if stepping in this process is expected to be as fast. The number is rounded down for
    quick steps, and up for all others.
    """
    rounded = math.floor if seconds < _QUICK_STEP_SECONDS else math.ceil
    workers = min(cores, count, rounded(seconds * count / _WORKER_SECONDS))
    return workers if workers > 1 else 0


def _open_jax(env: JaxEnv, factory: EnvFactory, count: int) -> JaxEnvs:
    _check_takes_options(env, factory)
    if isinstance(factory.episode_starts, SuppliedStarts):
        problem = f"{factory.label} is compiled, and can take only numbers at reset. Use lessons."
        raise SettingError("curriculum.kind", problem)
    _refuse_settings(
        factory, wrappers="a JAX environment is compiled, and a wrapper is Python code"
    )
    _refuse_workers(factory, "is a JAX environment, which is compiled with the learner")
    envs = JaxEnvs(env, factory, count)
    envs.env_info = dataclasses.replace(envs.env_info, inputs=_declared_inputs(env, envs.env_info))
    return envs


def _declared_inputs(env: JaxEnv, env_info: EnvInfo) -> Values | None:
    """The `network.inputs` for the entries that `env.critic_only` names, or None for no entry.

    If `env.drop` has left nothing else, the policy gets those entries too.
    """
    paths = env_info.behaviour.observation.paths.values()
    entries = {str(path[0]) for path in paths if path}
    hidden = entries.intersection(getattr(env, "critic_only", ()))
    if not hidden or hidden == entries:
        return None
    return {name: {"critic_only": True} for name in sorted(hidden)}


def _refuse_workers(factory: EnvFactory, reason: str) -> None:
    if factory.settings.asked_workers:
        problem = f"{factory.label} {reason}. It cannot use worker processes: set this to auto."
        raise SettingError("env.workers", problem)


def _check_takes_options(env: JaxEnv | gymnasium.Env | None, factory: EnvFactory) -> None:
    """Refuse a curriculum that passes `options` to a `reset` without that argument.

    `env` is None for a vector environment, whose automatic resets never take options.
    """
    if not isinstance(factory.episode_starts, ParameterStarts | SuppliedStarts):
        return
    accepted = inspect.signature(env.reset).parameters.values() if env else ()
    if not any(each.name == "options" or each.kind is each.VAR_KEYWORD for each in accepted):
        raise SettingError(
            "curriculum.kind",
            f"{factory.label} takes no parameters at reset. This needs one Gymnasium or JAX "
            "environment whose reset has an `options` argument.",
        )


def _refuse_settings(factory: EnvFactory, **reasons: str) -> None:
    """Raise a `SettingError` if any of the named `env` settings is not at its default.

    Each keyword is a setting's name, and its value is the reason that the error states.
    """
    for name, reason in reasons.items():
        if getattr(factory.settings, name) != EnvSettings.model_fields[name].default:
            raise SettingError(
                f"env.{name}",
                f"Canter cannot apply this to {factory.label}: {reason}. "
                "Build it into the environment, or give Canter a single Gymnasium environment.",
            )
