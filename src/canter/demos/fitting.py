"""Converts a recording into tape rows, in the spaces and dtypes of a behaviour."""

import zlib
from collections.abc import Callable, Mapping, Sequence

import jax
import numpy as np

from canter.core.behaviour import Behaviour
from canter.core.errors import SettingError, UsageError, suggest
from canter.core.offsets import offsets_for
from canter.core.recording import Columns, Recording
from canter.core.records import INFO, Action, PolicyInput, Rows
from canter.core.spaces import FINITE_LIMIT, Leaf, Space
from canter.core.trees import PyTree
from canter.demos.finding import AnyRecording
from canter.envs.describe import with_offsets
from canter.envs.settings import EnvSettings
from canter.envs.step_info import InfoEntry
from canter.experience.held_out import Split

_OFFSET_ROWS = 1000


def behaviour_of(recording: AnyRecording, settings: EnvSettings) -> Behaviour:
    """The behaviour that a recording implies, for offline learning with no environment."""
    if not isinstance(recording, Recording):
        return recording.behaviour(settings)
    asked = [path.removeprefix("observation.") for path in settings.drop]
    paths = recording.observation_space.paths.values()
    known = {".".join(map(str, keys[: n + 1])) for keys in paths for n in range(len(keys))}
    for path in (path for path in asked if path not in {*known, *recording.dropped}):
        fix = suggest(path, sorted(known)) if known else "It is not a Dict or a Tuple."
        raise SettingError("env.drop", f"the observation has no entry '{path}'. {fix}")
    dropped = tuple(dict.fromkeys([*recording.dropped, *asked]))
    space, offsets = recording.observation_space.without(dropped), settings.offsets
    if offsets is None:
        some = {name: x[:_OFFSET_ROWS] for name, x in recording.observation.items()}
        offsets = offsets_for(space, some)
    return Behaviour(
        with_offsets(space, offsets).with_image_size(settings.image_size),
        recording.action_space,
        masked=recording.mask is not None,
        action_repeat=recording.action_repeat or settings.action_repeat,
        frame_stack=settings.frame_stack,
        dropped=dropped,
        keeps_normalizers=settings.keep_normalizers,
        image_size=settings.image_size,
    )


def rows_for(behaviour: Behaviour, recording: AnyRecording, info: Mapping[str, InfoEntry]) -> Rows:
    """The recording as `Rows` of NumPy arrays `[row, ...]`, with memories of width zero.

    `info` names the `info` keys to include, with their shapes. A key that was not recorded is
    filled with zeros. Raises a `UsageError` if the recording does not fit `behaviour`.
    """
    if not isinstance(recording, Recording):
        return rows_and_split(behaviour, recording, info, None)[0]
    _check_fit(behaviour, recording)
    count, codec = len(recording.first), behaviour.codec
    observation = {
        name: as_leaf(recording.observation[name], recording.observation_space.leaves[name], leaf)
        for name, leaf in behaviour.observation.leaves.items()
    }
    try:
        continuous, discrete = codec.encode(recording.action, count)
    except ValueError as error:
        raise UsageError(f"{recording.label}: {error}.") from None
    _check_values(recording, [*observation.values(), continuous, recording.reward])
    masks = _masks(behaviour, recording, discrete)
    timeline = recording.reward, recording.first, recording.last, recording.terminal
    return as_rows(observation, masks, (continuous, discrete), timeline, info, recording.info)


def rows_and_split(
    behaviour: Behaviour,
    recording: AnyRecording,
    info: Mapping[str, InfoEntry],
    split: Split | None,
) -> tuple[Rows, Split | None]:
    """Return what `rows_for` does, and what is left to do of `split`.

    A table's rows are written in the order of `split` at once, so that they are never copied.
    """
    if isinstance(recording, Recording):
        return rows_for(behaviour, recording, info), split
    from canter.demos.tables.rows import table_rows  # It needs PyArrow.

    rows = table_rows(behaviour, recording, info, split or Split(0))
    return rows, split and Split(split.held_from, split.held_steps)


def as_rows(
    observation: Columns,
    masks: np.ndarray,
    action: Sequence[np.ndarray],
    timeline: Sequence[np.ndarray],
    info: Mapping[str, InfoEntry],
    recorded_info: Columns,
) -> Rows:
    """Assemble `Rows`. `action` has its two halves, and `timeline` the reward and the flags."""
    extras = {
        INFO + name: np.broadcast_to(recorded_info.get(name, np.float32(0)), (len(masks), *x.shape))
        for name, x in info.items()
    }
    no_memory = np.zeros((len(masks), 0), np.float32)
    seen: PyTree = observation, masks, no_memory
    halves: PyTree = action
    fields: PyTree = PolicyInput(*seen), Action(*halves), *timeline, no_memory, extras
    return Rows(*fields)


