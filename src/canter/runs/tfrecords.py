"""The TFRecord framing of TensorBoard's files: a length and the data, each with a checksum."""

import functools
import struct
from collections.abc import Sequence

import numpy as np

_FEWEST_FOR_ARRAYS = 64
_MASK_OFFSET = 0xA282EAD8
_POLYNOMIAL = 0x82F63B78


def framed(records: Sequence[bytes]) -> bytes:
    """Join `records` into TFRecord bytes."""
    lengths = [struct.pack("<Q", len(record)) for record in records]
    parts = zip(lengths, _checksums(lengths), records, _checksums(records), strict=True)
    return b"".join(part for record in parts for part in record)


def _checksums(records: Sequence[bytes]) -> list[bytes]:
    """The masked CRC-32C of each record."""
    crc = ~(_of_many(records) if len(records) >= _FEWEST_FOR_ARRAYS else _of_few(records))
    masked = ((crc >> 15) | (crc << 17)) + np.uint32(_MASK_OFFSET)
    return [struct.pack("<I", value) for value in masked.tolist()]


def _of_few(records: Sequence[bytes]) -> np.ndarray:
    """The CRC's remainder for each record, `uint32[record]`."""
    table, remainders = _table().tolist(), []
    for record in records:
        crc = 0xFFFFFFFF
        for byte in record:
            crc = table[(crc ^ byte) & 0xFF] ^ (crc >> 8)
        remainders.append(crc)
    return np.array(remainders, np.uint32)


def _of_many(records: Sequence[bytes]) -> np.ndarray:
    """Like `_of_few`, but each step of the loop takes one byte of every record."""
    table, sizes = _table(), np.array([len(record) for record in records])
    padded = np.array(records, bytes).view(np.uint8).reshape(len(records), -1)
    crc = np.full(len(records), 0xFFFFFFFF, np.uint32)
    for position, column in enumerate(np.ascontiguousarray(padded.T)):
        crc = np.where(position < sizes, table[(crc ^ column) & 0xFF] ^ (crc >> 8), crc)
    return crc


@functools.cache
def _table() -> np.ndarray:
    """The remainder of each byte, `uint32[256]`."""
    table = np.arange(256, dtype=np.uint32)
    for _ in range(8):
        table = (table >> 1) ^ (table & 1) * np.uint32(_POLYNOMIAL)
    return table
