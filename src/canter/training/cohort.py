"""Several seeds of a JAX environment, trained by one compiled program."""

import logging
import time
from collections.abc import Callable, Mapping
from typing import Any

from canter.core.errors import RunError
from canter.training.cohort_programs import program_for
from canter.training.loop import Loop

log = logging.getLogger(__name__)


class Cohort:
    """Each seed keeps a loop of its own, so they may stand at different steps."""

    def __init__(self, loops: Mapping[str, Loop]) -> None:
        self._running = dict(loops)
        self._engines: dict[str, Any] = {name: loop.engine for name, loop in loops.items()}
        self._play = program_for(self._engines)
        self._failed: list[str] = []

    def run(self) -> list[str]:
        """Gives the names of those that failed. The others go on without them."""
        try:
            self._each(lambda name, loop: loop.begin())
            while self._running:
                self._advance()
        except BaseException:
            for loop in self._running.values():
                loop.rescue()
            raise
        return self._failed

    def _advance(self) -> None:
        next(iter(self._running.values())).interrupts.check()
        began, arguments = time.perf_counter(), {}
        for name, loop in self._running.items():
            engine, now = self._engines[name], (loop.ledger.iterations, loop.ledger.step)
            arguments[name], engine.is_sound = engine.arguments(*now, engine.deal(*now)), False
        results = self._play(arguments)

        def book(name: str, loop: Loop) -> None:
            engine = self._engines[name]
            loop.book(engine.reviewed(engine.receive(results[name], loop.ledger.step, began)))

        # All books are brought up to date first, since an evaluation can be interrupted.
        self._each(book, retires=False)
        self._each(lambda name, loop: loop.attend())

    def _each(self, action: Callable[[str, Loop], None], *, retires: bool = True) -> None:
        for name, loop in list(self._running.items()):
            try:
                action(name, loop)
                if retires and loop.is_finished:
                    loop.end()
                    loop.result()
                    del self._running[name]
            except RunError as error:
                log.warning(f"{name} has failed: {error}")
                self._running.pop(name).rescue()
                self._failed.append(name)
