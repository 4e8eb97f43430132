"""Tensors of any shape, kept in the two layouts that every version of Barracuda reads rightly.

Those are rows, `[batch * count, size]`, and planes, `[batch, channel, height, width]`. Every number
that one agent computes has an *address*, and a tensor is an array of addresses, with the shape that
it has in a batch of one. So NumPy does all reshaping, transposing, slicing and joining on the
addresses, and nodes are added only when an operator needs its input.
"""

import itertools
import math
from typing import NamedTuple, TypeAlias

import numpy as np

from canter.export.graph import Value, concat

Addresses: TypeAlias = np.ndarray


class UnsupportedError(ValueError):
    """Something cannot be built for Barracuda. The message names it, as a noun phrase."""


class _Block(NamedTuple):
    """A value of the graph, in rows or in planes, and the consecutive addresses of its numbers."""

    value: Value
    addresses: Addresses


class FlatTensors:
    """Gives addresses to the values of a graph, and builds the value for any array of addresses.

    Barracuda's `legacy` importer reshapes several channels in another order than ONNX does. For
    it, planes are flattened one channel at a time, and are never formed from rows.
    """

    def __init__(self, *, legacy: bool) -> None:
        self._legacy = legacy
        self._blocks: list[_Block] = []
        self._starts = [0]
        self._built: dict[tuple[tuple[int, ...], bytes], Value] = {}

    def add(self, value: Value, shape: tuple[int, ...]) -> Addresses:
        """Return new addresses for `value`, which has this `shape` in a batch of one."""
        self._starts.append(self._starts[-1] + math.prod(shape))
        addresses = np.arange(*self._starts[-2:]).reshape(shape)
        self._blocks.append(_Block(value, addresses))
        self._built[shape, addresses.tobytes()] = value
        return addresses

    def value(self, addresses: Addresses) -> Value:
        """The numbers at `addresses`: as rows if that has two axes, or as planes if it has four."""
        key = addresses.shape, addresses.tobytes()
        if key not in self._built:
            self._built[key] = self._build(addresses)
        return self._built[key]

    def planes_shape(self, addresses: Addresses) -> tuple[int, ...]:
        """The shape of the planes that have just these flat `addresses`, or () if none have."""
        own = self._blocks_of(addresses[:1])[0].addresses
        return own.shape if own.ndim == 4 and np.array_equal(addresses, own.ravel()) else ()

    def _build(self, addresses: Addresses) -> Value:
        # Later importers take a Reshape to a single line of pixels for a sign of TensorFlow.
        if addresses.ndim == 4 and (self._legacy or addresses.size in addresses.shape[2:]):
            raise UnsupportedError("a layer that rearranges an image")
        if addresses.ndim == 4 or len(addresses) > 1:
            return self.value(addresses.reshape(1, -1)).reshape(-1, *addresses.shape[1:])
        blocks = self._blocks_of(addresses)
        if len(blocks) == 1 and np.array_equal(addresses[0], blocks[0].addresses.ravel()):
            return self._flattened(blocks[0])
        if len(runs := self._runs(addresses[0])) > 1:
            return concat([self.value(run[None]) for run in runs])
        held = np.concatenate([block.addresses.ravel() for block in blocks])
        source, columns = self.value(held[None]), np.searchsorted(held, addresses[0])
        if (np.diff(columns) == 1).all():
            return source.slice(int(columns[0]), int(columns[-1]) + 1)
        return source.op("Gather", source.graph.constant(columns, np.int64), axis=1)

    def _runs(self, addresses: Addresses) -> list[Addresses]:
        """Cut `addresses` where they pass to another block, unless they return to any block."""
        owners = np.searchsorted(self._starts, addresses, side="right")
        cuts = np.flatnonzero(np.diff(owners)) + 1
        return np.split(addresses, cuts) if len(cuts) < len(np.unique(owners)) else [addresses]

    def _blocks_of(self, addresses: Addresses) -> list[_Block]:
        ends = np.unique(np.searchsorted(self._starts, addresses, side="right"))
        return [self._blocks[end - 1] for end in ends]

    def _flattened(self, block: _Block) -> Value:
        value, shape, size = block.value, block.addresses.shape, block.addresses.size
        if not (self._legacy and math.prod(shape[2:]) > 1):
            return value.reshape(-1, size)
        bounds = itertools.pairwise(range(shape[1] + 1))
        rows = concat([value.slice(*x, axis=1).reshape(-1, math.prod(shape[2:])) for x in bounds])
        return rows if shape[0] == 1 else rows.reshape(-1, size)
