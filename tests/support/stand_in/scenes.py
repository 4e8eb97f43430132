"""The stand-in player's scenes. Each agent is a generator that reads like its script in Unity."""

import functools
import itertools
import math

import numpy as np
from base_scene import Entry, Scene
from gallery import Gallery
from sensors import Buffer, floats


class Balance(Scene):
    """Like 3DBall: tilt a platform to keep a ball on it, for 0.1 a decision and 1,000 at most."""

    behaviours = {"3DBall": (2, [])}

    def populate(self):
        for _ in range(self.options.agents or 12):
            self.add(self.episode)

    def episode(self):
        tilt, place = (
            self.rng.uniform(-0.17, 0.17, 2).tolist(),
            self.rng.uniform(-1.5, 1.5, 2).tolist(),
        )
        speed, reward, gravity = [0.0, 0.0], 0.0, self.academy.parameter("gravity", 9.81)
        for age in itertools.count():
            has_fallen, is_late = max(map(abs, place)) > 3, age == 1000
            seen = self.vector(*tilt, place[0], 1, place[1], speed[0], 0, speed[1])
            over = has_fallen or is_late, is_late and not has_fallen
            push, _ = yield Entry([seen], -1 if has_fallen else reward, *over)
            for axis in (0, 1):
                tilt[axis] = min(max(tilt[axis] + 0.17 * push[axis], -0.5), 0.5)
                speed[axis] += 0.1 * 5 / 7 * gravity * math.sin(tilt[axis])
                place[axis] += 0.1 * speed[axis]
            reward = 0.1


class Grid(Scene):
    """Step from red to green on a 3x3 grid that only a camera shows. The edges are masked."""

    behaviours = {"GridWorld": (0, [4])}
    MOVES = np.array([(-1, 0), (1, 0), (0, -1), (0, 1)])

    def populate(self):
        for _ in range(self.options.agents or 8):
            self.add(self.episode)

    def episode(self):
        here, goal = (np.array(divmod(cell, 3)) for cell in self.rng.choice(9, 2, replace=False))
        for age in itertools.count():
            pixels = np.zeros((3, 3, 3), np.uint8)
            pixels[(*here, 0)] = pixels[(*goal, 1)] = 255
            forbidden = (abs(here + self.MOVES - 1) > 1).any(1).tolist()
            is_there, seen = bool((here == goal).all()), pixels.repeat(7, 0).repeat(8, 1)
            over = is_there or age == 6, age == 6 and not is_there
            _, (move,) = yield Entry([self.picture(seen)], is_there - 0.1, *over, forbidden)
            assert not forbidden[move]
            here += self.MOVES[move]


class Recall(Scene):
    """A sign shows at first, and three decisions later pays for being named."""

    behaviours = {"Hallway": (0, [2])}

    def populate(self):
        for _ in range(self.options.agents or 8):
            self.add(self.episode)

    def episode(self):
        sign = int(self.rng.integers(2))
        for age in range(3 + int(self.rng.integers(2))):
            _, (choice,) = yield Entry([self.vector((2 * sign - 1) * (age == 0), 0)])
        _, (choice,) = yield Entry([self.vector(0, 1)])
        yield Entry([self.vector(0, 0)], float(choice == sign), done=True)


