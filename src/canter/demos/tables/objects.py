"""Writes a dict of arrays, a DataFrame or an Arrow table to a file, which settings can name."""

import functools
import hashlib
import json
import tempfile
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from canter.core.errors import UsageError
from canter.demos.tables.table import BATCH_CELLS, LEFT_OUT
from canter.runs.files import rename, writing
from canter.runs.table_copies import copy_name


def write_copy(value: Any) -> Path:
    """Write `value` to a temporary Arrow file that lasts as long as this process, and return it.

    The file is named after its content, so a table that is given again takes no more room.
    """
    table, folder = _as_table(value), Path(_temporary_folder().name)
    rows = max(4 * BATCH_CELLS * len(table) // max(table.nbytes, 1), 16)
    with writing(folder), tempfile.TemporaryDirectory(dir=folder) as scratch:
        file = Path(scratch, "table")
        # Given a path, the writer would leave the file open, and Windows could not rename it.
        with pa.OSFile(str(file), "wb") as sink, pa.ipc.new_file(sink, table.schema) as writer:
            writer.write_table(table, max_chunksize=rows)
        with file.open("rb") as stream:
            copy = folder / copy_name(hashlib.file_digest(stream, "sha256").hexdigest())
        if not copy.exists():
            rename(file, copy)
    return copy


@functools.cache
def _temporary_folder() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="canter-tables-", ignore_cleanup_errors=True)


def _as_table(value: Any) -> pa.Table:
    if isinstance(value, Mapping):
        return _of_columns(list(_entries(value, "")))
    if getattr(value, "ndim", 2) != 2:
        raise UsageError(f"a table has several columns, and this is a {type(value).__name__}.")
    if not hasattr(value, "iloc"):
        return pa.table(value).unify_dictionaries()
    columns = [(str(name), value.iloc[:, index]) for index, name in enumerate(value.columns)]
    levels = [x for x in value.index.names if x is not None and x not in value.columns]
    return _of_columns(columns + [(str(x), value.index.get_level_values(x)) for x in levels])


def _entries(columns: Mapping[Any, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    """Yield each entry of a nested dict, with its dotted path."""
    for key, column in columns.items():
        if isinstance(column, Mapping):
            yield from _entries(column, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", column


def _of_columns(entries: list[tuple[str, Any]]) -> pa.Table:
    """A table of the entries that have the usual length. A dataset's dict may hold others too."""
    arrays = [(name, _as_array(column)) for name, column in entries]
    lengths = Counter(len(array) for _, array in arrays if array is not None)
    if not lengths:
        raise UsageError("the table has no columns. Give a dict of arrays, each `[row, ...]`.")
    count = max(lengths, key=lambda length: (lengths[length], length))
    kept, left_out = [], {}
    for name, array in arrays:
        if array is None:
            left_out[name] = "is no array with a value for each row"
        elif len(array) != count:
            left_out[name] = f"has {len(array):,} rows, and other columns have {count:,}"
        else:
            kept.append((name, array))
    names, columns = zip(*kept, strict=True)
    table = pa.table(list(columns), names=list(names), metadata={LEFT_OUT: json.dumps(left_out)})
    return table.unify_dictionaries()


def _as_array(column: Any) -> pa.Array | pa.ChunkedArray | None:
    """Convert one column, without a copy if Arrow can share it. None if it is no column."""
    if isinstance(column, pa.Array | pa.ChunkedArray):
        return column
    if hasattr(getattr(column, "dtype", None), "construct_array_type"):
        return _of_objects(column)  # One of pandas' own types, which NumPy would make objects of.
    try:
        values = np.asarray(column)
    except ValueError:  # Its cells differ in length, which is reported by row if it is used.
        values = np.fromiter(column, object)
    if not values.ndim or 0 in values.shape[1:]:
        return None
    if values.dtype == object and values.ndim == 1 and len(values):
        return _of_objects(column if hasattr(column, "dtype") else values)
    array = _of_objects(values.reshape(-1))
    for size in reversed(values.shape[1:]):
        array = pa.FixedSizeListArray.from_arrays(array, size)
    return array


def _of_objects(cells: Any) -> pa.Array:
    """Convert cells of any type. If they share none, they are read as text, as in a CSV file."""
    try:
        return pa.array(cells, from_pandas=True)
    except (pa.ArrowException, OverflowError, TypeError):
        shapes = {cell.shape if isinstance(cell, np.ndarray) else () for cell in cells}
    if len(shapes) == 1 and len(shapes.pop()) > 1:  # Arrow takes no image as a cell.
        return _as_array(np.stack(list(cells)))
    return pa.array([None if cell is None else str(cell) for cell in cells], pa.string())
