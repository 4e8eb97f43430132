"""Looking through the wrappers and conversions around a PettingZoo game."""

from typing import TYPE_CHECKING, TypeAlias

from canter.envs.kinds import is_game, is_kind

if TYPE_CHECKING:
    from pettingzoo import AECEnv, ParallelEnv

GameEnv: TypeAlias = "AECEnv | ParallelEnv"
"""A PettingZoo environment or wrapper, turn-based or parallel."""


def is_parallel(env: object) -> bool:
    """Whether `env` has PettingZoo's parallel interface, in which all agents act at once."""
    return is_kind(env, "ParallelEnv")


def game_layers(env: GameEnv) -> list[GameEnv]:
    """The wrappers of `env`, outermost first, and then the game itself."""
    layers = [env]
    while True:
        layer = layers[-1]
        held = filter(is_game, vars(layer).values())
        inner = [x for x in held if _wraps(layer, x) and not any(x is y for y in layers)]
        if not inner:
            return layers
        # A wrapper may hold a shortcut to the game, beside the next wrapper.
        layers.append(next((x for x in inner if x is not x.unwrapped), inner[0]))


def _wraps(outer: GameEnv, inner: GameEnv) -> bool:
    """Whether `outer` is a wrapper around `inner`, and does not merely refer to another game."""
    if outer.unwrapped is inner.unwrapped:
        return True
    # A wrapper that does not override `unwrapped` still has an `env` with the same agents.
    ours, theirs = (list(getattr(x, "possible_agents", ())) for x in (outer, inner))
    return vars(outer).get("env") is inner and ours == theirs
