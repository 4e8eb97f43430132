"""How the tensors of several devices are laid out in one rank's checkpoint file."""

from collections.abc import Sequence

import numpy as np
from pydantic import BaseModel

from canter.core.ranks import rank_count
from canter.core.tensors import Tensors, under
from canter.distributed.shards import Shards


class DeviceLayout(BaseModel):
    """How many devices and ranks a checkpoint was written on. The field names are stored."""

    devices: int = 1
    ranks: int = 1

    @classmethod
    def of(cls, shards: Shards) -> "DeviceLayout":
        return cls(devices=shards.count, ranks=rank_count())

    def __str__(self) -> str:
        devices = f"{self.devices} device{'s' * (self.devices > 1)}"
        return devices + f" in {self.ranks} ranks" * (self.ranks > 1)


def merged(parts: Sequence[Tensors], *, mostly_alike: bool = False) -> Tensors:
    """Put the tensors of several devices into one dict, with `device/N/` before their names.

    The first device's tensors get no prefix, so code that reads a one-device run can read any run.
    With `mostly_alike`, a tensor that equals the first device's is left out.
    """
    tensors = dict(first := parts[0])
    for number, part in enumerate(parts[1:], 1):
        for name, tensor in part.items():
            if not (mostly_alike and np.array_equal(tensor, first[name])):
                tensors[f"device/{number}/{name}"] = tensor
    return tensors


def separated(tensors: Tensors, count: int) -> list[Tensors]:
    """Each of `count` devices' tensors under their plain names: the inverse of `merged`."""
    return [tensors | under(f"device/{number}/", tensors) for number in range(count)]
