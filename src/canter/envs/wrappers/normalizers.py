"""Switching off Gymnasium's normalising wrappers, so that the agent's own normalisers do their job.

A wrapper's statistics differ from instance to instance, and are in no checkpoint and no export.
The wrappers outside a normaliser were written for normalised values and now get raw ones, so each
must treat raw and normalised values alike.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import gymnasium
import numpy as np
from gymnasium import vector, wrappers

from canter.core.errors import UsageError
from canter.core.offsets import is_wide
from canter.envs.aliases import EnvResult, GymEnv, GymWrapper
from canter.envs.wrappers import probes
from canter.envs.wrappers.layers import Overrides, is_users, wrappers_of
from canter.envs.wrappers.own_reward import is_marker
from canter.envs.wrappers.probes import Signal, flat

Bounds = tuple[np.ndarray, np.ndarray]

_NORMALIZERS: dict[Signal, tuple[type, ...]] = {
    "observation": (wrappers.NormalizeObservation, wrappers.vector.NormalizeObservation),
    "reward": (wrappers.NormalizeReward, wrappers.vector.NormalizeReward),
}
_TRANSFORMS: dict[Signal, dict[type, str]] = {
    "observation": {
        gymnasium.ObservationWrapper: "observation",
        vector.VectorObservationWrapper: "observations",
    },
    "reward": {gymnasium.RewardWrapper: "reward", vector.VectorRewardWrapper: "rewards"},
}
"""The kinds of wrapper that apply one method to the signal, with the method's name."""
_KEEP_VALUES = (wrappers.TimeAwareObservation, wrappers.DelayObservation)


@dataclass(frozen=True)
class Normalized:
    """The signals that the switched-off normalising wrappers would have normalised."""

    signals: frozenset[Signal] = frozenset()
    is_wide: bool = False
    """Whether the raw observations are declared with more precision than float32."""

    def __or__(self, other: "Normalized") -> "Normalized":
        return Normalized(self.signals | other.signals, self.is_wide or other.is_wide)


def switch_off_normalizers(
    env: GymEnv, overrides: Overrides, beneath: Normalized, *, may_copy: bool
) -> tuple[Normalized, list[GymWrapper]]:
    """Add to `overrides` what disables the normalising wrappers of `env`, and the clips after them.

    Returns the signals that they would have normalised, and the wrappers that now do nothing. For a
    vector, `beneath` holds the signals whose normalisers were disabled in its environments. If
    `may_copy` is true, copies of the user's wrappers may be stepped to probe them.
    """
    found, idle = beneath, []
    for layer in reversed(wrappers_of(env)):
        dtype = np.dtype(layer.env.observation_space.dtype or np.float32)
        for signal, kinds in _NORMALIZERS.items():
            if isinstance(layer, kinds):
                found |= Normalized(frozenset([signal]), signal == "observation" and is_wide(dtype))
            elif signal not in found.signals:
                continue
            elif not _is_normalizers_clip(layer, signal):
                if is_users(type(layer)):
                    _adapt_users_wrapper(layer, signal, overrides, may_copy=may_copy)
                elif signal == "observation" and found.is_wide:
                    _keep_precision(layer, overrides)
                continue
            _switch_off(layer, signal, overrides)
            idle.append(layer)
    return found, idle


def _switch_off(layer: GymWrapper, signal: Signal, overrides: Overrides) -> None:
    if signal == "reward":
        overrides.set(layer, "step", lambda action: layer.env.step(action))
    else:
        passed_on = functools.partial(_as_floats, shape=layer.observation_space.shape)
        overrides.set(layer, str(_method_of(layer, signal)), passed_on)


def _as_floats(values: np.ndarray, shape: tuple[int, ...] | None) -> np.ndarray:
    """A copy as floats. Float64 values stay float64 until their offset is subtracted."""
    values = np.asarray(values)
    return values.astype(np.float64 if is_wide(values.dtype) else np.float32).reshape(shape)


def _keep_precision(layer: GymWrapper, overrides: Overrides) -> None:
    """Stop one of Gymnasium's wrappers from casting to the float32 that the normaliser declares."""
    if not isinstance(layer.observation_space, gymnasium.spaces.Box):
        return
    if isinstance(layer, wrappers.FrameStackObservation):
        overrides.set(layer, "stacked_obs", np.zeros(layer.observation_space.shape))
    elif isinstance(layer, wrappers.TimeAwareObservation):
        overrides.set(layer, "_obs_postprocess_func", lambda x: np.append(x["obs"], x["time"]))
    elif not isinstance(layer, _KEEP_VALUES):
        method = _method_of(layer, "observation")
        if method and probes.keeps_order(layer, method):
            _switch_off(layer, "observation", overrides)


def _method_of(layer: GymWrapper, signal: Signal) -> str | None:
    """The name of the method by which a wrapper transforms `signal`, if it has one."""
    return next((x for kind, x in _TRANSFORMS[signal].items() if isinstance(layer, kind)), None)