def checksum(rows: Rows) -> int:
    """A CRC-32 of the content of `rows`, which does not depend on the file that they came from."""
    value = 0
    for column in jax.tree.leaves(rows):
        value = zlib.crc32(np.ascontiguousarray(column).reshape(-1).view(np.uint8).data, value)
    return value


def _check_fit(behaviour: Behaviour, recording: Recording) -> None:
    recorded = recording.observation_space.without(behaviour.dropped)
    for ours, theirs, fits in (
        (behaviour.observation, recorded, _reads_alike),
        (behaviour.env_action, recording.action_space, _acts_alike),
    ):
        if not _all_fit(ours, theirs, fits):
            raise UsageError(
                f"the {ours.name} spaces differ. Record in this environment.\n"
                f"  {recording.label}: {theirs}\n  the environment: {ours}"
            )
    if recording.action_repeat not in (None, behaviour.action_repeat):
        raise UsageError(
            f"{recording.label} was recorded with env.action_repeat {recording.action_repeat}, "
            f"and this run has {behaviour.action_repeat}. Use the same."
        )


def _all_fit(ours: Space, theirs: Space, fits: Callable[[Leaf, Leaf], bool]) -> bool:
    return ours.leaves.keys() == theirs.leaves.keys() and all(
        fits(leaf, theirs.leaves[name]) for name, leaf in ours.leaves.items()
    )


def _acts_alike(ours: Leaf, theirs: Leaf) -> bool:
    is_alike = (ours.kind, ours.size) == (theirs.kind, theirs.size)
    return is_alike and np.allclose(ours.bounds, theirs.bounds)


def _reads_alike(ours: Leaf, theirs: Leaf) -> bool:
    if "discrete" in (ours.kind, theirs.kind):
        return ours.shape == theirs.shape and _acts_alike(ours, theirs)
    is_convertible = _is_rescaled(ours, theirs) or ours.is_real or not theirs.is_real
    return is_convertible and axis_order(theirs.shape, ours.given_shape) is not None


def axis_order(recorded: tuple[int, ...], wanted: tuple[int, ...]) -> tuple[int, ...] | None:
    """The axis order that transposes the shape `recorded` into `wanted`, or None if none does.

    Only an image's channel axis may move, from first to last or from last to first.
    """
    orders = [tuple(range(len(recorded))), *([(2, 0, 1), (1, 2, 0)] if len(recorded) == 3 else [])]
    return next((x for x in orders if tuple(recorded[axis] for axis in x) == wanted), None)


def _is_rescaled(one: Leaf, other: Leaf) -> bool:
    """Whether the leaves are images, one with values up to 1 and the other up to 255."""
    return len(one.shape) > 1 and {max(x.high, default=0) for x in (one, other)} == {1, 255}


def as_leaf(values: np.ndarray, recorded: Leaf, leaf: Leaf) -> np.ndarray:
    """Convert recorded values to the axis order, scale, type and size of the run's `leaf`."""
    order = axis_order(values.shape[1:], leaf.given_shape) or ()
    values = values.transpose(0, *(axis + 1 for axis in order))
    if _is_rescaled(recorded, leaf):
        values = values * np.float32(max(leaf.high)) / np.float32(max(recorded.high))
        values = values if leaf.is_real else np.rint(values)
    return leaf.shrunk(leaf.without_offset(values).astype(leaf.stored_dtype, copy=False))


def _masks(behaviour: Behaviour, recording: Recording, discrete: np.ndarray) -> np.ndarray:
    """The action mask of each row, `bool[row, choice]`. All true if there are no recorded masks.

    The action that was taken is always marked as allowed, since its loss would otherwise be
    infinite.
    """
    if recording.mask is None or not behaviour.masked:
        return np.ones((len(discrete), behaviour.mask_size), bool)
    masks, starts = recording.mask.copy(), np.cumsum([0, *behaviour.codec.branches[:-1]])
    (rows,) = np.nonzero(~recording.last)
    masks[rows[:, None], starts + discrete[rows + 1]] = True
    return masks


def _check_values(recording: Recording, columns: list[np.ndarray]) -> None:
    if recording.first.all():
        raise UsageError(f"{recording.label} holds no step from one observation to the next.")
    for column in (column for column in columns if column.dtype.kind == "f"):
        is_sane = (np.abs(column) < FINITE_LIMIT).all(axis=tuple(range(1, column.ndim)))
        if not is_sane.all():
            episode = recording.first[: is_sane.argmin() + 1].sum() - 1
            raise UsageError(f"{recording.label} holds NaN or infinity in episode {episode}.")
