"""The `hindsight` section of the settings."""

from typing import Literal

from canter.core.settings import Count, Number, Section, setting
from canter.networks.settings import Width

Strategy = Literal["none", "future", "final", "episode", "random", "cut", "model"]


class ModelSettings(Section):
    """The `hindsight.model` section: the dynamics model of the `model` strategy."""

    hidden: tuple[Width, ...] = setting(
        (128, 128), "Widths of each member's dense layers.", fixed=True, max_length=64
    )
    members: Count = setting(3, "Networks whose predictions are averaged.", fixed=True, ge=1, le=64)
    learning_rate: Number = setting(1e-3, "Adam's step size.", traced=True, ge=0)
    horizon: Count = setting(5, "Steps that the policy takes in the model.", ge=1, le=1000)
    noise: Number = setting(
        0.2, "The standard deviation of the action noise in the model.", traced=True, ge=0
    )
    imitation: Number = setting(
        3.0,
        "The weight of the loss that makes the policy imitate an action whose goal came from the "
        "model.",
        traced="unless zero",
        ge=0,
    )


class HindsightSettings(Section):
    """The `hindsight` section: how replayed steps get new goals."""

    strategy: Strategy = setting("future", "Where a step's new goal comes from.", fixed=True)
    share: Number = setting(
        0.8, "The share of replayed steps that get a new goal.", traced=True, ge=0, le=1
    )
    candidates: Count = setting(
        8,
        "Each replayed step is picked from this many candidates, favouring steps after which the "
        "achieved goal moves far. 1 samples uniformly.",
        ge=1,
        le=1024,
    )
    cut_updates: Count = setting(
        500,
        "Updates until the `cut` strategy takes goals from as far ahead as an episode's end.",
        ge=1,
    )
    info: tuple[str, ...] = setting(
        (), "Numbers in `info` that `compute_reward` reads, and that only some steps have.",
        fixed=True,
    )  # fmt: skip
    model: ModelSettings = ModelSettings()
