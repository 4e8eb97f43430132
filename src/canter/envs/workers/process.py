"""What runs in a worker process: a loop that calls the methods of one `Worker`.

Requests arrive on standard input and replies leave on what was standard output. A request is
either a pickled method call, or the single byte `STEP`, which is answered with a single byte.
A call that takes many steps sends `BUSY` bytes before its reply, to show that it is not stuck.
"""

import contextlib
import os
import pickle
import select
import signal
import sys
import threading
import time
import warnings
from collections.abc import Callable
from typing import IO, Any

import cloudpickle
import gymnasium
import psutil

from canter.core.errors import CanterError, EnvError
from canter.core.system.capacity import instances_that_fit
from canter.core.system.polling import poll_briefly
from canter.core.system.signals import ignore_keyboard_signals
from canter.core.system.streams import take_standard_input
from canter.envs.errors import attempt, close_all, user_traceback
from canter.envs.factory import EnvFactory

STEP, CALL = b"s", b"c"
DONE, VALUE, FAILED, BUSY = b"d", b"v", b"f", b"b"
_SECONDS_BETWEEN_REPORTS = 0.02


class Worker:
    """The object in a worker process whose methods a `WorkerPool` calls.

    Each kind of environment has a subclass. `in_worker` uses the base class itself.
    """

    factory: EnvFactory
    requests: IO[bytes]
    replies: IO[bytes]

    def __init__(self) -> None:
        self.envs: list[Any] = []
        self._reported_at = 0.0

    def report_progress(self) -> None:
        """Restart the trainer's timeout. Raises an `OSError` if the trainer has stopped waiting."""
        if (now := time.monotonic()) > self._reported_at + _SECONDS_BETWEEN_REPORTS:
            self._reported_at = now
            self.replies.write(BUSY)
            self.replies.flush()

    def register(self, specs: list[bytes]) -> None:
        """Add the trainer's pickled entries to this process's Gymnasium registry."""
        warnings.filterwarnings("ignore", message=".*Overriding environment")
        for pickled in specs:
            with attempt("Registering an environment"):  # If it is needed, building will say so.
                spec = pickle.loads(pickled)
                gymnasium.registry.setdefault(spec.id, spec)

    def build(self, recipe: bytes, share: range) -> object:
        """Build the instances numbered `share` with a pickled `EnvFactory`, and `prepare` them."""
        self.factory = pickle.loads(recipe)
        for _ in instances_that_fit(len(share)):
            self.add_instance()
        return self.prepare(share)

    def add_instance(self) -> None:
        """Build one more instance, as the last of `envs`."""
        self.envs.append(self.factory.build())

    def prepare(self, share: range) -> object:
        """Get ready to step `envs`, and return what the trainer needs to know about them."""

    def inspect(self, function: Callable[[object, EnvFactory], object]) -> object:
        return function(self.envs[0], self.factory)

    def step(self) -> None:
        """Step the environments for `WorkerPool.step`. Only shared-memory workers implement it."""
        raise NotImplementedError


def serve(worker: Worker, requests: IO[bytes], replies: IO[bytes]) -> None:
    """Answer requests until the trainer closes the pipe, and then close the environments."""
    worker.requests, worker.replies = requests, replies
    while kind := _next_request(requests):
        try:
            if kind == STEP:
                worker.step()
                reply = DONE
            else:
                method, arguments = pickle.load(requests)
                reply = VALUE + _reply_bytes(getattr(worker, method)(*arguments))
        except CanterError as error:
            reply = FAILED + pickle.dumps(error)
        except Exception as error:
            reply = FAILED + pickle.dumps(EnvError(user_traceback(error)))
        with contextlib.suppress(OSError):  # The trainer has gone, and the next read ends the loop.
            replies.write(reply)
            replies.flush()
    close_all(worker.envs)
    with contextlib.suppress(OSError):  # Otherwise Python warns of the bytes that nobody read.
        replies.close()


def _reply_bytes(value: object) -> bytes:
    """Pickle `value`, falling back to the slower cloudpickle for a class from the user's script."""
    try:
        return pickle.dumps(value)
    except (pickle.PicklingError, AttributeError):
        return cloudpickle.dumps(value)


def _next_request(requests: IO[bytes]) -> bytes:
    """Return the next request's first byte, or empty bytes once the pipe is closed."""
    poll_briefly(lambda: select.select([requests], [], [], 0)[0])
    return requests.read(1)


def main(worker: Worker, trainer_id: int) -> None:
    """The entry point of a worker process. `trainer_id` is the process id of its parent."""
    # The environment may print or read, so it must not keep the pipes as its standard streams.
    requests, replies = take_standard_input(), os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    sys.stdout = sys.stderr  # On Windows, stdout would raise on a character outside its code page.
    # A signal sent to the whole job is for the trainer, which saves and then ends its workers.
    ignore_keyboard_signals()
    signal.signal(signal.SIGTERM, lambda *_: None)
    threading.Thread(target=_follow, args=(trainer_id,), daemon=True).start()
    serve(worker, requests, replies)


def _follow(trainer_id: int) -> None:
    """Wait until the trainer's process has ended, and then exit, even if a step is stuck."""
    with contextlib.suppress(psutil.Error):
        trainer = psutil.Process(trainer_id)
        while trainer.is_running() and trainer.status() != psutil.STATUS_ZOMBIE:
            time.sleep(1)
    time.sleep(2)  # A worker that is not stuck closes its environments in this time.
    for child in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            child.kill()
    os._exit(1)
