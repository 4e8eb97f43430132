"""Translating between Gymnasium's spaces and Canter's `Space` and `Behaviour`."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from gymnasium import spaces
from numpy.typing import ArrayLike

from canter.core.actions import ActionCodec
from canter.core.behaviour import Behaviour
from canter.core.errors import SettingError, UsageError, suggest
from canter.core.masks import MASK_KEY
from canter.core.spaces import Bounds, Key, Leaf, Nest, Offsets, Space
from canter.envs.errors import refuse_old_space
from canter.envs.missions import is_fixed_mission, is_mission, mission_leaf
from canter.envs.narrowing import narrowed
from canter.envs.settings import EnvSettings


def describe(
    observation: spaces.Space, action: spaces.Space, settings: EnvSettings, *, masked: bool
) -> Behaviour:
    """Return the `Behaviour` of an environment with these Gymnasium spaces.

    If `masked` is true and some action is discrete, the behaviour has action masks, and an
    `action_mask` key of the observation is left out of the observation space.
    """
    action_space = action_codec(action).space
    masked = masked and has_choices(action)
    behaviour = Behaviour(
        observation=describe_observation(observation, settings, masked=masked),
        action=action_space,
        masked=masked,
        action_repeat=settings.action_repeat,
        frame_stack=settings.frame_stack,
        dropped=tuple(_dropped(settings)),
        keeps_normalizers=settings.keep_normalizers,
        image_size=settings.image_size,
    )
    return narrowed(behaviour, settings.columns) if settings.columns else behaviour


def describe_observation(
    observation: spaces.Space, settings: EnvSettings, *, masked: bool
) -> Space:
    """Return the observation `Space` that the agent sees, with its offsets and its images shrunk.

    The paths in `env.drop` are left out, and so are a mission that never varies, and `action_mask`
    if `masked` is true.
    """
    dropped, known = _dropped(settings), [path for path, _ in _entries(observation, ())]
    for path in dropped:
        if path not in known:
            fix = suggest(path, known) if known else "It is not a Dict or a Tuple."
            raise SettingError("env.drop", f"the observation has no entry '{path}'. {fix}")
    hidden = [*dropped, MASK_KEY] if masked else dropped
    space = _space("observation", observation, hidden, settings.max_entities)
    return with_offsets(space, settings.offsets).with_image_size(settings.image_size)


def with_offsets(space: Space, offsets: Offsets | None) -> Space:
    """`space` with `env.offsets` applied. Raises a `SettingError` if they do not fit."""
    try:
        return space.with_offsets(offsets) if offsets else space
    except ValueError as error:
        raise SettingError("env.offsets", f"{error}.") from None


def _dropped(settings: EnvSettings) -> list[str]:
    return [path.removeprefix("observation.") for path in settings.drop]


def action_codec(action: spaces.Space) -> ActionCodec:
    """The converter between a policy's actions and those of this action space."""
    return ActionCodec(_space("action", action, dropped=[], max_entities=0))


def has_choices(action: spaces.Space) -> bool:
    """Whether any part of an action space is discrete, so that a mask can apply."""
    is_discrete = isinstance(action, spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary)
    return is_discrete or any(has_choices(child) for _, child in _children(action))


def has_mask_entry(observation: object) -> bool:
    """Whether an observation space is a Dict with an `action_mask` entry."""
    return isinstance(observation, spaces.Dict) and MASK_KEY in observation.spaces


def paths_of_kind(space: spaces.Space, kind: type) -> tuple[str, ...]:
    """The dotted paths of the nested spaces in `space` that are instances of `kind`."""
    return tuple(path for path, entry in _entries(space, ()) if isinstance(entry, kind))


