"""Small tables for tests, and reading them as a run with no environment does."""

import numpy as np

from canter.config.layers import SettingLayers
from canter.demos.finding import read_recording
from canter.demos.fitting import behaviour_of, rows_for
from canter.demos.tables.settings import DataSettings
from canter.envs.settings import EnvSettings
from canter.experience.demonstrations import DemoSettings

LOG = """\
run,room_temp,flow,valve,reward,done,note
1,20.5,1500,0.25,1.5,0,a
1,21.25,1600,-0.5,2.5,0,b
1,22,1700,1,4,1,c
2,18.5,1200,0.75,8,0,d
2,19,1300,-1,16,0,e
2,19.5,1400,0.5,32,0,f
"""
DATA = {
    "observation": ["room_temp", "flow"],
    "action": "valve",
    "reward": "reward",
    "episode": "run",
    "termination": "done",
}


def write(folder, text, name="log.csv"):
    (folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return folder / name


def recording_of(table, **data):
    """`table` is a path or a Python object."""
    (layers := SettingLayers()).add({"cloning.demos": table}, "")
    demos = DemoSettings(demos=layers.get("cloning.demos"))
    return read_recording(demos, data=DataSettings(**data))


def read(table, behaviour=None, **data):
    """Return the behaviour, which by default is the table's own, and the table's rows in it."""
    recording = recording_of(table, **data)
    behaviour = behaviour or behaviour_of(recording, EnvSettings())
    return behaviour, rows_for(behaviour, recording, {})


def logged_actions(behaviour, rows):
    """The actions of all transitions, in the table's units, by leaf."""
    steps = ~rows.first
    return behaviour.codec.decode(rows.action.continuous[steps], rows.action.discrete[steps])


def steps(count=6, **columns):
    """One episode of `count` rows, with the columns `x`, `u` and `r` unless they are given."""
    usual = {"x": np.arange(count) / 2, "u": np.linspace(-0.7, 0.9, count), "r": np.ones(count)}
    return usual | columns


def flags(data):
    """The `--set` flags for this `data` section."""
    written = {k: f"[{','.join(x)}]" if isinstance(x, list) else x for k, x in data.items()}
    return [f"--set=data.{key}={value}" for key, value in written.items()]
