"""From a source to running environments: choosing the adapter, and where it runs."""

import inspect
import logging
from contextlib import closing
from typing import Any

import gymnasium

from canter.core.errors import CanterError, SettingError, UsageError
from canter.core.system.capacity import instances_that_fit
from canter.core.system.machine import core_count
from canter.envs.checks.instances import workers_agree
from canter.envs.checks.probes import step_seconds
from canter.envs.errors import blamed_on, close_all
from canter.envs.factory import EnvFactory
from canter.envs.host.base import HostEnvs
from canter.envs.host.batched import BatchedEnvs
from canter.envs.host.envpool import open_envpool
from canter.envs.host.sync_envs import SyncEnvs
from canter.envs.host.vector import VectorEnvs
from canter.envs.host.workers import WorkerEnvs
from canter.envs.jax.gymnax import as_gymnax, make_gymnax
from canter.envs.jax.jax_envs import JaxEnv, JaxEnvs
from canter.envs.kinds import is_single
from canter.envs.settings import EnvSettings
from canter.envs.starts.episode_starts import ParameterStarts, SuppliedStarts
from canter.tasks import is_batched, is_built_in

log = logging.getLogger(__name__)

Envs = HostEnvs | JaxEnvs

_WORTHWHILE_SECONDS = 200e-6
"""The least work for each worker at each tick: a little more than handing a tick over costs."""


def open_envs(factory: EnvFactory, count: int, *, fresh: bool = False) -> Envs:
    """`count` lanes, or as many as a vector environment has.

    An environment object serves as the first lane itself, unless `fresh` ones are asked for.
    """
    settings = factory.settings
    if factory.given is None and settings.backend == "envpool":
        _check_takes_options(None, factory)
        refuse_settings(settings, "EnvPool", "wrappers", "action_repeat")
        return open_envpool(factory.id, settings, count)
    if factory.given is None and settings.backend == "gymnax":
        with blamed_on(factory.label):
            return _compiled(make_gymnax(factory.id, settings), factory, count)
    if is_batched(factory.spec) and not settings.wrappers and settings.action_repeat == 1:
        with closing(factory.build()) as single:
            return BatchedEnvs(single.unwrapped, factory, count)
    if factory.placement == "own process":
        return WorkerEnvs(factory, count, count)
    if isinstance(settings.workers, int) and settings.workers > 0 and not _is_bare_task(factory):
        return WorkerEnvs(factory, count, min(settings.workers, count))

    built = factory.build(fresh=fresh)
    owned = fresh or not factory.is_object
    if (compiled := as_jax_env(built, factory)) is not None:
        return _compiled(compiled, factory, count)
    if is_single(built):
        return _singles(factory, built, count, owned=owned)
    if isinstance(built, gymnasium.vector.VectorEnv):
        try:
            _check_takes_options(None, factory)
            refuse_settings(
                settings, "a vector environment", "wrappers", "action_repeat", "max_steps"
            )
            return VectorEnvs(built, settings, factory.label, owned=owned, info=factory.info)
        except BaseException:
            close_all([built] if owned else [])
            raise
    raise UsageError(
        f"{factory.label} gave {type(built).__name__}, which is not an environment. Return a "
        "subclass of gymnasium.Env or gymnasium.vector.VectorEnv, or a PettingZoo or JAX one."
    )


def as_jax_env(built: Any, factory: EnvFactory) -> JaxEnv | None:
    """What `factory` has built, if it can be compiled with the learner."""
    if isinstance(built, gymnasium.Env | gymnasium.vector.VectorEnv):
        return built.unwrapped.task if _is_bare_task(factory) else None  # type: ignore[union-attr]
    env = as_gymnax(built, factory.settings) or built
    is_pure = isinstance(env, JaxEnv) and len(inspect.signature(env.step).parameters) >= 3
    return env if is_pure else None


def _is_bare_task(factory: EnvFactory) -> bool:
    return is_built_in(factory.spec) and not factory.settings.wrappers


def _singles(factory: EnvFactory, first: gymnasium.Env, count: int, *, owned: bool) -> HostEnvs:
    settings, envs = factory.settings, [first]
    try:
        _check_takes_options(_reader_of_options(first, factory), factory)
        # Timing takes random actions, which `restore: false` rules out, and uses an instance up.
        if (
            settings.workers == "auto"
            and settings.restore
            and owned
            and min(core_count(), count) > 1
        ):
            envs.append(factory.build())
            workers = useful_workers(step_seconds(envs[-1]), count, core_count())
            close_all([envs.pop()])
            if workers and (spread := _try_workers(factory, count, workers)):
                close_all(envs)
                return spread
        for _ in instances_that_fit(count - len(envs)):
            envs.append(factory.build())
        return SyncEnvs(envs, factory, borrowed=0 if owned else 1)
    except BaseException:
        close_all(envs if owned else envs[1:])
        raise


def _try_workers(factory: EnvFactory, count: int, workers: int) -> WorkerEnvs | None:
    try:
        is_same = factory.placement != "unproven" or workers_agree(factory)
        return WorkerEnvs(factory, count, workers) if is_same else None
    except CanterError as error:
        reason = str(error).splitlines()[-1].removesuffix(" Set it to 0.")
        log.info(f"Stepping in process, because workers cannot build {factory.label}: {reason}")
        return None


def useful_workers(seconds: float, count: int, cores: int) -> int:
    """As many as can each be given a worthwhile share of steps of `seconds`; 0 if under two."""
    workers = min(cores, count, int(seconds * count / _WORTHWHILE_SECONDS))
    return workers if workers > 1 else 0


def _compiled(env: Any, factory: EnvFactory, count: int) -> JaxEnvs:
    _check_takes_options(env, factory)
    if isinstance(factory.episode_starts, SuppliedStarts):
        problem = f"{factory.label} is compiled, and can take only numbers at reset. Use lessons."
        raise SettingError("curriculum.kind", problem)
    refuse_settings(factory.settings, "a JAX environment", "wrappers")
    return JaxEnvs(env, factory, count)


def _reader_of_options(env: gymnasium.Env, factory: EnvFactory) -> Any:
    """A built-in task's adapter passes none on, but a user's own wrapper may heed them."""
    has_own_wrapper = any(":" in wrapper.id for wrapper in factory.settings.wrappers)
    base: Any = env.unwrapped
    return base.task if is_built_in(factory.spec) and not has_own_wrapper else base


def _check_takes_options(env: Any, factory: EnvFactory) -> None:
    """None stands for a vector environment, which resets its lanes without them."""
    if not isinstance(factory.episode_starts, ParameterStarts | SuppliedStarts):
        return
    accepted = inspect.signature(env.reset).parameters.values() if env else ()
    if not any(each.name == "options" or each.kind is each.VAR_KEYWORD for each in accepted):
        raise SettingError(
            "curriculum.kind",
            f"{factory.label} takes no parameters at reset. This needs one Gymnasium or JAX "
            "environment whose reset has an `options` argument.",
        )


def refuse_settings(settings: EnvSettings, kind: str, *names: str) -> None:
    for name in names:
        if getattr(settings, name) != EnvSettings.model_fields[name].default:
            raise SettingError(
                f"env.{name}",
                f"Canter cannot apply this inside {kind}. "
                "Build it into the environment, or give Canter a single Gymnasium environment.",
            )
