"""The `network` section of the settings."""

from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, JsonValue, field_validator, model_validator

from canter.core.settings import Count, Number, Section, Values, setting
from canter.maths.moments import Normalizer

Activation = Literal["tanh", "relu", "elu", "swish", "gelu", "leaky_relu"]
Width = Annotated[Count, Field(ge=1, le=2**16)]


class InputSettings(Section):
    """Overrides for how networks read one entry of the observation: an item of `network.inputs`.

    The field names are keys in `config.yaml` and in agent files, so they must not change.
    """

    kind: str | None = setting(None, "`vector`, `image`, `entities`, or an encoder's kind.")
    channels: Literal["first", "last"] | None = setting(None, "Where an image's channels are.")
    scale: Number | None = setting(None, "Values are divided by this, as by 255 for uint8.", gt=0)
    normalize: bool | None = setting(None, "In place of `network.normalize`.")
    per_frame: bool = setting(False, "Each stacked frame of a vector has its own statistics.")
    goal: bool = setting(False, "It sets the last dense layer's weights, through a hypernetwork.")
    critic_only: bool = setting(False, "The policy does not see it, and does not need it to act.")
    relative_to: str | None = setting(None, "Another entry, which is first subtracted from it.")
    options: dict[str, JsonValue] = setting({}, "Passed to the constructor of your own encoder.")

    @model_validator(mode="before")
    @classmethod
    def _from_kind(cls, value: object) -> object:
        return {"kind": value} if isinstance(value, str) else value

    @field_validator("kind")
    @classmethod
    def _guessed(cls, kind: str | None) -> str | None:
        return None if kind == "auto" else kind


class CriticSettings(Section):
    """The `network.critic` section: sizes in which the critics differ from the actor.

    Each field overrides the `NetworkSettings` field of the same name, unless it is None. The field
    names are keys in `config.yaml` and in checkpoints, so they must not change.
    """

    hidden: Annotated[tuple[Width, ...], Field(max_length=64)] | None = setting(
        None, "Widths of each critic's dense layers. Null: `network.hidden`.", fixed=True
    )
    activation: Activation | None = setting(
        None, "What follows a critic's dense layers. Null: `network.activation`.", fixed=True
    )
    layer_norm: bool | None = setting(
        None, "Normalise a critic's dense layers. Null: `network.layer_norm`.", fixed=True
    )
    attention: Annotated[Width, Field(multiple_of=4)] | None = setting(
        None, "The width of a critic's attention. Null: `network.attention`.", fixed=True
    )
    memory: Annotated[Count, Field(ge=0, le=2**16)] | None = setting(
        None, "LSTM units of each critic; 0 for none. Null: `network.memory`.", fixed=True
    )


