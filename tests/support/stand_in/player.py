"""A stand-in for a built Unity player: a process that dials a trainer and plays a scene.

It follows the protocol as the release of the package that `--package` names does, and
`mlagents-learn` 1.1.0 can train it.
"""

import argparse
import json
import os
import random
import struct
import sys
import time
import uuid
from pathlib import Path

import grpc
import numpy as np
from packages import Package
from scenes import SCENES

from canter.unity.messages_pb2 import Envelope, Orders

METHOD = "/communicator_objects.UnityToExternalProto/Exchange"
ENGINE = uuid.UUID("e951342c-4f7e-11ea-b238-784f4387d1f7")
PARAMETERS = uuid.UUID("534c891e-810f-11ea-a9d0-822485860400")
STATISTICS = uuid.UUID("a1d8f7b7-cec8-50f9-b78b-d3e165a78520")
ECHO = uuid.UUID("621f0a70-4f87-11ea-a6bf-784f4387d1f7")
"""A game's own channel, on which it sends each payload back reversed."""


class Academy:
    """What a scene is given: randomness, parameters, and a way to report."""

    def __init__(self, options, package, seed):
        self.options, self.package, self.rng = options, package, np.random.default_rng(seed)
        self.outbox, self._parameters = b"", {}

    def parameter(self, name, default):
        return self._parameters.get(name, lambda: default)()

    def record(self, name, value, aggregation=0):
        payload = struct.pack(f"<i{len(name)}sfi", len(name), name.encode(), value, aggregation)
        self.send(STATISTICS, payload)

    def send(self, channel, payload):
        self.outbox += channel.bytes_le + struct.pack("<i", len(payload)) + payload

    def note(self, **event):
        """For a test to read."""
        if self.options.notes:
            with self.options.notes.open("a") as file:
                file.write(json.dumps({"port": self.options.mlagents_port, **event}) + "\n")

    def receive(self, data):
        while data:
            channel, end = uuid.UUID(bytes_le=data[:16]), 20 + int.from_bytes(data[16:20], "little")
            self.note(frame=data[:end].hex())
            if channel == PARAMETERS:
                self._set_parameter(data[20:end])
            elif channel == ENGINE and data[20] == 2:
                (asked,) = struct.unpack("<f", data[24:end])
                self.note(time_scale=self.package.time_scale(asked, self.options.editor))
            elif channel == ECHO:
                self.send(ECHO, data[20:end][::-1])
            data = data[end:]

    def _set_parameter(self, payload):
        end = 4 + int.from_bytes(payload[:4], "little")
        name, rest = payload[4:end].decode(), payload[end + 4 :]
        if payload[end] == 0:
            draw = lambda: struct.unpack("<f", rest)[0]  # noqa: E731
        elif not self.package.has("samplers"):
            self.note(warning=f"the parameter {name} is of an unknown type")
            return
        else:
            seed, kind = struct.unpack_from("<ii", rest)
            rng, numbers = random.Random(seed), np.frombuffer(rest[8 + 4 * (kind == 2) :], "<f4")
            ranges = numbers.reshape(-1, 2).tolist()
            widths = [abs(high - low) for low, high in ranges]
            widths[0] += not any(widths)  # Unity divides by their sum, and then takes the first.
            method = rng.gauss if kind == 1 else rng.uniform
            draw = lambda: method(*rng.choices(ranges, widths)[0])  # noqa: E731
        self._parameters[name] = draw
        self.note(parameter=name, value=draw())


def play(options, exchange):
    package = Package(options.package)
    hello = {"name": "AcademySingleton", "protocol": options.protocol or package.protocol}
    hello |= {"package": package.version, "capabilities": package.capabilities}
    welcome = exchange(envelope(introduction=hello)).to_unity.welcome
    academy, announced = Academy(options, package, welcome.seed), set()
    areas = welcome.areas if package.has("areas") else 1
    academy.note(pid=os.getpid(), arguments=sys.argv[1:], seed=welcome.seed, areas=areas)
    for warning in package.accept(welcome):
        academy.note(warning=warning)
    scene, reply = SCENES[options.scene](academy), exchange(Envelope(header={"status": 200}))
    assert reply.to_unity.orders.command == Orders.RESET
    for calls in range(sys.maxsize):
        orders = reply.to_unity.orders
        academy.receive(orders.side_channels)
        if orders.command == Orders.RESET:
            academy.note(reset=calls)
            scene.reset()
        else:
            scene.step({key: own.actions for key, own in orders.agents.items()})
        message = envelope()
        scene.report(message.from_unity.report.agents)
        for key in message.from_unity.report.agents.keys() - announced:
            announced.add(key)
            message.from_unity.introduction.behaviours.append(scene.spec(key))
        message.from_unity.report.side_channels, academy.outbox = academy.outbox, b""
        reply = exchange(mishap(options, message) if calls == options.after else message)


def envelope(**from_unity):
    return Envelope(header={"status": 200}, from_unity=from_unity)


def mishap(options, message):
    """What goes wrong in place of this message. With `--once`, only in the first process."""
    if options.once:
        if options.once.exists():
            return message
        options.once.touch()
    infos = next(iter(message.from_unity.report.agents.values())).infos
    match options.mishap:
        case "crash":
            os._exit(7)
        case "hang":
            time.sleep(600)
        case "quit":
            return Envelope(header={"status": 400})
        case "garbage":
            return b"\x0a\xff\xff"
        case "short":
            infos[0].observations[0].floats = b""
        case "unannounced":
            message.from_unity.report.agents["Ghost?team=0"].infos.append(infos[0])
        case "huge":
            message.header.message = "x" * 2**21
        case "nan":
            infos[0].reward = float("nan")
    return message


def main():
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("--mlagents-port", type=int, default=5004)
    parser.add_argument("--scene", choices=SCENES, default="balance")
    parser.add_argument("--names", nargs="+", help="of its behaviours")
    parser.add_argument("--agents", type=int)
    parser.add_argument("--like", type=json.loads, help="the spaces of the scene `anything`")
    parser.add_argument("--only", default="", help="these sensors of the scene `gallery`")
    parser.add_argument("--pixels", choices=("png", "floats"), default="png")
    parser.add_argument("--protocol", help="in place of the package's own")
    parser.add_argument("--editor", action="store_true")
    parser.add_argument("--package", default="3.0.0")
    parser.add_argument("--notes", type=Path)
    parser.add_argument("--mishap")
    parser.add_argument("--after", type=int, help="so many calls")
    parser.add_argument("--once", type=Path)
    options, _ = parser.parse_known_args()
    # Unity dials once. Waiting lets a test start "the Editor" before its trainer.
    channel = grpc.insecure_channel(
        f"localhost:{options.mlagents_port}",
        [("grpc.enable_http_proxy", 0), ("grpc.max_reconnect_backoff_ms", 100)],
    )
    grpc.channel_ready_future(channel).result(timeout=120)
    call = channel.unary_unary(METHOD, response_deserializer=Envelope.FromString)

    def exchange(message):
        reply = call(message if isinstance(message, bytes) else message.SerializeToString())
        if reply.header.status != 200 or reply.to_unity.orders.command == Orders.QUIT:
            sys.exit(0)
        return reply

    play(options, exchange)


if __name__ == "__main__":
    main()
