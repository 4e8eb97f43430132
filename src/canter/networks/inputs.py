"""Decides how networks read each observation leaf, from its space and `network.inputs`."""

import math
from dataclasses import dataclass, replace
from typing import Literal

from canter.core.behaviour import Behaviour
from canter.core.errors import SettingError, nearest, suggest
from canter.core.images import SMALLEST_IMAGE, has_channels_first, side_axes
from canter.core.settings import merge
from canter.core.spaces import Leaf, Space
from canter.networks.encoders import ImageEncoder
from canter.networks.kinds import ENCODERS
from canter.networks.settings import InputSettings, NetworkSettings

Form = Literal["vector", "image", "entities", "array"]
"""How a leaf is laid out for a network. A plugin's encoder gets an `array` in the leaf's shape."""

_FORMS: dict[str | None, Form] = {"vector": "vector", "image": "image", "entities": "entities"}
RESERVED_KINDS = ("auto", *_FORMS)
"""Values of an input's `kind` that name no encoder, so a plugin cannot register them."""
_AUTO_VISION = ("simple", "match3", "flat")


@dataclass(frozen=True)
class InputSpec:
    """How one observation leaf is preprocessed and encoded. A tuple of these is called a plan."""

    name: str
    leaf: Leaf
    frames: int
    """How many frames are stacked."""
    form: Form
    encoder: str | None
    """The kind of the leaf's encoder, or None if it needs no encoder."""
    channels_first: bool
    scale: float
    """Raw values are divided by this number."""
    normalize: bool
    settings: InputSettings
    clip: float
    """If the leaf is normalised, it is clipped to this many deviations from the mean."""
    features: int = 0
    """The width of a dense layer that follows the encoder, or zero if there is none."""
    subtracts_background: bool = False
    """Whether this is an image that is normalised with a mean for each pixel."""
    origin: str | None = None
    """The name of a leaf that is subtracted from this leaf first, as `relative_to` asks."""

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of one preprocessed observation, with its stacked frames."""
        leaf, frames = self.leaf, self.frames
        if self.form == "image":
            height, width = _sides(leaf.shape, self.channels_first)
            return height, width, frames * leaf.size // (height * width)
        if self.form == "entities":
            # Each entity gains a column for its frame's age, if frames are stacked, and a flag that
            # is zero for padding.
            return frames * leaf.shape[0], leaf.shape[1] + (frames > 1) + 1
        if self.form == "array":
            return (frames, *leaf.shape) if frames > 1 else leaf.shape
        return (frames * (leaf.size if leaf.kind == "box" else sum(leaf.choices)),)

    @property
    def side_axes(self) -> tuple[int, int]:
        """The axes of a raw image's height and width, counted from the end."""
        return side_axes(self.leaf.shape, self.channels_first)

    def would_misread(self, leaf: Leaf) -> bool:
        """Whether this spec would preprocess `leaf` wrongly, although its shape is the same.

        That is so if the dtype or the bounds of `leaf` imply another form or scale.
        """
        form = _form(leaf, self.settings, self.channels_first, "network.inputs")
        return (form, _scale(leaf, form, self.settings)) != (self.form, self.scale)

    def __hash__(self) -> int:
        return hash((self.name, self.form))

    def __str__(self) -> str:
        layout = f", channels {'first' if self.channels_first else 'last'}" * (self.form == "image")
        roles = ", goal" * self.settings.goal + ", critic only" * self.settings.critic_only
        roles += f", relative to {self.origin}" * bool(self.origin)
        layout += f", shrunk {self.leaf.shrinking} times" * (self.leaf.shrinking > 1)
        layout += ", background subtracted" * self.subtracts_background
        encoder = f", {self.encoder} encoder" if self.encoder else ""
        encoder += f" with {self.features} features" * bool(self.features)
        return f"{self.name}: {self.form} {'x'.join(map(str, self.shape))}{layout}{encoder}{roles}"


