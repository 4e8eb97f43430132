"""Reads Unity's .demo files, which hold a header, a behaviour spec and one agent's records."""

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
from canter.unity.messages_pb2 import BehaviourSpec, DemoHeader, DemoRecord
from canter.unity.sensors import Sensor, observation_space

log = logging.getLogger(__name__)

_HEADER_BYTES = 33
MAX_GROWTH = 2000
"""The most values that a file may decode to, for each of its bytes.

No PNG image is compressed by even half as much, so only a damaged file reaches this.
"""


def read_demo(
    file: Path, shift: bool | Literal["auto"] = "auto", *, interleaved: bool = False
) -> Recording:
    """Read one .demo file. Raises a `UsageError` if it is damaged.

    `shift` says which action a record holds: if true, the one that led to the record's observation,
    and if false, the one taken next. `auto` infers which. For `interleaved`, see `Sensor.read`.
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
    rows = []
    for number, record in enumerate(records, 1):
        with _errors_naming(file, f"record {number:,} of {len(records):,}"):
            rows.append(_row(record, sensors, actions, interleaved))
    return _recording(str(file), records, sensors, actions, rows, shift)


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
    levels = np.rint(np.clip(values, 0, 1) * 255)
    return levels.astype(np.uint8) if np.allclose(levels / 255, values, 0, 1e-6) else values


def _stacked(values: Sequence[np.ndarray]) -> np.ndarray:
    if len({each.dtype for each in values}) > 1:
        values = [each / np.float32(255) if each.dtype == np.uint8 else each for each in values]
    return np.stack(values)


def _recording(
    label: str,
    records: Sequence[DemoRecord],
    sensors: Sequence[Sensor],
    actions: ActionSpec,
    rows: Sequence[Sequence[np.ndarray]],
    shift: bool | Literal["auto"],
) -> Recording:
    *seen, taken, allowed = map(_stacked, zip(*rows, strict=True))
    space = observation_space([each.leaf(x.dtype) for each, x in zip(sensors, seen, strict=True)])
    done = np.array([record.info.done for record in records])
    first = np.append(True, done[:-1])
    if not (_is_shifted(records, taken[first]) if shift == "auto" else shift):
        taken = np.roll(taken, 1, axis=0)
    return Recording(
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


def _is_shifted(records: Sequence[DemoRecord], opening_actions: np.ndarray) -> bool:
    """Guess whether each record holds the action that led to its observation.

    That is so for every recorder that uses today's action fields. For an older recorder it is so if
    most episodes start with a zero action. `opening_actions` are the actions of each episode's
    first record. The first episode may have been under way when recording began, so it counts only
    if it is the only one.
    """
    has_new_fields = any(record.action.continuous or record.action.discrete for record in records)
    return has_new_fields or opening_actions[len(opening_actions) > 1 :].any(1).mean() < 0.25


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
