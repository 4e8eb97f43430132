"""What it takes to write your own encoder, reward, learner or side channel."""

from collections.abc import Callable
from typing import Any, TypeVar

from canter.core.devices import weighted_mean
from canter.core.errors import SettingError, UsageError
from canter.core.hyperparameters import traced
from canter.core.records import Batch, Steps, Window
from canter.core.settings import setting
from canter.core.tensors import static, stored
from canter.core.trees import updated
from canter.export.graph import Value
from canter.export.rules import emit, export_rule
from canter.learners.base import Learner, Problem, Update
from canter.learners.kinds import LEARNERS
from canter.learners.rollout import Rollout
from canter.learners.settings import (
    LearnerSettings,
    OfflineLearnerSettings,
    ReplayLearnerSettings,
    RolloutLearnerSettings,
)
from canter.learners.transitions import Transitions
from canter.maths.optimiser import Adam
from canter.networks.convolution import Convolution
from canter.networks.critic import Critic, QCritic
from canter.networks.encoders import Encoder, ImageEncoder
from canter.networks.inputs import RESERVED_KINDS
from canter.networks.kinds import ENCODERS
from canter.networks.layers import Dense
from canter.networks.policy import Policy
from canter.rewards.base import Context, Reward, RewardSettings
from canter.rewards.kinds import REWARDS
from canter.unity.channels import CHANNELS, SideChannel

__all__ = [
    "Adam",
    "Batch",
    "Context",
    "Convolution",
    "Critic",
    "Dense",
    "Encoder",
    "ImageEncoder",
    "Learner",
    "LearnerSettings",
    "OfflineLearnerSettings",
    "Policy",
    "Problem",
    "QCritic",
    "ReplayLearnerSettings",
    "Reward",
    "RewardSettings",
    "Rollout",
    "RolloutLearnerSettings",
    "SettingError",
    "SideChannel",
    "Steps",
    "Transitions",
    "Update",
    "Value",
    "Window",
    "emit",
    "export_rule",
    "register",
    "setting",
    "static",
    "stored",
    "traced",
    "updated",
    "weighted_mean",
]

Kind = TypeVar("Kind", bound=type)

_REGISTRIES: dict[type, Any] = {
    Encoder: ENCODERS,
    Reward: REWARDS,
    Learner: LEARNERS,
    SideChannel: CHANNELS,
}


def register(kind: str) -> Callable[[Kind], Kind]:
    """A decorator for an `Encoder`, a `Reward` or a `Learner`, which settings can then name.

    Or for a `SideChannel`, which every Unity player then gets.
    """
    if not isinstance(kind, str) or kind in RESERVED_KINDS:
        raise UsageError(f'{kind!r} cannot be a kind. Name yours, as in @register("mine").')

    def add(part: Any) -> Any:
        for base, registry in _REGISTRIES.items():
            if isinstance(part, type) and issubclass(part, base):
                registry.add(kind, part)
                return part
        raise UsageError(f"{part!r} is not a subclass of Encoder, Reward, Learner or SideChannel.")

    return add
