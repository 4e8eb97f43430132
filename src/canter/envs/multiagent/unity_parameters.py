"""The environment parameters of a scene's Unity players."""

import numpy as np

from canter.core.errors import UsageError
from canter.core.seeds import SEED_RANGE
from canter.envs.starts.samplers import Sampler
from canter.unity import releases
from canter.unity.player import Player


class UnityParameters:
    """Remembers each parameter's sampler, and sends it in a form that the game can use.

    The game usually gets the sampler, and draws from it at each read. Where the game cannot, a
    value is drawn here, and again whenever an episode ends.
    """

    def __init__(self) -> None:
        self._samplers: dict[str, tuple[Sampler, int, np.random.Generator]] = {}

    def set(self, name: str, sampler: Sampler, seed: int, players: list[Player]) -> None:
        """Set a parameter. A player that has not yet connected gets it from `send_all`."""
        if not name.isascii():
            raise UsageError(
                f"the game would never find the parameter '{name}', because Unity reads such names "
                "as ASCII. Rename it, in the game too."
            )
        self._samplers[name] = sampler, seed % SEED_RANGE, np.random.default_rng(seed)
        for player in players:
            if player.package is not None:
                self._send(name, player)

    def send_all(self, player: Player) -> None:
        """Queue every parameter for a player whose package has just become known."""
        for name in self._samplers:
            self._send(name, player)

    def redraw(self, player: Player) -> None:
        """Queue a new value of each parameter that the game cannot draw."""
        for name, (sampler, _, _) in self._samplers.items():
            if _is_drawn_here(sampler, player):
                self._send(name, player)

    def _send(self, name: str, player: Player) -> None:
        sampler, seed, rng = self._samplers[name]
        kind, numbers = next((kind, numbers) for kind, numbers in sampler if numbers is not None)
        if kind == "constant" or _is_drawn_here(sampler, player):
            player.parameters.set_constant(name, sampler.draw(1, rng)[0])
        else:
            player.parameters.set_sampler(name, kind, np.ravel(numbers).tolist(), seed)


def _is_drawn_here(sampler: Sampler, player: Player) -> bool:
    # Unity weighs ranges by their widths, and always takes the first if none has any.
    are_points = sampler.ranges is not None and all(low == high for low, high in sampler.ranges)
    return are_points or (sampler.constant is None and (player.package or ()) < releases.SAMPLERS)
