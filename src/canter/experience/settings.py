"""The `replay` section of the settings."""

from typing import Literal

from canter.core.settings import Count, Number, setting
from canter.experience.demonstrations import DemoSettings


class ReplaySettings(DemoSettings):
    """The replay buffer's size and sampling.

    If `demos` is set, the buffer starts with their steps, which are overwritten like any others.
    With a `demo_share`, they are kept apart instead.
    """

    size: Count = setting(
        1_000_000, "Rows kept: one for each step, and one more for each episode.",
        fixed=True, ge=2, lt=2**31,
    )  # fmt: skip
    n_step: Count = setting(1, "Rewards summed before a target bootstraps.", ge=1, le=100)
    shift: Count = setting(
        0, "Each replayed image is shifted at random by up to this many pixels.", ge=0, le=64
    )
    priority: Literal["none", "td"] = setting(
        "none", "`td` draws transitions by the size of their latest error.", fixed=True
    )
    priority_exponent: Number = setting(
        0.6,
        "The exponent of the priorities: 0 samples uniformly, and 1 in proportion to the error.",
        traced=True,
        ge=0,
        le=1,
    )
    importance: Number = setting(
        0.4,
        "The exponent of the importance weights, which at 1 fully undo the bias of priorities.",
        traced=True,
        ge=0,
        le=1,
    )
    final_importance: Number | None = setting(
        1.0, "`importance` moves linearly to this. Null keeps it constant.", traced=True, ge=0, le=1
    )
    demo_share: Number | None = setting(
        None,
        "The share of each batch that is drawn from `demos`, which then stay out of the buffer. "
        "After an offline run, 0.5.",
        gt=0,
        lt=1,
    )
    anchor: Number = setting(
        0.0,
        "The weight of a loss that keeps the actions near those of the anchor, a slow average of "
        "the policy that begins as the `warm_start` one. After an offline run, 0.1.",
        fixed=True,
        traced=True,
        ge=0,
    )
    anchor_tau: Number = setting(
        0.0001, "How far each gradient step moves the anchor towards the policy.",
        traced=True, ge=0, le=1,
    )  # fmt: skip
