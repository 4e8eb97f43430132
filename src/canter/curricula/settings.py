"""The settings of the `curriculum` section, with a class for each kind."""

from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import BeforeValidator, Field, field_validator, model_validator

from canter.core.settings import Count, Number, Section, setting
from canter.envs.starts.samplers import Sampler


class CurriculumSettings(Section):
    """The settings that every kind of curriculum has."""

    kind: Literal["reverse", "lessons", "supplied", "frames"] = setting(
        ..., "How episodes begin.", fixed=True
    )
    success_return: Number | None = setting(
        None,
        "An episode succeeds if its return reaches this. Null: as the episode's `info` says, or "
        "else if the return is above 0.",
    )

    def successes(self, returns: np.ndarray, reported: np.ndarray) -> np.ndarray:
        """Return whether each episode succeeded.

        `reported` is the environment's own verdict: 1, 0, or -1 if it gave none. `success_return`
        overrides it. With neither, a positive return is a success.
        """
        if self.success_return is not None:
            return returns >= self.success_return
        return np.where(reported < 0, returns > 0, reported > 0)


class ReverseSettings(CurriculumSettings):
    """The settings of a reverse curriculum, whose start states spread out from the goal."""

    goal: tuple[Number, ...] | None = setting(
        None, "A state at the goal. Null: the environment's `goal_state`.", fixed=True
    )
    starts: Count = setting(64, "New starts in each round.", fixed=True, ge=1, le=2**20)
    old_starts: Count = setting(
        32, "Starts from the archive in each round.", fixed=True, ge=0, le=2**20
    )
    attempts: Number = setting(
        4.0, "The mean number of episodes played from each start in a round.", ge=2
    )
    min_success: Number = setting(0.1, "A good start succeeds more often than this.", ge=0, le=1)
    max_success: Number = setting(0.9, "A good start succeeds less often than this.", ge=0, le=1)
    walks: Count = setting(64, "Random walks from good starts in each round.", ge=1)
    walk_steps: Count = setting(50, "Steps in each random walk.", ge=1)
    noise: Number = setting(
        1.0, "The initial standard deviation of the walks' actions.", fixed=True, gt=0
    )
    min_noise: Number = setting(0.1, "The lowest value that the noise adapts to.", gt=0)
    max_noise: Number = setting(1.0, "The highest value that the noise adapts to.", gt=0)
    target_success: Number | None = setting(
        0.5,
        "The noise rises when new starts succeed more often than this. Null fixes the noise.",
        ge=0,
        le=1,
    )
    archive: Count = setting(10_000, "How many of the latest good starts are kept.", ge=1)
    spacing: Number = setting(
        0.0, "A start joins the archive only if no archived start is this near.", ge=0
    )

    @model_validator(mode="after")
    def _is_ordered(self) -> Self:
        if self.min_success >= self.max_success or self.min_noise > self.max_noise:
            raise ValueError("should have each min_ setting below its max_ setting")
        return self


class Until(Section):
    """When a lesson ends: once `reward`, `success` or `progress` exceeds the value given."""

    reward: Number | None = None
    success: Annotated[Number, Field(ge=0, lt=1)] | None = None
    progress: Annotated[Number, Field(ge=0, lt=1)] | None = None
    episodes: Annotated[Count, Field(ge=1, le=10**6)] = 20
    smoothing: bool = False

    @model_validator(mode="after")
    def _is_one(self) -> Self:
        if sum(x is not None for x in (self.reward, self.success, self.progress)) != 1:
            raise ValueError("should have one of reward, success and progress")
        return self


class Lesson(Section):
    """One stage of a parameter's curriculum: how its value is sampled, and when the stage ends."""

    name: Annotated[str, BeforeValidator(str)] = ""
    value: Sampler
    until: Until | None = None


def _as_lessons(value: object) -> object:
    return value if isinstance(value, list | tuple) else [{"value": value}]


LessonList = Annotated[tuple[Lesson, ...], BeforeValidator(_as_lessons), Field(min_length=1)]


class LessonSettings(CurriculumSettings):
    """The settings of a curriculum that samples `reset` options, lesson by lesson."""

    parameters: dict[str, LessonList] = setting(
        {}, "By the name of an option of `reset`: a number, a sampler or a list of lessons."
    )

    @field_validator("parameters")
    @classmethod
    def _can_advance(cls, parameters: dict[str, tuple[Lesson, ...]]) -> object:
        for name, lessons in parameters.items():
            if any(lesson.until is None for lesson in lessons[:-1]):
                raise ValueError(f"should have `until` in every lesson of {name} but the last")
        return parameters


class SuppliedSettings(CurriculumSettings):
    """The settings of a curriculum in which a user's function supplies the `reset` options."""

    function: Any = setting(
        None, "`file.py:name`. Given the step and a NumPy generator, it returns `reset`'s options."
    )
    every: Count = setting(1, "The fewest steps between two calls, each before a rollout.", ge=1)


class FramesSettings(CurriculumSettings):
    """The settings of the humanoid's curriculum, which picks the frames that episodes start at."""

    focus: Number = setting(
        0.7,
        "The share of episodes whose start frame is drawn by its difficulty, and not evenly.",
        ge=0,
        le=1,
    )


KINDS: dict[str, type[CurriculumSettings]] = {
    "reverse": ReverseSettings,
    "lessons": LessonSettings,
    "supplied": SuppliedSettings,
    "frames": FramesSettings,
}
