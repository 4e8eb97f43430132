"""Tiny PettingZoo environments."""

import numpy as np
from gymnasium import spaces
from pettingzoo import AECEnv, ParallelEnv


class Nim(AECEnv):
    """Take one or two stones in turn, and win with the last."""

    metadata, possible_agents = {"render_fps": 4}, ["player_0", "player_1"]

    def __init__(self, mask="observation", render_mode=None):
        self.mask, self.render_mode = mask, render_mode

    def observation_space(self, agent):
        pile = spaces.Discrete(12)
        is_inside = self.mask == "observation"
        return (
            spaces.Dict(observation=pile, action_mask=spaces.MultiBinary(2)) if is_inside else pile
        )

    def action_space(self, agent):
        return spaces.Discrete(2, start=1)

    def reset(self, seed=None, options=None):
        self.pile = int(np.random.default_rng(seed).integers(7, 12))
        self.agents, self.agent_selection = list(self.possible_agents), "player_0"
        self.rewards, self._cumulative_rewards = (dict.fromkeys(self.agents, 0) for _ in range(2))
        self.terminations, self.truncations = (dict.fromkeys(self.agents, False) for _ in range(2))
        self.tell()

    def tell(self):
        self.allowed = np.int8([self.pile >= 1, self.pile >= 2])
        self.infos = {
            x: {"action_mask": self.allowed} if self.mask == "info" else {} for x in self.agents
        }

    def observe(self, agent):
        is_inside = self.mask == "observation"
        return {"observation": self.pile, "action_mask": self.allowed} if is_inside else self.pile

    def step(self, action):
        mover = self.agent_selection
        if self.terminations[mover]:
            return self._was_dead_step(action)
        assert 1 <= action <= self.pile
        self.pile, self.agent_selection = self.pile - int(action), self.agents[mover == "player_0"]
        if not self.pile:
            self._cumulative_rewards = {mover: 1, self.agent_selection: -1}
            self.terminations = dict.fromkeys(self.agents, True)
        return self.tell()

    def render(self):
        return np.full((4, 4, 3), 20 * self.pile, np.uint8) if self.render_mode else None


class Penalties(ParallelEnv):
    """A kicker and a keeper, with spaces of their own, are each paid for going to the side shown.

    A `late` second keeper joins after the first kick.
    """

    metadata, possible_agents = {}, ["kicker_0", "keeper_0", "keeper_1"]

    def __init__(self, late=False):
        self.late, self.options = late, []
        self.possible_agents = self.possible_agents[: 2 + late]

    def observation_space(self, agent):
        return spaces.Box(-1, 1, (1 if "kicker" in agent else 2,))

    def action_space(self, agent):
        return spaces.Box(-1, 1, (1,)) if "kicker" in agent else spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        self.rng, self.agents, self.age = np.random.default_rng(seed), self.possible_agents[:2], 0
        self.options.append(options)
        return self.show(self.agents), {}

    def show(self, agents):
        self.side = self.rng.choice([-1.0, 1.0])
        return {x: np.float32([self.side, 0][: 1 + ("keeper" in x)]) for x in agents}

    def step(self, actions):
        assert list(actions) == self.agents
        self.age += 1
        rewards = {
            agent: float(action == (self.side > 0))
            if "keeper" in agent
            else 1 - abs(action[0] - self.side)
            for agent, action in actions.items()
        }
        is_over, known = self.age == 3, self.possible_agents
        self.agents = [] if is_over else list(known)
        return self.show(known), rewards, {}, dict.fromkeys(known, is_over), {}


class Relay(AECEnv):
    """Three agents take turns to name the side shown, and each agent leaves after its last turn.

    The bystander has several turns after `runner_0` leaves. So when the two runners form a group,
    `runner_0` has left well before its groupmate next observes anything.
    """

    metadata, possible_agents = {}, ["runner_0", "bystander", "runner_1"]

    def observation_space(self, agent):
        return spaces.Box(-1, 1, (1,))

    def action_space(self, agent):
        return spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        rng = np.random.default_rng(seed)
        self.side = rng.choice([-1.0, 1.0])
        self.order = ["runner_1", "runner_0", *["bystander"] * int(rng.integers(3, 7)), "runner_1"]
        self.agents, self.agent_selection = list(self.possible_agents), self.order[0]
        self.rewards, self._cumulative_rewards = (dict.fromkeys(self.agents, 0) for _ in range(2))
        self.terminations, self.truncations = (dict.fromkeys(self.agents, False) for _ in range(2))
        self.infos = {agent: {} for agent in self.agents}

    def observe(self, agent):
        return np.float32([self.side])

    def step(self, action):
        mover = self.agent_selection
        if self.terminations[mover]:
            self.agents.remove(mover)
        else:
            self._cumulative_rewards[mover] = float(action == (self.side > 0))
            self.order.pop(0)
            self.terminations[mover] = mover not in self.order
        if self.order and not (self.terminations[mover] and mover in self.agents):
            self.agent_selection = self.order[0]


class Farm(ParallelEnv):
    """Each agent sows by a cue, and is paid ten steps later. No observation shows its choice."""

    metadata, possible_agents = {}, [f"farmer_{n}" for n in range(50)]

    def observation_space(self, agent):
        return spaces.Box(-1, 1, (2,))

    def action_space(self, agent):
        return spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        self.agents, self.age = list(self.possible_agents), 0
        self.cues = np.random.default_rng(seed).choice([-1, 1], len(self.agents))
        return self.show(), {}

    def show(self):
        seen = (np.float32([cue * (self.age == 0), self.age / 10]) for cue in self.cues)
        return dict(zip(self.possible_agents, seen, strict=True))

    def step(self, actions):
        names = self.possible_agents
        if self.age == 0:
            self.crops = [actions[x] == (cue > 0) for x, cue in zip(names, self.cues, strict=True)]
        self.age += 1
        is_over = self.age == 10
        self.agents = [] if is_over else self.agents
        rewards = {x: float(crop and is_over) for x, crop in zip(names, self.crops, strict=True)}
        return self.show(), rewards, dict.fromkeys(names, is_over), dict.fromkeys(names, False), {}
