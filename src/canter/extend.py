"""What it takes to write your own encoder or learner. docs/extending.md has an example of each."""

from collections.abc import Callable
from typing import Any, TypeVar

from canter.core.devices import weighted_mean
from canter.core.errors import SettingError, UsageError
from canter.core.records import Batch
from canter.core.settings import setting
from canter.core.tensors import static, stored
from canter.core.trees import updated
from canter.learners.base import Learner, Problem, Update
from canter.learners.kinds import LEARNERS
from canter.learners.rollout import Rollout
from canter.learners.settings import LearnerSettings, ReplayLearnerSettings, RolloutLearnerSettings
from canter.learners.transitions import Transitions
from canter.maths.optimiser import Adam
from canter.networks.convolution import Convolution
from canter.networks.critic import Critic, QCritic
from canter.networks.encoder import Encoder
from canter.networks.inputs import RESERVED_KINDS
from canter.networks.kinds import ENCODERS
from canter.networks.layers import Dense
from canter.networks.policy import Policy
from canter.networks.vision import ImageEncoder

__all__ = [
    "Adam",
    "Batch",
    "Convolution",
    "Critic",
    "Dense",
    "Encoder",
    "ImageEncoder",
    "Learner",
    "LearnerSettings",
    "Policy",
    "Problem",
    "QCritic",
    "ReplayLearnerSettings",
    "Rollout",
    "RolloutLearnerSettings",
    "SettingError",
    "Transitions",
    "Update",
    "register",
    "setting",
    "static",
    "stored",
    "updated",
    "weighted_mean",
]

Kind = TypeVar("Kind", bound=type)


def register(kind: str) -> Callable[[Kind], Kind]:
    """A decorator for an `Encoder` or a `Learner`, after which settings can name it by `kind`."""
    if not isinstance(kind, str) or kind in RESERVED_KINDS:
        raise UsageError(f'{kind!r} cannot be a kind. Name yours, as in @register("mine").')

    def add(part: Any) -> Any:
        if isinstance(part, type) and issubclass(part, Encoder):
            ENCODERS.add(kind, part)
        elif isinstance(part, type) and issubclass(part, Learner):
            LEARNERS.add(kind, part)
        else:
            raise UsageError(f"{part!r} is not a subclass of Encoder or of Learner.")
        return part

    return add
