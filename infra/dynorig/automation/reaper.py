"""`python -m dynorig.automation.reaper PID FOLDER` cleans up after a Pulumi command when its standard input ends.

It kills the POSIX session that PID leads, and removes FOLDER. Pulumi and its plugins therefore end with dynorig, even
after SIGKILL, and none of them goes on to start GPUs that nobody watches.
"""

import os
import shutil
import signal
import sys
from contextlib import suppress

import psutil

if __name__ == "__main__":
    sys.stdin.read()
    for pid in psutil.pids():
        with suppress(OSError):
            if os.getsid(pid) == int(sys.argv[1]):
                os.kill(pid, signal.SIGKILL)
    shutil.rmtree(sys.argv[2], ignore_errors=True)
