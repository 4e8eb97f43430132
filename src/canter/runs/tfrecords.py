"""The TFRecord framing of TensorBoard's files: a length and the data, each with a checksum."""

import struct
from collections.abc import Sequence

import numpy as np

_FEWEST_FOR_ARRAYS = 64
_MASK_OFFSET = 0xA282EAD8


def framed(records: Sequence[bytes]) -> bytes:
    """Join `records` into TFRecord bytes."""
    lengths = [struct.pack("<Q", len(record)) for record in records]
    parts = zip(lengths, _checksums(lengths), records, _checksums(records), strict=True)
    return b"".join(part for record in parts for part in record)


def _checksums(records: Sequence[bytes]) -> list[bytes]:
    """The masked CRC-32C of each record.

    tensorboardX loops over bytes in Python, so for many records the loop is vectorised across the
    records with NumPy.
    """
    from tensorboardX.crc32c import CRC_TABLE
    from tensorboardX.record_writer import masked_crc32c

    if len(records) < _FEWEST_FOR_ARRAYS:
        return [struct.pack("<I", masked_crc32c(record)) for record in records]
    table, sizes = np.array(CRC_TABLE, np.uint32), np.array([len(record) for record in records])
    padded = np.array(records, bytes).view(np.uint8).reshape(len(records), -1)
    crc = np.full(len(records), 0xFFFFFFFF, np.uint32)
    for position, column in enumerate(np.ascontiguousarray(padded.T)):
        crc = np.where(position < sizes, table[(crc ^ column) & 0xFF] ^ (crc >> 8), crc)
    masked = ((~crc >> 15) | (~crc << 17)) + np.uint32(_MASK_OFFSET)
    return [struct.pack("<I", value) for value in masked.tolist()]
