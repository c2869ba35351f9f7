import json
from contextlib import nullcontext
from types import SimpleNamespace

import pytest

from dynorig_perf.client import CHAT, HEALTH, MODELS, Reply, ServerClient
from dynorig_perf.endpoint import Endpoint, PodGroup, WatchedPods
from dynorig_perf.job.pods import pod_change
from dynorig_perf.job.readiness import Pending, Serving, check_readiness, gpu_arrival, is_simulated, pods_pending
from dynorig_perf.job.watched_server import pod_samplers
from dynorig_perf.telemetry import nvidia_smi
from tests.perf.mock_cluster import HASHES, member, pod

SERVING = [pod("frontend"), pod("worker"), pod("worker")]
HELLO = {"choices": [{"message": {"content": "Hi"}}]}


def check(watched, health, *, pods=SERVING, model="m", answer=HELLO, sent=None, **options):
    """Asks a server that lists the model `m`. The bodies that it gets are added to `sent`."""

    def reply(method, path, body, seconds):
        if body and sent is not None:
            sent.append(body)
        document = {HEALTH: health, MODELS: {"data": [{"id": "m"}]}, CHAT: answer}[path]
        return nullcontext((Reply(path, 200, "application/json"), [json.dumps(document)]))

    endpoint = Endpoint(url="", model=model, tokenizer=model, pods=watched)
    return check_readiness(ServerClient(SimpleNamespace(open=reply)), endpoint, pods, **options)


def lists(health):
    """A frontend that lists the model `m`."""
    return SimpleNamespace(read={HEALTH: health, MODELS: {"data": [{"id": "m"}]}}.get)


