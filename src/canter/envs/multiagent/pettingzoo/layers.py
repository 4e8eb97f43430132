"""Looking through the wrappers and conversions around a PettingZoo game."""

from typing import Any

from canter.envs.kinds import is_game, is_kind


def is_parallel(env: Any) -> bool:
    return is_kind(env, "ParallelEnv")


def game_layers(env: Any) -> list[Any]:
    """The wrappers, outermost first, then the game."""
    layers = [env]
    while True:
        layer = layers[-1]
        held = (x for x in vars(layer).values() if is_game(x))
        inner = [x for x in held if _wraps(layer, x) and not any(x is y for y in layers)]
        if not inner:
            return layers
        # A wrapper may hold a shortcut to the game, beside the next wrapper.
        layers.append(next((x for x in inner if x is not x.unwrapped), inner[0]))


def _wraps(outer: Any, inner: Any) -> bool:
    """A wrapper that leaves out `unwrapped` is told by its `env`, which has the same agents."""
    if outer.unwrapped is inner.unwrapped:
        return True
    ours, theirs = (list(getattr(x, "possible_agents", ())) for x in (outer, inner))
    return vars(outer).get("env") is inner and ours == theirs
