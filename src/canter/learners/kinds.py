"""The learners that `learner.kind` can name."""

from canter.learners.base import Learner
from canter.learners.ppo import PPO
from canter.learners.sac import SAC

LEARNERS: dict[str, type[Learner]] = {"ppo": PPO, "sac": SAC}