def plan_inputs(behaviour: Behaviour, network: NetworkSettings) -> tuple[InputSpec, ...]:
    """Return an `InputSpec` for each non-empty leaf of the observation.

    Raises a `SettingError` if the `network` settings do not fit the observation.
    """
    space = behaviour.observation
    if network.vision != "auto":
        ENCODERS.find(network.vision, "network.vision")
    keys = _keys_by_leaf(space, network)
    inputs = tuple(
        _plan(name, leaf, behaviour.frame_stack, network, keys.get(name, []))
        for name, leaf in space.leaves.items()
        if leaf.size
    )
    if all(spec.settings.critic_only for spec in inputs):
        raise SettingError("network.inputs", "every entry is critic_only. Leave the policy one.")
    if network.vision != "auto" and not any(spec.form == "image" for spec in inputs):
        raise SettingError(
            "network.vision",
            f"nothing here is taken for an image ({space}). Mark one, as in "
            "`network.inputs: {observation: image}`, or leave this setting out.",
        )
    has_goal = any(spec.settings.goal for spec in inputs)
    if has_goal and not (network.hidden and network.for_critic.hidden):
        key = "network.critic.hidden" if network.hidden else "network.hidden"
        raise SettingError(key, "a goal sets the last dense layer, so give one.")
    return tuple(replace(spec, origin=_origin(spec, inputs, keys)) for spec in inputs)


def _origin(
    spec: InputSpec, inputs: tuple[InputSpec, ...], keys: dict[str, list[str]]
) -> str | None:
    if (path := spec.settings.relative_to) is None:
        return None
    fitting = {
        other.name.removeprefix("observation."): other.name
        for other in inputs
        if other is not spec and can_subtract(spec, other)
    }
    if path in fitting or path in fitting.values():
        return fitting.get(path, path)
    raise SettingError(
        f"network.inputs.{keys[spec.name][-1]}.relative_to",
        f"'{path}' is not a real vector of the shape of {spec.name} that the same networks see. "
        + (suggest(path, fitting) if fitting else "No entry is."),
    )


def can_subtract(spec: InputSpec, other: InputSpec) -> bool:
    """Whether the leaf of `other` can be subtracted from that of `spec`, for `relative_to`.

    Both must be real vectors of one shape, and every network that sees `spec` must see `other`.
    """
    are_alike = spec.leaf.shape == other.leaf.shape and spec.form == other.form == "vector"
    is_seen = spec.settings.critic_only or not other.settings.critic_only
    return are_alike and is_seen and spec.leaf.is_real and other.leaf.is_real


def _keys_by_leaf(space: Space, network: NetworkSettings) -> dict[str, list[str]]:
    """For each leaf, the keys of `network.inputs` that apply to it, the most specific last."""
    keys: dict[str, list[str]] = {}
    for key in sorted(network.inputs, key=lambda key: len(key.removeprefix(space.name))):
        # An entry may itself be called `observation`, as in goal environments.
        for path in (f"{space.name}.{key}.", f"{key}."):
            if names := [name for name in space.leaves if f"{name}.".startswith(path)]:
                keys |= {name: [*keys.get(name, ()), key] for name in names}
                break
        else:
            known = [name.removeprefix(f"{space.name}.") for name in space.leaves]
            problem = f"the observation has no entry '{key}'. {suggest(key, known)}"
            raise SettingError(f"network.inputs.{key}", problem)
    return keys


