"""Reads Unity's .demo files, which hold a header, a behaviour spec and one agent's records."""

import dataclasses
import logging
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Literal

import numpy as np
from google.protobuf.message import DecodeError

from canter.core.errors import UsageError
from canter.core.recording import Recording, refuse_lfs_pointer
from canter.core.spaces import FINITE_LIMIT
from canter.unity.actions import ActionSpec
from canter.unity.image_order import order_evidence
from canter.unity.messages_pb2 import BehaviourSpec, DemoHeader, DemoRecord
from canter.unity.sensors import Sensor, as_dtype, observation_space, stacked

log = logging.getLogger(__name__)

_HEADER_BYTES = 33
MAX_GROWTH = 2000
"""The most values that a file may decode to, for each of its bytes.

No PNG image is compressed by even half as much, so only a damaged file reaches this.
"""
_UNLIKELY = 0.01


def read_demo(
    file: Path,
    shift: bool | Literal["auto"] = "auto",
    *,
    interleaved: bool | None = None,
    presumed: bool | None = None,
) -> Recording:
    """Read one .demo file. Raises a `UsageError` if it is damaged.

    `shift` says which action a record holds: if true, the one that led to the record's observation,
    and if false, the one taken next. `auto` infers which.

    For `interleaved`, see `Sensor.read`. If it is None, the images' own order is used where that is
    evident, and else `presumed`. If that is None too, and the order matters, the file is refused.
    """
    refuse_lfs_pointer(file)
    data = file.read_bytes()
    with _errors_naming(file, "its header"):
        header = DemoHeader.FromString(_delimited(data[:_HEADER_BYTES], 0)[0])
        if header.version not in (0, 1) or header.records < 0:
            raise ValueError(f"it has version {header.version} and {header.records} records")
        spec, start = _delimited(data, _HEADER_BYTES)
        actions = ActionSpec.of(BehaviourSpec.FromString(spec))
    records = _records(file, data, start, header.records)
    with _errors_naming(file, "record 1"):
        sensors = [Sensor.of(each) for each in records[0].info.observations]
        observation_space([sensor.leaf(np.uint8) for sensor in sensors])
        size = (
            sum(math.prod(each.shape) for each in sensors)
            + actions.continuous
            + sum(actions.branches)
        )
        if size * len(records) > MAX_GROWTH * len(data):
            raise ValueError(f"its {size:,} values are too many for a file of this size")
    rows = _rows(file, records, sensors, actions, bool(interleaved))
    if interleaved is None and _is_interleaved(file, records, sensors, presumed):
        rows = _rows(file, records, sensors, actions, interleaved=True)
    return _recording(str(file), records, sensors, actions, rows, shift)


def with_common_dtypes(recordings: Sequence[Recording]) -> list[Recording]:
    """Where an image is bytes in some of the files and floats in others, make it floats in all."""
    leaves = [recording.observation_space.leaves for recording in recordings]
    real = {name: leaf for own in leaves for name, leaf in own.items() if leaf.dtype != "uint8"}
    converted = []
    for recording, own in zip(recordings, leaves, strict=True):
        own = own | {k: real[k] for k in own.keys() & real if own[k].shape == real[k].shape}
        seen = {name: as_dtype(x, own[name].dtype) for name, x in recording.observation.items()}
        space = observation_space(list(own.values()))
        converted.append(dataclasses.replace(recording, observation_space=space, observation=seen))
    return converted


def _records(file: Path, data: bytes, start: int, count: int) -> list[DemoRecord]:
    """Parse `count` records from the byte offset `start` of `data`.

    Reading stops there, because a copy of the header follows the records. A count of 0 means that
    the file was never closed: all complete records are then returned, with a warning.
    """
    records: list[DemoRecord] = []
    while len(records) < (count or math.inf):
        try:
            with _errors_naming(file, f"record {len(records) + 1:,} of {count:,}"):
                content, start = _delimited(data, start)
                record = DemoRecord.FromString(content)
                if not record.info.observations:
                    raise ValueError("it holds no observation")
        except UsageError:
            if count:
                raise
            break
        records.append(record)
    if not records:
        raise UsageError(f"{file} holds no records. Record again, and then leave Play mode.")
    if not count:
        log.warning(f"{file} was never closed. Its {len(records):,} whole records are used.")
    return records


def _is_interleaved(
    file: Path, records: Sequence[DemoRecord], sensors: Sequence[Sensor], presumed: bool | None
) -> bool:
    matters, evident = order_evidence(sensors, [record.info for record in records])
    if matters and evident is None and presumed is None:
        raise UsageError(
            f"{file} has uncompressed images, and does not show the order of their values. Set "
            "`interleaved` beside `demos`: true if Unity's package 3.0.0 to 4.0.0 recorded it, and "
            "false for a later one. In `canter unity`, the flag is --interleaved."
        )
    return bool(presumed if evident is None else evident)


def _rows(
    file: Path,
    records: Sequence[DemoRecord],
    sensors: Sequence[Sensor],
    actions: ActionSpec,
    interleaved: bool,
) -> list[list[np.ndarray]]:
    rows = []
    for number, record in enumerate(records, 1):
        with _errors_naming(file, f"record {number:,} of {len(records):,}"):
            rows.append(_row(record, sensors, actions, interleaved))
    return rows


