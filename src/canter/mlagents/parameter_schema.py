"""The sections, keys and defaults of a trainer file's `environment_parameters`."""

import math
from typing import Annotated, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    SerializeAsAny,
    ValidationInfo,
    field_validator,
    model_validator,
)

from canter.core.settings import Count, Number
from canter.envs.starts.samplers import Sampler
from canter.mlagents.sections import ConfigSection, Nearest
from canter.unity.settings import Text

Float32 = Annotated[
    Number,
    Field(gt=-3e38, lt=3e38),
    BeforeValidator(lambda x: math.copysign(1e38, x) if x in (math.inf, -math.inf) else x),
]
"""A number that Unity receives as a float32. Infinity becomes a very large one."""


class SamplerParameters(ConfigSection):
    """The keys of `sampler_parameters` that every sampler type has."""

    seed: Annotated[Count, Nearest(-1)] = -1


class ConstantParameters(SamplerParameters):
    """`sampler_parameters` for `sampler_type: constant`."""

    value: Float32 = 0.0


class UniformParameters(SamplerParameters):
    """`sampler_parameters` for `sampler_type: uniform`."""

    min_value: Float32 = 0.0
    max_value: Float32 = 1.0


class GaussianParameters(SamplerParameters):
    """`sampler_parameters` for `sampler_type: gaussian`."""

    mean: Float32 = 1.0
    st_dev: Float32 = 1.0


class MultiRangeParameters(SamplerParameters):
    """`sampler_parameters` for `sampler_type: multirangeuniform`."""

    intervals: tuple[tuple[Float32, Float32], ...] = ((0.0, 1.0),)

    @field_validator("intervals", mode="before")
    @classmethod
    def _as_pairs(cls, intervals: object) -> object:
        """ML-Agents reads the first two numbers of each."""
        if not isinstance(intervals, list):
            return intervals
        return [each[:2] if isinstance(each, list) else each for each in intervals]


_SAMPLERS: dict[str, type[SamplerParameters]] = {
    "constant": ConstantParameters,
    "uniform": UniformParameters,
    "gaussian": GaussianParameters,
    "multirangeuniform": MultiRangeParameters,
}


class SamplerSection(ConfigSection):
    """The value of an environment parameter: a sampler, or a bare number for a constant."""

    ignores_unknown_keys = True

    sampler_type: Literal["constant", "uniform", "gaussian", "multirangeuniform"]
    sampler_parameters: SerializeAsAny[SamplerParameters]

    @model_validator(mode="before")
    @classmethod
    def _from_number(cls, value: object) -> object:
        number = int(value) if isinstance(value, bool) else value
        constant = {"sampler_type": "constant", "sampler_parameters": {"value": number}}
        return value if isinstance(value, dict) else constant

    @field_validator("sampler_parameters", mode="before")
    @classmethod
    def _by_type(cls, value: object, info: ValidationInfo) -> object:
        kind = _SAMPLERS.get(info.data.get("sampler_type", ""))
        return kind.model_validate(value, context=info.context) if kind else SamplerParameters()

    @model_validator(mode="after")
    def _is_ordered(self) -> Self:
        try:
            _ = self.sampler
        except ValueError:
            raise ValueError("should have each range from its lowest to its highest") from None
        return self

    @property
    def sampler(self) -> Sampler:
        match own := self.sampler_parameters:
            case UniformParameters():
                return Sampler(uniform=(own.min_value, own.max_value))
            case GaussianParameters():
                return Sampler(gaussian=(own.mean, abs(own.st_dev)))
            case MultiRangeParameters():
                return Sampler(ranges=own.intervals)
        assert isinstance(own, ConstantParameters)
        return Sampler(constant=own.value)


class CriteriaSection(ConfigSection):
    """`completion_criteria`: when a lesson ends, judged by one behaviour's reward or progress."""

    ignores_unknown_keys = True

    behavior: Text
    measure: Literal["reward", "progress"] = "reward"
    threshold: Annotated[Number, Nearest(-1e38, 1e38)] = 0.0
    min_lesson_length: Annotated[Count, Nearest(0)] = 0
    signal_smoothing: bool = True
    require_reset: bool = False

    @model_validator(mode="after")
    def _can_be_met(self) -> Self:
        if self.measure == "progress" and not 0 <= self.threshold <= 1:
            raise ValueError("should have a threshold from 0 to 1 for progress")
        return self


class LessonSection(ConfigSection):
    """One lesson in an environment parameter's `curriculum`."""

    name: Text = ""
    value: SamplerSection
    completion_criteria: CriteriaSection | None = None


class ParameterSection(ConfigSection):
    """An entry of `environment_parameters`. One without a curriculum is read as a single lesson."""

    curriculum: Annotated[tuple[LessonSection, ...], Field(min_length=1)]

    @field_validator("curriculum")
    @classmethod
    def _can_advance(cls, lessons: tuple[LessonSection, ...]) -> object:
        if any(lesson.completion_criteria is None for lesson in lessons[:-1]):
            raise ValueError("should have completion_criteria in every lesson but the last")
        return lessons
