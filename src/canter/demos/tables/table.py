"""A table that is read a batch of rows at a time, and the files whose columns have types."""

import abc
import json
from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet

from canter.core.columns import places_of
from canter.core.errors import SettingError, UsageError, nearest

BATCH_CELLS = 2**19
"""About how many values a batch holds."""
LEFT_OUT = b"canter.left_out"
"""The key in an Arrow file's metadata of why it lacks some entries of the dict that it holds."""
_MOST_LISTED = 200


class Batch(NamedTuple):
    """Some consecutive rows of a table, without the empty ones."""

    rows: np.ndarray
    """`int[row]`: the numbers by which the user knows the rows."""
    columns: dict[int, pa.Array]
    """By the column's place in the header."""


class Table(abc.ABC):
    """A file of rows and named columns. Opening it reads only the header."""

    format: str
    names: list[str]
    separator: str | None = None
    """What separates the cells, if the file is text."""

    def __init__(self, path: Path, label: str) -> None:
        self.path, self.label = path, label

    def batches(self, columns: Sequence[int]) -> Generator[Batch, None, None]:
        """Read these columns from the first row to the last. No batch is empty."""
        with self._reading():
            yield from (batch for batch in self._batches(columns) if len(batch.rows))
        pa.default_memory_pool().release_unused()

    def row_name(self, row: int) -> str:
        return f"row {row} (counted from 0)"

    def find(self, key: str, name: str) -> int:
        """Return the place of the column `name`, which the setting `data.{key}` gives."""
        if len(places := places_of(name, self.names)) == 1:
            return places[0]
        if places:
            numbers = " and ".join(str(place + 1) for place in places)
            problem = f"columns {numbers} of {self.label} are each called '{name}'. Rename one."
            raise SettingError(f"data.{key}", problem)
        raise SettingError(f"data.{key}", self._why_missing(name))

    @property
    def listed(self) -> str:
        """The columns' names, for a message."""
        names = [name for name in self.names if name]
        more = f", and {len(names) - _MOST_LISTED:,} more" * (len(names) > _MOST_LISTED)
        return ", ".join(names[:_MOST_LISTED]) + more

    def _why_missing(self, name: str) -> str:
        guess = f" Did you mean '{match}'?" if (match := nearest(name, self.names)) else ""
        if "," in name and all(places_of(part, self.names) for part in name.split(",")):
            guess = f" Write several columns as a list: [{name}]."
        return f"{self.label} has no column '{name}'.{guess} Its columns are: {self.listed}."

    @abc.abstractmethod
    def _batches(self, columns: Sequence[int]) -> Iterator[Batch]: ...

    @contextmanager
    def _reading(self) -> Iterator[None]:
        """Turn the errors of reading the file in this block into a `UsageError`."""
        try:
            yield
        except (pa.ArrowException, OSError) as error:
            problem = str(error).partition("\n")[0].rstrip(".")
            raise UsageError(
                f"{self.label} cannot be read as {self.format}: {problem:.200}. Save it again."
            ) from None

    def _typed_batch(self, read: pa.RecordBatch, start: int, columns: Sequence[int]) -> Batch:
        """The batch of the rows `read`, whose first row is number `start`."""
        rows = np.arange(start, start + len(read))
        if read.num_columns == len(self.names) and all(x.null_count for x in read.columns):
            is_filled = np.any([np.asarray(x.is_valid()) for x in read.columns], axis=0)
            rows, read = rows[is_filled], read.filter(is_filled)
        return Batch(rows, {place: read.column(self.names[place]) for place in columns})


class ParquetTable(Table):
    format = "Parquet"

    def __init__(self, path: Path, label: str) -> None:
        super().__init__(path, label)
        with self._reading():
            self.names = pa.parquet.read_schema(path).names

    def _batches(self, columns: Sequence[int]) -> Iterator[Batch]:
        # With a buffer, a row group is not read whole, however large it is.
        with pa.parquet.ParquetFile(self.path, buffer_size=2**16, pre_buffer=False) as file:
            if not file.metadata.num_rows:
                return
            group, start = file.metadata.row_group(0), 0
            cells = sum(group.column(index).num_values for index in range(group.num_columns))
            size = max(BATCH_CELLS * group.num_rows // max(cells, 1), 16)
            names = [self.names[place] for place in columns]
            for read in file.iter_batches(size, columns=names, use_threads=False):
                yield self._typed_batch(read, start, columns)
                start += len(read)


class ArrowTable(Table):
    format = "Arrow"

    def __init__(self, path: Path, label: str) -> None:
        super().__init__(path, label)
        with self._reading(), pa.OSFile(str(path)) as file:
            schema = pa.ipc.open_file(file).schema
        self.names = schema.names
        self._left_out = json.loads((schema.metadata or {}).get(LEFT_OUT, "{}"))

    def _why_missing(self, name: str) -> str:
        reason = self._left_out.get(name)
        return f"in {self.label}, '{name}' {reason}." if reason else super()._why_missing(name)

    def _batches(self, columns: Sequence[int]) -> Iterator[Batch]:
        with pa.OSFile(str(self.path)) as file:
            reader, start = pa.ipc.open_file(file), 0
            for index in range(reader.num_record_batches):
                yield self._typed_batch(read := reader.get_batch(index), start, columns)
                start += len(read)
