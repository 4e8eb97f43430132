"""The type of `learner.schedule`: the name of a shape, or points of a step and a rate."""

import contextlib
import math
from typing import Annotated

from pydantic import BeforeValidator, TypeAdapter

from canter.core.settings import parse_count
from canter.maths.schedules import Shape

_EXAMPLE = "as in [[0, 3e-4], [1M, 1e-5]]"


def _parse_schedule(value: object) -> object:
    if isinstance(value, str):
        return TypeAdapter(Shape).validate_python(value)
    if not (isinstance(value, list | tuple) and value):
        raise ValueError(f"should be constant, linear, cosine or [step, rate] points, {_EXAMPLE}")
    points = tuple(map(_parse_point, value))
    steps = [step for step, _ in points]
    if steps != sorted(steps):
        raise ValueError("should have its points in order of step")
    if steps[-1] == 1:
        raise ValueError(f"should count steps, and not shares of the run, {_EXAMPLE}")
    return points


def _parse_point(point: object) -> tuple[int, float]:
    if isinstance(point, list | tuple) and len(point) == 2:
        with contextlib.suppress(ValueError):
            step, rate = parse_count(point[0]), float(str(point[1]))
            if step >= 0 and 0 <= rate < math.inf:
                return step, rate
    raise ValueError(f"should have a whole step and a rate, from 0 up, in each point, {_EXAMPLE}")


Schedule = Annotated[Shape | tuple[tuple[int, float], ...], BeforeValidator(_parse_schedule)]
