"""`python -m dynorig.automation.reaper SESSION` kills that session's processes when its standard input ends.

So Pulumi and its plugins end with dynorig, even after SIGKILL, and none goes on to start GPUs that nobody watches.
"""

import os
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