class NetworkSettings(Section):
    """The architecture of the policy and the critics, and how they read observations.

    The field names are keys in `config.yaml`, in agent files and in checkpoints, so they must not
    change.
    """

    hidden: tuple[Width, ...] = setting(
        (64, 64), "Widths of the dense layers of the actor, and by default of each critic.",
        fixed=True, max_length=64,
    )  # fmt: skip
    activation: Activation = setting("tanh", "The activation after each dense layer.", fixed=True)
    layer_norm: bool = setting(False, "Normalise each dense layer's output.", fixed=True)
    residual: bool = setting(
        False,
        "Each of `hidden` is a residual block with batch norms and ReLUs, 4 times as wide "
        "inside. `activation` and `layer_norm` are then unused.",
        fixed=True,
    )
    normalize: bool = setting(
        True, "Standardise Box observations by their running mean and deviation.", fixed=True
    )
    normalizer: Normalizer = setting(
        "robust",
        "`robust` suits any units, resists outliers, and ignores values that never varied. "
        "`plain` adds 1e-8 to the variance.",
        fixed=True,
    )
    observation_clip: Number = setting(
        10.0, "A standardised observation is clipped to this many deviations from the mean.",
        fixed=True, gt=0, le=1e30,
    )  # fmt: skip
    inputs: dict[Annotated[str, BeforeValidator(str)], InputSettings] = setting(
        {}, "How entries of the observation are read, by their dotted paths.", fixed=True
    )
    vision: str = setting(
        "auto", "The image encoder. `auto`: the first of simple, match3 and flat that fits.",
        fixed=True,
    )  # fmt: skip
    image_features: Count = setting(
        0, "Each image encoder ends in a dense layer of this width; 0 for none.",
        fixed=True, ge=0, le=2**16,
    )  # fmt: skip
    subtract_background: bool = setting(
        False, "Normalising an image subtracts each pixel's own mean, and not its channel's.",
        fixed=True,
    )  # fmt: skip
    shared_encoder: bool = setting(
        True, "The actor and the critics share their image encoders.", fixed=True
    )
    attention: Width = setting(
        64, "The width of the attention over entities, which has 4 heads.",
        fixed=True, multiple_of=4,
    )  # fmt: skip
    hypernetwork: Width = setting(32, "The width of the network that reads goals.", fixed=True)
    memory: Count = setting(
        0, "LSTM units of the actor, and by default of each critic.", fixed=True, ge=0, le=2**16
    )
    previous_action: bool = setting(
        False, "Give the previous action to the networks as an input.", fixed=True
    )
    sequence: Count = setting(32, "With memory: decisions in each training window.", ge=1)
    burn_in: Count = setting(
        0, "With memory: earlier decisions that refresh a window's stored state.", ge=0
    )
    deviation: Literal["free", "state"] = setting(
        "free",
        "Whether a Gaussian's standard deviation is a parameter, or depends on the state.",
        fixed=True,
    )
    squash: bool = setting(
        False, "Bound continuous actions with tanh. Otherwise they are clipped.", fixed=True
    )
    mean_scale: Number = setting(
        1.0, "A Gaussian's mean is its layer's output times this.", fixed=True, gt=0
    )
    frame_padding: Literal["first", "zeros"] = setting(
        "first", "What fills an episode's first stack of frames: its `first` frame, or `zeros`.",
        fixed=True,
    )  # fmt: skip
    mean_clip: Number | None = setting(
        None, "A Gaussian's mean is clipped to plus or minus this, before any squashing.",
        fixed=True, gt=0,
    )  # fmt: skip
    log_std: Number = setting(
        -0.5, "Log of a Gaussian's initial deviation; the action range is 2 wide.", fixed=True
    )

    critic: CriticSettings | None = setting(
        None,
        "A section with the critics' own `hidden`, `activation`, `layer_norm`, `attention` or "
        "`memory`. Null: the same as the actor's.",
        fixed=True,
    )

    @field_validator("critic")
    @classmethod
    def _none_if_empty(cls, critic: CriticSettings | None) -> CriticSettings | None:
        return None if critic == CriticSettings() else critic

    @property
    def critic_overrides(self) -> Values:
        """The fields that `network.critic` sets, by name."""
        return self.critic.model_dump(exclude_none=True) if self.critic else {}

    @property
    def for_critic(self) -> Self:
        """The settings that a critic is built from: these, with `network.critic` applied."""
        return self.model_copy(update=self.critic_overrides | {"critic": None})

    @property
    def has_memory(self) -> bool:
        """Whether the actor or the critics have an LSTM, so that training needs sequences."""
        return bool(self.memory or (self.critic and self.critic.memory))

    @property
    def window(self) -> tuple[int, int]:
        """The numbers of burn-in and of trained steps in a window; (0, 1) without an LSTM."""
        return (self.burn_in, self.sequence) if self.has_memory else (0, 1)

    def __hash__(self) -> int:
        # A policy holds these settings as a static field, which needs a hash. Dicts have none.
        return hash((self.hidden, self.memory, frozenset(self.inputs)))
