"""The settings of `canter/Mimic-v0`, which are given as `env.kwargs`."""

import contextlib
from typing import Annotated, Literal, Self

import numpy as np
from pydantic import (
    Field,
    ValidationError,
    ValidatorFunctionWrapHandler,
    field_validator,
    model_validator,
)

from canter.core.settings import Count, Number, Section, Values, merge, setting

PUSH_SECONDS = 0.1
"""How long one push lasts."""
_HARDEST_PUSH = 1000

Part = Literal["pelvis", "chest", "head", "arm", "forearm", "hand", "thigh", "shin", "foot"]


class RewardTerm(Section):
    """One term of the imitation reward, whose value is `weight * exp(-sharpness * error)`."""

    weight: Number = Field(default=0.0, ge=0)
    sharpness: Number = Field(default=1.0, ge=0)


def _terms(**terms: tuple[float, float]) -> Values:
    return {name: {"weight": weight, "sharpness": k} for name, (weight, k) in terms.items()}


# Beside a goal, imitation has the paper's 0.7 of the reward.
_GOAL = 0.43, 2.5
_JOINTS = {
    "chest": 1,
    "thigh": 1,
    "head": 0.6,
    "arm": 0.6,
    "shin": 0.6,
    "forearm": 0.4,
    "foot": 0.4,
}
PRESETS: dict[str, Values] = {
    # MimicKit's terms, but most of the reward is for where the links are, which a viewer sees.
    "positions": {
        **_terms(pose=(0.2, 0.25), velocity=(0.1, 0.01), root=(0.1, 5), root_velocity=(0.1, 1)),
        **_terms(ends=(0.5, 3), goal=_GOAL),
        "joints": _JOINTS,
        "end_links": ["head", "chest", "arm", "hand", "shin", "foot"],
    },
    "mimickit": {
        **_terms(pose=(0.5, 0.25), velocity=(0.1, 0.01), root=(0.15, 5), root_velocity=(0.1, 1)),
        **_terms(ends=(0.15, 10), goal=_GOAL),
        "joints": _JOINTS,
        "end_links": ["head", "hand", "foot"],
    },
    "deepmimic": {
        **_terms(pose=(0.65, 2), velocity=(0.1, 0.1), ends=(0.15, 40), centre=(0.1, 10)),
        **_terms(goal=_GOAL),
        "joints": dict.fromkeys(["pelvis", "chest", "head", "arm", "forearm"], 1)
        | dict.fromkeys(["thigh", "shin", "foot"], 1),
        "end_links": ["hand", "foot"],
    },
}


class ImitationRewardSettings(Section):
    """The imitation reward's terms. Each error is a sum of squares, and weights are normalised."""

    preset: Literal["positions", "mimickit", "deepmimic"] = setting(
        "positions", "Supplies the defaults of the other reward settings."
    )
    pose: RewardTerm = setting(RewardTerm(), "The angles of the `joints`.")
    velocity: RewardTerm = setting(RewardTerm(), "The speeds of the `joints`.")
    root: RewardTerm = setting(RewardTerm(), "The pelvis's height, and a tenth of its angle.")
    root_velocity: RewardTerm = setting(
        RewardTerm(), "The pelvis's velocity, and a tenth of its spin."
    )
    ends: RewardTerm = setting(RewardTerm(), "The positions of the `end_links`.")
    centre: RewardTerm = setting(RewardTerm(), "The position of the centre of mass.")
    goal: RewardTerm = setting(
        RewardTerm(), "How much slower than the clip the character nears its goal, if any."
    )
    joints: dict[Part, Annotated[Number, Field(ge=0)]] = setting(
        {}, "Each joint's weight, by the link that the joint turns."
    )
    end_links: tuple[Part, ...] = setting((), "The links that `ends` tracks, on both sides.")

    @model_validator(mode="before")
    @classmethod
    def _over_preset(cls, value: object) -> object:
        value = {"preset": value} if isinstance(value, str) else value
        if not isinstance(value, dict):
            return value
        return merge(PRESETS.get(str(value.get("preset", "positions")), {}), value)

    @model_validator(mode="after")
    def _pays_for_imitation(self) -> Self:
        if not any(term.weight for name, term in self.terms.items() if name != "goal"):
            raise ValueError("should give a weight to some term other than goal")
        return self

    @property
    def terms(self) -> dict[str, RewardTerm]:
        return {name: term for name, term in self if isinstance(term, RewardTerm)}


class MimicSettings(Section):
    """The keyword arguments of `canter/Mimic-v0`."""

    clips: object = setting(
        None, "A clip or a list: each a path or a section. Null: a walk that Canter generates."
    )
    reward: ImitationRewardSettings = setting(
        ImitationRewardSettings(), "A preset's name, or a section."
    )
    horizon: Number = setting(10.0, "Seconds after which an episode has succeeded.", ge=0.1, le=1e6)
    action_scale: Number = setting(0.3, "Radians by which an action of 1 moves a target.", gt=0)
    action_limit: Number = setting(3.0, "Actions range from minus this to this.", gt=0, le=1e3)
    tolerance: Number = setting(
        0.4,
        "An episode fails once any link is this many metres from the clip, or twice as many in "
        "the 1.5 s after a push begins.",
        gt=0,
    )
    push: Number | tuple[Number, Number] = setting(
        0.0, "The impulse of random pushes, in newton seconds: one value, or `[least, most]`."
    )
    push_every: Number = setting(2.0, "The mean seconds from one push to the next.", ge=0.2, le=1e6)
    threads: Count | None = setting(
        None,
        "Threads for the physics. Null: one for each core, or one in each worker.",
        ge=1,
        le=4096,
    )

    @field_validator("push", mode="wrap")
    @classmethod
    def _is_impulse(cls, value: object, parse: ValidatorFunctionWrapHandler) -> object:
        with contextlib.suppress(ValidationError):
            least, most = np.broadcast_to(impulse := parse(value), 2)
            if 0 <= least <= most <= _HARDEST_PUSH:
                return impulse
        raise ValueError(f"should be newton seconds from 0 to {_HARDEST_PUSH}, or [least, most]")
