"""The arithmetic in one update of the default SAC, beside an update with SB3's default sizes.

Both make one update for each step. The count is of matrix products, which are nearly all of it.
"""

import math
from contextlib import suppress
from typing import Any
from unittest import mock

import jax
from harness import print_header, print_row
from jax.extend import core
from works import actor_critic

import canter
from canter.learners.sac import SAC

TASKS = ("HalfCheetah-v5", "Walker2d-v5", "Ant-v5", "Humanoid-v5")


class TracedError(Exception):
    """Ends a run once its update has been traced."""


def operations(program: core.Jaxpr) -> int:
    """The floating-point operations in the matrix products of all branches of `program`."""
    total = sum(map(operations, core.subjaxprs(program)))
    for step in program.eqns:
        if step.primitive.name == "dot_general":
            (summed, _), _ = step.params["dimension_numbers"]
            terms = math.prod(step.invars[0].aval.shape[axis] for axis in summed)
            total += 2 * terms * step.outvars[0].aval.size
    return total


def update_operations(env: str, settings: dict[str, Any]) -> int:
    """The operations in one SAC update that trains the actor too."""
    update, programs = SAC.update, []

    def trace(*arguments: Any) -> None:
        programs.append(jax.make_jaxpr(update)(*arguments).jaxpr)
        raise TracedError

    with mock.patch.object(SAC, "update", trace), suppress(TracedError):
        canter.train(env, algo="sac", steps=100_000, settings=settings, progress=False)
    return operations(programs[0])


def main() -> None:
    print_header("Task", "Default SAC, MFLOP", "With SB3's sizes")
    for env in TASKS:
        sides = {}, actor_critic("sac", 1, [256, 256])
        print_row([env, *(f"{update_operations(env, side) / 1e6:,.0f}" for side in sides)])


if __name__ == "__main__":
    main()
