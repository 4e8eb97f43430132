"""The rewards that a stream's `kind` can name."""

from canter.core.registry import Registry
from canter.rewards.base import Reward
from canter.rewards.curiosity import Curiosity
from canter.rewards.extrinsic import Extrinsic
from canter.rewards.gail import GAIL
from canter.rewards.rnd import RND

REWARDS = Registry[type[Reward]](
    "reward", {"extrinsic": Extrinsic, "gail": GAIL, "curiosity": Curiosity, "rnd": RND}
)