def as_gymnasium(node: Leaf | Nest) -> spaces.Space:
    """The Gymnasium space for a node of a `Space`.

    A Sequence becomes its padded Box, and an entry dropped from a Tuple becomes `Discrete(1)`.
    """
    if isinstance(node, Nest):
        children: dict[Any, Any] = {key: as_gymnasium(child) for key, child in node.children}
        if node.kind == "dict":
            return spaces.Dict(list(children.items()))
        places = range(max(children, default=-1) + 1)
        return spaces.Tuple(children.get(place, spaces.Discrete(1)) for place in places)
    dtype: Any = np.dtype(node.dtype)
    low, high = (np.resize(np.array(x, dtype), node.shape) for x in (node.low, node.high))
    if node.kind == "box":
        return spaces.Box(low, high, node.shape, dtype)
    if not node.shape:
        return spaces.Discrete(node.choices[0], start=int(low))
    if (node.dtype, node.low, node.high) == ("int8", (0,), (1,)):
        return spaces.MultiBinary(node.shape if len(node.shape) > 1 else node.size)
    return spaces.MultiDiscrete(np.reshape(node.choices, node.shape), dtype, start=low)


def _space(name: str, space: spaces.Space, dropped: list[str], max_entities: int) -> Space:
    root = _node(space, (name,), dropped, max_entities)
    try:
        return Space(name, root)
    except ValueError as error:
        raise UsageError(f"the {name} space cannot be used: {error}.") from None


def _node(
    space: spaces.Space, path: tuple[Key, ...], dropped: list[str], max_entities: int
) -> Leaf | Nest:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        if odd := [key for key, _ in _children(space) if type(key) not in (str, int)]:
            raise UsageError(f"{_dotted(path)} has the key {odd[0]!r}. Use text or a plain int.")
        children = tuple(
            (key, _node(child, (*path, key), dropped, max_entities))
            for key, child in _children(space)
            if _dotted((*path[1:], key)) not in dropped and not is_fixed_mission(child)
        )
        return Nest("dict" if isinstance(space, spaces.Dict) else "tuple", children)
    if is_mission(space) and path[0] == "observation":
        return mission_leaf(space, _dotted(path))
    element = space.feature_space if isinstance(space, spaces.Sequence) else None
    if max_entities and isinstance(element, spaces.Box):
        shape = (max_entities, element.low.size + 1)
        return Leaf("box", shape, "float32", (-np.inf,), (np.inf,), ragged=True)
    limits = _limits(space)
    if limits is None:
        refuse_old_space(space, _dotted(path))
        can_drop = path[0] == "observation" and len(path) > 1
        raise UsageError(
            f"{_dotted(path)} is a {type(space).__name__} space, which Canter cannot use. "
            + (
                f"Leave it out with the setting env.drop=[{_dotted(path[1:])}], or convert it "
                if can_drop
                else "Convert it "
            )
            + "with a wrapper to a Box, Discrete, MultiDiscrete or MultiBinary."
        )
    try:
        return Leaf(
            "box" if isinstance(space, spaces.Box) else "discrete",
            tuple(map(int, space.shape or ())),
            np.dtype(space.dtype).name,
            _bounds(limits[0]),
            _bounds(limits[1]),
        )
    except ValueError as error:
        raise UsageError(f"{_dotted(path)} cannot be used: {error}") from None


def _limits(space: spaces.Space) -> tuple[ArrayLike, ArrayLike] | None:
    """The lowest and highest values of a leaf space, or None if Canter cannot use its type."""
    match space:
        case spaces.Box():
            return space.low, space.high
        case spaces.Discrete():
            return space.start, int(space.start) + int(space.n) - 1
        case spaces.MultiDiscrete():
            return space.start, space.start.astype(np.int64) + space.nvec.astype(np.int64) - 1
        case spaces.MultiBinary():
            return 0, 1
    return None


def _bounds(values: ArrayLike) -> Bounds:
    flat = np.ravel(values)
    flat = flat[:1] if (flat == flat[:1]).all() else flat
    return tuple(map(float if flat.dtype.kind == "f" else int, flat))


def _children(space: spaces.Space) -> Iterable[tuple[Key, spaces.Space]]:
    if isinstance(space, spaces.Dict):
        return space.spaces.items()
    return enumerate(space.spaces) if isinstance(space, spaces.Tuple) else ()


def _entries(space: spaces.Space, path: tuple[Key, ...]) -> Iterable[tuple[str, spaces.Space]]:
    for key, child in _children(space):
        yield _dotted((*path, key)), child
        yield from _entries(child, (*path, key))


def _dotted(path: tuple[Key, ...]) -> str:
    return ".".join(map(str, path))
