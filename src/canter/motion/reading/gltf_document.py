"""Opens a glTF or GLB file, and reads the data that it refers to from its own folder only."""

import base64
import json
import os
import struct
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path, PureWindowsPath
from typing import Any
from urllib.parse import unquote

import numpy as np

from canter.core.errors import UsageError
from canter.motion.reading.files import MAX_NUMBER, MAX_SCENE_BYTES, read_bytes
from canter.motion.reading.gltf_schema import COMPONENTS, WIDTHS, first_problem

MAX_JSON_VALUES = 5_000_000
MAX_ELEMENTS = 10_000_000

_HEADER, _CHUNK_HEADER = struct.Struct("<4sII"), struct.Struct("<I4s")


@dataclass(frozen=True, eq=False)
class GltfDocument:
    """A glTF 2 file. Its buffers and images are read when they are asked for."""

    file: Path
    content: dict[str, Any]
    """The file's JSON, unchanged. The parts that `gltf_schema` describes have been checked."""
    binary_chunk: memoryview | None = None
    _files: dict[Path, bytes] = field(default_factory=dict)
    _buffers: dict[int, memoryview] = field(default_factory=dict)

    def buffer(self, index: int) -> memoryview:
        if index not in self._buffers:
            buffer = self.content["buffers"][index]
            if (uri := buffer.get("uri")) is not None:
                data = memoryview(self._read(uri))
            elif index == 0 and self.binary_chunk is not None:
                data = self.binary_chunk
            else:
                raise damaged(self.file, f"buffer {index} has no data")
            if len(data) < (size := buffer["byteLength"]):
                raise damaged(self.file, f"buffer {index} has {len(data):,} of its {size:,} bytes")
            self._buffers[index] = data[:size]
        return self._buffers[index]

    def view(self, index: int) -> memoryview:
        """The bytes of a buffer view."""
        view = self.content["bufferViews"][index]
        # A compressed view may come with a plain copy, which is then in a file of its own.
        is_compressed = any("meshopt" in name for name in view.get("extensions", {}))
        if is_compressed and "uri" not in self.content["buffers"][view["buffer"]]:
            raise UsageError(
                f"{self.file} is compressed with meshopt, which Canter does not decode. Export it "
                "without compression, or unpack it with `gltf-transform copy IN.glb OUT.glb`."
            )
        data = self.buffer(view["buffer"])[view.get("byteOffset", 0) :][: view["byteLength"]]
        if len(data) < view["byteLength"]:
            raise damaged(self.file, f"buffer view {index} goes past the end of its buffer")
        return data

    def image(self, index: int) -> bytes:
        """The bytes of an image, still encoded."""
        image = self.content["images"][index]
        if "bufferView" in image:
            return bytes(self.view(image["bufferView"]))
        return self._read(image.get("uri", ""))

    def accessor(self, index: int) -> np.ndarray:
        """An accessor's values as floats, `[element, component]`."""
        accessor = self.content["accessors"][index]
        shape, kind = (accessor["count"], WIDTHS[accessor["type"]]), accessor["componentType"]
        if shape[0] * shape[1] > MAX_ELEMENTS:
            limit = f"over the limit of {MAX_ELEMENTS:,} numbers"
            raise UsageError(f"{self.file}: accessor {index} is {limit}. Export a shorter clip.")
        values = self._array(accessor, kind, shape) if "bufferView" in accessor else np.zeros(shape)
        if sparse := accessor.get("sparse"):
            count, indices = min(sparse["count"], shape[0]), sparse["indices"]
            rows = self._array(indices, indices["componentType"], (count, 1))[:, 0].astype(int)
            if rows.max() >= len(values):
                raise damaged(self.file, f"accessor {index} has a sparse index past its end")
            values[rows] = self._array(sparse["values"], kind, (count, shape[1]))
        if accessor.get("normalized") and np.dtype(COMPONENTS[kind]).kind != "f":
            values = np.maximum(values / np.iinfo(COMPONENTS[kind]).max, -1)
        if not np.abs(values).max() <= MAX_NUMBER:
            raise damaged(self.file, f"accessor {index} has a number that is huge or not finite")
        return values

    def referenced_files(self) -> list[Path]:
        """The files in its folder that hold the document's buffers and images."""
        files = []
        for item in (*self.content.get("buffers", []), *self.content.get("images", [])):
            if not _is_embedded(uri := item.get("uri", "data:")):
                with suppress(UsageError):
                    files.append(_referenced_file(self.file, uri))
        return files

    def _array(self, place: dict[str, Any], kind: int, shape: tuple[int, int]) -> np.ndarray:
        index, dtype = place["bufferView"], np.dtype(COMPONENTS[kind])
        data, row = self.view(index)[place.get("byteOffset", 0) :], dtype.itemsize * shape[1]
        stride = self.content["bufferViews"][index].get("byteStride") or row
        if stride * (shape[0] - 1) + row > len(data):
            raise damaged(self.file, f"an accessor goes past the end of buffer view {index}")
        with np.errstate(invalid="ignore"):  # Casting a signalling NaN would warn.
            return np.ndarray(shape, dtype, data, strides=(stride, dtype.itemsize)).astype(float)

    def _read(self, uri: str) -> bytes:
        if _is_embedded(uri):
            try:
                return base64.b64decode(uri.partition(",")[2])
            except ValueError:
                raise damaged(self.file, "a data URI is not valid base64") from None
        if (path := _referenced_file(self.file, uri)) not in self._files:
            if not os.path.isfile(path):  # noqa: PTH113 (`Path.is_file` raises for a long name.)
                raise UsageError(
                    f"{self.file} needs the file {uri!r:.200}, which is missing. Copy it into the "
                    "same folder."
                )
            if sum(map(len, self._files.values())) + path.stat().st_size > MAX_SCENE_BYTES:
                raise UsageError(
                    f"the files that {self.file} refers to are over the limit of "
                    f"{MAX_SCENE_BYTES >> 20} MB. Export it with smaller meshes and textures."
                )
            self._files[path] = read_bytes(path, MAX_SCENE_BYTES)
        return self._files[path]