def _plan(
    name: str, leaf: Leaf, frames: int, network: NetworkSettings, keys: list[str]
) -> InputSpec:
    layers = (network.inputs[key].model_dump(exclude_defaults=True) for key in keys)
    settings = InputSettings(**merge(*layers))
    key = f"network.inputs.{keys[-1] if keys else name.removeprefix('observation.')}"
    channels_first = _has_channels_first(leaf.shape, settings)
    form = _form(leaf, settings, channels_first, key)
    _check_form(name, leaf, form, settings, key)
    encoder = None if settings.kind in _FORMS else settings.kind
    if form == "image":
        sides = _sides(leaf.shape, channels_first)
        blamed_key = f"{key}.kind" if encoder else "network.vision"
        encoder = _image_encoder(encoder or network.vision, name, sides, blamed_key)
    scale = _scale(leaf, form, settings)
    normalize = network.normalize if settings.normalize is None else settings.normalize
    normalize = normalize and leaf.kind == "box"
    reading = form, encoder, channels_first, scale, normalize
    spec = InputSpec(name, leaf, frames, *reading, settings, network.observation_clip)
    if form != "image":
        return spec
    subtracts = normalize and network.subtract_background
    return replace(spec, features=network.image_features, subtracts_background=subtracts)


def _scale(leaf: Leaf, form: Form, settings: InputSettings) -> float:
    is_bytes = leaf.high == (255,) and (leaf.dtype == "uint8" or form == "image")
    return settings.scale or (255.0 if is_bytes and leaf.kind == "box" else 1.0)


def _form(leaf: Leaf, settings: InputSettings, channels_first: bool, key: str) -> Form:
    if settings.kind in _FORMS:
        return _FORMS[settings.kind]
    if settings.kind is not None:
        if settings.kind not in ENCODERS and (match := nearest(settings.kind, map(str, _FORMS))):
            raise SettingError(key, f"there is no kind '{settings.kind}'. Did you mean '{match}'?")
        encoder = ENCODERS.find(settings.kind, f"{key}.kind")
        return "image" if issubclass(encoder, ImageEncoder) else "array"
    if leaf.ragged:
        return "entities"
    least = SMALLEST_IMAGE.get(len(leaf.shape), math.inf)
    holds_intensities = leaf.dtype in ("uint8", "bool") or (
        min(leaf.low) == 0 and leaf.high in ((1,), (255,))
    )
    is_image = (
        least < math.inf and holds_intensities and min(_sides(leaf.shape, channels_first)) >= least
    )
    return "image" if is_image or settings.channels else "vector"


def _check_form(name: str, leaf: Leaf, form: Form, settings: InputSettings, key: str) -> None:
    if form == "image" and len(leaf.shape) not in SMALLEST_IMAGE:
        raise SettingError(
            key,
            f"an image has a height, a width and perhaps channels, but {name} is {leaf}. "
            "Reshape it with a wrapper, or use kind: vector.",
        )
    if form == "entities" and (leaf.kind != "box" or len(leaf.shape) != 2):
        raise SettingError(
            key,
            f"entities are a Sequence of vectors, or a Box with a row for each, but {name} is "
            f"{leaf}. Reshape it with a wrapper, or use kind: vector.",
        )
    if form == "entities" and settings.goal:
        raise SettingError(key, "entities cannot be a goal. Mark a vector or an image.")


def _image_encoder(kind: str, name: str, sides: tuple[int, int], key: str) -> str:
    def least(kind: str) -> int:
        return getattr(ENCODERS[kind], "smallest_side", 1)

    if kind == "auto":
        return next(kind for kind in _AUTO_VISION if least(kind) <= min(sides))
    if least(kind) > min(sides):
        fitting = [other for other in ENCODERS.built_in if least(other) <= min(sides)]
        raise SettingError(
            key,
            f"{name} is {sides[0]}x{sides[1]} pixels, and {kind} needs at least {least(kind)} "
            f"on each side. Use {' or '.join(fitting)}, or enlarge the image. If its channels "
            "were taken for a side, say where they are under network.inputs.",
        )
    return kind


def _has_channels_first(shape: tuple[int, ...], settings: InputSettings) -> bool:
    if settings.channels and len(shape) >= 3:
        return settings.channels == "first"
    return has_channels_first(shape)


def _sides(shape: tuple[int, ...], channels_first: bool) -> tuple[int, int]:
    height, width = side_axes(shape, channels_first)
    return shape[height], shape[width]
