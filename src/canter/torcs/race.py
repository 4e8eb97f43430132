"""The XML file that tells TORCS which race to run."""

from collections import Counter
from xml.etree import ElementTree

from canter.core.settings import Values
from canter.torcs.settings import TorcsSettings

_NAME, _MODULE = "Quick Race", "scr_server"
_COUNT_FROM_ZERO = ("bt", "damned", "olethros")
"""Robots whose cars are numbered from 0. TORCS silently drops car 0 of any other robot."""


def race_file(settings: TorcsSettings, driver: int) -> bytes:
    """The race's XML, with the SCR module's car number `driver` first on the grid."""
    category, track = settings.track.split("/")
    cars: list[Values] = [{"module": _MODULE, "idx": driver}]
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
            # One extra lap, since the server may shut down before it sends the last lap's time.
            "laps": settings.laps + 1,
            "Starting Grid": {
                "rows": 2,
                "distance to start": 25,
                "distance between columns": 20,
                "offset within a column": 10,
                "initial speed": 0,
                "initial height": 0.2,
            },
        },
        "Drivers": {"maximum number": 40, "focused module": _MODULE, "focused idx": driver}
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
