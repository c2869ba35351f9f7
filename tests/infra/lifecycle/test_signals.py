"""Real signals, pipes and terminals, around `dynorig run` on a fake stack."""

import os
import pty
import signal
import subprocess
import sys

import pytest

from tests.e2e.harness import ROOT, eventually

COMMAND = """
import atexit, contextlib, pathlib, signal, sys, time
from dynorig.cli.main import main
from dynorig.lifecycle import run
from tests.infra.lifecycle.fakes import World

signal.signal(signal.SIGHUP, signal.SIG_DFL)
folder, slow_teardown = pathlib.Path.cwd(), sys.argv.pop() == "slow"

def wait(mark):
    (folder / mark).touch()
    time.sleep(60)

def open_fake(ref, progress, keep):
    world = World(folder, setattr, progress)
    world.on_up = lambda emit: wait("measuring")
    world.on_destroy = lambda: slow_teardown and wait("destroying")
    atexit.register(lambda: (folder / "calls").write_text(" ".join(world.calls)))
    return contextlib.nullcontext(world.stack)

run.open_for_deploying = open_fake
main()
"""


def start(folder, output, teardown="quick"):
    process = subprocess.Popen(
        [sys.executable, "-c", COMMAND, "run", "b200", teardown],
        cwd=folder,
        env=os.environ | {"PYTHONPATH": str(ROOT)},
        stdout=output,
        stderr=output,
    )
    assert eventually(lambda: (folder / "measuring").exists() or process.poll() is not None)
    return process


@pytest.mark.slow
@pytest.mark.parametrize(("make_output", "number"), [(os.pipe, signal.SIGINT), (pty.openpty, signal.SIGHUP)])
def test_a_signal_tears_down_and_exits_130_though_the_output_is_gone(tmp_path, make_output, number):
    reader, writer = make_output()
    process = start(tmp_path, writer)
    os.close(writer)

    os.close(reader)
    process.send_signal(number)

    assert process.wait(60) == 130
    assert (tmp_path / "calls").read_text().endswith("release destroy")


@pytest.mark.slow
def test_a_second_ctrl_c_exits_at_once_and_names_the_command_that_finishes(tmp_path):
    process = start(tmp_path, subprocess.PIPE, "slow")
    process.send_signal(signal.SIGINT)
    assert eventually((tmp_path / "destroying").exists, 60)

    process.send_signal(signal.SIGINT)

    assert b"GPUs may still be on. `dynorig down b200`" in process.communicate(timeout=50)[1]
    assert process.returncode == 130
