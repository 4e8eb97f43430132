"""Unity's players, or its Editor, as one `MultiAgentEnv`. Each player steps at its own pace."""

import contextlib
import logging
import queue
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from google.protobuf.message import DecodeError

from canter.core.errors import CanterError, EnvError, UsageError
from canter.core.seeds import SEED_RANGE
from canter.core.settings import validated
from canter.core.statistics import Statistic
from canter.core.system.polling import poll_briefly
from canter.envs.env_info import EnvInfo
from canter.envs.errors import blamed_on
from canter.envs.multiagent.base import BehaviourInfo, MultiAgentStep, SceneClosedError
from canter.envs.multiagent.outcome_rule import OutcomeRule
from canter.envs.multiagent.unity_behaviours import UnityBehaviour, split_name
from canter.envs.multiagent.unity_parameters import UnityParameters
from canter.envs.settings import EnvSettings
from canter.envs.starts.samplers import Sampler
from canter.unity.launching import find_player
from canter.unity.messages_pb2 import AgentInfo, Report
from canter.unity.model_formats import package_text
from canter.unity.player import Player, PlayerLostError, PlayerQuitError
from canter.unity.settings import EDITOR, PREFIX, PlayerSettings

log = logging.getLogger(__name__)

_POLL_SECONDS, _PARTING_SECONDS = 0.2, 10


class _Asking(NamedTuple):
    """Some agents of one player that await their actions."""

    key: str
    """Unity's name for the behaviour and the team, as in `NAME?team=N`."""
    name: str
    agents: int


