"""Programs that Canter starts end when it says so, together with those that they have started."""

import subprocess
import sys

import psutil
import pytest

from canter.core.system.processes import kill_group, start_group

pytestmark = [pytest.mark.slow, pytest.mark.system]

LAUNCHER = """
import subprocess, sys
print(subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"]).pid, flush=True)
"""


def assert_ends(pid):
    try:
        _, alive = psutil.wait_procs([psutil.Process(pid)], timeout=20)
        survivors = [each for each in alive if each.status() != psutil.STATUS_ZOMBIE]
    except psutil.NoSuchProcess:
        return
    for survivor in survivors:
        survivor.kill()
    assert not survivors


def test_a_program_is_killed_even_if_its_launcher_has_ended():
    with start_group([sys.executable, "-c", LAUNCHER], stdout=subprocess.PIPE) as launcher:
        pid = int(launcher.stdout.readline())
        launcher.wait()
        assert psutil.Process(pid).is_running()
        kill_group(launcher)
    assert_ends(pid)


@pytest.mark.skipif(sys.platform != "linux", reason="subreapers are Linux's")
def test_a_killed_program_leaves_no_zombies_where_nothing_else_reaps_them():
    # Like a container's first process, the outer program adopts orphans and never waits for them.
    outer = """
import ctypes, psutil, subprocess, sys
ctypes.CDLL(None).prctl(36, ctypes.c_ulong(1))
subprocess.run([sys.executable, "-c", sys.argv[1]], check=True)
print(len(psutil.Process().children()))
"""
    canter = """
import subprocess
from canter.core.system.processes import kill_group, start_group
script = start_group(["sh", "-c", "sleep 600 & echo; wait"], tethered=True, stdout=subprocess.PIPE)
script.stdout.readline()
kill_group(script)
"""
    assert subprocess.check_output([sys.executable, "-c", outer, canter], text=True) == "0\n"


def test_a_tethered_program_ends_when_canter_is_killed():
    script = f"""
import sys
from canter.core.system.processes import start_group
launcher = start_group([sys.executable, "-c", {LAUNCHER!r}], tethered=True, stdout=sys.stdout)
sys.stdin.read()
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script], **pipes) as canter:
        pid = int(canter.stdout.readline())
        canter.kill()
        assert_ends(pid)
