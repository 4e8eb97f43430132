"""The gRPC server that one Unity instance calls. It listens on loopback only."""

import os
import queue
import socket
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import grpc

from canter.core.errors import UsageError, for_caller
from canter.unity.messages_pb2 import Envelope

SERVICE, METHOD = "communicator_objects.UnityToExternalProto", "Exchange"
_QUIT = Envelope(header=Envelope.Header(status=400)).SerializeToString()
_OPTIONS = (
    # gRPC's own size limit would tell only Unity of a refusal, so `Player` checks the size.
    ("grpc.max_receive_message_length", -1),
    ("grpc.so_reuseport", 0),
)


class GrpcServer:
    """Serves Unity's calls on one port.

    Each call's bytes are passed to `deliver` in another thread. The call then blocks until `reply`
    supplies the response.
    """

    def __init__(self, port: int, deliver: Callable[[bytes], None]) -> None:
        addresses = _loopback_addresses(port)
        self._deliver = deliver
        self._replies: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self.has_dismissed = threading.Event()
        """Set once Unity has been told to quit."""
        methods = {METHOD: grpc.unary_unary_rpc_method_handler(self._exchange)}
        handler = grpc.method_handlers_generic_handler(SERVICE, methods)
        self._server = grpc.server(ThreadPoolExecutor(1), [handler], options=_OPTIONS)
        try:
            for address in addresses:
                self._server.add_insecure_port(address)
        except RuntimeError:
            raise _busy(port) from None
        self._server.start()

    def reply(self, data: bytes) -> None:
        self._replies.put(data)

    def dismiss(self) -> None:
        """Tell Unity to quit, in the reply to the waiting call or else to the next one."""
        self.reply(_QUIT)

    def close(self) -> None:
        self.dismiss()
        self._server.stop(grace=1).wait()

    def _exchange(self, request: bytes, context: object) -> bytes:
        if self.has_dismissed.is_set():
            return _QUIT
        self._deliver(request)
        if (reply := self._replies.get()) is _QUIT:
            self.has_dismissed.set()
        return reply


def _loopback_addresses(port: int) -> list[str]:
    """The IPv4 and, if available, IPv6 loopback addresses of `port`. Unity may connect to either.

    Raises a `UsageError` if the port is in use, because gRPC's own error would name no cause.
    """
    addresses = []
    for family, host in ((socket.AF_INET, "127.0.0.1"), (socket.AF_INET6, "::1")):
        if family == socket.AF_INET or _can_bind(family, host, 0):
            if not _can_bind(family, host, port):
                raise _busy(port)
            addresses.append(f"[{host}]:{port}" if ":" in host else f"{host}:{port}")
    return addresses


def _can_bind(family: int, host: str, port: int) -> bool:
    try:
        with socket.socket(family) as trial:
            # On Windows this would let two servers share the port.
            trial.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, os.name != "nt")
            trial.bind((host, port))
    except (OSError, OverflowError):
        return False
    return True


def _busy(port: int) -> UsageError:
    key = "env.kwargs.port"
    return UsageError(
        f"port {port} is in use, perhaps by another training run. End that, or give players "
        "other ports with "
        + for_caller(command=f"--base-port, or with {key} in `canter train`.", python=f"{key}.")
    )
