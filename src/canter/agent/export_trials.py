"""Random observations and masks, like the ones seen in training, for checking an exported model."""

import numpy as np

from canter.networks.inputs import InputSpec
from canter.networks.policy import Policy
from canter.networks.preprocessing import has_moments_per_frame

_SPREAD = 1.5
"""Trial values spread this many times as widely as the observations in training did."""


def trial_observations(
    policy: Policy, lanes: int, rng: np.random.Generator
) -> dict[str, np.ndarray]:
    """A random observation for each lane, by leaf. Leaves that the actor ignores are zeros."""
    leaves = policy.behaviour.observation.leaves
    values = {name: np.zeros((lanes, *leaf.shape)) for name, leaf in leaves.items()}
    values |= {spec.name: _random_leaf(policy, spec, lanes, rng) for spec in policy.seen}
    values |= {x.name: values[x.name] + values[x.origin] for x in policy.seen if x.origin}
    for name, leaf in leaves.items():
        if leaf.offset and not policy.needs_float64(name):  # The model is given float32.
            values[name] = leaf.without_offset(leaf.as_given(values[name]).astype(np.float32))
    return {name: values[name].astype(leaf.stored_dtype) for name, leaf in leaves.items()}


def trial_masks(branches: tuple[int, ...], lanes: int, rng: np.random.Generator) -> np.ndarray:
    """Random action masks `bool[lane, choice]` that allow at least one choice in each branch."""
    draws = [rng.random((lanes, size)) for size in branches]
    return np.concatenate([(x > 0.3) | (x == x.max(1, keepdims=True)) for x in draws], axis=1)


def _random_leaf(
    policy: Policy, spec: InputSpec, lanes: int, rng: np.random.Generator
) -> np.ndarray:
    leaf, shape = spec.leaf, (lanes, *spec.leaf.shape)
    low, high = (bound.reshape(leaf.shape) for bound in leaf.bounds)
    if not leaf.is_real:
        return rng.integers(low.astype(int), high.astype(int), shape, endpoint=True)
    moments = policy.preprocessor.moments.get(spec.name)
    if moments and spec.form != "image":
        newest = -1 if has_moments_per_frame(spec) else ...
        mean, deviation = np.asarray(moments.mean)[newest], np.asarray(moments.deviation)[newest]
        values = spec.scale * (mean + _SPREAD * deviation * rng.standard_normal(shape))
    else:
        # Uniform between the leaf's bounds if they are close, and otherwise near zero.
        is_bounded = high - low <= 255
        centre = np.clip(0, low, high)
        values = rng.uniform(
            np.where(is_bounded, low, centre - 1), np.where(is_bounded, high, centre + 1), shape
        )
    if spec.form == "entities" or leaf.ragged:
        if leaf.ragged:
            values[..., -1] = 1
        counts = rng.integers(leaf.shape[0], size=(lanes, 1, 1), endpoint=True)
        values *= np.arange(leaf.shape[0])[:, None] < counts
    return values
