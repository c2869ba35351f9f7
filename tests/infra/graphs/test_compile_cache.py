"""Compiled kernels stay on the node, unless the user has said where they go."""

import subprocess

import pytest

from dynorig.program.provenance import manifest_changes
from tests.infra.graphs.test_as_written import HOME, in_worker, pods
from tests.infra.graphs.test_binding import EXISTING, applied

CACHE = "dynorig-compile-cache"
TOKEN = "- secretRef: {name: hf-token-secret}"
LOCAL_DISK = "cluster={kind: existing, namespace: ours, localDisk: /mnt/nvme}"
ALL = {
    "CUDA_CACHE_PATH",
    "DG_JIT_CACHE_DIR",
    "FLASHINFER_WORKSPACE_BASE",
    "TORCHINDUCTOR_CACHE_DIR",
    "TRITON_CACHE_DIR",
    "VLLM_CACHE_ROOT",
}


def moved(pod):
    return {each["name"] for each in pod["containers"][0]["env"] if each.get("value", "").startswith(f"/{CACHE}/")}


def with_variable(name):
    return HOME, f"{HOME}\n                - {{name: {name}, value: /cache/own}}"


@pytest.mark.slow
def test_the_workers_caches_are_on_the_node_and_listed_as_changes(graph):
    made = pods(graph.use("beta"))
    plan, bound, _ = applied(graph)
    changes = "\n".join(manifest_changes(plan, bound))

    assert (moved(made["VllmDecodeWorker"]), moved(made["Frontend"])) == (ALL, set())
    assert all(name in changes for name in (*ALL, CACHE))


def test_a_namespace_that_may_forbid_host_paths_gets_nothing(graph):
    assert CACHE not in str(pods(graph.use("beta"), EXISTING))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("edits", "expected"),
    [
        ([with_variable("TRITON_CACHE_DIR")], ALL - {"TRITON_CACHE_DIR"}),
        (
            [(TOKEN, "- configMapRef: {name: options}"), ("data:\n", "data:\n  CUDA_CACHE_PATH: /cache/own\n")],
            ALL - {"CUDA_CACHE_PATH"},
        ),
        ([("vllm-runtime:1.5.0", "vllm-runtime:1.0.0")], ALL - {"VLLM_CACHE_ROOT"}),
        ([with_variable("VLLM_CACHE_ROOT")], set()),
        ([with_variable("XDG_CACHE_HOME")], set()),
        ([(TOKEN, "- secretRef: {name: settings}")], set()),
        ([(TOKEN, "- configMapRef: {name: elsewhere}")], set()),
        ([("      replicas: 2\n", "      replicas: 2\n      compilationCache: {pvcName: compiled}\n")], set()),
    ],
)
def test_a_cache_that_the_user_may_have_placed_or_that_cannot_be_shared_is_left(graph, edits, expected):
    assert moved(pods(graph.use("beta", *edits), LOCAL_DISK)["VllmDecodeWorker"]) == expected


@pytest.mark.slow
def test_each_image_and_user_has_a_folder_that_a_non_root_engine_can_write(graph, tmp_path):
    def worker(*edits):
        return pods(graph.use("beta", *edits))["VllmDecodeWorker"]

    usual, root = worker(), worker(in_worker("securityContext: {runAsUser: 0}"))
    mounts = [each["containers"][0]["volumeMounts"] for each in (usual, root, worker((":1.5.0", ":1.5.1")))]
    keys = [mount["subPath"] for each in mounts for mount in each if mount["name"] == CACHE]
    assert len(set(keys)) == 3
    assert CACHE not in [each["name"] for each in root["initContainers"]]

    (node := tmp_path / "node").mkdir()
    command = [str(node) if word == f"/{CACHE}" else word for word in usual["initContainers"][-1]["command"]]
    for _ in range(2):
        subprocess.run(command, check=True)
    assert [oct(path.stat().st_mode & 0o777) for path in (node, node / keys[0])] == ["0o700", "0o777"]
