"""The pods' logs outlive the pods, within a bound, with no credential, and at no cost in GPU time."""

import base64
import threading

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dynorig.automation.state import Deployed
from dynorig.lifecycle import rounds
from dynorig_components.kube import failures, pod_logs, results
from dynorig_components.kube.pod_logs import Excerpt, PodLogs
from dynorig_perf.errors import RunError
from dynorig_perf.events import LISTENER_VARIABLE, Event, EventKind
from dynorig_perf.job.inputs import Context
from dynorig_perf.result import Result
from tests.infra.lifecycle.fakes import Lines
from tests.infra.lifecycle.test_runner import measure

WAITING = Event(EventKind.WAITING, "The workers are starting.")
RUNNING = {"name": "main", "state": {"running": {}}}
CRASHED = {"terminated": {"exitCode": 1}}
SECRET = {"data": {"KEY": base64.b64encode(b"plainwords").decode()}}


def pod(name, *containers, init=(), **metadata):
    status = {"containerStatuses": list(containers), "initContainerStatuses": list(init)}
    return {"metadata": {"name": name, "uid": name, **metadata}, "status": status}


class Api:
    def __init__(self, monkeypatch, *pods, log=None):
        self.pods, self.log, self.read = pods, log, threading.Event()
        for module in (pod_logs, rounds, failures):
            monkeypatch.setattr(module, "KubeApi", lambda *_, **__: self)
        monkeypatch.setattr(pod_logs, "_OF_STEPS", {})
        monkeypatch.setattr("dynorig_perf.secrets._remembered", set())
        monkeypatch.setattr(pod_logs, "_POLL_SECONDS", 0.01)

    def list(self, plural, **_):
        return self.pods

    def get(self, plural, name):
        return SECRET if (plural, name) == ("secrets", "workers") else None

    def follow_log(self, pod, container, *, previous):
        yield from self.log() if self.log else [f"{pod} {container} {previous}\n".encode()]
        self.read.set()


def kept(folder, until=None):
    progress = Lines()
    logs = PodLogs("gemma", pod_logs.KubeApi, progress, progress)
    logs.follow()
    assert until is None or until.wait(10)
    logs.save(folder, announce=False)
    logs.wait()
    return {path.name: path.read_text() for path in folder.glob("logs/*")}, progress


def test_every_container_that_ran_has_a_file_and_one_that_restarted_has_two(tmp_path, monkeypatch):
    waiting = {"name": "main", "state": {"waiting": {}}}
    Api(
        monkeypatch,
        pod("restarted", RUNNING | {"restartCount": 3, "lastState": CRASHED}),
        pod("backing-off", waiting | {"lastState": CRASHED}),
        pod("starting", waiting, init=[{"name": "copy", "state": CRASHED}]),
        pod("earlier", RUNNING, deletionTimestamp="now"),
    )

    assert kept(tmp_path)[0] == {
        "restarted.main.log": "restarted main False\n",
        "restarted.main.previous.log": "restarted main True\n",
        "backing-off.main.log": "backing-off main True\n",
        "starting.copy.log": "starting copy False\n",
    }


def test_a_pod_that_is_recreated_under_its_name_does_not_replace_the_log_of_its_crash(tmp_path, monkeypatch):
    lines = iter([b"crashed\n", b"again\n"])
    Api(monkeypatch, pod("w", RUNNING), pod("w", RUNNING, uid="later"), log=lambda: [next(lines)])

    files = kept(tmp_path)[0]

    assert (sorted(files), sorted(files.values())) == (["w.2.main.log", "w.main.log"], ["again\n", "crashed\n"])


def test_credentials_are_hidden_across_chunks_and_colours_and_from_the_stacks_secrets(tmp_path, monkeypatch):
    chunks = [b"hf_abcdEFGH", b"12345678\n\x1b[3mapi_key\x1b[0m=opensesame1\n", b"sent plainwords \xff\n"]
    Api(monkeypatch, pod("w", RUNNING), log=lambda: chunks)
    pod_logs.remember_secrets(Deployed([{"type": "kubernetes:core/v1:Secret", "inputs": SECRET}]).secrets)

    assert kept(tmp_path)[0] == {"w.main.log": "[hidden]\napi_key=[hidden]\nsent [hidden] \ufffd\n"}


