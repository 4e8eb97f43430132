"""Reporting the failures of a user's environment, so that the message points at the user's code."""

import logging
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Protocol

import gymnasium

from canter.core.errors import CanterError, EnvError, UsageError

log = logging.getLogger(__name__)

_PACKAGE = str(Path(__file__).parents[1])


class Closable(Protocol):
    """An environment of any library."""

    def close(self) -> None: ...


def user_traceback(error: BaseException) -> str:
    """The error's traceback as text, without the frames that are Canter's own."""
    if isinstance(error, CanterError):  # Its message is already written for the user.
        return str(error)
    report = traceback.TracebackException.from_exception(error)
    report.stack[:] = [frame for frame in report.stack if not frame.filename.startswith(_PACKAGE)]
    return "".join(report.format()).rstrip()


@contextmanager
def blamed_on(label: str) -> Iterator[None]:
    """Turn an exception from the user's code into an `EnvError` that names `label`."""
    try:
        yield
    except CanterError:
        raise
    except Exception as error:
        _refuse_robotics_on_new_mujoco(error, label)
        raise EnvError(f"{label} raised\n{user_traceback(error)}") from error


def _refuse_robotics_on_new_mujoco(error: Exception, label: str) -> None:
    """Raise a `UsageError` if `error` is Gymnasium-Robotics' failure on MuJoCo 3.12 and later.

    That failure is an assertion without a message.
    """
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    is_theirs = frame.f_globals.get("__name__") == "gymnasium_robotics.utils.mujoco_utils"
    if not (is_theirs and isinstance(error, AssertionError) and "joint_type" in frame.f_locals):
        return
    version = frame.f_globals["mujoco"].__version__
    if tuple(map(int, version.split(".")[:2])) >= (3, 12):
        raise UsageError(
            f"{label} cannot be built: this gymnasium-robotics does not recognise the joint types "
            f"of mujoco 3.12 and later, and mujoco is {version}. "
            'Install an earlier one with: pip install "mujoco<3.12"'
        ) from None


@contextmanager
def attempt(what: str) -> Iterator[None]:
    """Suppress any exception from the user's code in this block, and log it at debug level.

    `what` names the work in the log. User code may raise any error, or even exit, so no narrower
    catch is possible. Use this only where the caller has a fallback, or where the run itself will
    report the same failure.
    """
    try:
        yield
    except (Exception, SystemExit) as error:
        log.debug(f"{what} failed: {error!r}")


def close_all(envs: Iterable[Closable]) -> None:
    """Close every environment. A failure is only logged, so as not to hide why a run is ending."""
    for env in (env for env in envs if hasattr(env, "close")):  # A JAX environment has none.
        try:
            env.close()
        except Exception as error:
            log.warning(f"An environment failed to close: {error!r}")


def refuse_old_gym(env: object, label: str) -> None:
    """Raise a `UsageError` for an environment of `gym`, the package that Gymnasium replaced."""
    if _is_from_gym(env) and not isinstance(env, gymnasium.Env | gymnasium.vector.VectorEnv):
        raise UsageError(
            f"{label} is written for the old 'gym' package, and Canter needs Gymnasium. To port "
            "it, use `import gymnasium as gym`, let reset(seed=None, options=None) return "
            "(observation, info), and let step return (observation, reward, terminated, "
            "truncated, info). Or wrap it in Shimmy's GymV21CompatibilityV0 or "
            "GymV26CompatibilityV0."
        )


def refuse_old_space(space: object, name: str) -> None:
    """Raise a `UsageError` for a space of the old `gym` package."""
    if _is_from_gym(space):
        kind = type(space).__name__
        raise UsageError(
            f"{name} is a {kind} space of the old 'gym' package, and Canter needs Gymnasium's. "
            f"Build it with gymnasium.spaces.{kind}, as `import gymnasium as gym` does."
        )


def _is_from_gym(value: object) -> bool:
    return any(kind.__module__.partition(".")[0] == "gym" for kind in type(value).__mro__)
