"""`canter/Torcs-v0`: one car in TORCS, as a Gymnasium environment."""

import logging
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager

import gymnasium
import numpy as np

from canter.core.errors import EnvError
from canter.core.settings import validated
from canter.torcs import driving
from canter.torcs.client import ScrClient, ServerSilentError, connect
from canter.torcs.network import allows_namespaces
from canter.torcs.protocol import Sensors
from canter.torcs.server import TorcsServer, find_executable
from canter.torcs.settings import DRIVERS, TorcsSettings

log = logging.getLogger(__name__)

_TICKS_PER_SECOND = 50
_SCATTER_STEERING, _SCATTER_WIDTH = 0.1, 0.6
_MISSED_SECONDS = 0.2
_SERVER_IS_OPEN = (
    "TORCS is open to the network: it listens on every interface, and obeys the first client. "
    "This system gives it no network namespace, so keep its UDP ports behind a firewall."
)
_PORT_IS_UNUSED = (
    "env.kwargs.port has no effect with `executable`. TORCS cannot be given a port, so Canter "
    "connects to the one that it takes."
)


class Torcs(gymnasium.Env):
    """Drives one car in TORCS. The reward is the distance raced, in metres, less some costs.

    An action is the steering, positive to the left, and a pedal that brakes when negative. Keyword
    arguments are the fields of `TorcsSettings`.
    """

    sensors: Sensors
    """The latest sensor state, with every field that the server sent."""

    def __init__(self, **settings: object) -> None:
        self.observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (driving.OBSERVATION_SIZE,))
        self.action_space = gymnasium.spaces.Box(-1, 1, (2,))
        self._settings = own = validated(TorcsSettings, settings, "env.kwargs")
        self._executable = own.executable and find_executable(own.executable)
        self._is_isolated = bool(own.executable) and allows_namespaces()
        self.max_instances = None if self._is_isolated else DRIVERS if own.executable else 1
        if own.executable and not self._is_isolated:
            _warn_once("CANTER_SAID_TORCS_IS_OPEN", _SERVER_IS_OPEN)
        if own.executable and "port" in own.model_fields_set:
            _warn_once("CANTER_SAID_TORCS_TAKES_NO_PORT", _PORT_IS_UNUSED)
        self._server: TorcsServer | None = None
        self._client: ScrClient | None = None
        self._is_racing = self._has_warned_of_lag = False

    def reset(
        self, *, seed: int | None = None, options: object = None
    ) -> tuple[np.ndarray, dict[str, object]]:
        super().reset(seed=seed)
        with self._explaining_silence():
            self._join()
            while self._is_racing and self.sensors.one("curLapTime") < 0:
                self._tick(0, 0)
            self._ticks = 0
            steer = self.np_random.uniform(-_SCATTER_STEERING, _SCATTER_STEERING)
            ticks = int(self.np_random.uniform(0, self._settings.scatter) * _TICKS_PER_SECOND)
            while self._is_racing and self._ticks < ticks and self._is_well_inside:
                self._tick(steer, 1)
            if not self._is_racing:
                raise ServerSilentError("ended the race before it began")
        return driving.observation(self.sensors, self.sensors), {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict[str, object]]:
        settings, before, ticks_before = self._settings, self.sensors, self._ticks
        steer, pedal = np.clip(action, -1, 1).tolist()
        with self._explaining_silence():
            for _ in range(settings.hold):
                self._tick(steer, pedal)
                failure = driving.failure(self.sensors, self._ticks)
                is_late = driving.is_late(self.sensors, self._track_length)
                if failure or is_late or self._laps >= settings.laps:
                    break
        now, has_finished = self.sensors, self._laps >= settings.laps and not failure
        reward = now.one("distRaced") - before.one("distRaced") - settings.penalty * bool(failure)
        if settings.shaping:
            seconds = (self._ticks - ticks_before) / _TICKS_PER_SECOND
            reward -= driving.shaping_cost(now, seconds, has_failed=bool(failure))
        info: dict[str, object] = {"is_success": has_finished, "laps": self._laps}
        info["lap_time"] = now.one("lastLapTime") or math.nan  # A zero would lower the mean.
        if failure or is_late:
            info["failure"] = failure or "too slow"
        truncated = not failure and (has_finished or is_late or not self._is_racing)
        return driving.observation(now, before), reward, bool(failure), truncated, info

    def close(self) -> None:
        if self._client and self._is_racing and not self._executable:
            self._client.hand_back()
        self._leave()
        if self._server:
            self._server.close()
            self._server = None

    @property
    def _is_well_inside(self) -> bool:
        return abs(self.sensors.one("trackPos")) < _SCATTER_WIDTH

    def _join(self) -> None:
        settings = self._settings
        if self._executable:
            self._leave()
            server = self._server or TorcsServer(self._executable, settings, self._is_isolated)
            self._server = server
            self._client = ScrClient(server.launch(), settings.timeout, server.has_ended)
        elif self._client and self._is_racing:
            self._client.restart()
        else:
            self._leave()
            log.info(f"Waiting for a race with scr_server at {settings.host}:{settings.port}.")
            self._client = ScrClient(connect(settings.host, settings.port), settings.timeout)
        self._aids, self._gearbox = driving.DrivingAids(), driving.Gearbox()
        self._laps, self._ticks, self._track_length = 0, 0, 0.0
        first = self._client.join()
        self._is_racing = first is not None
        if first is not None:
            self.sensors = first

    def _tick(self, steer: float, pedal: float) -> None:
        if self._settings.aids:
            steer, pedal = self._aids.apply(steer, pedal, self.sensors)
        gear = self._gearbox.choose(self.sensors)
        state = self._client.drive(steer, pedal, gear) if self._client else None
        if state is None:
            self._leave()
            return
        # Unlike the distance, the lap's clock does not restart when the grid crosses the line.
        elapsed = state.one("curLapTime") - self.sensors.one("curLapTime")
        self._laps += elapsed < 0
        if elapsed > _MISSED_SECONDS and self._ticks and not self._has_warned_of_lag:
            self._has_warned_of_lag = True
            log.warning(
                f"TORCS drove on for {elapsed:.1f} s without waiting for an action, which spoils "
                "what is learned. Start it with -t 2000000000."
            )
        # The server never says how long the track is, but the grid lies just before the line.
        self._track_length = max(self._track_length, state.one("distFromStart"))
        self.sensors, self._ticks = state, self._ticks + 1

    def _leave(self) -> None:
        if self._client:
            self._client.close()
        self._client, self._is_racing = None, False

    @contextmanager
    def _explaining_silence(self) -> Iterator[None]:
        try:
            yield
        except ServerSilentError as error:
            self._leave()
            if self._server:
                raise self._server.failure(str(error)) from None
            raise EnvError(
                f"TORCS at {self._settings.host}:{self._settings.port} {error}. Start a race with "
                "the driver scr_server. One that runs with -r crashes at an episode's end: "
                "set env.kwargs.executable instead, and each episode gets its own."
            ) from None


def _warn_once(variable: str, message: str) -> None:
    """Log `message`, unless the environment variable shows that this process or its parent has.

    So a run's workers and seeds do not repeat it.
    """
    if variable not in os.environ:
        os.environ[variable] = "1"
        log.warning(message)
