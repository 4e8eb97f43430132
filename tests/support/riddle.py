"""One task for each mix of features, which cannot be solved if any of them is missing."""

import gymnasium
import numpy as np
from gymnasium import spaces

SIGN = spaces.Box(-1, 1, (1,))
OBSERVATIONS = {
    "vector": SIGN,
    "cameras": spaces.Dict(
        board=spaces.Box(0, 1, (5, 5, 1)),
        eye=spaces.Box(0, 255, (1, 20, 20), np.uint8),
        dial=SIGN,
    ),
    "entities": spaces.Sequence(spaces.Box(-1, 1, (2,))),
    "goal": spaces.Dict(dial=SIGN, goal=SIGN),
}
ACTIONS = {
    "continuous": SIGN,
    "discrete": spaces.Discrete(3),
    "branches": spaces.MultiDiscrete([3, 2]),
    "hybrid": spaces.Tuple([SIGN, spaces.Discrete(3)]),
}
JOKER = 2


class Riddle(gymnasium.Env):
    """Shows a sign, and `delay` blank steps later pays for the action that matches it.

    - Cameras: only one of the three entries shows the sign.
    - Entities: it is on the one marked entity, among up to `crowd` with random signs. With
      `crowd_first` that one comes last, in a row that a smaller crowd never fills.
    - Goal: it is to be multiplied by the goal.
    - Mask: nothing but the mask tells when the joker is allowed. Then it alone pays.
    """

    def __init__(
        self, observation="vector", actions="discrete", delay=0, mask=False, crowd=2,
        crowd_first=False,
    ):  # fmt: skip
        self.observation_space, self.action_space = OBSERVATIONS[observation], ACTIONS[actions]
        self.shows, self.takes = observation, actions
        self.delay, self.masked, self.crowd, self.crowd_first = delay, mask, crowd, crowd_first

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        sign, self.goal = 2 * self.np_random.integers(2, size=2) - 1
        self.answer, self.age = sign * self.goal if self.shows == "goal" else sign, 0
        return self.show(sign), self.deal()

    def step(self, action):
        errors = self.errors(action)
        self.age += 1
        is_over = self.age > self.delay
        reward = is_over * (1 - np.mean(errors))
        info = self.deal() | {"is_success": max(errors) < 0.4}
        return self.show(0), reward, is_over, False, info

    def errors(self, action):
        """From 0 to about 1, for each part of the action."""
        bit = self.answer > 0
        if self.takes == "continuous":
            return [abs(action[0] - 0.5 * self.answer)]
        if self.takes == "discrete":
            return [self.choice_error(action)]
        if self.takes == "branches":
            return [self.choice_error(action[0]), action[1] == bit]
        return [abs(action[0][0] - 0.5 * self.answer), self.choice_error(action[1])]

    def choice_error(self, choice):
        assert choice != JOKER or self.joker or not self.masked, "a forbidden choice was made"
        return choice != (JOKER if self.joker else self.answer > 0)

    def deal(self):
        self.joker = self.masked and self.np_random.random() < 0.25
        rest = [True, True] * (self.takes == "branches")
        return {"action_mask": [True, True, self.joker, *rest]} if self.masked else {}

    def show(self, sign):
        if self.shows == "cameras":
            board, eye, dial = sign * (self.np_random.integers(3) == np.arange(3))
            return {"board": picture(board, 5)[..., None], "dial": [dial]} | {
                "eye": 255 * picture(eye, 20)[None]
            }
        if self.shows == "entities":
            count = self.crowd if self.crowd_first else self.np_random.integers(self.crowd + 1)
            rows = [[-1, 2 * bit - 1] for bit in self.np_random.integers(2, size=count)]
            place = count if self.crowd_first else self.np_random.integers(count + 1)
            return [*rows[:place], *[[1, sign]] * abs(sign), *rows[place:]]
        return {"dial": [sign], "goal": [self.goal]} if self.shows == "goal" else [sign]


def picture(sign, side):
    """Lit in its upper or in its lower half, or dark."""
    heights = np.linspace(-1, 1, side)[:, None] * np.ones(side)
    return (heights * sign > 0).astype(np.uint8)
