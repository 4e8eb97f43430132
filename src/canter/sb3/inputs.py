"""Matching what a saved model read with the observations that an environment gives."""

import math
from dataclasses import dataclass, replace

import numpy as np
from gymnasium import spaces

from canter.core.behaviour import Behaviour
from canter.core.errors import UsageError, setting_hint
from canter.core.goals import ACHIEVED, DESIRED
from canter.core.masks import MASK_KEY
from canter.core.settings import Values
from canter.core.spaces import Leaf, Space
from canter.envs.describe import action_codec, describe_observation
from canter.envs.settings import EnvSettings
from canter.sb3.model import BY_CLONING, SavedModel
from canter.sb3.normalizer import Moments, Normalizer
from canter.sb3.spaces import is_image

_NEEDS_OFFSET = 100
"""Past this many deviations from zero, rounding a mean to float32 would change the actions."""


@dataclass(frozen=True)
class Entry:
    """One array of the observation, as SB3 read it and as Canter will."""

    key: str | None
    """Its key in the model's Dict space, or None if the space is no Dict."""
    space: spaces.Space
    """Its space in the model, with any stacked frames, and with an image's channels first."""
    name: str
    """The name of Canter's leaf, such as `observation.camera`."""
    frames: int
    channels: str | None
    """Where the environment has an image's channels, `first` or `last`. None for a vector."""
    scale: float
    moments: Moments | None
    """The statistics that it was normalised by, as `[frame, *leaf.shape]`."""
    repeats: int = 1
    """How many times the normaliser's statistics were repeated to cover `space`."""

    @property
    def is_normalized_first(self) -> bool:
        """Whether `VecNormalize` came before `VecFrameStack`, whose zeros then meant the mean."""
        return self.repeats > 1 and self.frames > 1

    @property
    def per_frame(self) -> bool:
        """Whether `VecNormalize` came after `VecFrameStack`, so each frame has its statistics."""
        return self.moments is not None and self.frames > 1 and not self.is_normalized_first

    @property
    def settings(self) -> Values:
        """Its section of `network.inputs`."""
        kind, normalize = "image" if self.channels else "vector", self.moments is not None
        return {
            "kind": kind,
            "channels": self.channels,
            "scale": self.scale,
            "normalize": normalize,
            "per_frame": self.per_frame,
        }

    @property
    def offset(self) -> np.ndarray:
        """What to subtract from one frame before it becomes float32. Usually it is all zeros.

        The zeros that begin a stack of frames stand for this value.
        """
        assert self.moments
        mean, deviation = self.moments.mean[-1], np.sqrt(self.moments.variance[-1])
        is_far = (abs(mean) > _NEEDS_OFFSET * deviation) & (not self.per_frame)
        return np.where(is_far | self.is_normalized_first, mean.astype(np.float32), 0)

    def order(self) -> np.ndarray:
        """For each of Canter's flat inputs, the index of SB3's. It is -1 where SB3 has none."""
        indices, shape = np.arange(spaces.flatdim(self.space)), self.space.shape or ()
        if isinstance(self.space, spaces.MultiBinary):  # Canter's bits are one-hot pairs.
            return np.stack([np.full_like(indices, -1), indices], axis=-1).ravel()
        if self.channels:
            return channels_last(shape)
        return (
            _by_frame(indices.reshape(shape), self.frames).ravel() if self.frames > 1 else indices
        )


def channels_last(shape: tuple[int, ...]) -> np.ndarray:
    """The flat indices of an array of `shape[channel, height, width]`, in channels-last order."""
    return np.arange(math.prod(shape)).reshape(shape).transpose(1, 2, 0).ravel()


def own_behaviour(model: SavedModel) -> Behaviour:
    """The spaces that the model declares, for an import without an environment."""
    env = EnvSettings(image_size=None)
    observation = describe_observation(model.observation_space, env, masked=False)
    action = action_codec(model.action_space).space
    return Behaviour(observation, action, masked=model.algorithm == "MaskablePPO")


