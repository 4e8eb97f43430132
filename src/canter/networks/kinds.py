"""The registries of encoders and of policy heads, by the names that saved files use."""

from canter.core.registry import Registry
from canter.networks.encoders import Encoder, Flat, Match3, Nature, NatureReLU, ResNet, Simple
from canter.networks.heads import GreedyHead, Head, StochasticHead
from canter.networks.sampler import SamplerHead

ENCODERS = Registry[type[Encoder]](
    "encoder",
    {
        "simple": Simple,
        "nature": Nature,
        "nature_relu": NatureReLU,
        "resnet": ResNet,
        "match3": Match3,
        "flat": Flat,
    },
)
"""The encoders that `network.vision` and `network.inputs` can name."""

HEADS = Registry[type[Head]](
    "head", {"stochastic": StochasticHead, "greedy": GreedyHead, "sampler": SamplerHead}
)
"""The heads that a learner can name in its `head` attribute."""
