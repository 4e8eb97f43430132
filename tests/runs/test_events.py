"""The TensorBoard events that a resume writes again."""

import json
import os
import struct

from tensorboardX.proto.event_pb2 import Event
from tensorboardX.record_writer import masked_crc32c

from canter.runs.metrics import EVENT_FILES, MetricsWriter, read_rows


def events(folder):
    [file] = folder.glob(EVENT_FILES)
    with file.open("rb") as stream:
        while header := stream.read(8):
            assert stream.read(4) == struct.pack("<I", masked_crc32c(header))
            data = stream.read(*struct.unpack("<Q", header))
            assert stream.read(4) == struct.pack("<I", masked_crc32c(data))
            yield Event.FromString(data)


def test_a_resume_writes_many_rows_as_valid_events_with_few_syncs(tmp_path, monkeypatch):
    rows = [{"step": n} | {f"m{k}": float(n * k) for k in range(1 + n % 4)} for n in range(5000)]
    (tmp_path / "metrics.jsonl").write_text("\n".join(map(json.dumps, rows)))
    syncs = []
    monkeypatch.setattr(os, "fsync", syncs.append)
    writer = MetricsWriter(tmp_path, 4499)
    writer.append(rows[4500])
    writer.close()
    found = [
        {"step": event.step} | {x.tag: x.simple_value for x in event.summary.value}
        for event in events(tmp_path)
    ]
    assert found[1:] == list(read_rows(tmp_path)) == rows[:4501]
    assert len(syncs) < 10
