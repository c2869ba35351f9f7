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


def with_spec(**spec):
    return pod() | {"spec": spec}


def over_quota(limit):
    gpu = "requests.nvidia.com/gpu"
    message = f"exceeded quota: team, requested: {gpu}=1, used: {gpu}={limit}, limited: {gpu}={limit}"
    return event("FailedCreate", message, name="graph-agg-abc")


def patient_cluster(events):
    cluster = Cluster()
    cluster.events = events
    cluster.triage = Triage(cluster, "graph", gpus=4, waits_for_capacity=True, clock=lambda: cluster.now)
    return cluster


@pytest.mark.parametrize(
    ("pods", "events", "said"),
    [
        ([unschedulable("1 Insufficient nvidia.com/gpu")], [], "Insufficient nvidia.com/gpu"),
        ([with_spec(schedulingGates=[{"name": "kueue.x-k8s.io/admission"}])], [], "gate kueue.x-k8s.io/admission"),
        ([with_spec(schedulerName="volcano")], [], "scheduler volcano"),
        ([], [over_quota(4)], "exceeded quota: team"),
    ],
)
def test_busy_or_queued_gpus_are_awaited_only_on_request(pods, events, said):
    patient, hasty = patient_cluster(events), Cluster()
    hasty.events = events

    patient.watch(pods, 2 * PROVISIONING_SECONDS)
    with pytest.raises(RunError, match=rf"(?s){said}.*cluster\.waitForCapacity"):
        hasty.watch(pods, 2 * PROVISIONING_SECONDS)

    assert said in patient.triage.queued
    patient.watch([pod()], 0)
    assert patient.triage.queued is None


@pytest.mark.parametrize(
    ("pods", "events", "said"),
    [
        ([unschedulable("1 node(s) had untolerated taint")], [], "untolerated taint"),
        ([], [over_quota(3)], "exceeded quota"),
        ([], [event("FailedCreate", "failed quota: team: must specify requests.cpu")], "must specify"),
    ],
)
def test_what_no_wait_would_mend_is_not_awaited(pods, events, said):
    with pytest.raises(RunError, match=said) as failure:
        patient_cluster(events).watch(pods, 110)

    assert "waitForCapacity" not in str(failure.value)


@pytest.mark.parametrize("probe", ["startupProbe", "readinessProbe"])
def test_a_probe_on_a_port_that_the_container_lacks_fails_at_once(probe):
    main = {"name": "main", probe: {"httpGet": {"port": "system"}}}
    Cluster().watch([with_spec(containers=[main | {"ports": [{"name": "system"}]}])], 200)

    with pytest.raises(RunError, match=f"{probe} of main uses the port named system"):
        Cluster().watch([with_spec(containers=[main | {"ports": [{"name": "metrics"}]}])], 0)
