import pytest

from dynorig_components.kube.triage import GRACE_SECONDS, PROVISIONING_SECONDS, Triage
from dynorig_perf.errors import RunError


class Cluster:
    def __init__(self):
        self.now, self.events = 0.0, []
        self.triage = Triage(self, "graph", clock=lambda: self.now)

    def list(self, plural):
        return self.events

    def log(self, pod, **params):
        return "loading\nCUDA error: out of memory\n"

    def watch(self, pods, seconds, **options):
        for _ in range(int(seconds) + 1):
            self.triage.examine(pods, **options)
            self.now += 1


def pod(phase="Pending", conditions=(), **container):
    statuses = [{"image": "engine:1", "restartCount": 0, **container}] if container else []
    return {
        "metadata": {"name": "graph-agg-1", "uid": "u1"},
        "status": {"phase": phase, "containerStatuses": statuses, "conditions": list(conditions)},
    }


def waiting(reason, message=""):
    return pod(state={"waiting": {"reason": reason, "message": message}})


def unschedulable(message):
    return pod(conditions=[{"type": "PodScheduled", "reason": "Unschedulable", "message": message}])


def event(reason, message="", name="graph-agg-1", uid="u1"):
    return {"reason": reason, "message": message, "involvedObject": {"name": name, "uid": uid}}


@pytest.mark.parametrize(
    ("doomed", "events", "said"),
    [
        (waiting("ErrImagePull", "dial tcp: timeout"), [], "cannot pull engine:1"),
        (waiting("CreateContainerConfigError", 'secret "x" not found'), [], 'secret "x" not found'),
        (unschedulable("1 Insufficient nvidia.com/gpu"), [], "Insufficient nvidia.com/gpu"),
        (unschedulable("has unbound claims"), [event("ProvisioningFailed", "no RWX", uid="c")], "no RWX"),
        (waiting("ContainerCreating"), [event("FailedMount", "nfs timed out")], "nfs timed out"),
        (pod("Running", state={"terminated": {"exitCode": 1}}), [], r"exit code 1(.|\n)*CUDA error"),
        (pod("Running", state={"terminated": {"exitCode": 137, "reason": "OOMKilled"}}), [], "OOMKilled"),
        (pod("Failed"), [], "failed"),
    ],
)
def test_a_hopeless_pod_ends_the_wait_within_two_minutes_by_name(doomed, events, said):
    cluster = Cluster()
    cluster.events = events

    with pytest.raises(RunError, match=said) as failure:
        cluster.watch([doomed], 110)

    assert "graph-agg-1" in str(failure.value)


def test_a_tag_that_does_not_exist_gets_no_grace():
    with pytest.raises(RunError, match="not found"):
        Cluster().watch([waiting("ErrImagePull", "engine:1: not found")], 0)


def test_pods_that_admission_refuses_are_reported():
    cluster = Cluster()
    cluster.events = [event("FailedCreate", "violates PodSecurity", name="graph-agg-abc")]

    with pytest.raises(RunError, match="violates PodSecurity"):
        cluster.watch([], 110)


@pytest.mark.parametrize(
    ("slow", "events", "options"),
    [
        (pod("Running", state={"running": {}}), [], {}),
        (pod("Running", state={"running": {}}, restartCount=3, lastState={"terminated": {"exitCode": 1}}), [], {}),
        (waiting("ContainerCreating"), [event("FailedMount"), event("Pulling")], {}),
        (unschedulable("has unbound claims"), [], {}),
        (unschedulable("1 Insufficient nvidia.com/gpu"), [event("TriggeredScaleUp")], {}),
        (unschedulable("1 Insufficient nvidia.com/gpu"), [], {"room_is_coming": True}),
    ],
)
def test_a_slow_healthy_start_keeps_waiting(slow, events, options):
    cluster = Cluster()
    cluster.events = events

    cluster.watch([slow], PROVISIONING_SECONDS - 10, **options)

    assert cluster.now > 10 * GRACE_SECONDS


def test_a_crash_between_two_looks_is_seen_in_the_restart_count():
    cluster = Cluster()
    cluster.watch([pod("Running", state={"running": {}})], 1)

    with pytest.raises(RunError, match="exit code 3"):
        cluster.watch(
            [pod("Running", state={"running": {}}, restartCount=1, lastState={"terminated": {"exitCode": 3}})], 0
        )


def test_a_fault_that_passes_starts_its_grace_anew():
    cluster = Cluster()
    for _ in range(3):
        cluster.watch([unschedulable("busy")], GRACE_SECONDS - 5)
        cluster.watch([pod()], 1)

    with pytest.raises(RunError, match="busy"):
        cluster.watch([unschedulable("busy")], GRACE_SECONDS)


def test_an_init_container_that_fails_is_reported_with_its_log():
    failing = waiting("PodInitializing")
    failing["status"]["initContainerStatuses"] = [{"name": "local-copy", "state": {"terminated": {"exitCode": 123}}}]
    cluster = Cluster()
    cluster.log = lambda pod, container, **_: f"{container}: No space left on device"

    with pytest.raises(RunError, match=r"(?s)exit code 123.*local-copy: No space left"):
        cluster.watch([failing], 0)
