"""Looking through the wrappers around a Gymnasium environment."""

from typing import Any

import gymnasium


def layers_of(env: Any) -> list[Any]:
    """The wrappers of a single or a vector environment, outermost first, then the environment."""
    layers = [env]
    while isinstance(layers[-1], gymnasium.Wrapper | gymnasium.vector.VectorWrapper):
        layers.append(layers[-1].env)
    return layers
