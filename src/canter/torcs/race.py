"""The XML file that tells TORCS which race to run."""

from collections import Counter
from xml.etree import ElementTree

from canter.core.settings import Values
from canter.torcs.settings import TorcsSettings

SCR_MODULE, _NAME = "scr_server", "Quick Race"
_COUNT_FROM_ZERO = ("bt", "damned", "olethros", "sparkle")
"""Robots whose cars are numbered from 0. TORCS silently drops car 0 of any other robot."""
_RACE_LAPS_PER_LAP, _MOST_DAMAGE = 20, 10**9
"""Only Canter ends an episode, so no robot may win, and no car may retire.

A robot's win would end the race for a car that has not done its laps. A car that has retired gets
no more states, and no message that says so.
"""


def race_file(settings: TorcsSettings, driver: int) -> bytes:
    """The race's XML, with the SCR module's car number `driver` first on the grid."""
    category, track = settings.track.split("/")
    cars: list[Values] = [{"module": SCR_MODULE, "idx": driver}]
    entered: Counter[str] = Counter()
    for robot in settings.opponents:
        cars.append({"module": robot, "idx": entered[robot] + (robot not in _COUNT_FROM_ZERO)})
        entered[robot] += 1
    sections = {
        "Header": {"name": _NAME},
        "Tracks": {"maximum number": 1, "1": {"name": track, "category": category}},
        "Races": {"1": {"name": _NAME}},
        _NAME: {
            "type": "race",
            "starting order": "drivers list",
            "restart": "yes",
            "distance": 0,
            "laps": _RACE_LAPS_PER_LAP * settings.laps,
            "maximum dammage": _MOST_DAMAGE,  # TORCS's spelling.
            "Starting Grid": {
                "rows": 2,
                "distance to start": 25,
                "distance between columns": 20,
                "offset within a column": 10,
                "initial speed": 0,
                "initial height": 0.2,
            },
        },
        "Drivers": {"maximum number": 40, "focused module": SCR_MODULE, "focused idx": driver}
        | {str(number): car for number, car in enumerate(cars, 1)},
    }
    root = _element("params", _NAME, sections)
    ElementTree.indent(root)
    return ElementTree.tostring(root)


def _element(tag: str, name: str, content: Values) -> ElementTree.Element:
    element = ElementTree.Element(tag, name=name)
    for key, value in content.items():
        if isinstance(value, dict):
            element.append(_element("section", key, value))
        else:
            kind = "attstr" if isinstance(value, str) else "attnum"
            ElementTree.SubElement(element, kind, name=key, val=str(value))
    return element