def _row(
    record: DemoRecord, sensors: Sequence[Sensor], actions: ActionSpec, interleaved: bool
) -> list[np.ndarray]:
    info = record.info
    if len(info.observations) != len(sensors):
        raise ValueError(f"it has {len(info.observations)} observations, not {len(sensors)}")
    if not abs(info.reward + info.group_reward) < FINITE_LIMIT:
        raise ValueError("its reward is NaN or infinite")
    pairs = zip(sensors, info.observations, strict=True)
    seen = [_compact(sensor.read(each, interleaved=interleaved), sensor) for sensor, each in pairs]
    if not all(x.dtype == np.uint8 or (np.abs(x) < FINITE_LIMIT).all() for x in seen):
        raise ValueError("an observation holds NaN or infinity")
    return [*seen, actions.read(record.action), actions.allowed([info])[0]]


def _compact(values: np.ndarray, sensor: Sensor) -> np.ndarray:
    """Convert a float image in [0, 1] to uint8 if that is lossless. Else return `values` as is."""
    if sensor.form != "image" or values.dtype == np.uint8:
        return values
    levels = as_dtype(values, np.uint8)
    return levels if np.allclose(levels / 255, values, 0, 1e-6) else values


def _recording(
    label: str,
    records: Sequence[DemoRecord],
    sensors: Sequence[Sensor],
    actions: ActionSpec,
    rows: Sequence[Sequence[np.ndarray]],
    shift: bool | Literal["auto"],
) -> Recording:
    *seen, taken, allowed = map(stacked, zip(*rows, strict=True))
    allowed |= actions.closed(allowed)
    space = observation_space([each.leaf(x.dtype) for each, x in zip(sensors, seen, strict=True)])
    done = np.array([record.info.done for record in records])
    first = np.append(True, done[:-1])
    has_new_fields = any(record.action.continuous or record.action.discrete for record in records)
    is_shifted = (has_new_fields or _opens_with_zeros(taken[first])) if shift == "auto" else shift
    if not is_shifted:
        taken = np.roll(taken, 1, axis=0)
    recording = Recording(
        label,
        space,
        actions.space,
        observation=dict(zip(space.leaves, seen, strict=True)),
        action=actions.by_leaf(taken),
        reward=np.array([x.info.reward + x.info.group_reward for x in records], np.float32),
        first=first,
        terminal=done & ~np.array([record.info.interrupted for record in records]),
        mask=None if allowed.all() else allowed,
        inputs={name: x.input_settings for name, x in zip(space.leaves, sensors, strict=True)},
    )
    if is_shifted and not has_new_fields and _lacks_last_actions(taken, done):
        return _without_last_decisions(recording, done)
    return recording


def _opens_with_zeros(opening_actions: np.ndarray) -> bool:
    """Whether most episodes start with a zero action, given the actions of their first records.

    That shows that each record holds the action that led to its observation, as is so for every
    recorder that uses today's action fields. The first episode may have been under way when
    recording began, so it counts only if it is the only one.
    """
    return opening_actions[len(opening_actions) > 1 :].any(1).mean() < 0.25


def _lacks_last_actions(taken: np.ndarray, done: np.ndarray) -> bool:
    """Whether each episode's final record repeats the action before, more often than by chance.

    Releases 1.0 to 1.3 write that record before they have noted the episode's last action.
    """
    repeats, is_end = (taken[1:] == taken[:-1]).all(1), done[1:]
    within = repeats[~is_end & ~done[:-1]]
    return bool(len(within) and repeats[is_end].all() and within.mean() ** is_end.sum() < _UNLIKELY)


def _without_last_decisions(recording: Recording, done: np.ndarray) -> Recording:
    """Drop the row before each `done` one, since the action that was taken there is unknown.

    The `done` row takes over its place and its reward, so returns and endings are kept. An
    episode of a single step is left with none.
    """
    is_dropped = np.append(done[1:], False)
    reward = recording.reward + np.roll(recording.reward * (is_dropped & ~recording.first), 1)
    first = recording.first | np.roll(recording.first & is_dropped, 1)
    kept = ~is_dropped
    return dataclasses.replace(
        recording,
        observation={name: x[kept] for name, x in recording.observation.items()},
        action={name: x[kept] for name, x in recording.action.items()},
        reward=reward[kept],
        first=first[kept],
        terminal=(recording.terminal & ~first)[kept],
        mask=None if recording.mask is None else recording.mask[kept],
    )


def _delimited(data: bytes, start: int) -> tuple[bytes, int]:
    """Read the varint-prefixed message at offset `start`. Return its bytes and its end offset."""
    length = 0
    for place, byte in enumerate(data[start : start + 5]):
        length |= (byte & 0x7F) << 7 * place
        end = start + place + 1 + length
        if byte < 0x80 and end <= len(data):
            return data[end - length : end], end
        if byte < 0x80:
            break
    raise ValueError("it runs past the end of the file, which is cut short or is not a .demo")


@contextmanager
def _errors_naming(file: Path, part: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, DecodeError) as error:
        problem = "its bytes are damaged" if isinstance(error, DecodeError) else error
        raise UsageError(f"{file}, {part}: {problem}. Copy or record it again.") from None
