import pytest

from dynorig_perf.endpoint import PodGroup, WatchedPods
from dynorig_perf.job.readiness import (
    completion_request,
    completion_text,
    is_simulated,
    own_health,
    pods_pending,
    route_pending,
    serving_pending,
)
from tests.perf.mock_cluster import HASHES, pod

SERVING = [pod("frontend"), pod("worker"), pod("worker")]
MODELS = {"data": [{"id": "m"}]}


def watched(workers, dynamo=True):
    groups = [
        PodGroup(name="worker", role="aggregated", replicas=workers, spec_hash=HASHES["worker"]),
        PodGroup(name="frontend", role="frontend", replicas=1, spec_hash=HASHES["frontend"]),
    ]
    return WatchedPods(selector="", groups=groups, dynamo=dynamo)


def health(*ids):
    endpoints = ("generate", "worker_kv_query_source_0")
    return {"instances": [{"endpoint": name, "instance_id": each} for each in ids for name in endpoints]}


@pytest.mark.parametrize(
    ("pods", "awaited"),
    [
        (SERVING, None),
        ([*SERVING, pod("worker", phase="Failed", ready=False)], None),
        ([*SERVING[:2], pod("worker", ready=False)], "1 of 2 worker pods are ready"),
        ([*SERVING[:2], pod("worker", spec="old")], "1 of 2 worker pods are ready"),
        ([*SERVING, pod("worker", deletionTimestamp="now")], "1 old pod has yet to end"),
        ([*SERVING, pod("frontend", spec="old")], "1 old pod has yet to end"),
        ([*SERVING, pod("worker")], "there are 3 worker pods, not 2"),
        (SERVING[1:], "0 of 1 frontend pods are ready"),
    ],
)
def test_only_current_ready_pods_and_no_others_count_as_ready(pods, awaited):
    assert pods_pending(pods, watched(2).groups) == awaited


def test_each_worker_group_must_be_complete():
    groups = [PodGroup(name=role, role=role, replicas=2, spec_hash=role) for role in ("prefill", "decode")]

    def workers(prefill, decode):
        return [pod("worker", spec=role) for role in ["prefill"] * prefill + ["decode"] * decode]

    assert pods_pending(workers(2, 2), groups) is None
    assert pods_pending(workers(1, 3), groups) == "1 of 2 prefill pods are ready"


def test_a_healthy_frontend_must_list_every_worker_and_the_model():
    assert serving_pending(health(1, 2), MODELS, "m", watched(2)) is None
    assert "lists 1 workers" in serving_pending(health(1), MODELS, "m", watched(2))
    assert "lists 3 workers" in serving_pending(health(1, 2, 3), MODELS, "m", watched(2))
    assert "does not list other" in serving_pending(health(1, 2), MODELS, "other", watched(2))


def test_a_plain_server_needs_no_list_of_workers_and_is_real():
    assert serving_pending({}, MODELS, "m", watched(1, dynamo=False)) is None
    assert not is_simulated({})


@pytest.mark.parametrize(
    ("body", "text"),
    [
        ({"choices": [{"message": {"content": "Hi"}}]}, "Hi"),
        ({"choices": [{"message": {"content": None, "reasoning_content": "Hm"}}]}, "Hm"),
        ({"choices": [{"message": {"content": ""}}]}, None),
        ({"choices": [{"message": {"content": "H"}, "finish_reason": "error"}]}, None),
        ({"error": {"message": "no instances"}}, None),
        ([], None),
    ],
)
def test_only_a_real_answer_counts(body, text):
    assert completion_text(body) == text


def test_a_neighbours_workers_neither_count_nor_make_a_run_simulated():
    worker = pod("worker")
    env = {"DYN_NAMESPACE": "team-gemma", "DYN_NAMESPACE_WORKER_SUFFIX": "0a"}
    worker["spec"]["containers"][0]["env"] = [{"name": name, "value": value} for name, value in env.items()]
    listed = {"team-gemma-0a": "backend", "team-other-1b": "mocker", "team-gemma-0a-1b": "mocker"}
    instances = [
        {"endpoint": "generate", "instance_id": namespace, "namespace": namespace, "component": component}
        for namespace, component in listed.items()
    ]

    own = own_health({"instances": instances}, [pod("frontend"), worker])

    assert serving_pending(own, MODELS, "m", watched(1)) is None
    assert not is_simulated(own)


@pytest.mark.parametrize(
    ("workers", "both"),
    [
        ({"prefill_worker_id": 1, "decode_worker_id": 2}, True),
        ({"prefill_worker_id": 2, "decode_worker_id": 2}, False),
        (None, True),
    ],
)
def test_with_prefill_workers_a_request_must_go_through_both_roles(workers, both):
    groups = [PodGroup(name=role, role=role, replicas=1, spec_hash=role) for role in ("prefill", "decode")]

    assert completion_request("m", groups)["nvext"] == {"extra_fields": ["worker_id"]}
    assert (route_pending({"nvext": {"worker_id": workers}}, groups) is None) == both
    assert route_pending({"nvext": {"worker_id": workers}}, watched(1).groups) is None
