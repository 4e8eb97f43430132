"""Tasks whose last `info` holds numbers that are known in advance, in every kind of environment."""

import gymnasium
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces
from pettingzoo import AECEnv, ParallelEnv

LENGTH = 4
SEEN, CHOICES = spaces.Box(0, LENGTH, (1,)), spaces.Discrete(2)


def info_at(age, sales, year):
    """`sales` counts the ones among the actions, and `kept` the zeros."""
    return {"age": age, "year": year, "sales": sales, "book": {"kept": age - sales}}


class Market(gymnasium.Env):
    """Each sale pays `price`."""

    observation_space, action_space = SEEN, CHOICES

    def __init__(self, year=2024, price=1.0, keys=0):
        self.year, self.price, self.keys = year, price, keys

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.age = self.sales = 0
        return np.zeros(1, np.float32), {"age": -1}

    def step(self, action):
        self.age, self.sales = self.age + 1, self.sales + int(action)
        info = info_at(self.age, self.sales, self.year)
        info |= {"name": "spot", "curve": np.ones(3), "gap": np.nan, "none": None}
        info |= {f"item {n}": n for n in range(self.keys)}
        if self.sales == LENGTH:
            info["sold_out"] = np.True_
        return np.float32([self.age]), self.price * action, self.age == LENGTH, False, info


def markets(year=2024, mode="NextStep"):
    return gymnasium.vector.SyncVectorEnv([lambda: Market(year)] * 4, autoreset_mode=mode)


class JaxMarket:
    observation_space, action_space = SEEN, CHOICES

    def __init__(self, year=2024):
        self.year = year

    def reset(self, key):
        return jnp.zeros(2), jnp.zeros(1)

    def step(self, state, action, key):
        age, sales = state = state + jnp.array([1, action])
        info = info_at(age, sales, self.year) | {"curve": jnp.ones(3), "gap": jnp.nan}
        return state, state[:1], action, age == LENGTH, False, info


class _Traders:
    possible_agents, metadata, render_mode = ["ann", "bob"], {}, None

    def __init__(self, year=2024):
        self.year = year

    def observation_space(self, agent):
        return SEEN

    def action_space(self, agent):
        return CHOICES

    def open(self):
        self.agents = list(self.possible_agents)
        self.markets = {agent: Market(self.year) for agent in self.agents}
        return {agent: market.reset()[0] for agent, market in self.markets.items()}


class Traders(_Traders, ParallelEnv):
    def reset(self, seed=None, options=None):
        return self.open(), {}

    def step(self, actions):
        results = [self.markets[agent].step(actions[agent]) for agent in self.agents]
        columns = [dict(zip(self.agents, x, strict=True)) for x in zip(*results, strict=True)]
        self.agents = [agent for agent in self.agents if not columns[2][agent]]
        return tuple(columns)


class _TurnTraders(Traders):
    metadata = {"name": "traders"}


def traders_in_turn(year=2024) -> AECEnv:
    from pettingzoo.utils import parallel_to_aec

    return parallel_to_aec(_TurnTraders(year))
