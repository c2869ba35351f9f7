"""Every pod of a graph must fit a node."""

import pytest
import yaml

from dynorig.clusters.eks.sizing import system_instance_type

IMAGE = "nvcr.io/nvidia/ai-dynamo/vllm-runtime:1.5.0"
RECIPE = "recipes/ours.yaml"
LARGE = {"cpu": "16", "memory": "64Gi"}


def component(name, kind, requests, **pod):
    main = {"name": "main", "image": IMAGE, "resources": {"requests": requests}}
    if kind != "frontend":
        main["command"] = ["python3", "-m", "dynamo.vllm", "--model", "Qwen/Qwen3-0.6B"]
        main["resources"]["limits"] = {"nvidia.com/gpu": "1"}
    return {"name": name, "type": kind, "podTemplate": {"spec": {"containers": [main], **pod}}}


@pytest.fixture
def write(project):
    def write(frontend=(), workers=({},), **frontend_pod):
        components = [component("Frontend", "frontend", dict(frontend), **frontend_pod)]
        components += [component(f"w{place}", "worker", each) for place, each in enumerate(workers)]
        graph = {"apiVersion": "nvidia.com/v1beta1", "kind": "DynamoGraphDeployment", "metadata": {"name": "ours"}}
        recipe = {
            "cluster": {"kind": "eks"},
            "hardware": {"instanceType": "g6.2xlarge", "nodes": len(workers)},
            "serving": {"name": "ours", "manifest": "graph.yaml"},
            "benchmark": {"workload": {"kind": "fixed", "inputTokens": 64, "outputTokens": 8, "requests": 8}},
        }
        project.write("recipes/graph.yaml", yaml.safe_dump(graph | {"spec": {"components": components}}))
        project.write(RECIPE, yaml.safe_dump(recipe))

    return write


def test_a_large_frontend_gets_a_large_system_node_unless_a_small_one_is_set(project, write):
    write(LARGE)

    assert project.errors(RECIPE) == {}
    assert system_instance_type(project.plan(RECIPE)) == "m7i.8xlarge"
    message = project.errors(RECIPE, "cluster.systemInstanceType=m7i.xlarge")["serving.manifest"]
    assert "Lower Frontend's request" in message


def test_a_frontend_that_selects_a_gpu_node_must_fit_beside_the_workers(project, write):
    write({"cpu": "5"}, nodeSelector={"nvidia.com/gpu.present": "true"})

    assert "1 frontend x 5 CPUs + 1 worker x 3 CPUs = 8 CPUs" in project.errors(RECIPE)["serving.manifest"]
    assert system_instance_type(project.plan(RECIPE)) == "m7i.2xlarge"


def test_on_another_cluster_the_frontend_counts_only_if_it_must_share_the_node(project, write):
    write(LARGE)

    assert project.errors(RECIPE, "cluster={kind: existing, accessMode: ReadWriteMany}") == {}
    assert (
        "1 frontend x"
        in project.errors(RECIPE, "cluster={kind: existing, accessMode: ReadWriteOnce}")["serving.manifest"]
    )


@pytest.mark.parametrize(
    "workers", [[{"cpu": "32"}], [{"cpu": "9"}, {"cpu": "1"}], [{"memory": "40Gi"}, {"memory": "2Gi"}]]
)
def test_a_worker_larger_than_a_node_is_rejected_even_if_the_pool_as_a_whole_has_room(project, write, workers):
    write(workers=workers)

    assert "Lower w0's request to" in project.errors(RECIPE)["serving.manifest"]
