"""What the stand-in player's scenes share: agents, and their messages to and from the trainer."""

import itertools
from typing import NamedTuple

from sensors import Camera, Vector

from canter.unity.messages_pb2 import BehaviourSpec


class Entry(NamedTuple):
    """What an agent tells the trainer. It is sent `(continuous, discrete)` unless it is `done`."""

    sensors: list
    reward: float = 0.0
    done: bool = False
    interrupted: bool = False
    forbidden: tuple = ()
    group_reward: float = 0.0


class Agent:
    def __init__(self, key, number, episodes, period=1, group=0):
        """`episodes` gives a generator for each. It decides once in each `period` of steps."""
        self.key, self.number, self.period, self.group = key, number, period, group
        self.episodes, self.entries = iter(episodes), []
        self.restart()

    def restart(self):
        self.episode = next(self.episodes, None)
        if self.episode:
            self.entries.append(next(self.episode))

    def advance(self, action):
        self.entries.append(self.episode.send(action))
        if self.entries[-1].done:
            self.restart()


class Scene:
    behaviours = {}
    """By their usual names: the continuous actions, and the branches."""

    def __init__(self, academy):
        self.academy, self.options, self.rng = academy, academy.options, academy.rng
        self.package = academy.package
        self.names = self.options.names or list(self.behaviours)
        self.spaces = dict(zip(self.names, itertools.cycle(self.behaviours.values())))

    def reset(self):
        self.time, self.asking, self.numbers, self.agents = 0, {}, itertools.count(), []
        self.populate()

    def add(self, script, name=0, team=0, episodes=None, **more):
        if more.get("group"):
            self.package.need("groups")
        scripts = (script() for _ in range(episodes or 10**12))
        self.agents.append(
            Agent(f"{self.names[name]}?team={team}", next(self.numbers), scripts, **more)
        )

    def step(self, actions):
        for key, agents in self.asking.items():
            continuous, branches = self.spaces[key.partition("?")[0]]
            for agent, action in zip(agents, actions[key], strict=True):
                values, choices = self.package.read_action(action, continuous)
                assert (len(values), len(choices)) == (continuous, len(branches))
                agent.advance((values, choices))

    def report(self, lists):
        self.time, self.asking = self.time + 1, {}
        for agent in (x for x in self.agents if self.time % x.period == 0):
            for entry in agent.entries:
                fields = entry._asdict()
                sensors = fields.pop("sensors")
                lists[agent.key].infos.add(
                    id=agent.number, group=agent.group, observations=sensors, **fields
                )
                if not entry.done:
                    self.asking.setdefault(agent.key, []).append(agent)
            agent.entries = []
        self.agents = [agent for agent in self.agents if agent.episode or agent.entries]

    def spec(self, key):
        actions = self.package.action_spec(*self.spaces[key.partition("?")[0]])
        return BehaviourSpec(name=key, is_training=True, **actions)

    def vector(self, *values, is_goal=False):
        return Vector(values, is_goal=is_goal).message(self.package)

    def picture(self, pixels):
        """From `uint8[height, width, 3]`."""
        return Camera(pixels, is_compressed=self.options.pixels == "png").message(self.package)
