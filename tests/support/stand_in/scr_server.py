"""A stand-in for TORCS with the SCR patch. It has the real one's quirks, and listens on loopback.

Arguments are its first port, a file for notes, a fault, and then TORCS's own. Without `-r` it acts
as one with a display does, and can restart.
"""

import json
import math
import os
import socket
import sys
import time
from xml.etree import ElementTree

from circuit import HALF_WIDTH, TRACKS, Car

FIRST_PORT, NOTES, FAULT, *FLAGS = sys.argv[1:]
DEFAULTS = {"accel": 0, "brake": 0, "steer": 0, "gear": 1, "meta": 0}
COUNTDOWN, TICKS_AFTER_FINISH = -0.982, 3
DRIVERS, ROBOT_METRES_A_SECOND = ("scr_server", "bt", "berniw", "sparkle"), 46
OPPONENTS = " ".join(["200"] * 36)


def flag(name, default=None):
    return FLAGS[FLAGS.index(name) + 1] if name in FLAGS else default


def note(**facts):
    with open(NOTES, "a") as file:  # noqa: PTH123  It starts sooner without pathlib.
        print(json.dumps(facts), file=file)


def read_race(file):
    if not (file and os.path.isabs(file) and os.access(file, os.R_OK)):  # noqa: PTH117
        sys.exit(f"Could not open file {file}")
    root = ElementTree.parse(file).getroot()

    def value(name, *sections):
        path = "".join(f"section[@name='{each}']/" for each in sections)
        return root.find(f"{path}*[@name='{name}']").get("val")

    drivers = root.findall("section[@name='Drivers']/section")
    return {
        "track": value("name", "Tracks", 1),
        "laps": int(value("laps", value("name", "Races", 1))),
        "cars": [
            [value(x, "Drivers", car.get("name")) for x in ("module", "idx")] for car in drivers
        ],
    }


def parse(message):
    groups = (group.split() for group in message.strip("\0").replace(")", "").split("("))
    return {words[0]: [float(x) for x in words[1:]] for words in groups if words}


def state(car, beams, clock, last_lap):
    spin = f"{car.wheel_speed / 0.33:g} " * 4
    return (
        f"(angle {-car.heading:g})(curLapTime {clock:g})(damage 0)(distFromStart {car.along:g})"
        f"(distRaced {car.raced:g})(fuel 94)(gear {car.gear})(lastLapTime {last_lap:g})"
        f"(opponents {OPPONENTS})(racePos 1)(rpm {car.rpm:g})(speedX {3.6 * car.speed:g})"
        f"(speedY 0)(speedZ 0)(track {' '.join(f'{x:g}' for x in car.beams(beams))})"
        f"(trackPos {car.left / HALF_WIDTH:g})(wheelSpinVel {spin.strip()})(z 0.34)"
        f"(focus -1 -1 -1 -1 -1)(x 0)(y 0)(roll 0)(pitch 0)(yaw 0)\0"
    ).encode()


def identify(port):
    server = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
    try:
        server.bind(("127.0.0.1", port))
    except OSError:
        sys.exit("cannot bind socket")
    print(f"Waiting for request on port {port}", flush=True)
    time.sleep({"silent": 1e6, "slow": 1.2}.get(FAULT, 0))
    while not (request := server.recvfrom(1000))[0].startswith(b"SCR"):
        pass
    beams = parse(request[0].decode()).get("init", [])
    server.sendto(b"***identified***\0", request[1])
    server.settimeout(int(flag("-t", 10_000)) / 1e6)
    return server, request[1], beams if len(beams) >= 19 else range(-90, 91, 10)


def run(race):
    """Returns whether to restart."""
    server, client, beams = identify(int(FIRST_PORT) + int(race["cars"][0][1]))
    car, controls = Car(race["track"]), DEFAULTS
    clock, last_lap, laps, ticks, ticks_left = COUNTDOWN, 0, 0, 0, math.inf
    # A robot that has won ends the race for all when it crosses the line once more.
    robots_end = (race["laps"] + 1) * car.lap / ROBOT_METRES_A_SECOND if race["cars"][1:] else None
    while ticks_left and ticks / 50 < (robots_end or math.inf):
        server.sendto(
            b"hello" if FAULT == "garbled" else state(car, beams, clock, last_lap), client
        )
        try:
            given = parse(server.recv(1000).decode())
            controls = {name: given.get(name, [usual])[0] for name, usual in DEFAULTS.items()}
        except TimeoutError:
            pass
        if (controls["meta"] and "-r" in FLAGS) or (FAULT == "crash" and clock > 3):
            sys.exit("Segmentation fault")
        if controls["meta"]:
            server.sendto(b"***restart***\0", client)
            return True
        ticks, ticks_left = ticks + 1, ticks_left - 1
        seconds = 0.04 if ticks == 49 else 0.022 if ticks > 49 and ticks % 7 in (2, 5) else 0.02
        accel, brake = (min(max(controls[name], 0), 1) for name in ("accel", "brake"))
        gear = int(controls["gear"]) if clock > 0 else 0
        if clock > 84.5 + car.lap / 10:  # Out of the race. States go on until the car has stopped.
            accel, brake, gear, ticks_left = 0, 0.3, 0, ticks_left if car.speed > 1 else 0
        car.move(seconds, accel, brake, min(max(controls["steer"], -1), 1), gear)
        clock += seconds
        if car.raced - 25 > (laps + 1) * car.lap:
            laps, last_lap, clock = laps + 1, clock, 0.004
            ticks_left = TICKS_AFTER_FINISH if laps == race["laps"] else ticks_left
    server.sendto(b"***shutdown***\0", client)
    return False


if __name__ == "__main__":
    usual = {"track": "ring", "laps": 2, "cars": [["scr_server", 0]]}
    race = read_race(flag("-r")) if "-r" in FLAGS else usual
    note(pid=os.getpid(), home=os.environ.get("HOME"), flags=FLAGS, **race)
    if race["track"] not in TRACKS:
        sys.exit("Segmentation fault")
    for module in {car[0] for car in race["cars"]} - set(DRIVERS[FAULT == "unpatched" :]):
        print(f"Pb with loading /lib/torcs/drivers/{module}/{module}.so driver", flush=True)
    if FAULT == "unpatched":
        sys.exit()
    while run(race):
        pass
