"""The learners that `learner.kind` can name."""

from canter.core.behaviour import Behaviour
from canter.core.errors import SettingError
from canter.core.registry import Registry
from canter.learners.base import Learner
from canter.learners.bc import BC
from canter.learners.dqn import DQN
from canter.learners.poca import POCA
from canter.learners.ppo import PPO
from canter.learners.pqn import PQN
from canter.learners.sac import SAC
from canter.learners.settings import ReplayLearnerSettings
from canter.learners.softq import SoftQ
from canter.learners.td3 import DDPG, TD3
from canter.learners.trpo import TRPO

LEARNERS = Registry[type[Learner]](
    "learner",
    {
        "ppo": PPO,
        "trpo": TRPO,
        "sac": SAC,
        "td3": TD3,
        "ddpg": DDPG,
        "dqn": DQN,
        "pqn": PQN,
        "softq": SoftQ,
        "poca": POCA,
        "bc": BC,
    },
)


def keeps_replay(kind: str) -> bool:
    """Whether this kind of learner trains on a replay of the steps that it has collected."""
    return issubclass(LEARNERS[kind].Settings, ReplayLearnerSettings) and not is_offline(kind)


def is_offline(kind: str) -> bool:
    """Whether this kind of learner trains on demonstrations alone."""
    return LEARNERS[kind].offline


def check_actions(kind: str, behaviour: Behaviour) -> None:
    """Raise a `SettingError` unless this kind of learner can learn the behaviour's actions."""
    codec = behaviour.codec
    halves = {"continuous": codec.continuous, "discrete": codec.branches}
    needed = {half for half, size in halves.items() if size}
    if lacking := needed.difference(LEARNERS[kind].actions):
        usual = (x for x in LEARNERS if not (is_offline(x) or LEARNERS[x].reads_groups))
        able = [x for x in usual if needed <= set(LEARNERS[x].actions)]
        raise SettingError(
            "learner.kind",
            f"{kind} cannot learn {lacking.pop()} actions, and this environment has "
            f"{behaviour.action}. Use {', '.join(able[:-1])} or {able[-1]}.",
        )
