"""Each call of a factory finds the configuration that its first call found."""

import functools
import itertools
import pickle
from types import SimpleNamespace

import gymnasium
import numpy as np
import pytest
from habit_tasks import Plain

from canter.envs.building import copies
from canter.envs.factory import EnvFactory
from canter.envs.settings import EnvSettings
from canter.envs.workers.pool import pickled_factory


class Reading(Plain):
    """Its pay is what `read` makes of `config`."""

    def __init__(self, config, read):
        super().__init__(read(config))


def pays(factory, **settings):
    source = EnvFactory.find(EnvSettings(**settings), factory)
    return [source.build().unwrapped.pay for _ in range(4)]


def halve(config):
    config["pay"] /= 2
    return config["pay"]


def pad(config):
    config.size += 2
    return config.size


def normalize(prices):
    highest = prices.max()
    prices /= highest
    return highest


def extend(items):
    items.append("wait")
    return len(items)


def drain(items):
    return sum(items.pop() for _ in range(len(items)))


@pytest.mark.parametrize(
    ("config", "read"),
    [
        ({"pay": 6}, lambda config: config.pop("pay", 1)),
        ({"a": {"b": {"pay": 6, "other": 1}}}, lambda config: config["a"]["b"].pop("pay")),
        ({"pay": 12}, halve),
        (SimpleNamespace(size=4), pad),
        (np.array([3.0, 6.0]), normalize),
        (list("abcde"), extend),
        ([1, 2, 3], drain),
        ((number for number in (1, 2, 3)), sum),
    ],
)
def test_a_constructor_may_change_what_a_closure_hands_it(config, read):
    def build():
        return Reading(config, read)

    assert pays(lambda: gymnasium.wrappers.TimeLimit(build(), 10)) == [6] * 4


def test_the_configuration_stays_as_the_first_instance_left_it():
    config = {"pay": 12}
    source = EnvFactory.find(EnvSettings(), lambda: Reading(config, halve))
    for _ in range(3):
        source.build()
        assert config == {"pay": 6}
    assert pickle.loads(pickled_factory(source)).build().pay == 6
    assert config == {"pay": 6}
    source.configuration.restore()
    assert config == {"pay": 12}


def test_a_registered_class_may_change_data_that_it_names(monkeypatch):
    config = {"pay": 12}

    class Registered(Plain):
        def __init__(self):
            super().__init__(halve(config))

    spec = gymnasium.envs.registration.EnvSpec("Halving-v0", Registered)
    monkeypatch.setitem(gymnasium.registry, spec.id, spec)
    assert pays(None, id=spec.id) == [6] * 4
    config["pay"] = 12
    assert pays(lambda: gymnasium.make("Halving-v0", disable_env_checker=True)) == [6] * 4


def test_an_iterator_argument_serves_every_instance():
    assert pays(functools.partial(Reading, map(int, "123"), sum)) == [6] * 4


def test_a_constructor_may_write_to_a_large_array(monkeypatch):
    monkeypatch.setattr(copies, "LARGE_BYTES", 8)
    assert pays(functools.partial(Reading, np.array([3.0, 6.0]), normalize)) == [6] * 4


def varied_factories():
    state, ranks, log = {"rank": 1, "scale": 1.0}, itertools.count(2), []
    seeds, pool, shared = [5, 4, 3, 2], dict.fromkeys([5, 4, 3, 2]), {"rank": 1}

    def count(counter):
        counter["rank"] += 1
        return counter["rank"]

    def doubling():
        state["scale"] *= 2
        return Plain(np.log2(state["scale"]) + 1)

    class Numbered(Plain):
        built = 10

        def __init__(self):
            Numbered.built += 10
            super().__init__(Numbered.built / 10)

    return [
        lambda: Plain(count(state)),
        lambda: Reading(shared, count),
        lambda: Plain(next(ranks)),
        lambda: Reading(seeds, list.pop),
        lambda: Plain(pool.popitem()[0]),
        lambda: Reading(log, lambda items: extend(items) + 1),
        doubling,
        Numbered,
    ]


@pytest.mark.parametrize("factory", varied_factories())
def test_a_factory_may_vary_its_instances(factory):
    assert pays(factory) == [2, 3, 4, 5]


def test_a_counter_goes_on_beside_a_configuration():
    config = {"pay": 12, "rank": 1}

    def make():
        config["rank"] += 1
        return Reading(config, lambda own: halve(own) * own["rank"])

    assert pays(make) == [12, 18, 24, 30]
