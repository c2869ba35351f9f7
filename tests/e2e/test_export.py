"""Exported folders, applied with nothing but kubectl."""

from dynorig.config.load import load_plan
from dynorig_components.kube.api import Connection, KubeApi
from tests.e2e.harness import ROOT, TOKEN, Project, eventually
from tests.faults.hub import HubRule
from tests.faults.sandbox import faulty_sandbox
from tests.upgrade.releases import RELEASED

MODEL = "nvidia/Gemma-4-31B-IT-NVFP4"
FRONTEND = "gemma4-31b-agg-b200-agentic-frontend"
STACKS = {"recipe": "b200", "tuned": str(RELEASED / "2441231/best.yaml")}


def chat(cluster, namespace, service, model):
    api = KubeApi(Connection(namespace=namespace, kubeconfig=str(cluster.kubeconfig)))
    path = api.path("services", f"{service}:8000/proxy/v1/chat/completions")
    body = {"model": model, "messages": [{"role": "user", "content": "Hello"}], "max_tokens": 4}
    eventually(lambda: api.send("POST", path, body=body).is_success, 40)
    reply = api.send("POST", path, body=body)
    assert reply.is_success, reply.text
    return reply.json()


def test_an_exported_recipe_and_best_recipe_wait_for_their_weights_and_then_serve(tmp_path):
    project = Project(tmp_path)
    hardware = load_plan("b200", sets=["hardware.nodes=2"], cwd=ROOT).hardware

    def pods(namespace, selector):
        return [
            each["status"] for each in project.json(f"kubectl get pods -n {namespace} -l {selector} -o json")["items"]
        ]

    def is_waiting(selector):
        waiters = [each for pod in pods("tuned", selector) for each in pod.get("initContainerStatuses", [])]
        return [list(each["state"]) for each in waiters] == [["running"]]

    with faulty_sandbox(tmp_path / "cluster", hardware) as cluster:
        project.env |= {"KUBECONFIG": str(cluster.kubeconfig), "PATH": f"{cluster.kubectl_bin}:{project.env['PATH']}"}
        cluster.set_hub({MODEL: HubRule(token=TOKEN)})
        for name, stack in STACKS.items():
            project.sh(f"dynorig export {stack} --sandbox -o {name} && kubectl create namespace {name}")
            assert sum(len(file.read_text().splitlines()) for file in (project.folder / name).iterdir()) < 300
        project.sh(f"kubectl create secret generic hf-token-secret -n recipe --from-literal=HF_TOKEN={TOKEN}")
        project.sh("kubectl apply -k tuned -n tuned && kubectl apply -k recipe -n recipe")

        # With no token, the download fails halfway: neither the frontend nor the worker has started.
        workers, frontends = (f"nvidia.com/dynamo-component-type={kind}" for kind in ("worker", "frontend"))
        assert eventually(lambda: any(each["phase"] == "Failed" for each in pods("tuned", "job-name")), 90)
        assert eventually(lambda: is_waiting(frontends) and is_waiting(workers), 90)
        project.sh(f"kubectl create secret generic hf-token-secret -n tuned --from-literal=HF_TOKEN={TOKEN}")

        for name in STACKS:
            for selector in (workers, frontends):
                project.sh(f"kubectl wait pods -n {name} -l {selector} --for=condition=Ready --timeout=180s")
            assert chat(cluster, name, FRONTEND, MODEL)["usage"]["completion_tokens"] == 4
            assert {each["containerStatuses"][0]["restartCount"] for each in pods(name, workers)} == {0}

        # A Job that stayed would not run again when its commit is applied once more.
        assert eventually(lambda: not project.json("kubectl get jobs -n recipe -o json")["items"], 30)
