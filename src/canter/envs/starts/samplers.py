"""The distributions from which a curriculum draws an environment's parameters."""

from typing import Annotated, Self

import numpy as np
from pydantic import Field, StrictInt, model_validator

from canter.core.settings import Number, Section


class Sampler(Section):
    """The distribution of one parameter. Exactly one field is set; a bare number is a `constant`.

    `uniform` is `[lowest, highest]`, `gaussian` is `[mean, deviation]`, and `ranges` is uniform
    over several such intervals.
    """

    constant: StrictInt | Number | None = None
    uniform: tuple[Number, Number] | None = None
    gaussian: tuple[Number, Annotated[Number, Field(ge=0)]] | None = None
    ranges: Annotated[tuple[tuple[Number, Number], ...], Field(min_length=1)] | None = None

    @model_validator(mode="before")
    @classmethod
    def _from_number(cls, value: object) -> object:
        value = int(value) if isinstance(value, str) and value.lstrip("-").isdecimal() else value
        return {"constant": value} if isinstance(value, int | float | str) else value

    @model_validator(mode="after")
    def _is_one(self) -> Self:
        if sum(value is not None for _, value in self) != 1:
            raise ValueError("should be a number, or have one of uniform, gaussian and ranges")
        if any(low > high for low, high in self.intervals):
            raise ValueError("should have ranges as [lowest, highest]")
        return self

    @property
    def intervals(self) -> tuple[tuple[float, float], ...]:
        """The ranges of a uniform distribution. Other distributions have none."""
        return (self.uniform,) if self.uniform else self.ranges or ()

    def draw(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """Draw `[count]` values."""
        if self.gaussian:
            return rng.normal(*self.gaussian, count)
        if not self.intervals:
            return np.full(count, self.constant)
        low, high = np.array(self.intervals).T
        widths = high - low if (high > low).any() else np.ones(len(low))
        chosen = rng.choice(len(low), count, p=widths / widths.sum())
        return rng.uniform(low[chosen], high[chosen])
