from dynorig.checks.pods import planned_pods
from dynorig.config.load import load_plan


def test_every_pod_of_a_plan_is_listed_with_its_requests():
    pods = {pod.name: (pod.role, pod.replicas, pod.cpus, pod.memory_gi) for pod in planned_pods(load_plan("l4"))}

    assert pods == {
        "model-download": ("preparation", 1, 0.25, 1),
        "image-check": ("preparation", 1, 0.05, 0.125),
        "workload-staging": ("preparation", 1, 0.25, 1),
        "volume-access": ("access", 1, 0.05, 0.125),
        "Frontend": ("frontend", 1, 1, 1),
        "agg": ("worker", 1, 3, 16),
        "benchmark": ("benchmark", 1, 1, 4),
    }