def matched(
    model: SavedModel, normalizer: Normalizer, found: Behaviour, label: str, *, has_env: bool
) -> tuple[Behaviour, list[Entry]]:
    """The imported policy's behaviour, and its entries in the order in which SB3 joined them.

    `found` is the behaviour of the environment that `label` names. The result differs from it in
    its frame stack and offsets. Raises a `UsageError` if the spaces or the normaliser do not fit.
    """
    own, saved = own_behaviour(model), model.observation_space
    if own.masked and not found.masked:
        raise UsageError(
            f"{model.path} was trained with action masks, and {label} gives none. Name the "
            "environment with its ActionMasker or its `action_masks` method, as in file.py:make."
        )
    if not _are_alike(own.action, found.action):
        raise _other_spaces(model, label, own.action, found.action)
    by_key = dict(saved.spaces) if isinstance(saved, spaces.Dict) else {None: saved}
    if unknown := normalizer.observations.keys() - by_key.keys():
        raise _other_normalizer(model, f"the model has no entry {unknown.pop() or 'but a Dict'}")
    names, entries = _leaf_names(model, own.observation, found.observation, label), []
    for (key, space), (own_name, name) in zip(by_key.items(), names.items(), strict=True):
        is_picture = is_image(space) or _has_convolutions(model, key)
        leaves = own.observation.leaves[own_name], found.observation.leaves[name]
        layout = _layout(*leaves, is_picture=is_picture)
        if not (layout or _has_convolutions(model, key)):  # SB3 may have stacked it as a vector.
            layout = _layout(*leaves, is_picture=False)
        if not layout:
            raise _other_spaces(model, label, own.observation, found.observation)
        is_scaled = is_image(space) and model.policy_kwargs.get("normalize_images", True)
        entry = Entry(key, space, name, *layout, 255.0 if is_scaled else 1.0, None)
        entries.append(_with_moments(model, entry, leaves[1], normalizer.observations.get(key)))
        # Only an environment shows that there is no stack for one frame's statistics to fill.
        if has_env and entries[-1].repeats not in (1, entry.frames):
            raise _other_normalizer(model, f"its statistics are too few for a {space}")
    if len({entry.frames for entry in entries}) > 1:
        raise _other_spaces(model, label, own.observation, found.observation)
    offsets = {
        entry.name: tuple(entry.offset.ravel().tolist())
        for entry in entries
        if entry.moments and entry.offset.any() and found.observation.leaves[entry.name].is_real
        if entry.key not in (ACHIEVED, DESIRED)  # Hindsight swaps one for the other.
    }
    observation = found.observation.with_offsets(offsets)
    return replace(found, observation=observation, frame_stack=entries[0].frames), entries


def _are_alike(own: Space, found: Space) -> bool:
    """Whether two action spaces are equal, apart from their dtypes and the rounding of bounds."""
    ours, theirs = own.root, found.root
    if not (isinstance(ours, Leaf) and isinstance(theirs, Leaf)):
        return False
    is_same_kind = (ours.kind, ours.shape) == (theirs.kind, theirs.shape)
    return is_same_kind and np.allclose(ours.bounds, theirs.bounds, rtol=1e-6, atol=0)


def _leaf_names(model: SavedModel, own: Space, found: Space, label: str) -> dict[str, str]:
    """The name of the environment's leaf for each of the model's."""
    names, mask = {name: name for name in own.leaves}, f"{own.name}.{MASK_KEY}"
    if mask in own.leaves and mask not in found.leaves:
        if len(others := found.leaves.keys() - own.leaves.keys()) != 1:
            raise UsageError(
                f"{model.path} reads the entry `{MASK_KEY}` as an input, and Canter keeps that "
                "entry from the network. Wrap the environment so that it also gives a copy under "
                "any other key. The imported agent then reads the copy."
            )
        names[mask] = others.pop()
    if set(names.values()) != found.leaves.keys():
        raise _other_spaces(model, label, own, found)
    return names


