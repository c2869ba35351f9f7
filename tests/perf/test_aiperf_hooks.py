"""dynorig's changes to AIPerf, tried on the real one."""

import subprocess

from dynorig.sandbox.toolbox import toolbox
from tests.e2e.harness import ROOT

TWO_READERS = """
import io, time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace as Fake
from aiperf.dataset.memory_map_utils import MemoryMapDatasetClient
from dynorig_perf.runner import aiperf_hooks

class SlowFile(io.BytesIO):
    def seek(self, offset):
        super().seek(offset)
        time.sleep(0.2)

places = {"a": Fake(offset=0, size=1), "b": Fake(offset=1, size=1)}
client = Fake(index=Fake(offsets=places), data_mmap=SlowFile(b"ab"), _deserialize_conversation=bytes.decode)

def read_both():
    return list(ThreadPoolExecutor(2).map(lambda name: MemoryMapDatasetClient.get_conversation(client, name), "ab"))

assert not aiperf_hooks.install_hooks()
print(*read_both())
"""


def test_every_hook_fits_and_two_threads_each_get_their_own_prompt():
    python = toolbox(print).aiperf / "bin/python"

    done = subprocess.run([python, "-c", TWO_READERS], cwd=ROOT / "perf", capture_output=True, text=True)

    assert done.stdout == "a b\n", done.stderr
