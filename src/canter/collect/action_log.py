"""Recording the actions of unfinished episodes, which a resumed run replays to restore them."""

import numpy as np

MAX_LENGTH = 100_000
"""A longer episode is not recorded, so that one which never ends cannot fill the memory."""


class ActionLog:
    """Keeps the actions that each lane has taken since its latest reset."""

    def __init__(self, lanes: int, width: int) -> None:
        self._pieces: list[list[np.ndarray]] = [[] for _ in range(lanes)]
        self._width = width

    def extend(self, actions: np.ndarray, ages: np.ndarray) -> None:
        """Append a block's `actions[time, lane, width]`, and drop the actions of finished episodes.

        `ages[lane]` is the number of decisions in each lane's current episode at the end of the
        block. A lane whose episode is longer than `MAX_LENGTH` keeps no actions.
        """
        for lane, (pieces, age) in enumerate(zip(self._pieces, ages.tolist(), strict=True)):
            if age <= len(actions) or age > MAX_LENGTH:
                pieces.clear()
            if age <= MAX_LENGTH:
                pieces.append(actions[max(len(actions) - age, 0) :, lane].copy())

    def pack(self) -> np.ndarray:
        """Return the actions of all lanes, concatenated by lane: `float32[decisions, width]`."""
        pieces = [piece for lane in self._pieces for piece in lane]
        return np.concatenate([np.zeros((0, self._width), np.float32), *pieces])

    @staticmethod
    def unpack(packed: np.ndarray, ages: np.ndarray) -> np.ndarray | None:
        """Convert the result of `pack` back to actions `[time, lane, width]`.

        `ages[lane]` is the length of each lane's episode. Shorter episodes are padded with zeros at
        the front, so that every lane ends at the last tick. Returns None if `packed` lacks some
        actions, as it does for an episode longer than `MAX_LENGTH`.
        """
        if len(packed) != ages.sum():
            return None
        ticks = int(ages.max())
        actions = np.zeros((len(ages), ticks, packed.shape[1]), np.float32)
        actions[np.arange(ticks) >= ticks - ages[:, None]] = packed
        return actions.swapaxes(0, 1)