def open_gltf(file: Path) -> GltfDocument:
    """Parse and check a .gltf or .glb file. Raises a `UsageError` if it cannot be used."""
    data = read_bytes(file, MAX_SCENE_BYTES)
    text, binary_chunk = _chunks(file, data) if data.startswith(b"glTF") else (data, None)
    if sum(text.count(mark) for mark in b",[{") > MAX_JSON_VALUES:
        raise UsageError(
            f"{file} is over the limit of {MAX_JSON_VALUES:,} JSON values. Export only the "
            "character and one animation."
        )
    try:
        content = json.loads(text)
        version = str(content["asset"]["version"])
    except (ValueError, RecursionError, KeyError, TypeError):
        raise UsageError(f"{file} is cut short, or is not a glTF file. Export it again.") from None
    _check_version(file, version)
    if problem := first_problem(content):
        raise damaged(file, problem)
    for buffer in content.get("buffers", []):
        if not _is_embedded(uri := buffer.get("uri", "data:")):
            _referenced_file(file, uri)
    return GltfDocument(file, content, binary_chunk)


def damaged(file: Path, problem: str) -> UsageError:
    """The error to raise for a file that breaks the rules of glTF."""
    return UsageError(f"{file} is not valid glTF: {problem}. Export it again.")


def _chunks(file: Path, data: bytes) -> tuple[bytes, memoryview | None]:
    """Split a GLB file into its JSON and its binary chunk."""
    _, version, end = _HEADER.unpack_from(data[: _HEADER.size].ljust(_HEADER.size, b"\xff"))
    if end > len(data):
        raise UsageError(f"{file} is cut short after {len(data):,} bytes. Copy or export it again.")
    _check_version(file, str(version))
    chunks, rest = {}, memoryview(data)[_HEADER.size : end]
    for _ in range(2):  # Any later chunks belong to extensions.
        if len(rest) >= _CHUNK_HEADER.size:
            size, kind = _CHUNK_HEADER.unpack_from(rest)
            rest = rest[_CHUNK_HEADER.size :]
            chunks[kind], rest = rest[:size], rest[size:]
    return bytes(chunks.get(b"JSON", b"")), chunks.get(b"BIN\0")


def _check_version(file: Path, version: str) -> None:
    if version.partition(".")[0] != "2":
        raise UsageError(f"{file} is glTF {version:.10}. Export it as glTF 2.")


def _is_embedded(uri: str) -> bool:
    return uri[:5].lower() == "data:"


def _referenced_file(file: Path, uri: str) -> Path:
    """The path that `uri` names. Raises a `UsageError` unless it is in the folder of `file`."""
    # Windows's rules hold on every system, so that a file is refused alike everywhere. The name is
    # checked before the disk is asked, since even resolving a UNC path would use the network.
    name, folder = PureWindowsPath(unquote(uri)), file.parent.resolve()
    if not (name.anchor or ".." in name.parts or {":", "\0"} & set(str(name))):
        try:
            path = Path(os.path.realpath(folder.joinpath(*name.parts)))
        except ValueError:
            raise damaged(file, f"{uri!r:.200} is not a file's name") from None
        if path.is_relative_to(folder):
            return path
    raise UsageError(
        f"{file} refers to {uri!r:.200}, and Canter reads nothing outside the file's folder or "
        "from the network. Export it as one .glb file, or with its data beside it."
    )
