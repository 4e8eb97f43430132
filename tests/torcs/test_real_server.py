"""Holds the stand-in to the real TORCS: each test runs on both, and expects the same of them.

The real one runs only where the variable TORCS names it.
"""

import itertools
from contextlib import closing, contextmanager

import gymnasium
import numpy as np
import pytest
from races import build_torcs, by_rule, drive, real_torcs, steering

from canter.core.errors import SettingError
from canter.torcs.client import ScrClient, ServerSilentError
from canter.torcs.network import allows_namespaces
from canter.torcs.server import TorcsServer
from canter.torcs.settings import TorcsSettings

pytestmark = pytest.mark.slow


@pytest.fixture(params=["stand-in", "real"])
def kwargs(request, tmp_path):
    return real_torcs() if request.param == "real" else build_torcs(tmp_path)


def make(**kwargs):
    return closing(gymnasium.make("canter/Torcs-v0", aids=False, **kwargs))


class Race:
    """Drives a server tick by tick, with none of the environment's rules."""

    def __init__(self, client):
        self.client, self.states = client, [client.join()]

    def tick(self, speed, gear):
        """Keep to the middle, at so many km/h. Returns the state, or None once the race is over."""
        last = self.states[-1]
        state = self.client.drive(steering(last), min((speed - last.one("speedX")) / 10, 1), gear)
        self.states += [state] if state else []
        return state

    def read(self, name):
        return np.array([state.one(name) for state in self.states])


@contextmanager
def racing(kwargs, **more):
    settings = TorcsSettings(**kwargs, **more)
    with (
        closing(TorcsServer(settings.executable, settings, allows_namespaces())) as server,
        closing(ScrClient(server.launch(), settings.timeout, server.has_ended)) as client,
    ):
        yield Race(client)


def test_the_car_stays_in_neutral_through_a_countdown_of_49_ticks(kwargs):
    with racing(kwargs) as race:
        for _ in range(60):
            race.tick(50, 1)
    clock, gear = race.read("curLapTime"), race.read("gear")
    assert (clock[0], (clock < 0).sum()) == (-0.982, 49)
    assert gear.tolist() == [0] * 50 + [1] * 11


def test_after_a_shift_the_revs_fall_and_other_shifts_wait(kwargs):
    with racing(kwargs) as race:
        while race.tick(60, 1).one("speedX") < 45:
            pass
        for gear in [2] * 25 + [3] * 25 + [4] * 25:
            race.tick(45, gear)
        for gear in [3] + [2] * 20:
            race.tick(44, gear)
    gears, rpm, speed = (race.read(name)[-22:] for name in ("gear", "rpm", "speedX"))
    ticks_in_third = (gears == 3).sum()
    assert [gear for gear, _ in itertools.groupby(gears)] == [4, 3, 2]
    assert ticks_in_third in (7, 8)
    assert (np.diff(rpm[1:ticks_in_third]) < 0).all()
    assert rpm[[0, -1]] / speed[[0, -1]] == pytest.approx([41.7, 72], rel=0.05)


@pytest.mark.parametrize(("brake", "shifts"), [(0.3, [(2, pytest.approx(58, abs=6))]), (1, [])])
def test_braking_from_third_gear_to_45_kmh_never_reaches_first(kwargs, brake, shifts):
    """Full braking locks the wheels, and the revs then say nothing of the speed."""
    with make(**kwargs, hold=1, scatter=0) as env:
        env.reset()
        car, changes = env.unwrapped, []
        while car.sensors.one("gear") < 3 or car.sensors.one("rpm") < 5000:
            env.step(by_rule(env, 200))
        while car.sensors.one("speedX") > 45:
            before = car.sensors.one("gear")
            env.step([steering(car.sensors), -brake])
            if car.sensors.one("gear") != before:
                changes.append((car.sensors.one("gear"), car.sensors.one("speedX")))
    assert changes == shifts


def test_a_restart_without_a_display_ends_the_server(kwargs):
    with racing(kwargs) as race, pytest.raises(ServerSilentError, match=r"has ended|stopped"):
        race.client.restart()


def test_a_new_process_repeats_the_race_exactly(kwargs):
    with make(**kwargs) as env:
        first, again, other = (drive(env, lambda env: [0.05, 1], seed) for seed in (0, 0, 1))
    np.testing.assert_array_equal([step[0] for step in first], [step[0] for step in again])
    assert not np.array_equal(first[0][0], other[0][0])


def test_the_clock_restarts_after_each_lap_but_not_at_the_first_crossing(kwargs):
    with racing(kwargs) as race:
        while not race.tick(55, 2).one("lastLapTime"):
            pass
    clock, along, raced = map(race.read, ("curLapTime", "distFromStart", "distRaced"))
    crossings, restarts = (np.flatnonzero(np.diff(x) < -1) + 1 for x in (along, clock))
    assert raced[crossings] == pytest.approx([25, 25 + along.max()], abs=1)
    assert restarts.tolist() == crossings[1:].tolist() == [len(clock) - 1]
    assert race.read("lastLapTime")[-1] == pytest.approx(clock[-2], abs=0.025)


def test_a_slow_lap_is_cut_just_before_the_server_would_stop_the_car(kwargs):
    with racing(kwargs, arguments=["-nolaptime"]) as race:
        while race.tick(10, 1):
            pass
    clock, gear = race.read("curLapTime"), race.read("gear")
    last_in_gear = clock[gear == 1][-1]
    assert last_in_gear == pytest.approx(84.5 + race.read("distFromStart").max() / 10, abs=0.03)
    assert 0.2 < clock[-1] - last_in_gear < 1  # The server itself has braked the car to a stop.
    with make(**kwargs, opponents=["bt"]) as env:
        *_, terminated, truncated, info = drive(env, lambda env: by_rule(env, 10))[-1]
        assert last_in_gear - 0.1 < env.unwrapped.sensors.one("curLapTime") <= last_in_gear
    assert (terminated, truncated, info["failure"]) == (False, True, "too slow")


def test_a_robot_that_is_laps_ahead_does_not_end_the_episode(kwargs):
    with make(**kwargs, opponents=["bt"]) as env:
        assert drive(env, lambda env: by_rule(env, 45))[-1][4]["is_success"]


def test_a_robot_that_the_server_would_leave_out_is_an_error(kwargs):
    refused = pytest.raises(SettingError, match="has no robot bernie")
    with make(**kwargs, opponents=["bt", "bernie"]) as env, refused:
        env.reset()
