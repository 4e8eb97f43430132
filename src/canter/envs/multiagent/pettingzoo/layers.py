"""Listing the wrappers around a PettingZoo game, including parallel and AEC conversions."""

from typing import TYPE_CHECKING, TypeAlias

from canter.envs.kinds import is_game, is_kind

if TYPE_CHECKING:
    from pettingzoo import AECEnv, ParallelEnv

GameEnv: TypeAlias = "AECEnv | ParallelEnv"
"""A PettingZoo environment or wrapper, turn-based or parallel."""


def is_parallel(env: object) -> bool:
    """Whether `env` is a PettingZoo `ParallelEnv`, as opposed to a turn-based `AECEnv`.

    Only the class of `env` itself counts, and not the class of a game that it wraps.
    """
    return is_kind(env, "ParallelEnv")


def game_layers(env: GameEnv) -> list[GameEnv]:
    """Return `env` and each wrapper inside it, outermost first, ending with the unwrapped game."""
    layers = [env]
    while True:
        layer = layers[-1]
        held = filter(is_game, vars(layer).values())
        inner = [x for x in held if _wraps(layer, x) and not any(x is y for y in layers)]
        if not inner:
            return layers
        # A wrapper may refer to both the unwrapped game and the next wrapper. Take the wrapper.
        layers.append(next((x for x in inner if x is not x.unwrapped), inner[0]))


def _wraps(outer: GameEnv, inner: GameEnv) -> bool:
    """Whether `outer` is a wrapper around `inner`, and does not merely refer to another game."""
    if outer.unwrapped is inner.unwrapped:
        return True
    # A wrapper that does not override `unwrapped` still has an `env` with the same agents.
    ours, theirs = (list(getattr(x, "possible_agents", ())) for x in (outer, inner))
    return vars(outer).get("env") is inner and ours == theirs
