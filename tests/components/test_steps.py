import ast
import json
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType, SimpleNamespace

import pulumi
import pytest

from dynorig_components import steps
from dynorig_components.kube.waits import INTERRUPTED
from dynorig_perf.errors import RunError
from dynorig_perf.events import LISTENER_VARIABLE, Event, EventKind


def test_the_installed_pulumi_passes_ctrl_c_on_to_a_wait():
    module = ast.parse(Path(find_spec("pulumi.dynamic.__main__").origin).read_text())
    assert ast.unparse(module.body.pop()) == "main()"  # It would serve for good.
    host = ModuleType("host")
    exec(compile(module, "host", "exec"), host.__dict__)
    cancel = host.DynamicResourceProviderServicer().Cancel
    try:
        assert steps._forward_cancel(host)
        cancel(None, None)
        assert INTERRUPTED.is_set()
    finally:
        INTERRUPTED.clear()


def test_a_pulumi_whose_internals_changed_is_reported(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "__main__", SimpleNamespace())
    monkeypatch.setattr(steps, "_exit_with_engine", lambda: None)

    steps._StepProvider().configure(None)

    assert "Ctrl-C cannot end" in capsys.readouterr().err


def echo(args):
    return args


def fail(args):
    raise RunError(f"It broke.\n{Event(EventKind.GPU_STATE, 'GPU state: on.')}")


def test_brief_steps_show_a_digest_and_each_action_gets_its_own_arguments():
    provider, step = steps._StepProvider(), {"action": f"{__name__}:echo", "key": "", "brief": True}
    given = [{"pods": "one"}, {"pods": "two"}]

    checked = [provider.check({}, step | {"args": args}).inputs for args in given]

    assert "pods" not in json.dumps(checked)
    assert [json.loads(provider.create(inputs).outs["result_json"]) for inputs in checked] == given
    assert provider.check({}, step | {"args": {"pods": [pulumi.UNKNOWN]}}).inputs["args"] is pulumi.UNKNOWN


@pytest.mark.parametrize(("listener", "tag"), [("", ""), ("1", " [dynorig:gpu-state]")])
def test_a_steps_failure_has_its_tag_only_for_a_program_that_reads_it(monkeypatch, listener, tag):
    monkeypatch.setenv(LISTENER_VARIABLE, listener)
    monkeypatch.setattr(sys, "tracebacklimit", 1000, raising=False)
    step, message = {"action": f"{__name__}:fail", "key": ""}, f"It broke.\nGPU state: on.{tag}"

    with pytest.raises(RunError) as raised:
        steps._StepProvider().create(step)
    deferred = steps._StepProvider().create(step | {"defer_failure": True})

    assert str(raised.value) == json.loads(deferred.outs["result_json"])["failure"] == message


def test_more_waits_than_the_sdk_has_threads_for_run_at_the_same_time():
    everyone = threading.Barrier(9, timeout=10)
    with ThreadPoolExecutor(max_workers=4) as executor:
        assert executor.submit(lambda: steps._allow_parallel_steps(threading.current_thread())).result()

        assert sorted(executor.map(lambda _: everyone.wait(), range(9))) == list(range(9))