def _is_normalizers_clip(layer: GymWrapper, signal: Signal) -> bool:
    """Whether a Gymnasium wrapper only clips the signal, so that it can be switched off.

    The agent's normalisers clip too. Raises a `UsageError` for a transforming wrapper that is no
    such clip and would treat raw values differently from normalised ones.
    """
    method = _method_of(layer, signal)
    if not method or isinstance(layer, _KEEP_VALUES) or is_users(type(layer)):
        return False
    results = probes.method_responses(layer, method, signal)
    if results is not None and probes.ignores_scale(results, signal):
        return False
    is_clip = results is not None and probes.is_clip(results)
    if is_clip and (signal == "reward" or probes.keeps_order(layer, method)):
        return True
    raise _refusal(layer, signal)


def _adapt_users_wrapper(
    layer: GymWrapper, signal: Signal, overrides: Overrides, *, may_copy: bool
) -> None:
    """Probe a user's wrapper outside a normaliser, and make it safe for raw values.

    If the wrapper clips the signal, `overrides` undoes the clip and keeps the rest of its work.
    Raises a `UsageError` if the wrapper depends on normalised values in any other way.
    """
    if not (_method_of(layer, signal) or any(map(is_users, (type(layer).step, type(layer).reset)))):
        return
    # A marker such as `Monitor` changes nothing, and would log the made-up episodes.
    responses = probes.step_responses(layer, signal) if may_copy and not is_marker(layer) else None
    if responses is None:
        method = _method_of(layer, signal)
        of_method = probes.method_responses(layer, method, signal) if method else None
        results = [] if of_method is None else [of_method]
    elif signal == "reward":
        results = [responses.reward]
    elif _reads_observations(layer, responses):
        raise _refusal(layer, signal, "computes its reward or an episode's end from")
    else:
        results = [responses.observation, responses.reset]
    changes = [x for x in results if not probes.is_identity(x)]
    if changes and all(probes.ignores_scale(x, signal) for x in changes):
        return
    if not all(map(probes.is_clip, changes)):
        raise _refusal(layer, signal)
    _PassThroughCheck(
        layer, signal, overrides, (changes[0][0], changes[0][-1]) if changes else None
    )


def _reads_observations(layer: GymWrapper, responses: probes.Responses) -> bool:
    """Whether the wrapper's reward or ending varies with the observation, and not by chance."""
    outcomes = np.nan_to_num(np.hstack([responses.reward, responses.ending]))
    if (outcomes == outcomes[0]).all():
        return False
    again = probes.step_responses(layer, "observation")
    return again is not None and np.array_equal(
        outcomes, np.nan_to_num(np.hstack([again.reward, again.ending]))
    )


class _PassThroughCheck:
    """Raises a `UsageError` at any step in which a user's wrapper changes the signal.

    It is needed because probes can miss cases. If `bounds` is given, the wrapper may clip to those
    bounds, and the clip is undone.
    """

    def __init__(
        self, layer: GymWrapper, signal: Signal, overrides: Overrides, bounds: Bounds | None
    ) -> None:
        self._layer, self._signal, self._bounds = layer, signal, bounds
        self._index, self._shape = int(signal == "reward"), layer.observation_space.shape
        self._received: list[np.ndarray] = []
        for name in ("step",) if signal == "reward" else ("step", "reset"):
            for owner, hook in ((layer.env, self._receive), (layer, self._check)):
                overrides.set(owner, name, functools.partial(hook, overrides.get(owner, name)))

    def _receive(
        self, method: Callable[..., EnvResult], *args: object, **kwargs: object
    ) -> EnvResult:
        result = method(*args, **kwargs)
        value = result[self._index]
        self._received.append(np.array(value) if self._bounds else flat(value))
        return result

    def _check(
        self, method: Callable[..., EnvResult], *args: object, **kwargs: object
    ) -> EnvResult:
        self._received.clear()
        result = method(*args, **kwargs)
        if not self._received:
            return result
        given, last = flat(result[self._index]), self._received[-1]
        if not self._bounds and np.array_equal(given, last, equal_nan=True):
            return result
        # The wrapper may hold an action for several steps.
        raw = np.sum(self._received, axis=0) if self._signal == "reward" else last
        if not self._is_kept(flat(raw), given):
            raise _refusal(self._layer, self._signal)
        if not self._bounds:
            return result
        if self._signal == "reward":
            return result[0], raw, *result[2:]
        return _as_floats(raw, self._shape), *result[1:]

    def _is_kept(self, raw: np.ndarray, given: np.ndarray) -> bool:
        if self._bounds:
            if not raw.shape == given.shape == self._bounds[0].shape:
                return False
            raw, given = np.clip(raw, *self._bounds), np.clip(given, *self._bounds)
        elif self._signal == "observation":  # The wrapper may add values.
            return bool(np.isin(raw[np.isfinite(raw)], given).all())
        return np.array_equal(given, raw) or np.allclose(given, raw, equal_nan=True)


def _refusal(layer: GymWrapper, signal: Signal, deed: str = "changes") -> UsageError:
    name, normalizer = type(layer).__name__, f"Normalize{signal.capitalize()}"
    return UsageError(
        f"{name} {deed} the {signal}s that {normalizer} has normalised. Canter moves the "
        f"normalising into the agent, so that it is saved, and {name} would then get raw values. "
        f"Put {name} inside {normalizer}, or remove one of the two."
    )
