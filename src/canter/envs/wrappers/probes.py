"""Finding out what a wrapper does to observations or rewards, by giving it made-up values."""

import copy
import itertools
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

import gymnasium
import numpy as np
from gymnasium.vector import VectorEnv, VectorWrapper

from canter.envs.aliases import EnvResult, GymWrapper, SpaceValue
from canter.envs.errors import attempt
from canter.envs.wrappers.layers import layers_of

Signal = Literal["observation", "reward"]
"""The two things that a normalising wrapper can normalise."""

SAMPLES = np.array([-1e9, -3e3, -3, -0.25, 0, 0.25, 3, 3e3, 1e9])
"""The made-up values. Each fills a whole observation, or is a reward."""
_MAX_STEPS = 1000
"""Stops a wrapper that steps until something happens, which with made-up values never does."""


class Responses(NamedTuple):
    """A wrapper's outputs for each input in `SAMPLES`. Every field is `[sample, value]`."""

    reset: np.ndarray
    """The observation of `reset`."""
    observation: np.ndarray
    reward: np.ndarray
    ending: np.ndarray
    """`terminated` and `truncated`."""


def method_responses(layer: GymWrapper, method: str, signal: Signal) -> np.ndarray | None:
    """`[sample, value]`: the method's result for each of `SAMPLES`. None if the method fails."""
    with attempt(f"Probing {type(layer).__name__}.{method}"), np.errstate(all="ignore"):
        inputs = (np.full(_shape(layer, signal), x) for x in SAMPLES)
        return np.array([flat(getattr(layer, method)(x)) for x in inputs])
    return None


def keeps_order(layer: GymWrapper, method: str) -> bool:
    """Whether a wrapper's `method` keeps the values of a small observation, and their order.

    It may change the shape and the dtype.
    """
    shape = _shape(layer, "observation")
    ramp = np.linspace(0.01, 0.1, int(np.prod(shape)))
    given = flat(getattr(layer, method)(ramp.reshape(shape).copy()))
    return given.shape == ramp.shape and np.allclose(given, ramp, rtol=1e-6)


def step_responses(layer: GymWrapper, signal: Signal) -> Responses | None:
    """Reset and step a copy of the wrapper for each of `SAMPLES`, and return the outputs.

    Each copy wraps a fake environment that returns the sample as `signal`. Returns None if a copy
    cannot run.
    """
    with attempt(f"Probing a copy of {type(layer).__name__}"), np.errstate(all="ignore"):
        rows = [_play(layer, signal, x) for x in SAMPLES]
        return Responses(*map(np.array, zip(*rows, strict=True)))
    return None


def _play(layer: GymWrapper, signal: Signal, value: float) -> list[np.ndarray]:
    observation, reward = (value, 0.0) if signal == "observation" else (0.0, value)
    shared = {id(inner): inner for inner in layers_of(layer.env)}
    twin = copy.deepcopy(layer, shared | {id(layer.env): _stand_in(layer, observation, reward)})
    actions = copy.deepcopy(layer.action_space)
    actions.seed(0)
    first = flat(twin.reset(seed=0, options=None)[0])
    result = twin.step(actions.sample())
    return [first, flat(result[0]), flat(result[1]), flat(tuple(result[2:4]))]


class _Info(dict[str, object]):
    """An `info` with a zero under every key that a wrapper may ask for."""

    def __missing__(self, key: str) -> float:
        return 0.0


def _stand_in(layer: GymWrapper, observation: float, reward: float) -> GymWrapper:
    """A fake of `layer.env`: it has the same attributes, but returns constant values."""
    lanes, calls = _shape(layer, "reward"), itertools.count()

    def reset(**arguments: object) -> EnvResult:
        if next(calls) > _MAX_STEPS:
            raise RuntimeError("the wrapper does not return")
        return np.full(_shape(layer, "observation"), observation), _Info()

    def step(action: SpaceValue) -> EnvResult:
        seen, info = reset()
        return seen, np.full(lanes, reward)[()], *np.zeros((2, *lanes), bool), info

    inner = layer.env
    stand_in: GymWrapper
    stand_in = VectorWrapper(inner) if isinstance(inner, VectorEnv) else gymnasium.Wrapper(inner)
    vars(stand_in).update(dict.fromkeys(("render", "close"), lambda **arguments: None))
    vars(stand_in).update(reset=reset, step=step)
    return stand_in


def _shape(layer: GymWrapper, signal: Signal) -> Any:
    if signal == "observation":
        return layer.env.observation_space.shape
    return (layer.num_envs,) if isinstance(layer, VectorEnv) else ()


def is_clip(results: np.ndarray) -> bool:
    """Whether these `[sample, value]` responses are `SAMPLES`, clipped to a range around zero."""
    low, high = results[0], results[-1]
    is_bounded = (low > SAMPLES[0] / 2).any() or (high < SAMPLES[-1] / 2).any()
    is_around_zero = (low < 0).all() and (high > 0).all()
    clipped = np.clip(SAMPLES[:, None], low, high)
    return bool(is_bounded and is_around_zero and np.allclose(results, clipped))


def is_identity(results: np.ndarray) -> bool:
    """Whether these `[sample, value]` responses are `SAMPLES`, unchanged."""
    return np.allclose(results, SAMPLES[:, None])


def ignores_scale(results: np.ndarray, signal: Signal) -> bool:
    """Whether a transform with these `[sample, value]` responses is safe to apply to raw values.

    That is so for an affine function of observations. For rewards, it is so if the result depends
    only on the reward's sign, or is the reward times a factor that depends only on its sign.
    """
    zero, up, down = results[4], results[6], results[2]
    if signal == "observation":  # Any affine function.
        expected = zero + SAMPLES[:, None] * (results[7] - zero) / SAMPLES[7]
        return np.allclose(results, expected, rtol=1e-3, atol=1e-4)
    signs = np.where(SAMPLES[:, None] > 0, up, down) * (SAMPLES[:, None] != 0)
    sizes = np.abs(SAMPLES[:, None]) / SAMPLES[6]
    return np.allclose(results, signs * sizes, rtol=1e-3) or np.allclose(results, signs)


def flat(value: SpaceValue) -> np.ndarray:
    """A copy of all numbers in a nested value, as `float32[n]`."""
    if isinstance(value, Mapping | tuple):
        parts = value.values() if isinstance(value, Mapping) else value
        return np.concatenate([flat(part) for part in parts])
    return np.array(value, np.float32).ravel()
