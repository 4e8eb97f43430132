"""Warning about observations that lie outside the bounds of their Box space."""

import logging

import numpy as np

from canter.envs.env_info import EnvInfo

log = logging.getLogger(__name__)


class BoundsWatch:
    """Warns once for each Box whose bounds are exceeded. That is common, and does no harm."""

    def __init__(self, env_info: EnvInfo) -> None:
        self._label = env_info.label
        self._watched = {
            name: leaf
            for name, leaf in env_info.behaviour.observation.leaves.items()
            if leaf.is_real and np.isfinite(leaf.low + leaf.high).any()
        }
        self._limits = {name: _with_slack(*leaf.bounds) for name, leaf in self._watched.items()}

    def check(self, history: np.ndarray) -> None:
        """Warn of out-of-bounds observations in `history`: `[time, lane]` step buffer records."""
        kept = (history["decided"] & ~history["faulty"])[..., None]
        for name, leaf in list(self._watched.items()):
            values = history["outcome"][name].reshape(*history.shape, leaf.size)
            (low, high), (floor, ceiling) = leaf.bounds, self._limits[name]
            if np.count_nonzero(outside := ((values < floor) | (values > ceiling)) & kept):
                tick, lane, index = np.argwhere(outside)[0]
                age = history["age"][tick, lane]
                shift = leaf.offset[index] if leaf.offset else 0
                value, least, most = (
                    x + shift for x in (values[tick, lane, index], low[index], high[index])
                )
                moment = f"step {age}" if age else "last step"
                log.warning(
                    f"{self._label}, environment {lane}, {moment} of "
                    f"its episode: {name}[{index}] is {value:g}, outside its "
                    f"bounds of {least:g} to {most:g}. It is used as it is."
                )
                del self._watched[name]


def _with_slack(low: np.ndarray, high: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Widen the bounds to forgive rounding, in proportion to them where they are small."""
    slack = 1e-6 * np.minimum(high - low, 1)
    return low - 1e-3 * np.abs(low) - slack, high + 1e-3 * np.abs(high) + slack