def watched(workers, dynamo=True, nodes=1):
    groups = [
        PodGroup(name="worker", role="aggregated", replicas=workers, nodes=nodes, spec_hash=HASHES["worker"]),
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
    assert check(watched(2), health(1, 2)) == Serving(SERVING, health(1, 2))
    assert check(watched(2), health(1)) == Pending("the frontend lists 1 workers, not 2")
    assert "lists 3 workers" in check(watched(2), health(1, 2, 3)).reason
    assert "does not list other" in check(watched(2), health(1, 2), model="other").reason
    assert "1 of 2 worker pods" in check(watched(2), health(1, 2), pods=SERVING[:2]).reason


def test_a_plain_server_needs_no_list_of_workers_and_is_real():
    assert not is_simulated(check(watched(2, dynamo=False), "OK").health)


@pytest.mark.parametrize(
    ("body", "serves"),
    [
        (HELLO, True),
        ({"choices": [{"message": {"content": None, "reasoning_content": "Hm"}}]}, True),
        ({"choices": [{"message": {"content": ""}}]}, False),
        ({"choices": [{"message": {"content": "H"}, "finish_reason": "error"}]}, False),
        ({"error": {"message": "no instances"}}, False),
        ([], False),
    ],
)
def test_only_a_real_answer_counts(body, serves):
    failure = Pending(f"A chat completion failed with HTTP 200: {json.dumps(body)}", listed=True)

    assert check(watched(2), health(1, 2), answer=body) == (Serving(SERVING, health(1, 2)) if serves else failure)


def test_a_neighbours_workers_neither_count_nor_make_a_run_simulated():
    worker = pod("worker")
    env = {"DYN_NAMESPACE": "team-gemma", "DYN_NAMESPACE_WORKER_SUFFIX": "0a"}
    worker["spec"]["containers"][0]["env"] = [{"name": name, "value": value} for name, value in env.items()]
    listed = {"team-gemma-0a": "backend", "team-other-1b": "mocker", "team-gemma-0a-1b": "mocker"}
    instances = [
        {"endpoint": "generate", "instance_id": namespace, "namespace": namespace, "component": component}
        for namespace, component in listed.items()
    ]

    serving = check(watched(1), {"instances": instances}, pods=[pod("frontend"), worker])

    assert not is_simulated(serving.health)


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
    split, pods = WatchedPods(selector="", groups=groups, dynamo=True), [pod("worker", spec=g.name) for g in groups]
    answer, sent = HELLO | {"nvext": {"worker_id": workers}}, []

    assert isinstance(check(split, health(1, 2), pods=pods, answer=answer, sent=sent), Serving) == both
    assert isinstance(check(watched(2), health(1, 2), answer=answer, sent=sent), Serving)
    assert [body.get("nvext") for body in sent] == [{"extra_fields": ["worker_id"]}, None]


def test_several_frontends_serve_only_when_each_lists_every_worker():
    late = pod("frontend")
    pods, (workers, frontend) = [*SERVING, late], watched(2).groups
    two = WatchedPods(selector="", groups=[workers, frontend.model_copy(update={"replicas": 2})], dynamo=True)

    def found(*ids):
        return check(two, health(1, 2), pods=pods, client_of=lambda one: lists(health(*ids if one is late else (1, 2))))

    assert found(1) == Pending("the frontend lists 1 workers, not 2")
    assert isinstance(found(1, 2), Serving)


def test_a_multi_node_worker_needs_all_its_pods_and_is_listed_once():
    pods, two_by_two = [pod("frontend"), *map(member, (0, 1, 0, 1))], watched(2, nodes=2)

    assert isinstance(check(two_by_two, health(1, 2), pods=pods), Serving)
    assert check(two_by_two, health(1, 2), pods=pods[:-1]) == Pending("3 of 4 worker pods are ready")
    assert gpu_arrival(pods, two_by_two.groups)
    assert not gpu_arrival(pods[:-1], two_by_two.groups)


def test_gpu_time_includes_what_early_workers_held_while_the_last_one_waited():
    def placed(minute, gpus):
        worker = pod("worker")
        scheduled = {"type": "PodScheduled", "status": "True", "lastTransitionTime": f"2026-01-01T00:{minute}:00Z"}
        worker["status"]["conditions"] = [scheduled]
        worker["spec"]["containers"][0]["resources"] = {"limits": {"nvidia.com/gpu": str(gpus)}}
        return worker

    arrival = gpu_arrival([pod("frontend"), placed(10, gpus=6), placed(50, gpus=2)], watched(2).groups)

    # 6 GPUs for 40 minutes are all 8 for 30.
    assert (arrival.last.minute, arrival.mean.minute) == (50, 20)


def test_a_followers_gpus_are_sampled_and_its_metrics_are_not():
    pods = [member(0), member(1)]
    for number, each in enumerate(pods):
        each["status"]["podIP"] = f"127.0.0.{number + 1}"
        each["spec"]["containers"][0] |= {
            "ports": [{"name": "system", "containerPort": 9090}],
            "lifecycle": {"postStart": {"exec": {"command": ["python3", nvidia_smi.FIELDS, "19401"]}}},
        }

    samplers = pod_samplers(Endpoint(url="", model="m", tokenizer="m", pods=watched(1, nodes=2)), pods)

    gpus = [f"http://127.0.0.{number}:19401" for number in (1, 2)]
    assert [each.url for each in samplers] == ["http://127.0.0.1:9090/metrics", *gpus]


def test_in_a_group_that_is_ending_only_the_pod_that_crashed_counts_as_restarted():
    stopped, crashed = (member(index, deletionTimestamp="now") for index in (0, 1))
    for each in (stopped, crashed):
        each["status"]["containerStatuses"][0]["state"] = {"terminated": {"reason": "Error", "exitCode": 143}}
    ended = {"terminated": {"reason": "OOMKilled", "exitCode": 137}}
    crashed["status"]["containerStatuses"][0] |= {"restartCount": 1, "lastState": ended}

    assert pod_change(member(0), stopped) == "was removed"
    assert pod_change(member(1), crashed) == "restarted (OOMKilled, exit code 137)"