class Crowd(Scene):
    """Agents decide at different rates, and leave after an episode, some without a word.

    Each is paid for aiming at the mean of some entities, and for naming the sign of its goal.
    """

    behaviours = {"Crowd": (1, [2])}

    def populate(self):
        """They come as it goes on."""

    def report(self, lists):
        while len(self.agents) < min(self.options.agents or 10, 2 + self.time // 4):
            self.add(self.episode, episodes=1, period=int(self.rng.integers(1, 4)))
        if self.time % 300 == 299:
            self.agents.pop(0)
        super().report(lists)

    def episode(self):
        reward = 0.0
        for age in range(4):
            goal, places = (
                self.rng.choice([-1.0, 1.0]),
                self.rng.uniform(-1, 1, self.rng.integers(1, 4)),
            )
            entities = Buffer([[1.0, place] for place in places], 3).message(self.package)
            sensors = [entities, self.vector(goal, is_goal=True), self.vector()]
            (aim,), (sign,) = yield Entry(sensors, reward, done=age == 3)
            reward = ((sign == (goal > 0)) + 1 - abs(aim - places.mean())) / 6


class Walls(Scene):
    """Two behaviours, of which the second comes late. Each must jump as high as its wall."""

    behaviours = {"SmallWallJump": (0, [3]), "BigWallJump": (1, [])}

    def populate(self):
        for _ in range(4 if self.options.agents is None else self.options.agents):
            self.add(self.small)

    def report(self, lists):
        for _ in range(4 * (self.time == 5)):
            self.add(self.big, name=1)
        super().report(lists)

    def small(self):
        height = int(self.rng.integers(3))
        _, (jump,) = yield Entry([self.vector(*np.eye(3)[height])])
        self.academy.record("Jumps", 1, aggregation=2)
        yield Entry([self.vector(0, 0, 0)], float(jump == height), done=True)

    def big(self):
        height = self.academy.parameter("big_wall_height", 0) / 10
        (jump,), _ = yield Entry([self.vector(height)])
        self.academy.record("Height", height)
        yield Entry([self.vector(0)], 1 - abs(jump - height), done=True)


class Duel(Scene):
    """Two teams of two. Of each pair, the first leaves between decisions, and the second stays.

    A team scores for each member that has named its sign, and the higher score wins.
    """

    behaviours = {"Duel": (0, [2])}

    def populate(self):
        for area, team, place in itertools.product(range(4), range(2), range(2)):
            script = functools.partial(self.episode, area, team, place)
            self.add(script, team % len(self.names), team, group=1 + 2 * area + team)
        self.marks = np.zeros((4, 2, 2))

    def report(self, lists):
        """A leaver starts again with its mate, and not at once."""
        waiting = [x for x in self.agents if x.number % 2 == 0 and self.time % 2]
        starts = [agent.entries.pop() for agent in waiting]
        super().report(lists)
        for agent, start in zip(waiting, starts, strict=True):
            agent.entries.append(start)

    def episode(self, area, team, place):
        sign = int(self.rng.integers(2))
        _, (choice,) = yield Entry([self.vector(2 * sign - 1, place, 0)])
        self.marks[area, team, place] = choice == sign
        if place:
            yield Entry([self.vector(0, 1, self.marks[area, team].sum())])
        scores = self.marks[area].sum(1)
        outcome = np.sign(scores[team] - scores[1 - team]) * place
        yield Entry([self.vector(0, place, 0)], done=True, group_reward=outcome)


class Script(Scene):
    """The episodes of `episode_script.py`: five steps that terminate, truncate, or show a NaN."""

    behaviours = {"Script": (1, [])}

    def populate(self):
        for _ in range(4):
            self.add(self.episode)

    def episode(self):
        ending, position = int(self.rng.integers(3)), self.rng.normal()
        for age in range(6):
            seen = self.vector(age, ending, math.nan if (age, ending) == (2, 2) else position)
            (push,), _ = yield Entry([seen], float(age > 0), age == 5, (age, ending) == (5, 1))
            position += push


class Count(Scene):
    """`counting.Count` as a Unity game, for four agents."""

    behaviours = {"Count": (0, [3])}

    def populate(self):
        for _ in range(4):
            self.add(self.episode)

    def episode(self):
        cost = self.academy.parameter("cost", 1)
        for age in range(7):
            yield Entry([self.vector(age / 10, 0)], -cost * (age > 0), done=age == 6)


class Anything(Scene):
    """Noise of any shapes, for any behaviours: `--like {"sensors": [[8]], "actions": [2, []]}`."""

    @property
    def behaviours(self):
        return {"Anything": self.options.like["actions"]}

    def populate(self):
        self.noise = [
            [self.sensor(shape) for shape in self.options.like["sensors"]] for _ in range(9)
        ]
        for name, team in itertools.product(
            range(len(self.names)), range(self.options.like.get("teams", 1))
        ):
            team += name * (self.options.like.get("teams") == 1)
            for number in range(self.options.agents or 8):
                group = (1 + team + 2 * name + 99 * (number // 2)) * self.options.like.get(
                    "pairs", 0
                )
                self.add(
                    self.episode,
                    name,
                    team,
                    episodes=self.options.like.get("episodes"),
                    group=group,
                )

    def report(self, lists):
        if not any(agent.episode for agent in self.agents):
            self.populate()
        super().report(lists)

    def sensor(self, shape):
        if len(shape) == 3 and shape[2] == 3:
            return self.picture(self.rng.integers(256, size=shape, dtype=np.uint8))
        return floats(self.rng.random(math.prod(shape)).tolist(), shape)

    def episode(self):
        length = self.options.like.get("length", 8)
        for age, sensors in enumerate(itertools.cycle(self.noise)):
            yield Entry(sensors, 0.1, done=age == length)


SCENES = {
    kind.__name__.lower(): kind
    for kind in (Balance, Grid, Recall, Crowd, Walls, Duel, Script, Count, Anything, Gallery)
}
