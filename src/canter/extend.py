"""The names that a plugin needs to define an encoder, head, reward, learner or side channel."""

from collections.abc import Callable
from typing import TypeVar

from canter.core.devices import weighted_mean
from canter.core.errors import SettingError, UsageError
from canter.core.hyperparameters import traced
from canter.core.records import Batch, Steps, Window
from canter.core.registry import Registry
from canter.core.settings import setting
from canter.core.tensors import static, stored
from canter.core.trees import updated
from canter.export.graph import Value
from canter.export.heads import GraphAction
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
from canter.maths.distributions import ActionDistribution, Branches, Gaussian
from canter.maths.optimiser import Adam
from canter.networks.convolution import Convolution
from canter.networks.critic import Critic, QCritic
from canter.networks.encoders import Encoder, ImageEncoder
from canter.networks.heads import Head, StochasticHead
from canter.networks.inputs import RESERVED_KINDS
from canter.networks.kinds import ENCODERS, HEADS
from canter.networks.layers import Dense
from canter.networks.policy import Policy
from canter.rewards.base import Context, Reward, RewardSettings
from canter.rewards.kinds import REWARDS
from canter.unity.channels import CHANNELS, SideChannel

__all__ = [
    "ActionDistribution",
    "Adam",
    "Batch",
    "Branches",
    "Context",
    "Convolution",
    "Critic",
    "Dense",
    "Encoder",
    "Gaussian",
    "GraphAction",
    "Head",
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
    "StochasticHead",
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

_REGISTRIES: dict[type, Registry] = {
    Encoder: ENCODERS,
    Head: HEADS,
    Reward: REWARDS,
    Learner: LEARNERS,
    SideChannel: CHANNELS,
}


def register(kind: str) -> Callable[[Kind], Kind]:
    """A class decorator that registers a plugin's class under `kind`.

    Settings can then name an `Encoder`, a `Reward` or a `Learner`, and a learner can name a `Head`.
    Every Unity player gets an instance of each registered `SideChannel`.
    """
    if not isinstance(kind, str) or kind in RESERVED_KINDS:
        raise UsageError(f'{kind!r} cannot be a kind. Name yours, as in @register("mine").')

    def add(part: Kind) -> Kind:
        for base, registry in _REGISTRIES.items():
            if isinstance(part, type) and issubclass(part, base):
                registry.add(kind, part)
                return part
        raise UsageError(
            f"{part!r} is not a subclass of Encoder, Head, Reward, Learner or SideChannel."
        )

    return add
