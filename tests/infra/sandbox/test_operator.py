"""What the mock operator makes of a graph, without a cluster."""

import copy
from unittest.mock import Mock

import pytest

from dynorig.sandbox.operator import admission, objects, versions
from dynorig.sandbox.operator.reconcile import Operator

ALPHA = {
    "apiVersion": "nvidia.com/v1alpha1",
    "kind": "DynamoGraphDeployment",
    "metadata": {"name": "g", "namespace": "team", "uid": "u"},
    "spec": {
        "envs": [{"name": "Z", "value": "graph"}, {"name": "A", "value": "graph"}],
        "services": {
            "First": {
                "componentType": "worker",
                "subComponentType": "prefill",
                "envs": [{"name": "A", "value": "own"}],
                "envFromSecret": "token",
                "volumeMounts": [{"name": "cache", "mountPoint": "/models"}],
                "resources": {"limits": {"gpu": "2"}},
                "sharedMemory": {"size": "1024Gi"},
                "extraPodSpec": {"mainContainer": {"image": "engine:1.5.0", "args": ["serve"]}},
            }
        },
    },
}


def test_a_v1alpha1_service_becomes_the_pod_that_the_real_operator_makes():
    (component,) = versions.components(ALPHA["spec"])
    dcd = objects.component_deployment(ALPHA, component, "0123abcd")
    dcd["metadata"]["uid"] = "d"

    template = objects.deployment(dcd)["spec"]["template"]

    (main,) = template["spec"]["containers"]
    env = {each["name"]: each.get("value") for each in main["env"]}
    assert dcd["metadata"]["name"] == "g-first-0123abcd"
    assert template["metadata"]["labels"]["nvidia.com/dynamo-component-type"] == env["DYN_COMPONENT"] == "prefill"
    assert (main["command"], main["resources"]["limits"]) == (["/bin/sh", "-c"], {"nvidia.com/gpu": "2"})
    assert (env["A"], env["Z"], env["DYN_HEALTH_CHECK_ENABLED"], list(env)) == ("own", "graph", "true", sorted(env))
    assert (main["envFrom"], main["livenessProbe"]["failureThreshold"]) == ([{"secretRef": {"name": "token"}}], 1)
    assert template["spec"]["volumes"] == [
        {"name": "shared-memory", "emptyDir": {"medium": "Memory", "sizeLimit": "1Ti"}},
        {"name": "cache", "persistentVolumeClaim": {"claimName": "cache"}},
    ]


def service(**fields):
    return lambda spec: spec["services"]["First"].update(fields)


@pytest.mark.parametrize(
    ("edit", "said"),
    [
        (lambda spec: spec.update(restart={"id": "1"}), "spec.restart"),
        (lambda spec: spec.update(components=[]), "spec.components"),
        (lambda spec: spec["services"]["First"].update(runtimeVersionOverride="1.05.0"), "leading zeros"),
        (lambda spec: spec["services"]["First"]["extraPodSpec"].update(nodeSelect={}), "nodeSelect"),
        (lambda spec: spec.update(priorityClassName="high"), "priorityClassName: requires the Grove"),
        (lambda spec: spec.update(experimental={"kvTransferPolicy": {"clusterTopologyName": "a"}}), "the Grove"),
        (lambda spec: spec.update(pvcs=[{"name": "a", "create": True}]), "storageClass"),
        (service(minAvailable=1), "minAvailable: requires the Grove"),
        (service(gpuMemoryService={"enabled": True, "mode": "interPod"}), "mode: requires the Grove"),
        (service(gpuMemoryService={"enabled": True}, resources={}), "a worker with a GPU"),
        (service(failover={"enabled": True}), "needs a gpuMemoryService"),
        (service(failover={"enabled": True}, gpuMemoryService={"enabled": True}), "discovery mode"),
        (service(checkpoint={"enabled": True}), "checkpoint: is disabled"),
        (service(topologyConstraint={"packDomain": "rack"}), "spec.topologyConstraint: is required"),
        (service(volumeMounts=[{"name": "cache"}]), "mountPoint"),
        (service(ingress={"enabled": True}), "ingress.host"),
        (service(sharedMemory={"size": "0"}), "sharedMemory"),
    ],
)
def test_the_webhook_rejects_what_the_real_one_does(edit, said):
    graph = copy.deepcopy(ALPHA)
    assert not list(admission.errors(graph, None))

    edit(graph["spec"])

    assert said in "; ".join(admission.errors(graph, None))


def test_a_component_cannot_be_renamed():
    renamed = ALPHA | {"spec": {"services": {"Second": ALPHA["spec"]["services"]["First"]}}}

    assert list(admission.errors(renamed, ALPHA)) == ["components cannot be added, removed or renamed"]


def test_a_component_cannot_become_multi_node():
    changed = copy.deepcopy(ALPHA)
    service(multinode={"nodeCount": 2})(changed["spec"])

    assert "multinode: cannot change" in "; ".join(admission.errors(changed, ALPHA))


def test_a_graph_that_cannot_be_reconciled_does_not_hold_up_the_next():
    broken = ALPHA | {"spec": {}}
    sound = ALPHA | {
        "metadata": {"name": "next", "namespace": "team", "uid": "v", "generation": 1, "resourceVersion": "1"}
    }
    cluster = Mock(all=lambda kind, *_: [broken, sound] if kind == objects.GRAPH else [], patch=lambda *_: sound)
    cluster.apply.side_effect = lambda manifest: manifest | {"metadata": manifest["metadata"] | {"generation": 1}}
    Operator(cluster)
    _, reconcile = cluster.control.call_args.args

    reconcile()

    assert objects.DCD in [call.args[0]["kind"] for call in cluster.apply.call_args_list]
