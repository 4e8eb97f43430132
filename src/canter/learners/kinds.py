"""The learners that `learner.kind` can name."""

from canter.core.behaviour import Behaviour
from canter.core.errors import SettingError
from canter.core.registry import Registry
from canter.learners.base import Learner
from canter.learners.settings import ReplayLearnerSettings

LEARNERS = Registry[type[Learner]](
    "learner",
    {
        "ppo": "canter.learners.ppo:PPO",
        "trpo": "canter.learners.trpo:TRPO",
        "sac": "canter.learners.sac:SAC",
        "td3": "canter.learners.td3:TD3",
        "ddpg": "canter.learners.td3:DDPG",
        "dqn": "canter.learners.dqn:DQN",
        "pqn": "canter.learners.pqn:PQN",
        "softq": "canter.learners.softq:SoftQ",
        "poca": "canter.learners.poca:POCA",
        "bc": "canter.learners.bc:BC",
        "iql": "canter.learners.iql:IQL",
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
