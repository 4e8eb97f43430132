"""Nodes that every version of Barracuda runs rightly, in place of those that some do not."""

import numpy as np

from canter.export.flat_tensors import UnsupportedError
from canter.export.graph import Graph, Operand, Value


class BarracudaGraph(Graph):
    """A graph that replaces some nodes, as they are added, by others of the same meaning."""

    def __init__(self, *, legacy: bool) -> None:
        super().__init__()
        self._legacy = legacy

    def op(
        self, operator: str, *inputs: Operand, rank: int | None = None, **attributes: object
    ) -> Value:
        values = [each if isinstance(each, Value) else self.constant(each) for each in inputs]
        if replacement := self._replacement(operator, *values):
            return replacement
        value = super().op(operator, *values, rank=rank, **attributes)
        if operator == "Concat":
            # The C# backend corrupts its memory pool if a Concat's own buffer is ever reshaped.
            return value.op("Max", value)
        if (operator, rank) == ("Reshape", 2) and self._legacy:
            return value.op("Flatten", axis=1)  # Barracuda 1.1 loses the rank at each Reshape.
        return value

    def _replacement(self, operator: str, first: Value, *others: Value) -> Value | None:
        if others and first.name in self.constants:
            # Barracuda 1.1 moves a constant to the last place, also where the order matters.
            if operator == "Pow":
                raise UnsupportedError("a power of a constant")
            if operator == "Sub":
                return others[0].op("Neg") + first
            if operator == "Div":
                return others[0].op("Reciprocal") * first
            return self.op(operator, *others, first)
        if operator == "Add" and others[0].name in self.constants:
            # The optimiser would fold the addition into a later Conv, and forget its padding.
            return first - np.negative(self.constants[others[0].name])
        if operator in ("Sign", "Erf"):  # They came in Barracuda 1.4 and 2.2.
            return _sign(first) if operator == "Sign" else _erf(first)
        return None


def argmax(rows: Value, size: int) -> Value:
    """The column of the first maximum of each of `rows[batch, size]`. ArgMax came in 1.2."""
    highest = _maximum(rows).op("Gather", rows.graph.constant([0] * size, np.int64), axis=1)
    is_best = 1 - _is_less(rows, highest)
    return size - _maximum(is_best * np.arange(size, 0, -1))


def _maximum(rows: Value) -> Value:
    return rows.op("ReduceMax", axes=[1], keepdims=1)


def _is_less(left: Value, right: Value) -> Value:
    return left.op("Less", right).astype(np.float32)


def _sign(values: Value) -> Value:
    negated = values.op("Neg")
    return _is_less(negated, values) - _is_less(values, negated)


def _erf(values: Value) -> Value:
    """The error function to within 1.5e-7 (Abramowitz and Stegun 1964, formula 7.1.26)."""
    t = (values.op("Abs") * 0.3275911 + 1).op("Reciprocal")
    series = t * 1.061405429
    for coefficient in (-1.453152027, 1.421413741, -0.284496736, 0.254829592):
        series = (series + coefficient) * t
    return _sign(values) * (1 - series * (values * values).op("Neg").op("Exp"))
