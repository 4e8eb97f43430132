"""Switching off Gymnasium's normalising wrappers, so that the agent's own normalisers do their job.

A wrapper's statistics differ from instance to instance, and are in no checkpoint and no export.
The wrappers outside a normaliser were written for normalised values and now get raw ones, so each
must be one that does the same to both.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import gymnasium
import numpy as np
from gymnasium import vector, wrappers

from canter.core.errors import UsageError
from canter.envs.chains import Overrides, is_users

Signal = Literal["observation", "reward"]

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
_SAMPLES = np.array([-1e9, -3e3, -3, -0.25, 0, 0.25, 3, 3e3, 1e9])


def switch_off_normalizers(
    layers: Sequence[Any], overrides: Overrides, beneath: frozenset[Signal] = frozenset()
) -> tuple[frozenset[Signal], list[Any]]:
    """Gives the signals that `layers` would have normalised, and the layers that now do nothing.

    `layers` are outermost first. `beneath` is what a vector's own environments normalised.
    """
    found, idle = set(beneath), []
    for layer in reversed(layers[:-1]):
        for signal, kinds in _NORMALIZERS.items():
            if isinstance(layer, kinds):
                found.add(signal)
            elif signal not in found or not _is_normalizers_clip(layer, signal, overrides):
                continue
            _switch_off(layer, signal, overrides)
            idle.append(layer)
    return frozenset(found), idle


def _switch_off(layer: Any, signal: Signal, overrides: Overrides) -> None:
    if signal == "reward":
        overrides.set(layer, "step", lambda action: layer.env.step(action))
    else:
        as_floats = functools.partial(np.array, dtype=np.float32)
        overrides.set(layer, str(_method_of(layer, signal)), as_floats)


def _method_of(layer: Any, signal: Signal) -> str | None:
    return next((x for kind, x in _TRANSFORMS[signal].items() if isinstance(layer, kind)), None)


def _is_normalizers_clip(layer: Any, signal: Signal, overrides: Overrides) -> bool:
    """Whether a layer outside a normaliser only clips, which the agent's normalisers do too.

    Any other layer stays. It is refused if it would treat raw values wrongly.
    """
    method = _method_of(layer, signal)
    if method and not isinstance(layer, _KEEP_VALUES):
        results = _responses(layer, method, signal)
        if results is not None and _is_clip(results):
            return True
        if results is not None and _ignores_scale(results, signal):
            return False
        if not is_users(type(layer)):
            raise _refusal(layer, signal)
    if is_users(type(layer)) and (method or is_users(type(layer).step)):
        _watch(layer, signal, overrides)
    return False


def _responses(layer: Any, method: str, signal: Signal) -> np.ndarray | None:
    """`[sample, value]`: what the layer makes of each of `_SAMPLES`. None if it fails."""
    if signal == "observation":
        shape = layer.env.observation_space.shape
    else:
        shape = (layer.num_envs,) if isinstance(layer, vector.VectorEnv) else ()
    try:
        with np.errstate(all="ignore"):
            return np.array([_flat(getattr(layer, method)(np.full(shape, x))) for x in _SAMPLES])
    except Exception:
        return None


def _is_clip(results: np.ndarray) -> bool:
    low, high = results[0], results[-1]
    is_bounded = (low > _SAMPLES[0] / 2).any() or (high < _SAMPLES[-1] / 2).any()
    is_around_zero = (low < 0).all() and (high > 0).all()
    clipped = np.clip(_SAMPLES[:, None], low, high)
    return bool(is_bounded and is_around_zero and np.allclose(results, clipped))


def _ignores_scale(results: np.ndarray, signal: Signal) -> bool:
    """Whether normalising after this function comes to the same as normalising before it."""
    zero, up, down = results[4], results[6], results[2]
    if signal == "observation":  # Any affine function.
        expected = zero + _SAMPLES[:, None] * (results[7] - zero) / _SAMPLES[7]
        return np.allclose(results, expected, rtol=1e-3, atol=1e-4)
    signs = np.where(_SAMPLES[:, None] > 0, up, down) * (_SAMPLES[:, None] != 0)
    sizes = np.abs(_SAMPLES[:, None]) / _SAMPLES[6]
    return np.allclose(results, signs * sizes, rtol=1e-3) or np.allclose(results, signs)


def _watch(layer: Any, signal: Signal, overrides: Overrides) -> None:
    """What a user's wrapper does cannot be told in advance, so each of its steps is checked."""
    inner: Callable[[Any], Any] = overrides.get(layer.env, "step")
    outer: Callable[[Any], Any] = overrides.get(layer, "step")
    index, received = int(signal == "reward"), []

    def receive(action: Any) -> Any:
        result = inner(action)
        received.append(_flat(result[index]))
        return result

    def check(action: Any) -> Any:
        received.clear()
        result = outer(action)
        given = _flat(result[index])
        if not received or np.array_equal(given, received[-1], equal_nan=True):
            return result
        if signal == "reward":  # It may hold an action for several steps.
            is_kept = np.allclose(given, np.sum(received, axis=0), equal_nan=True)
        else:  # It may add values, or begin the next episode.
            is_kept = bool(np.isin(received[-1], given).all() or np.any(result[2] | result[3]))
        if not is_kept:
            raise _refusal(layer, signal)
        return result

    overrides.set(layer.env, "step", receive)
    overrides.set(layer, "step", check)


def _flat(value: Any) -> np.ndarray:
    """A copy of all numbers in a nested value, as `float32[n]`."""
    if isinstance(value, Mapping | tuple):
        parts = value.values() if isinstance(value, Mapping) else value
        return np.concatenate([_flat(part) for part in parts])
    return np.array(value, np.float32).ravel()


def _refusal(layer: Any, signal: Signal) -> UsageError:
    name, normalizer = type(layer).__name__, f"Normalize{signal.capitalize()}"
    return UsageError(
        f"{name} changes the {signal}s that {normalizer} has normalised. Canter moves the "
        f"normalising into the agent, so that it is saved, and {name} would then get raw values. "
        f"Put {name} inside {normalizer}, or remove one of the two."
    )
