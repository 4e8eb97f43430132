"""A scene with every kind of sensor that its package has, and a recorder for its episodes."""

import itertools

import numpy as np
from base_scene import Entry, Scene
from sensors import Buffer, Camera, Grid, Stack, Vector, in_order

LENGTH, SIDE, BRANCHES = 4, 4, [3, 2]
_TAGS = (1, 2, 3, 4, 7)


def sensors_at(package, episode, age, is_compressed, only=""):
    """A step's sensors whose names hold `only`, and last of all the vector `[episode, age]`."""

    def rng(time):
        return np.random.default_rng([episode, time])

    def camera(time, is_grey, name):
        pixels = rng(time).integers(256, size=(SIDE, SIDE + 1, 3), dtype=np.uint8)
        # A grey camera may see nothing but red, as the PNG of a grid with one tag does.
        pixels[..., 1:] *= not (is_grey and time % 2)
        return Camera(pixels, is_grey, is_compressed, name)

    def grid(time, tags):
        cells = np.eye(tags + 1)[rng(time).integers(tags + 1, size=(SIDE, SIDE)), 1:]
        return Grid(cells, is_compressed, f"Tags{tags}-OneHot")

    def stack(sensor, *arguments):
        return Stack([sensor(time, *arguments) for time in range(age + 1)], 3)

    found = [camera(age, False, "CameraSensor"), camera(age, True, "Eye")]
    found += [grid(age, tags) for tags in _TAGS]
    if package.has("stacked_images"):
        found += [stack(camera, False, "CameraSensor"), stack(camera, True, "Eye")]
        found += [stack(grid, tags) for tags in (1, 2, 4)]
    if package.has("entities"):
        found.append(Buffer(rng(age).normal(size=(1 + age % 3, 2)), 3))
    return in_order([*(x for x in found if only in x.name), Vector([episode, age])])


def forbidden_at(age):
    """The first branch loses one choice. At the third step, the second loses both."""
    return [choice == age % 3 for choice in range(3)] + [age == 2] * 2


class Gallery(Scene):
    """Two agents look at noise. They note each action that they get."""

    @property
    def behaviours(self):
        return {"Gallery": (2 * self.package.has("hybrid_actions"), BRANCHES)}

    def populate(self):
        self.episodes = itertools.count()
        for _ in range(2):
            self.add(self.episode, group=int(self.package.has("groups")))

    def episode(self):
        episode = next(self.episodes)
        for age in range(LENGTH + 1):
            is_compressed = self.options.pixels == "png"
            sensors = sensors_at(self.package, episode, age, is_compressed, self.options.only)
            messages = [sensor.message(self.package) for sensor in sensors]
            action = yield Entry(messages, 0.25, age == LENGTH, forbidden=forbidden_at(age))
            self.academy.note(step=[episode, age], action=[*action[0], *action[1]])


def recorded(package, episodes, is_compressed, only=""):
    """The fields of a `BehaviourSpec`, and of each `DemoRecord` of some episodes."""
    continuous, records = 2 * package.has("hybrid_actions"), []
    for episode, age in itertools.product(range(episodes), range(LENGTH + 1)):
        sensors = sensors_at(package, episode, age, is_compressed, only)
        info = {"observations": [sensor.message(package) for sensor in sensors]}
        info |= {"reward": 0.25, "done": age == LENGTH, "forbidden": forbidden_at(age)}
        # A record holds the action that led to it. In the oldest releases, the last is one behind.
        age -= age == LENGTH and not package.has("last_actions")
        action = package.recorded_action([age / 8] * continuous, [age % 3, age % 2])
        records.append({"info": info, "action": action})
    return package.action_spec(continuous, BRANCHES), records