class UnityEnv:
    """The `MultiAgentEnv` of `env.count` Unity players, or of the Editor.

    A step holds the entries of every player that is waiting. A player that crashes is started
    again, within the limits in its settings. `first_port` is added to the port in the settings, so
    that an evaluation scene can run at the same time as the training scene.
    """

    def __init__(
        self, settings: EnvSettings, seed: int, first_port: int, *, is_contest: bool
    ) -> None:
        self._env, self._seed, self.player_count = settings, seed, settings.count
        own = validated(PlayerSettings, settings.kwargs, "env.kwargs")
        self._settings = own.model_copy(update={"port": own.port + first_port})
        path = str(settings.id).removeprefix(PREFIX)
        self._executable = None if path == EDITOR else find_player(Path(path))
        if not self._executable and (settings.count > 1 or first_port):
            raise UsageError("the Editor is one environment. For more, build a player.")
        self.label = self._executable.stem if self._executable else "the Unity Editor"
        self.behaviours: dict[str, BehaviourInfo] = {}
        self.teams: dict[int, set[str]] = {}
        self._outcome_rule = OutcomeRule() if is_contest else None
        self._behaviours: dict[str, UnityBehaviour] = {}
        self._parameters = UnityParameters()
        self._calls: queue.SimpleQueue[tuple[Player, bytes]] = queue.SimpleQueue()
        self._waiting: dict[Player, list[_Asking]] = {}
        self._restart_times: dict[int, list[float]] = defaultdict(list)
        self._restarted: set[int] = set()
        self._checked_at = 0.0
        self._players: list[Player] = []
        try:
            for number in range(settings.count):
                self._players.append(self._start(number))
        except BaseException:
            self._close(patience=0)
            raise

    def receive(self) -> MultiAgentStep:
        entries: dict[str, list[np.ndarray]] = defaultdict(list)
        has_crashed = False
        while not (self._waiting or has_crashed):
            for player, data in self._next_calls():
                try:
                    if data is None:
                        player.check()
                    else:
                        self._take(player, data, entries)
                except PlayerLostError as error:
                    self._replace(player, error)
                    has_crashed = True
        restarted = self._restarted.intersection(player.number for player in self._waiting)
        self._restarted -= restarted
        joined = {k: x[0] if len(x) == 1 else np.concatenate(x) for k, x in entries.items()}
        rule = self._outcome_rule
        results = rule.results(joined.values(), restarted) if rule else ()
        return MultiAgentStep(joined, tuple(restarted), self._statistics(), has_crashed, results)

    def answer(self, actions: Mapping[str, np.ndarray]) -> None:
        taken = dict.fromkeys(self.behaviours, 0)
        for player, askings in self._waiting.items():
            reply = player.new_reply()
            for key, name, agents in askings:
                if not player.wants_reset:
                    own = actions[name][taken[name] : taken[name] + agents]
                    messages = reply.to_unity.orders.agents[key].actions
                    self._behaviours[key].actions.write(own, messages)
                taken[name] += agents
            if player.wants_reset:
                self._restarted.add(player.number)
            player.answer(reply)
        self._waiting.clear()

    def reset(self, seed: int | None = None) -> None:
        for player in self._players:
            player.wants_reset = True

    def set_parameter(self, name: str, sampler: Sampler, seed: int) -> None:
        self._parameters.set(name, sampler, seed, self._players)

    def held_rewards(self) -> dict[int, float]:
        return {}

    def bookmark(self) -> Callable[[], dict[str, np.ndarray]]:
        return dict

    def restore(self, tensors: dict[str, np.ndarray], *, replays: bool) -> str:
        return "Unity cannot be put back in an earlier state"

    def close(self) -> None:
        self._close(min(self._env.timeout, _PARTING_SECONDS))

    def _close(self, patience: float) -> None:
        deadline = time.monotonic() + patience
        # Each is closed even if Ctrl-C cuts the wait for another short.
        with contextlib.ExitStack() as stack:
            for player in self._players:
                player.dismiss()
                stack.callback(lambda x: x.close(max(deadline - time.monotonic(), 0)), player)

    def _start(self, number: int) -> Player:
        # A player that crashed would crash again if it replayed the same episodes.
        seed = self._seed + number + self._env.count * len(self._restart_times[number])
        with blamed_on("a side channel"):
            return Player(
                self._executable,
                number,
                self._settings,
                seed % SEED_RANGE,
                self._env.timeout,
                self._calls.put,
            )

    def _take(self, player: Player, data: bytes, entries: dict[str, list[np.ndarray]]) -> None:
        is_first_call = player.package is None
        if (report := player.take(data)) is not None:
            self._waiting[player] = self._read(player, report, entries)
        elif is_first_call:
            self._parameters.send_all(player)

    def _next_calls(self) -> list[tuple[Player, bytes | None]]:
        """Wait briefly for messages, and return `(player, message)` for each player that sent one.

        Every `_POLL_SECONDS`, the other players are listed too, with None, so that the caller
        checks that they are alive.
        """
        calls: dict[Player, bytes | None] = {}
        poll_briefly(self._calls.qsize)
        with contextlib.suppress(queue.Empty):
            while not (calls and self._calls.empty()):
                player, calls[player] = self._calls.get(timeout=_POLL_SECONDS)
        if time.monotonic() > self._checked_at + _POLL_SECONDS:
            self._checked_at = time.monotonic()
            calls = dict.fromkeys(self._players) | calls
        return [(player, data) for player, data in calls.items() if player in self._players]

    def _replace(self, player: Player, error: PlayerLostError) -> None:
        """Start a lost player again, or raise an `EnvError` if its limits do not allow that."""
        if not self._executable and isinstance(error, PlayerQuitError):
            raise SceneClosedError("The Editor has left Play mode.")
        settings, times, now = self._settings, self._restart_times[player.number], time.monotonic()
        if not (self._executable and (player.has_played or times)):
            raise EnvError(f"{error}.")
        recent = sum(now - then < settings.recent_seconds for then in times)
        if 0 <= settings.restarts <= len(times) or 0 <= settings.recent_restarts <= recent:
            raise EnvError(
                f"{error}. It has had the {len(times)} restart(s) that its limits allow."
            )
        log.warning(f"{error}. It is restarted, and its unfinished episodes are dropped.")
        times.append(now)
        player.close()
        self._players[player.number] = self._start(player.number)
        self._restarted.add(player.number)

    def _read(
        self, player: Player, report: Report, entries: dict[str, list[np.ndarray]]
    ) -> list[_Asking]:
        """Append the agents in a player's message to `entries`, as records by behaviour name.

        Returns how many agents await actions, for each behaviour and team that has any.
        """
        askings, has_ends = [], False
        try:
            # A map's order changes from one process to the next.
            for key in sorted(report.agents):
                if infos := report.agents[key].infos:
                    name, team = split_name(key)
                    behaviour = self._behaviours.get(key) or self._add_behaviour(player, key, infos)
                    entries[name].append(own := behaviour.read(infos, player.number, team))
                    askings.append(_Asking(key, name, int(np.count_nonzero(~own["done"]))))
                    has_ends = has_ends or askings[-1].agents < len(infos)
        except CanterError:
            raise
        except (ValueError, DecodeError) as error:
            raise player.malformed(error) from None
        if has_ends:
            self._parameters.redraw(player)
        return [asking for asking in askings if asking.agents]

    def _add_behaviour(
        self, player: Player, key: str, infos: Sequence[AgentInfo]
    ) -> UnityBehaviour:
        """Register a behaviour and team that has not played before, from its first agents."""
        if key not in player.specs:
            raise ValueError(f"it has agents of '{key}', which was never announced")
        package, interleaved = player.package or (), self._settings.interleaved
        own = UnityBehaviour(player.specs[key], infos[0], package, self._env, interleaved)
        name = own.behaviour.name
        mates = (x for x in self._behaviours.values() if x.behaviour.name == name)
        own = next((x for x in mates if x.reads_like(own)), own)
        if interleaved is None:
            own.check_image_order(infos)
        members = Counter(group for group, _ in {(x.group, x.id) for x in infos} if group)
        lanes, largest = len(infos) * self._env.count, max(members.values(), default=0)
        info = BehaviourInfo(
            EnvInfo(own.behaviour, name, unity_package=package_text(package)),
            lanes,
            "in Unity",
            own.inputs,
            largest,
            interleaved=own.interleaved,
        )
        self.teams.setdefault(split_name(key)[1], set()).add(name)
        if (known := self.behaviours.setdefault(name, info).env_info.behaviour) != own.behaviour:
            raise UsageError(
                f"the teams of {name} share a policy, but {known.conflict_with(own.behaviour)}\n"
                "Give them different behaviour names."
            )
        self._behaviours[key] = own
        return own

    def _statistics(self) -> tuple[Statistic, ...]:
        found: list[Statistic] = []
        for player in self._waiting:
            reported, player.statistics.received = player.statistics.received, []
            found += (x for x in reported if x.aggregation != "latest" or player.number == 0)
        return tuple(found)
