import subprocess
import sys

import psutil

from tests.support.serve import has_exited, wait_until

OWNER = """
import sys, pathlib
from backstay.runtime import tether
sleeper = [sys.executable, "-c", "import time; print('up', flush=True); time.sleep(100)"]
with tether.program(sleeper, pathlib.Path(sys.argv[1])):
    sys.stdin.read()
"""


def test_a_tethered_program_dies_with_its_killed_owner(tmp_path):
    log = tmp_path / "log"
    with subprocess.Popen([sys.executable, "-c", OWNER, log], stdin=subprocess.PIPE) as owner:
        wait_until(lambda: log.exists() and "up" in log.read_text())
        (program,) = psutil.Process(owner.pid).children()
        assert not has_exited(program)
        owner.kill()
        wait_until(lambda: has_exited(program))
