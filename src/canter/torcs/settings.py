"""The settings of `canter/Torcs-v0`, which are given as `env.kwargs`."""

import os
from typing import Annotated, Self

from pydantic import BeforeValidator, field_validator, model_validator

from canter.core.settings import Count, Number, Section, setting

DRIVERS = 10
"""The number of cars in the SCR module. They listen on consecutive ports."""

_Name = Annotated[str, BeforeValidator(lambda x: str(x) if isinstance(x, os.PathLike) else x)]
_Argument = Annotated[str, BeforeValidator(lambda x: str(x) if type(x) in (int, float) else x)]
_USUAL_ROBOT_CARS, _ROBOT_CARS = 10, {"sparkle": 1, "scr_server": 0, "human": 0}
_LAUNCHED = ("track", "opponents", "arguments")


class TorcsSettings(Section):
    """The keyword arguments of `canter/Torcs-v0`."""

    executable: _Name | None = setting(
        None, "TORCS, to be launched for each episode. Null attaches to one that is running."
    )
    host: str = setting("127.0.0.1", "The address of a running server.")
    port: Count = setting(
        3001, "The port of a running server. A launched one chooses its own.", ge=1, le=65535
    )
    track: str = setting("road/g-track-1", "The track's category and name.")
    opponents: tuple[str, ...] = setting((), "Robots, such as `[bt, berniw]`.", max_length=39)
    arguments: tuple[_Argument, ...] = setting(
        ("-nofuel", "-nodamage"), "Arguments for the executable, after `-r` and `-t`."
    )
    laps: Count = setting(1, "Laps after which an episode has succeeded.", ge=1)
    hold: Count = setting(4, "Ticks of about 20 ms for which each action is held.", ge=1)
    aids: bool = setting(
        True, "The controls move smoothly, steering narrows with speed, and braking starts softly."
    )
    penalty: Number = setting(20.0, "Metres taken from the reward of a failure.", ge=0)
    shaping: bool = setting(
        True, "Time, driving near the edge, and the speed at a failure cost metres too."
    )
    scatter: Number = setting(
        1.5, "The most seconds of random driving before an episode, for variety.", ge=0, le=5
    )
    timeout: Number = setting(30.0, "Seconds for which the server may be silent.", gt=0, le=1e6)

    @field_validator("opponents", mode="before")
    @classmethod
    def _one_or_several(cls, value: object) -> object:
        return [value] if isinstance(value, str) else value

    @field_validator("opponents")
    @classmethod
    def _have_cars(cls, robots: tuple[str, ...]) -> tuple[str, ...]:
        for robot in robots:  # TORCS would silently leave the other cars out.
            if robots.count(robot) > (cars := _ROBOT_CARS.get(robot, _USUAL_ROBOT_CARS)):
                raise ValueError(f"should have at most {cars} of {robot}")
        return robots

    @field_validator("track")
    @classmethod
    def _has_category(cls, value: str) -> str:
        if len(parts := value.split("/")) != 2 or not all(parts):
            raise ValueError("should be a category and a name, as in road/g-track-1")
        return value

    @model_validator(mode="after")
    def _applies(self) -> Self:
        unused = ("host",) if self.executable else _LAUNCHED
        if given := [name for name in unused if name in self.model_fields_set]:
            word = "without" if self.executable else "with"
            raise ValueError(f"should have `{given[0]}` only {word} `executable`")
        return self
