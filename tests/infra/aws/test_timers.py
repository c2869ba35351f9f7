"""The scheduled actions that turn the GPUs off at the deadline, and the system node off after an idle day."""

from datetime import UTC, datetime, timedelta

import pytest
from moto.autoscaling.exceptions import AutoscalingClientError
from moto.autoscaling.responses import AutoScalingResponse

from dynorig.clusters.eks import capacity, names, steps, timers
from dynorig.lifecycle.down import down
from dynorig.lifecycle.interrupts import Interrupts
from dynorig_components.kube import api
from dynorig_components.kube.volume import Volume
from dynorig_perf import store
from dynorig_perf.errors import RunError
from dynorig_perf.result import Result
from tests.infra.aws.faults import Scenario
from tests.infra.aws.stacks import live_cluster
from tests.infra.lifecycle.fakes import Lines

DAY = timedelta(hours=24)


def request(gpus_off_at=None):
    address = names.Address("b200", "dynorig-b200", "us-east-2")
    return timers.TimerRequest(address=address, gpus_off_at=gpus_off_at).model_dump_json()


def is_in_a_day(time):
    return abs(time - datetime.now(UTC) - DAY) < timedelta(minutes=5)


@pytest.fixture
def running(cloud, stock):
    cloud.cluster()
    cloud.pool("system")
    cloud.node()
    cloud.node("m7i.8xlarge", pool="system")
    timers.arm_idle_timer({"request": request(), "gpusOn": False})
    assert is_in_a_day(stock.off_at("system"))


def test_the_deadline_empties_the_pool_with_no_role_and_the_system_node_follows_a_day_later(running, stock):
    end = datetime.now(UTC).replace(microsecond=0) + timedelta(days=3)

    timers.arm_deadline({"request": request(end)})

    assert (stock.off_at("gpus"), stock.off_at("system")) == (end, end + DAY)
    assert f"turns off at {names.stamp(end + DAY)}, and then $2.40 a day" in live_cluster().status()[-1]
    stock.fire("gpus")
    stock.fire("system")
    assert stock.running() == []
    assert "system node is off, and its control plane bills $2.40 a day" in live_cluster().status()[-1]


def test_with_no_deadline_the_system_node_stays_on_until_a_day_after_the_release(running, stock):
    timers.arm_deadline({"request": request()})
    timers.arm_idle_timer({"request": request(), "gpusOn": True})
    assert stock.actions == {}

    live_cluster().release(print)

    assert is_in_a_day(stock.off_at("system"))


def test_a_refused_timer_stops_an_update_and_never_a_release(running, cloud, monkeypatch, capsys):
    def deny(_):
        raise AutoscalingClientError("AccessDenied", "not authorized to perform PutScheduledUpdateGroupAction")

    monkeypatch.setattr(AutoScalingResponse, "put_scheduled_update_group_action", deny)

    with pytest.raises(RunError, match=r"(?s)deadline could not be set.*Ask for that permission"):
        timers.arm_deadline({"request": request(datetime.now(UTC) + DAY)})
    live_cluster().release(print)

    assert cloud.pool_size() == 0
    assert "idle timer could not be set" in capsys.readouterr().out


def test_a_new_system_node_is_waited_for_until_only_workers_are_pending(monkeypatch):
    def pod(phase, **limits):
        return {"status": {"phase": phase}, "spec": {"containers": [{"resources": {"limits": limits}}]}}

    class Api:
        def read(self, _):
            return {"items": [pod(phases.pop(0)), pod("Pending", **{"nvidia.com/gpu": "1"})]}

    phases = ["Pending", "Pending", "Running"]
    monkeypatch.setattr(steps, "_API_POLL_SECONDS", 0)

    steps.await_pods(Api())

    assert phases == []


@pytest.mark.slow
def test_up_brings_back_a_system_node_that_was_off_and_down_does_to_save_the_result(
    cloud, stock, project_on_mocks, monkeypatch, tmp_path
):
    project = project_on_mocks
    Scenario(connection=stock.connection).save(tmp_path / "plugins")
    project.sh("pulumi stack select --create b200 && pulumi up --yes --skip-preview")
    stock.fire("gpus")
    stock.fire("system")
    assert stock.running() == []

    project.sh("pulumi up --yes --skip-preview")

    assert [len(stock.running(pool)) for pool in ("system", "gpus")] == [1, 1]
    end = datetime.fromisoformat(project.json("pulumi stack output --json")["expiresAt"])
    assert (stock.off_at("gpus"), stock.off_at("system")) == (end, end + DAY)

    def read(_, remote):
        if not stock.running("system"):
            raise RunError("No pod of the Deployment volume-access is running.")
        return Result(stack="b200", run_id="kept", simulated=False, valid=True).model_dump_json().encode()

    stock.fire("gpus")
    stock.fire("system")
    connect = api.connect
    monkeypatch.setattr(api, "connect", lambda _, *rest: connect(stock.connection["kubeconfig"], *rest))
    monkeypatch.setattr(Volume, "read", read)
    monkeypatch.setattr(Volume, "download", lambda *_, **__: None)
    monkeypatch.setattr(capacity, "_POLL_SECONDS", 0.01)
    monkeypatch.chdir(project.folder)
    for name, value in project.env.items():
        monkeypatch.setenv(name, str(value))

    with monkeypatch.context() as patch:
        patch.setattr(capacity._FailedLaunches, "seconds_to_wait", lambda *_: 0)
        patch.setattr(stock, "system_refusal", "InsufficientInstanceCapacity")
        with pytest.raises(RunError, match="The volume is kept, because its result cannot be fetched"):
            down("b200", Lines(), Interrupts())
    down("b200", Lines(), Interrupts())

    assert store.load(project.folder / "results/b200/kept").timeline.gpus_released
    assert cloud["eks"].list_clusters()["clusters"] == []
