"""The encoders that `network.vision` and `network.inputs` can name."""

from canter.core.registry import Registry
from canter.networks.encoders import Encoder, Flat, Match3, Nature, ResNet, Simple

ENCODERS = Registry[type[Encoder]](
    "encoder",
    {"simple": Simple, "nature": Nature, "resnet": ResNet, "match3": Match3, "flat": Flat},
)
