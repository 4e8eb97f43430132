"""Agents and checkpoints on disk: safetensors files with a version, a JSON body and a checksum."""

import json
import math
import re
import struct
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import safetensors
import safetensors.numpy

from canter.core.errors import UsageError
from canter.core.settings import Values
from canter.runs.migrations import migrated_body

MAX_HEADER_BYTES = 16 * 2**20
MAX_DEPTH = 100
_MAPPED_FROM_VALUES = 2**22


class DamagedFileError(UsageError):
    """A tensor file is cut short, was altered, or was not written by Canter."""


@dataclass(frozen=True)
class TensorFormat:
    """Reads and writes one kind of tensor file: `name` is `agent` or `checkpoint`.

    `version` is the version that is written. Older files are migrated as they are read.
    """

    name: str
    version: int
    max_bytes: int | None = None

    def write(
        self, path: Path, tensors: Mapping[str, np.ndarray], body: Mapping[str, object]
    ) -> None:
        """Write `tensors` and the JSON `body`, with a checksum for each."""
        # safetensors ignores an array's strides, so every array must be C-contiguous.
        dense = {name: np.asarray(tensor, order="C") for name, tensor in tensors.items()}
        text = json.dumps(body)
        checksums = {name: _checksum(tensor) for name, tensor in sorted(dense.items())}
        entry = {
            "format": self.name,
            "version": self.version,
            "body": text,
            "body_crc32": zlib.crc32(text.encode()),
            "tensor_crc32": checksums,
        }
        try:
            # One metadata key, because safetensors writes several in an unpredictable order.
            safetensors.numpy.save_file(dense, path, metadata={"canter": json.dumps(entry)})
        except safetensors.SafetensorError as error:
            raise OSError(str(error)) from error

    def read(
        self, path: Path, wanted: Callable[[str], bool] = lambda name: True
    ) -> tuple[dict[str, np.ndarray], Values]:
        """Return the tensors for whose names `wanted` returns true, and the migrated JSON body.

        Raises a `DamagedFileError` if the file cannot be parsed or a checksum does not match.
        """
        try:
            self._check_size(path)
            with safetensors.safe_open(path, framework="numpy") as file:
                entry = self._read_entry(path, file.metadata() or {})
                checksums = entry["tensor_crc32"]
                tensors = {name: _load(path, file, name) for name in checksums if wanted(name)}
            intact = zlib.crc32(entry["body"].encode()) == entry["body_crc32"] and all(
                _checksum(tensor) == checksums[name] for name, tensor in tensors.items()
            )
            if not intact:
                raise ValueError("its checksum does not match")
            return tensors, migrated_body(self.name, entry["version"], _parse(entry["body"]))
        except UsageError:
            raise
        except PermissionError as error:
            raise UsageError(f"cannot read {path}: {error.strerror}") from None
        except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
            raise self.damaged(path, error) from None
        except (safetensors.SafetensorError, struct.error):
            raise self.damaged(path, "it is cut short, or is not a safetensors file") from None

    def damaged(self, path: Path, reason: object) -> DamagedFileError:
        """The error to raise for a damaged file at `path`."""
        return DamagedFileError(f"{path} is not a whole Canter {self.name} file: {reason}")

    def _check_size(self, path: Path) -> None:
        size = path.stat().st_size
        if self.max_bytes is not None and size > self.max_bytes:
            raise UsageError(f"{path} is over the {self.max_bytes >> 20:,} MB limit on its kind")
        with path.open("rb") as file:
            (header_bytes,) = struct.unpack("<Q", file.read(8))
        if MAX_HEADER_BYTES < header_bytes < size:
            raise ValueError(f"its header is over the {MAX_HEADER_BYTES >> 20} MB limit")

    def _read_entry(self, path: Path, metadata: Mapping[str, str]) -> Values:
        if "canter" not in metadata:
            raise ValueError("another program wrote it")
        entry = _parse(metadata["canter"])
        if entry["format"] != self.name:
            raise ValueError(f"its format is {entry['format']!r:.40}")
        if entry["version"] > self.version:
            raise UsageError(
                f"{path} has format version {entry['version']}, and this Canter reads up to "
                f"version {self.version}. Upgrade Canter to open it."
            )
        return entry


def _load(path: Path, file: safetensors.safe_open, name: str) -> np.ndarray:
    """Load one tensor.

    A large one is memory-mapped, so that resuming never holds a replay twice.
    """
    part = file.get_slice(name)
    shape = tuple(part.get_shape())
    if math.prod(shape) < _MAPPED_FROM_VALUES:
        return file.get_tensor(name)
    with path.open("rb") as raw:
        (header_bytes,) = struct.unpack("<Q", raw.read(8))
        start = json.loads(raw.read(header_bytes))[name]["data_offsets"][0]
    return np.memmap(path, part[:1].dtype, "r", 8 + header_bytes + start, shape)


def _checksum(tensor: np.ndarray) -> int:
    description = f"{tensor.dtype.name}{tensor.shape}".encode()
    return zlib.crc32(tensor.reshape(-1).view(np.uint8).data, zlib.crc32(description))


def _parse(text: str) -> Values:
    outside_strings = re.sub(r'"(?:[^"\\]++|\\.)*+"?', "", text).encode()
    characters = np.frombuffer(outside_strings, np.uint8)
    opens, closes = (np.isin(characters, list(marks)).astype(np.int8) for marks in (b"[{", b"]}"))
    if np.cumsum(opens - closes).max(initial=0) > MAX_DEPTH:
        raise ValueError(f"it nests deeper than the limit of {MAX_DEPTH} levels")
    return dict(json.loads(text))
