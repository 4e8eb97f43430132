"""Telling tables from other sources of demonstrations, without importing PyArrow."""

from collections.abc import Mapping
from pathlib import Path

TEXT_SUFFIXES = (".csv", ".tsv")
PARQUET_SUFFIXES = (".parquet", ".pq")
ARROW_SUFFIXES = (".arrow", ".feather")
SPREADSHEET_SUFFIXES = (".xlsx", ".xls", ".ods")
_COMPRESSIONS = (".gz", ".bz2", ".zst")


def format_suffix(path: Path) -> str:
    """The suffix of `path` in lower case, or for a compressed file the suffix before it."""
    return (Path(path.stem) if path.suffix in _COMPRESSIONS else path).suffix.lower()


def is_table(path: Path) -> bool:
    """Whether `path` is named like a table. It need not exist."""
    suffixes = (*TEXT_SUFFIXES, *PARQUET_SUFFIXES, *ARROW_SUFFIXES, *SPREADSHEET_SUFFIXES)
    return format_suffix(path) in suffixes and not path.is_dir()


def is_table_object(value: object) -> bool:
    """Whether `value` is a dict of columns, a DataFrame, or a table that Arrow can take over."""
    is_frame = hasattr(type(value), "iloc") or hasattr(type(value), "__arrow_c_stream__")
    return is_frame or isinstance(value, Mapping)
