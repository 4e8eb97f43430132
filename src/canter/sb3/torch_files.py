"""Reading the tensors in a file that `torch.save` wrote, and the members of zip archives."""

import io
import math
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any

import numpy as np

from canter.core.tensors import Tensors
from canter.sb3.pickles import Record, as_dict, as_shape, read_pickle

MAX_BYTES = 2**30
_GROWTH, _FREE_BYTES = 20, 2**24
"""A member may unpack to this many times its archive's size, plus this. Weights barely compress."""
_MOST_VIEWS = 8
"""How many times over the tensors may cover the file. SB3 lists a shared extractor three times."""
_DTYPES = {"Float": "<f4", "Double": "<f8", "Half": "<f2", "Long": "<i8", "Bool": "?"}


class Members:
    """The files of a zip archive, of which only a limited number of bytes can be read in all."""

    def __init__(self, stream: IO[bytes], landmark: str) -> None:
        """Names are taken from the folder of the member called `landmark`, if there is one."""
        self._allowed = min(_GROWTH * stream.seek(0, io.SEEK_END) + _FREE_BYTES, MAX_BYTES)
        with _zip_errors():
            self._archive = zipfile.ZipFile(stream)
        # In an archive that has lost its end, zipfile finds the end of a member that is an archive.
        if min((member.header_offset for member in self._archive.infolist()), default=0):
            raise ValueError("it is cut short")
        self._names = set(self._archive.namelist())
        marks = (name for name in self._names if name.rpartition("/")[2] == landmark)
        self._folder = min(marks, default="").removesuffix(landmark)

    def __contains__(self, name: str) -> bool:
        return self._folder + name in self._names

    def read(self, name: str) -> bytes:
        """The content of a member. Raises a `ValueError` if it is missing, damaged or too large."""
        if name not in self:
            raise ValueError(f"it has no member {name!r:.40}")
        member = self._archive.getinfo(self._folder + name)
        if member.file_size > self._allowed:
            raise ValueError(
                f"its member {name!r:.40} would unpack to {member.file_size >> 20:,} MB, and the "
                f"limit for an archive of this size is {self._allowed >> 20:,} MB"
            )
        # The other methods unpack a whole block at once, whatever size the archive claims.
        if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise ValueError("it is compressed by another method than deflate")
        self._allowed -= member.file_size
        with _zip_errors(), self._archive.open(member) as file:
            return file.read(member.file_size)


@contextmanager
def _zip_errors() -> Iterator[None]:
    try:
        yield
    # RuntimeError stands for a password, and OSError for an offset before the file's start.
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, OSError) as error:
        raise ValueError(f"it is cut short or altered, or is no zip archive ({error})") from None


def read_tensors(content: bytes) -> Tensors:
    """The tensors of a saved dict, by key. Its other values are left out.

    Raises a `ValueError` or another of the errors that `blamed_on_file` catches.
    """
    saved, storages = _zipped(content) if content.startswith(b"PK") else _concatenated(content)
    tensors = {}
    for name, value in as_dict(saved).items():
        if (record := _tensor_record(value)) is not None:
            tensors[name] = _view(record, storages)
    if sum(tensor.nbytes for tensor in tensors.values()) > _MOST_VIEWS * len(content):
        raise ValueError("its tensors claim far more values than it holds")
    return tensors


def _zipped(content: bytes) -> tuple[Any, dict[str, bytes]]:
    """The pickled object and the storages by key, in the format of PyTorch 1.6 and later."""
    members = Members(io.BytesIO(content), "data.pkl")
    if "byteorder" in members and members.read("byteorder") != b"little":
        raise ValueError("it was saved on a big-endian machine")
    saved = read_pickle(io.BytesIO(members.read("data.pkl")))
    return saved, {key: members.read(f"data/{key}") for key in _storage_types(saved)}


def _concatenated(content: bytes) -> tuple[Any, dict[str, bytes]]:
    """The same for the earlier format: five pickles, and then each storage after its length."""
    stream = io.BytesIO(content)
    *_, saved, keys = (read_pickle(stream) for _ in range(5))
    types, storages = _storage_types(saved), {}
    for key in map(_text, keys):
        length = int.from_bytes(stream.read(8), "little")
        storages[key] = stream.read(length * types[key].itemsize)
    return saved, storages


def _tensor_record(value: Any) -> Record | None:
    if isinstance(value, Record) and value.name == "torch._utils._rebuild_parameter":
        value = value.arguments[0]
    is_tensor = isinstance(value, Record) and value.name == "torch._utils._rebuild_tensor_v2"
    return value if is_tensor else None


def _storage_types(saved: Any) -> dict[str, np.dtype]:
    records = filter(None, map(_tensor_record, as_dict(saved).values()))
    return dict(map(_storage_of, records))


def _storage_of(tensor: Record) -> tuple[str, np.dtype]:
    """The key and the type of a tensor's storage."""
    _, kind, key, *_ = tensor.arguments[0].arguments
    name = kind.name.removeprefix("torch.").removesuffix("Storage")
    if name not in _DTYPES:
        raise ValueError(f"it holds a {kind.name!r:.40}, and only plain floats can be read")
    return _text(key), np.dtype(_DTYPES[name])


def _text(key: Any) -> str:
    if not isinstance(key, str) or len(key) > 100:
        raise ValueError("a storage has no proper name")
    return key


def _view(tensor: Record, storages: dict[str, bytes]) -> np.ndarray:
    key, dtype = _storage_of(tensor)
    _, offset, shape, strides, *_ = tensor.arguments
    (offset,), shape, strides = as_shape([offset]), as_shape(shape), as_shape(strides)
    if math.prod(shape) * dtype.itemsize > len(storages[key]):
        raise ValueError("a tensor is larger than its storage")
    # NumPy checks that the view stays inside the buffer.
    steps = tuple(stride * dtype.itemsize for stride in strides)
    return np.ndarray(shape, dtype, storages[key], offset * dtype.itemsize, steps)
