"""From a source to running environments: choosing the adapter, and where it runs."""

import inspect
import logging
from contextlib import closing
from typing import Any

import gymnasium

from canter.core.capacity import instances_that_fit
from canter.core.errors import CanterError, SettingError, UsageError
from canter.core.machine import core_count
from canter.envs.batched import BatchedEnvs
from canter.envs.compiled import CompiledEnvs, JaxEnv
from canter.envs.envpool import open_envpool
from canter.envs.group import Group, close_all
from canter.envs.gymnax import as_gymnax, make_gymnax
from canter.envs.host import HostEnvs
from canter.envs.instances import workers_agree
from canter.envs.openings import ParameterOpenings, SuppliedOpenings
from canter.envs.probes import step_seconds
from canter.envs.settings import EnvSettings
from canter.envs.source import Source, blamed_on, is_single
from canter.envs.vector import VectorEnvs
from canter.envs.workers import WorkerEnvs
from canter.tasks import is_batched, is_built_in

log = logging.getLogger(__name__)

Envs = HostEnvs | CompiledEnvs

_WORTHWHILE_SECONDS = 200e-6
"""The least work for each worker at each tick: a little more than handing a tick over costs."""


def open_envs(source: Source, count: int, *, fresh: bool = False) -> Envs:
    """`count` lanes, or as many as a vector environment has.

    An environment object serves as the first lane itself, unless `fresh` ones are asked for.
    """
    settings = source.settings
    if source.given is None and settings.backend == "envpool":
        _check_takes_options(None, source)
        refuse_settings(settings, "EnvPool", "wrappers", "action_repeat")
        return open_envpool(source.id, settings, count)
    if source.given is None and settings.backend == "gymnax":
        with blamed_on(source.label):
            return _compiled(make_gymnax(source.id, settings), source, count)
    if is_batched(source.spec) and not settings.wrappers and settings.action_repeat == 1:
        with closing(source.build()) as single:
            return BatchedEnvs(single.unwrapped, source, count)
    if source.placement == "own process":
        return WorkerEnvs(source, count, count)
    if isinstance(settings.workers, int) and settings.workers > 0 and not _is_bare_task(source):
        return WorkerEnvs(source, count, min(settings.workers, count))

    built = source.build(fresh=fresh)
    owned = fresh or not source.is_object
    if (compiled := as_jax_env(built, source)) is not None:
        return _compiled(compiled, source, count)
    if is_single(built):
        return _singles(source, built, count, owned=owned)
    if isinstance(built, gymnasium.vector.VectorEnv):
        try:
            _check_takes_options(None, source)
            refuse_settings(
                settings, "a vector environment", "wrappers", "action_repeat", "max_steps"
            )
            return VectorEnvs(built, settings, source.label, owned=owned, info=source.info)
        except BaseException:
            close_all([built] if owned else [])
            raise
    raise UsageError(
        f"{source.label} gave {type(built).__name__}, which is not an environment. Return a "
        "subclass of gymnasium.Env or gymnasium.vector.VectorEnv, or a PettingZoo or JAX one."
    )


def as_jax_env(built: Any, source: Source) -> JaxEnv | None:
    """What `source` has built, if it can be compiled with the learner."""
    if isinstance(built, gymnasium.Env | gymnasium.vector.VectorEnv):
        return built.unwrapped.task if _is_bare_task(source) else None  # type: ignore[union-attr]
    env = as_gymnax(built, source.settings) or built
    is_pure = isinstance(env, JaxEnv) and len(inspect.signature(env.step).parameters) >= 3
    return env if is_pure else None


def _is_bare_task(source: Source) -> bool:
    return is_built_in(source.spec) and not source.settings.wrappers


def _singles(source: Source, first: gymnasium.Env, count: int, *, owned: bool) -> HostEnvs:
    settings, envs = source.settings, [first]
    try:
        _check_takes_options(_reader_of_options(first, source), source)
        # Timing takes random actions, which `restore: false` rules out, and uses an instance up.
        if (
            settings.workers == "auto"
            and settings.restore
            and owned
            and min(core_count(), count) > 1
        ):
            envs.append(source.build())
            workers = useful_workers(step_seconds(envs[-1]), count, core_count())
            close_all([envs.pop()])
            if workers and (spread := _try_workers(source, count, workers)):
                close_all(envs)
                return spread
        for _ in instances_that_fit(count - len(envs)):
            envs.append(source.build())
        return Group(envs, source, borrowed=0 if owned else 1)
    except BaseException:
        close_all(envs if owned else envs[1:])
        raise


def _try_workers(source: Source, count: int, workers: int) -> WorkerEnvs | None:
    try:
        is_same = source.placement != "unproven" or workers_agree(source)
        return WorkerEnvs(source, count, workers) if is_same else None
    except CanterError as error:
        reason = str(error).splitlines()[-1].removesuffix(" Set it to 0.")
        log.info(f"Stepping in process, because workers cannot build {source.label}: {reason}")
        return None


def useful_workers(seconds: float, count: int, cores: int) -> int:
    """As many as can each be given a worthwhile share of steps of `seconds`; 0 if under two."""
    workers = min(cores, count, int(seconds * count / _WORTHWHILE_SECONDS))
    return workers if workers > 1 else 0


def _compiled(env: Any, source: Source, count: int) -> CompiledEnvs:
    _check_takes_options(env, source)
    if isinstance(source.openings, SuppliedOpenings):
        problem = f"{source.label} is compiled, and can take only numbers at reset. Use lessons."
        raise SettingError("curriculum.kind", problem)
    refuse_settings(source.settings, "a JAX environment", "wrappers")
    return CompiledEnvs(env, source, count)


def _reader_of_options(env: gymnasium.Env, source: Source) -> Any:
    """A built-in task's adapter passes none on, but a user's own wrapper may heed them."""
    has_own_wrapper = any(":" in wrapper.id for wrapper in source.settings.wrappers)
    base: Any = env.unwrapped
    return base.task if is_built_in(source.spec) and not has_own_wrapper else base


def _check_takes_options(env: Any, source: Source) -> None:
    """None stands for a vector environment, which resets its lanes without them."""
    if not isinstance(source.openings, ParameterOpenings | SuppliedOpenings):
        return
    accepted = inspect.signature(env.reset).parameters.values() if env else ()
    if not any(each.name == "options" or each.kind is each.VAR_KEYWORD for each in accepted):
        raise SettingError(
            "curriculum.kind",
            f"{source.label} takes no parameters at reset. This needs one Gymnasium or JAX "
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
