"""The rewards that a stream's `kind` can name."""

from canter.core.registry import Registry
from canter.rewards.base import Reward

REWARDS = Registry[type[Reward]](
    "reward",
    {
        "extrinsic": "canter.rewards.extrinsic:Extrinsic",
        "gail": "canter.rewards.gail:GAIL",
        "curiosity": "canter.rewards.curiosity:Curiosity",
        "rnd": "canter.rewards.rnd:RND",
    },
)
