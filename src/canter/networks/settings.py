"""The `network` section."""

from typing import Annotated, Literal

from pydantic import Field

from canter.core.settings import Count, Number, Section, setting

Activation = Literal["tanh", "relu", "elu", "swish"]
Width = Annotated[Count, Field(ge=1, le=2**16)]


class NetworkSettings(Section):
    hidden: tuple[Width, ...] = setting(
        (64, 64), "Widths of the dense layers of the actor and of each critic.",
        fixed=True, max_length=64,
    )  # fmt: skip
    activation: Activation = setting("tanh", "What follows each dense layer.", fixed=True)
    layer_norm: bool = setting(False, "Normalise each dense layer's output.", fixed=True)
    normalize: bool = setting(
        True, "Standardise Box observations by their running mean and deviation.", fixed=True
    )
    deviation: Literal["free", "state"] = setting(
        "free", "Whether a Gaussian's width is a parameter, or depends on the state.", fixed=True
    )
    squash: bool = setting(
        False, "Bound continuous actions with tanh. Otherwise they are clipped.", fixed=True
    )
    log_std: Number = setting(
        -0.5, "Log of a Gaussian's initial deviation; the action range is 2 wide.", fixed=True
    )