@given(st.integers(0, 40), st.integers(1, 90))
def test_a_long_log_keeps_whole_lines_of_its_start_and_end_and_counts_the_rest(count, chunk):
    log = "".join(f"line {number}\n" for number in range(count))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pod_logs, "HEAD_BYTES", 30)
        patch.setattr(pod_logs, "TAIL_BYTES", 50)
        excerpt = Excerpt()
        for start in range(0, len(log), chunk):
            excerpt.add(log[start : start + chunk].encode())

    if len(log) <= 80:
        assert excerpt.text() == log
    else:
        head, _, rest = excerpt.text().partition("[")
        left_out, _, tail = rest.partition(" bytes are left out]\n")
        assert (head, tail) == (log[:28], log[28 + int(left_out) :])
        assert tail.startswith("line ")
        assert 40 <= len(tail) <= 50


def test_a_stream_that_breaks_is_read_again(tmp_path, monkeypatch):
    attempts = []

    def log():
        attempts.append(1)
        yield b"first\n"
        if len(attempts) == 1:
            raise RunError("It broke off.")
        yield b"second\n"

    api = Api(monkeypatch, pod("w", RUNNING), log=log)

    assert kept(tmp_path, until=api.read) == ({"w.main.log": "first\nsecond\n"}, [])


def test_logs_that_cannot_be_read_or_written_are_a_warning(tmp_path, monkeypatch):
    def forbidden():
        raise RunError("pods/log is forbidden.")

    api = Api(monkeypatch, pod("w", RUNNING), log=forbidden)
    assert kept(tmp_path) == ({}, ["The pods' logs could not be kept. pods/log is forbidden."])

    api.log = None
    (tmp_path / "logs").touch()
    assert "cannot be written to" in kept(tmp_path)[1][0]


def test_a_crash_before_any_result_keeps_the_logs_and_the_teardown_does_not_wait_for_them(world, monkeypatch):
    destroyed, write = threading.Event(), pod_logs.write_atomically
    api = Api(monkeypatch, pod("w", RUNNING))
    monkeypatch.setattr("dynorig.lifecycle.teardown.collect", lambda *_: None)
    monkeypatch.setattr(pod_logs, "write_atomically", lambda *given: destroyed.wait(10) and write(*given))

    def crash(emit):
        emit(WAITING)
        api.read.wait(10)
        raise RunError("The worker crashed.")

    world.on_up, world.on_destroy = crash, destroyed.set

    assert measure(world).folders == []

    (log,) = world.folder.glob("results/b200/*-no-result/logs/w.main.log")
    assert log.read_text() == "w main False\n"
    assert f"The pods' logs are in {log.parent}" in world.progress


@pytest.fixture
def step(tmp_path, monkeypatch):
    """The arguments of the benchmark's step, whose Job ends with a valid result."""
    monkeypatch.delenv(LISTENER_VARIABLE, raising=False)
    monkeypatch.setattr(results, "follow_job", lambda *_: {})
    monkeypatch.setattr(results, "collect", lambda *_: Result(stack="s", run_id="run", simulated=True, valid=True))
    where = results.ResultLocation(job="j", uid="u", access="a", folder=tmp_path, run_folders=True, context=Context())
    logs = {"server": "gemma", "secrets": ["removed", "workers"]}
    return {"connection": {"namespace": "team"}, "collection": where.model_dump_json(), "endpoint": "url", "logs": logs}


def test_bare_pulumi_saves_the_logs_beside_the_result_without_the_stacks_secrets(step, tmp_path, monkeypatch):
    Api(monkeypatch, pod("w", RUNNING), log=lambda: [b"sent plainwords\n"])

    assert results.await_benchmark(step)["valid"]

    assert (tmp_path / "run/logs/w.main.log").read_text() == "sent [hidden]\n"


def test_bare_pulumi_keeps_the_log_of_a_worker_that_crashed_and_is_gone(step, tmp_path, monkeypatch, capsys):
    api = Api(monkeypatch, pod("w", RUNNING))
    pod_logs.follow_in_step(step)
    assert api.read.wait(10)
    api.pods = []

    with pytest.raises(RunError):
        results.await_benchmark(step | {"endpoint": ""})

    (log,) = tmp_path.glob("*-no-result/logs/w.main.log")
    assert f"The pods' logs are in {log.parent}" in capsys.readouterr().out


def test_under_a_command_the_steps_leave_the_logs_to_it(step, tmp_path, monkeypatch):
    Api(monkeypatch, pod("w", RUNNING))
    monkeypatch.setenv(LISTENER_VARIABLE, "1")

    results.await_benchmark(step)

    assert not list(tmp_path.rglob("*.log"))
