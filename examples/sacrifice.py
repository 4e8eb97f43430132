"""A task for a group of two, in which one must give itself up for the other to score."""

import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv

LEFT, STAY, RIGHT = range(3)


class Sacrifice(ParallelEnv):
    """A corridor has a pit at its left end, and a gate at its right that opens when the pit fills.

    Falling in costs 0.1 and removes the agent. Passing the gate pays 1 to whoever is still there.
    """

    metadata = {"name": "sacrifice"}  # noqa: RUF012
    possible_agents = ("a", "b")

    def __init__(self, length: int = 7, limit: int = 12) -> None:
        self.length, self.limit = length, limit

    def observation_space(self, agent: str) -> spaces.Box:
        """Its own cell, the other's if that is still there, and whether it is the first."""
        return spaces.Box(0, 1, (2 * self.length + 1,))

    def action_space(self, agent: str) -> spaces.Discrete:
        return spaces.Discrete(3)

    def reset(self, seed: int | None = None, options: dict | None = None) -> tuple[dict, dict]:
        self.agents, self.age = list(self.possible_agents), 0
        cells = np.random.default_rng(seed).integers(1, self.length - 1, size=2)
        self.cells = dict(zip(self.agents, cells.tolist(), strict=True))
        return {agent: self._view(agent) for agent in self.agents}, {x: {} for x in self.agents}

    def step(self, actions: dict[str, int]) -> tuple[dict, dict, dict, dict, dict]:
        acting, gate, self.age = self.agents, self.length - 1, self.age + 1
        furthest = gate if len(acting) == 1 else gate - 1
        for agent in acting:
            self.cells[agent] = min(self.cells[agent] + int(actions[agent]) - STAY, furthest)
        has_fallen = {agent: self.cells[agent] == 0 for agent in acting}
        has_scored = gate in self.cells.values()
        ended = {agent: has_fallen[agent] or has_scored for agent in acting}
        is_late = self.age == self.limit
        self.agents = [agent for agent in acting if not (ended[agent] or is_late)]
        return (
            {agent: self._view(agent) for agent in acting},
            {agent: -0.1 if has_fallen[agent] else float(has_scored) for agent in acting},
            ended,
            {agent: is_late and not ended[agent] for agent in acting},
            # An agent that leaves early cannot know how it will go.
            {agent: {} if self.agents else {"is_success": has_scored} for agent in acting},
        )

    def _view(self, agent: str) -> np.ndarray:
        view = np.zeros(2 * self.length + 1, np.float32)
        for other, cell in self.cells.items():
            if other == agent or cell > 0:
                view[cell + self.length * (other != agent)] = 1
        view[-1] = agent == self.possible_agents[0]
        return view
