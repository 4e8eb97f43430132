"""`GltfBuilder`: a glTF document that is being written, with all its data in one buffer."""

import base64
import json
import struct
from typing import Any

import numpy as np

from canter.core.errors import UsageError
from canter.motion.clips.posing import continuous

Json = dict[str, Any]
Tracks = dict[tuple[int, str], np.ndarray]
"""An animation's keys `[frame, ...]`, by the node and the path, such as `rotation`, they set."""
VERTICES = 34962
"""The `target` of a buffer view that holds vertex attributes."""
_MOST_BYTES = 2**30
_COMPONENTS = {"float32": 5126, "uint16": 5123}
_SHAPES = {(): "SCALAR", (3,): "VEC3", (4,): "VEC4", (4, 4): "MAT4"}


class GltfBuilder:
    """`content` is the document's JSON, and `data` is its buffer."""

    def __init__(self, content: Json) -> None:
        self.content, self.data = content, bytearray()

    def add(self, kind: str, item: Json) -> int:
        """Append `item` to a top-level list such as `nodes`, and return its index."""
        self.content.setdefault(kind, []).append(item)
        return len(self.content[kind]) - 1

    def store(self, data: bytes | memoryview) -> Json:
        """Append `data` to the buffer, and return the keys of a buffer view of it."""
        place = {"buffer": 0, "byteOffset": len(self.data), "byteLength": len(data)}
        if len(self.data) + len(data) > _MOST_BYTES:
            raise UsageError(
                f"the glTF file would be over the limit of {_MOST_BYTES >> 20:,} MB. Export the "
                "source with smaller meshes and textures."
            )
        self.data += _padded(bytes(data), b"\0")
        return place

    def accessor(self, values: np.ndarray, target: int | None = None) -> int:
        """Store `values[count, ...]`, as 32-bit floats or 16-bit integers. Return the index."""
        values = values.astype("<f4" if values.dtype.kind == "f" else "<u2")
        view = self.store(values.tobytes()) | ({"target": target} if target else {})
        rows = values.reshape(len(values), -1)
        described = {
            "bufferView": self.add("bufferViews", view),
            "componentType": _COMPONENTS[values.dtype.name],
            "type": _SHAPES[values.shape[1:]],
            "count": len(values),
            "min": rows.min(0).tolist(),
            "max": rows.max(0).tolist(),
        }
        return self.add("accessors", described)

    def animate(self, name: str, times: np.ndarray, tracks: Tracks) -> None:
        """Make `tracks`, whose keys are at `times`, the document's only animation."""
        keys, samplers, channels = self.accessor(times), list[Json](), []
        for (node, path), values in tracks.items():
            if path == "rotation":
                values = continuous(values / np.linalg.norm(values, axis=1, keepdims=True))
            output = values if path in ("translation", "rotation", "scale") else values.ravel()
            channels.append({"sampler": len(samplers), "target": {"node": node, "path": path}})
            samplers.append({"input": keys, "output": self.accessor(output)})
        self.content["animations"] = [{"name": name, "samplers": samplers, "channels": channels}]

    def as_file(self, *, is_binary: bool) -> bytes:
        """The bytes of a .glb file, or else of a .gltf file. Neither refers to any other file."""
        buffer: Json = {"byteLength": len(self.data)}
        if not is_binary:
            encoded = base64.b64encode(self.data).decode()
            buffer["uri"] = f"data:application/octet-stream;base64,{encoded}"
        content = self.content | {"buffers": [buffer]}
        text = json.dumps(content, separators=(",", ":")).encode()
        if not is_binary:
            return text
        chunks = {b"JSON": _padded(text, b" "), b"BIN\0": bytes(self.data)}
        body = b"".join(struct.pack("<I4s", len(x), kind) + x for kind, x in chunks.items())
        return struct.pack("<4sII", b"glTF", 2, 12 + len(body)) + body


def _padded(data: bytes, filler: bytes) -> bytes:
    """glTF starts every chunk and every array of numbers at a multiple of four bytes."""
    return data + filler * (-len(data) % 4)
