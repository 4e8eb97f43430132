"""Reads what runs have stored as named values, leaving out what depends on the clock."""

import hashlib
import json
import re
import struct
from collections.abc import Callable, Iterator
from pathlib import Path

import yaml
from safetensors import safe_open
from tensorboardX.proto.event_pb2 import Event

Entries = Iterator[tuple[str, str]]

TIMING = re.compile(r"(time/.*|seconds|seconds_by_phase|reported_seconds|creation_time)")
"""The keys, in metrics and in JSON, whose values depend on the clock."""
PORT = re.compile(r"(port: )\d+")


def contents(folder: Path) -> dict[str, str]:
    """Every stored value under `folder`, by a name such as `run/metrics.jsonl: 2.policy/loss`."""
    found = {}
    for pattern, read in READERS.items():
        for file in sorted(folder.rglob(pattern)):
            # The name of an events file holds the time at which the file was made.
            name = re.sub(r"(?<=tfevents)\.\d+", "", file.relative_to(folder).as_posix())
            found |= {f"{name}: {key}": value for key, value in read(file)}
    return found


def tensors_and_header(file: Path) -> Entries:
    with safe_open(file, "np") as stored:
        for name in sorted(stored.keys()):
            tensor = stored.get_tensor(name)
            yield name, f"{tensor.dtype}{list(tensor.shape)} {digest(tensor.tobytes())}"
        header = json.loads(stored.metadata()["canter"])
    yield "header", f"{header['format']} {header['version']}"
    yield from flattened(json.loads(header["body"]), "header.")


def metric_rows(file: Path) -> Entries:
    yield from flattened([json.loads(line) for line in file.read_text().splitlines()])


def tensorboard_values(file: Path) -> Entries:
    data = file.read_bytes()
    while data:
        # A record is its size (8 bytes), a checksum (4), the event, and another checksum (4).
        (size,) = struct.unpack_from("<Q", data)
        event, data = Event.FromString(data[12 : 12 + size]), data[16 + size :]
        for value in event.summary.value:
            if not TIMING.fullmatch(value.tag):
                shown = f"{value.simple_value} {digest(value.SerializeToString())}"
                yield f"{value.tag} at {event.step}", shown


def settings(file: Path) -> Entries:
    """Each setting, and then the text as a whole. A Unity player's port is any free one."""
    text = PORT.sub(r"\g<1>0", file.read_text())
    yield from flattened(yaml.safe_load(text))
    yield "whole text", digest(text.encode())


def json_values(file: Path) -> Entries:
    yield from flattened(json.loads(file.read_text()))


def whole_file(file: Path) -> Entries:
    yield "whole file", digest(file.read_bytes())


def flattened(value: object, prefix: str = "") -> Entries:
    """The leaves of JSON data, by dotted keys. A float's `repr` keeps each of its bits."""
    if value and isinstance(value, dict | list):
        for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
            if not TIMING.fullmatch(str(key)):
                yield from flattened(inner, f"{prefix}{key}.")
    else:
        yield prefix.removesuffix("."), repr(value)


def digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]


READERS: dict[str, Callable[[Path], Entries]] = {
    "config.yaml": settings,
    "configuration.yaml": settings,
    "metrics.jsonl": metric_rows,
    "*.safetensors": tensors_and_header,
    "summary.json": json_values,
    "canter-result.json": json_values,
    "training_status.json": json_values,
    "events.out.tfevents.*": tensorboard_values,
    "*.onnx": whole_file,
}
"""By file name. Differences are listed in this order, which puts causes before their effects."""
