"""A multi-node worker that cannot start, in the moments that a wait may happen to see."""

import pytest

from dynorig_components.kube.operator import GroupWatch
from dynorig_components.kube.triage import GRACE_SECONDS
from dynorig_perf.endpoint import PodGroup, WatchedPods
from dynorig_perf.errors import RunError
from tests.perf.mock_cluster import HASHES, member

TOO_LONG = 'Pod "graph-0-0" is invalid: metadata.labels: must be no more than 63 bytes'


class Cluster:
    def __init__(self):
        self.now, self.events, self.stateful_sets = 0, [], []
        group = PodGroup(name="worker", role="aggregated", replicas=1, nodes=2, spec_hash=HASHES["worker"])
        self.groups = GroupWatch(self, WatchedPods(selector="", groups=[group], dynamo=True), clock=lambda: self.now)

    def path(self, plural):
        return plural

    def list(self, plural, **_):
        return self.events

    def list_if_allowed(self, path, **_):
        return self.stateful_sets

    def log(self, pod, **params):
        return f"NCCL error in {pod}\n" if params.get("previous") else ""

    def watch(self, pods, seconds=1, **options):
        for _ in range(seconds):
            self.groups.examine(pods, self.events, **options)
            self.now += 1


def pod(index, uid="first", **options):
    return member(index, name=f"graph-0-0{'-1' * index}", uid=f"{uid}-{index}", **options)


def restarted(pod, code):
    pod["status"]["containerStatuses"][0] |= {"ready": True, "lastState": {"terminated": {"exitCode": code}}}
    return pod


@pytest.mark.parametrize("code", [0, 1])
@pytest.mark.parametrize("ending", [{}, {"deletionTimestamp": "now"}])
def test_a_follower_that_restarted_fails_with_its_log_even_if_it_is_ready_or_ending(code, ending):
    cluster = Cluster()
    cluster.watch([pod(0), pod(1)])

    with pytest.raises(RunError, match=rf"(?s)graph-0-0-1 crashed with exit code {code}.*NCCL error in graph-0-0-1"):
        cluster.watch([pod(0, **ending), restarted(pod(1, **ending), code)])


def test_the_pod_that_crashed_first_is_named_first_and_one_that_was_stopped_is_not_named():
    cluster, pods = Cluster(), [pod(0), pod(1), pod(2)]
    cluster.watch(pods)
    for each, second in zip(pods, (3, 2, 1), strict=True):
        each["status"]["containerStatuses"][0]["state"] = {"terminated": {"exitCode": 1, "finishedAt": f":0{second}Z"}}
    pods[2]["metadata"]["deletionTimestamp"] = "now"

    with pytest.raises(RunError, match=r"(?s)^Pod graph-0-0-1 crashed.*Pod graph-0-0 crashed"):
        cluster.watch(pods)


def test_a_crash_that_no_look_saw_fails_by_the_next_one_or_within_a_minute():
    cluster, again = Cluster(), Cluster()
    said = "Worker pod graph-0-0-1 failed"
    cluster.events = [{"reason": "RecreateGroup", "message": said, "involvedObject": {"name": "graph-0"}}]
    for each in (cluster, again):
        each.watch([pod(0), pod(1)])
        each.watch([pod(0, "second"), pod(1, "second")], 10)

    with pytest.raises(RunError, match=f"was recreated.*{said}"):
        cluster.watch([], 50)
    with pytest.raises(RunError, match="NCCL error"):
        again.watch([pod(0, "second"), restarted(pod(1, "second"), 1)])


def test_an_earlier_specs_crash_a_scale_down_and_a_queues_eviction_are_no_failure():
    cluster = Cluster()

    cluster.watch([pod(0, "old", spec="old"), restarted(pod(1, "old", spec="old"), 1)])
    cluster.watch([pod(0), pod(1)], 2 * GRACE_SECONDS)
    cluster.watch([pod(0, deletionTimestamp="now")])
    cluster.watch([], 2 * GRACE_SECONDS)
    cluster.watch([pod(0, "second")])
    cluster.watch([pod(0, "second")], queued=True)
    cluster.watch([pod(0, "second"), pod(1, "second")], 2 * GRACE_SECONDS)

    with pytest.raises(RunError, match="crashed"):
        cluster.watch([restarted(pod(1, "second"), 1)])


@pytest.mark.parametrize(
    ("message", "uid", "spec", "pods", "fails"),
    [
        (TOO_LONG, "set", HASHES["worker"], 0, True),
        (TOO_LONG, "deleted", HASHES["worker"], 0, False),
        (TOO_LONG, "set", "old", 0, False),
        (TOO_LONG, "set", HASHES["worker"], 1, False),
        ("exceeded quota: team", "set", HASHES["worker"], 0, False),
    ],
)
def test_a_stateful_set_whose_pods_are_invalid_fails_at_once(message, uid, spec, pods, fails):
    cluster = Cluster()
    owner = {"kind": "StatefulSet", "name": "graph-0", "uid": uid}
    cluster.events = [{"reason": "FailedCreate", "message": message, "involvedObject": owner}]
    template = {"metadata": {"labels": {"dynorig.io/spec": spec}}}
    cluster.stateful_sets = [
        {"metadata": {"uid": "set"}, "spec": {"replicas": 1, "template": template}, "status": {"replicas": pods}}
    ]

    if fails:
        with pytest.raises(RunError, match=r"(?s)no more than 63.*Shorten serving\.name"):
            cluster.watch([])
    else:
        cluster.watch([])