def _has_convolutions(model: SavedModel, key: str | None) -> bool:
    ending = "features_extractor." + ("" if key is None else f"extractors.{key}.") + "cnn.0.weight"
    return any(name.endswith(ending) for name in model.weights)


def _layout(own: Leaf, found: Leaf, *, is_picture: bool) -> tuple[int, str | None] | None:
    """How many frames of `found` make up `own`, and where their channels are. None if none do."""
    if own.kind != "box" or found.kind != "box":
        is_same = (own.kind, own.shape) == (found.kind, found.shape)
        return (1, None) if is_same and own.choices == found.choices else None
    if not is_picture:  # VecFrameStack joins vectors along their last axis.
        if own.shape == found.shape:
            return 1, None
        frames = _multiple(own.shape[::-1], found.shape[::-1])
        return (frames, None) if frames and _repeats_bounds(own, found, frames) else None
    if own.is_real != found.is_real:
        return None
    shape = (1, *found.shape) if len(found.shape) == 2 else found.shape
    for channels, single in (("first", shape), ("last", (*shape[-1:], *shape[:-1]))):
        if frames := _multiple(own.shape, single):
            return frames, channels
    return None


def _repeats_bounds(stack: Leaf, single: Leaf, frames: int) -> bool:
    """Whether `stack` has the bounds of `single`, `frames` times each and in any order.

    This tells a stack from another environment whose observations are just a multiple as long.
    """
    # Some releases of an environment write the largest float where others write infinity.
    own, found = (np.clip(leaf.bounds, -1e30, 1e30).reshape(2, -1) for leaf in (stack, single))
    return np.allclose(np.sort(own), np.sort(np.tile(found, frames)), rtol=1e-3)


def _multiple(stack: tuple[int, ...], single: tuple[int, ...]) -> int:
    """How many arrays of shape `single` make up `stack` along the first axis, or else 0."""
    fits = stack and single and single[0] and stack[1:] == single[1:] and not stack[0] % single[0]
    return stack[0] // single[0] if fits else 0


def _by_frame(stack: np.ndarray, frames: int) -> np.ndarray:
    """Split the last axis of `stack` into `frames`, which become the first axis."""
    return np.stack(np.split(stack, frames, axis=-1)) if frames > 1 else stack[None]


def _with_moments(model: SavedModel, entry: Entry, leaf: Leaf, moments: Moments | None) -> Entry:
    if moments is None:
        return entry
    if entry.channels:
        raise UsageError(
            f"{model.path} reads images that VecNormalize standardised pixel by pixel, which "
            f"Canter cannot do. {BY_CLONING}"
        )
    # VecNormalize may come before VecFrameStack, and then has one frame's statistics.
    shape, own = entry.space.shape or (), moments.mean.shape
    repeats = 1 if own == shape else _multiple(shape[::-1], own[::-1])
    if not repeats or leaf.kind != "box":
        raise _other_normalizer(model, f"it has statistics of shape {own}, for a {entry.space}")
    mean, variance = (
        _by_frame(np.tile(x, repeats).reshape(shape), entry.frames) for x in moments[1:]
    )
    moments = Moments(moments.samples, mean, np.maximum(variance, 1e-12))
    return replace(entry, moments=moments, repeats=repeats)


def _other_spaces(model: SavedModel, label: str, own: Space, found: Space) -> UsageError:
    return UsageError(
        f"{model.path} was trained for another {own.name} space than that of {label}.\n"
        f"  model:       {own}\n  environment: {found}\n"
        "Name the environment as it was in training, with its wrappers and arguments: as "
        f"file.py:make, or as in {setting_hint('env.wrappers', ['FlattenObservation'])}."
    )


def _other_normalizer(model: SavedModel, problem: str) -> UsageError:
    return UsageError(
        f"the normaliser does not belong to {model.path}: {problem}. Give the file that was saved "
        "with this model."
    )
