"""TensorBoard's events, as a protobuf library reads them."""

import json
import os
import struct

import numpy as np
import pytest
from tensorboardX.proto.event_pb2 import Event
from tensorboardX.record_writer import masked_crc32c

from canter.runs.events import EventFile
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


def test_every_kind_of_event_is_read_back(tmp_path):
    file, step, long = EventFile(tmp_path, EVENT_FILES), 2**40 + 3, "\u00e9" * 200
    file.add_scalars(step, {long: -1.5, "zero": 0, "huge": 1e300, "flag": True})
    file.add_histogram(1, "spread", [1, 2, 2, 4])
    file.add_text(2, "note", long * 100)
    file.close()
    version, scalars, *others = events(tmp_path)
    assert version.file_version == "brain.Event:2"
    assert scalars.step == step
    assert scalars.wall_time == pytest.approx(next(tmp_path.iterdir()).stat().st_mtime, abs=600)
    found = {x.tag: x.simple_value for x in scalars.summary.value if x.HasField("simple_value")}
    assert found == {long: -1.5, "zero": 0, "huge": np.inf, "flag": 1}
    spread, note = (event.summary.value[0] for event in others)
    histogram = spread.histo
    totals = histogram.min, histogram.max, histogram.num, histogram.sum, histogram.sum_squares
    assert (spread.tag, *totals) == ("spread", 1, 4, 4, 9, 25)
    assert np.repeat(histogram.bucket_limit, np.int_(histogram.bucket)) == pytest.approx(
        [1.1, 2, 2, 4]
    )
    assert note.metadata.plugin_data.plugin_name == "text"
    assert note.tensor == type(note.tensor)(dtype="DT_STRING", string_val=[(long * 100).encode()])
