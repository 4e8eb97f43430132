"""The second pass over a table: writing its observations and actions into a behaviour's rows."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import DTypeLike

from canter.core.behaviour import Behaviour
from canter.core.errors import SettingError, UsageError
from canter.core.masks import chosen_flags
from canter.core.records import Rows
from canter.demos.fitting import as_rows
from canter.demos.tables.cells import Cells
from canter.demos.tables.leaves import LeafReader, leaf_readers
from canter.demos.tables.reading import TableRecording
from canter.demos.tables.table import Batch
from canter.envs.step_info import InfoEntry
from canter.experience.held_out import Split

_PIECE_ROWS = 2**16
_ALIGNMENT = 64
"""JAX on a CPU takes over an array that starts at a multiple of this, and copies any other."""


def table_rows(
    behaviour: Behaviour,
    recording: TableRecording,
    info: Mapping[str, InfoEntry],
    split: Split,
) -> Rows:
    """Like `rows_for`, with the episodes in the order of `split`."""
    writer = _RowWriter(behaviour, recording, split)
    table, places, start = recording.table, recording.timeline.places, 0
    used = {x.place for x in (*recording.observation, *recording.action)} | recording.masks.keys()
    used |= {recording.rewards.place} if recording.rewards else set()
    for batch in table.batches(sorted(used)):
        own = places[start : start + len(batch.rows)]  # A log may have grown since the first pass.
        kept = Batch(
            batch.rows[: len(own)], {key: x[: len(own)] for key, x in batch.columns.items()}
        )
        writer.write({x: Cells.of(table, kept, x, recording.notation) for x in used}, own)
        if (start := start + len(own)) == len(places):
            break
    if start < len(places):
        raise UsageError(f"{table.label} has changed while it was read. Train from a copy.")
    return as_rows(writer.observation, writer.mask, writer.action, writer.timeline, info, {})


class _RowWriter:
    """The arrays of a recording's `Rows`, which are filled a batch of table rows at a time."""

    def __init__(self, behaviour: Behaviour, recording: TableRecording, split: Split) -> None:
        self._behaviour, self._recording = behaviour, recording
        self._readers = {
            key: leaf_readers(behaviour, key, getattr(recording, key))
            for key in ("observation", "action")
        }
        _check_masks(behaviour, recording, self._readers["action"])
        by_origin = np.argsort(split.origins)
        self._moved = Split(0, 0, split.origins[by_origin], split.starts[by_origin]).rows
        timeline, codec, count = recording.timeline, behaviour.codec, len(recording.first)
        self.observation = {
            name: _zeros((count, *leaf.shape), leaf.stored_dtype)
            for name, leaf in behaviour.observation.leaves.items()
        }
        self.mask = _zeros((count, behaviour.mask_size), bool)
        self.action = (
            _zeros((count, codec.continuous), np.float32),
            _zeros((count, len(codec.branches)), np.int32),
        )
        first, terminal = (_in_order(x, split) for x in (timeline.first, timeline.terminal))
        reward, last = _zeros((count,), np.float32), _zeros((count,), bool)
        last[:-1], last[-1] = first[1:], True
        self.timeline = reward, first, last, terminal

    def write(self, cells: Mapping[int, Cells], places: np.ndarray) -> None:
        """Write one batch. `places` are its rows' in the recording, before that is reordered."""
        places, (reward, _, last, terminal) = self._moved(places), self.timeline
        following = (places + 1) % len(last)
        has_step, ends = ~last[places], terminal[following]
        actions = {x.name: x.action(cells) for x in self._readers["action"]}
        action = self._behaviour.codec.encode(actions, len(places))
        for column, values in zip(self.action, action, strict=True):
            column[following[has_step]] = values[has_step]
        if rewards := self._recording.rewards:
            reward[following[has_step]] = rewards.read(cells[rewards.place])[has_step]
        seen = [
            (self.observation[x.name], x.observation(cells)) for x in self._readers["observation"]
        ]
        for column, values in (*seen, (self.mask, self._masks(cells, action[1]))):
            column[places] = values
            # Nothing is valued after a termination, so the last observation may stand in there.
            column[following[ends]] = values[ends]

    def _masks(self, cells: Mapping[int, Cells], choices: np.ndarray) -> np.ndarray:
        columns = [cells[place] for place in self._recording.masks]
        if not (columns and self._behaviour.masked):
            return np.ones((len(choices), self._behaviour.mask_size), bool)
        masks = np.hstack([x.flags().reshape(len(choices), -1) for x in columns])
        if not (is_allowed := chosen_flags(masks, choices, self._behaviour.codec.branches)).all():
            table, row = self._recording.table, columns[0].rows[is_allowed.all(1).argmin()]
            raise SettingError(
                "data.mask",
                f"in {table.label}, {table.row_name(row)}, the mask forbids the action that was "
                "taken. The flags should be in the choices' order, and true where one is allowed.",
            )
        return masks


def _check_masks(
    behaviour: Behaviour, recording: TableRecording, actions: Sequence[LeafReader]
) -> None:
    if not (recording.masks and behaviour.masked):
        return
    if (size := sum(recording.masks.values())) != behaviour.mask_size:
        raise SettingError(
            "data.mask",
            f"these columns hold {size} flag(s), and the actions have {behaviour.mask_size} "
            "discrete choices. Name a flag for each, or give the choices with data.bounds.",
        )
    for column in (x for reader in actions for x in reader.columns if x.words and not x.is_stated):
        problem = f"list the words of '{column.name}' in the order of the flags in data.mask."
        raise SettingError("data.words", problem)


def _in_order(column: np.ndarray, split: Split) -> np.ndarray:
    result = _zeros(column.shape, column.dtype)
    for start in range(0, len(column), _PIECE_ROWS):
        positions = np.arange(start, min(start + _PIECE_ROWS, len(column)))
        result[positions] = column[split.rows(positions)]
    return result


def _zeros(shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    size = math.prod(shape) * np.dtype(dtype).itemsize
    raw = np.zeros(size + _ALIGNMENT, np.uint8)
    return raw[-raw.ctypes.data % _ALIGNMENT :][:size].view(dtype).reshape(shape)
