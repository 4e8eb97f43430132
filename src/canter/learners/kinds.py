"""The learners that `learner.kind` can name."""

from canter.core.behaviour import Behaviour
from canter.core.errors import SettingError
from canter.core.registry import Registry
from canter.learners.base import Learner
from canter.learners.dqn import DQN
from canter.learners.ppo import PPO
from canter.learners.sac import SAC
from canter.learners.settings import ReplayLearnerSettings
from canter.learners.softq import SoftQ
from canter.learners.td3 import DDPG, TD3
from canter.learners.trpo import TRPO

LEARNERS = Registry[type[Learner]](
    "learner",
    {"ppo": PPO, "trpo": TRPO, "sac": SAC, "td3": TD3, "ddpg": DDPG, "dqn": DQN, "softq": SoftQ},
)


def keeps_replay(kind: str) -> bool:
    return issubclass(LEARNERS[kind].Settings, ReplayLearnerSettings)


def check_actions(kind: str, behaviour: Behaviour) -> None:
    """Raise a `SettingError` unless this kind of learner can learn the behaviour's actions."""
    codec = behaviour.codec
    halves = {"continuous": codec.continuous, "discrete": codec.branches}
    needed = {half for half, size in halves.items() if size}
    if lacking := needed.difference(LEARNERS[kind].actions):
        able = [other for other, learner in LEARNERS.items() if needed <= set(learner.actions)]
        raise SettingError(
            "learner.kind",
            f"{kind} cannot learn {lacking.pop()} actions, and this environment has "
            f"{behaviour.action}. Use {', '.join(able[:-1])} or {able[-1]}.",
        )
