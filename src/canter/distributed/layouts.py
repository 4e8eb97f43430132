"""How the parts of several devices lie in one rank's checkpoint file."""

from collections.abc import Sequence

import numpy as np
from pydantic import BaseModel

from canter.core.ranks import rank_count
from canter.core.tensors import Tensors, under
from canter.distributed.shards import Shards


class DeviceLayout(BaseModel):
    devices: int = 1
    ranks: int = 1

    @classmethod
    def of(cls, shards: Shards) -> "DeviceLayout":
        return cls(devices=shards.count, ranks=rank_count())

    def __str__(self) -> str:
        devices = f"{self.devices} device{'s' * (self.devices > 1)}"
        return devices + f" in {self.ranks} ranks" * (self.ranks > 1)


def merged(parts: Sequence[Tensors], *, mostly_alike: bool = False) -> Tensors:
    """The first keeps its names, so whatever reads one device's run reads any."""
    tensors = dict(first := parts[0])
    for number, part in enumerate(parts[1:], 1):
        for name, tensor in part.items():
            if not (mostly_alike and np.array_equal(tensor, first[name])):
                tensors[f"device/{number}/{name}"] = tensor
    return tensors


def separated(tensors: Tensors, count: int) -> list[Tensors]:
    """The inverse of `merged`."""
    return [tensors | under(f"device/{number}/", tensors) for number in range(count)]
