"""Starts the daemons, each as soon as what it needs is there."""

import os
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from lightkube import ApiError

from dynorig.config.sandbox_layer import RDMA_RESOURCES
from dynorig.sandbox.cluster import (
    CONNECTION_ERRORS,
    ControllerClient,
    Object,
    owned_by,
    owner_reference,
    serve_storage,
)
from dynorig.sandbox.hub.repositories import Repositories
from dynorig.sandbox.hub.server import Hub
from dynorig.sandbox.node import credentials, daemons, machine
from dynorig.sandbox.node.images import Registry
from dynorig.sandbox.operator import lws
from dynorig.sandbox.operator.admission import serve_webhook
from dynorig.sandbox.operator.reconcile import Operator, definitions
from dynorig.sandbox.settings import API_PORT, LOGS, NODE_IP, NODE_NAME, NodeSettings
from dynorig.sandbox.support import program

Fail = Callable[[str], object]
_NVIDIA_RUNTIME = {
    "apiVersion": "node.k8s.io/v1",
    "kind": "RuntimeClass",
    "metadata": {"name": "nvidia"},
    "handler": "runc",
}
_OTHER_RESOURCES = {"ephemeral-storage": "30Ti"} | dict.fromkeys([*RDMA_RESOURCES, "vpc.amazonaws.com/efa"], "1k")
"""What the workers of published manifests request besides GPUs."""


def boot(settings: NodeSettings, fail: Fail) -> None:
    """`fail` is called if any daemon exits, now or later."""
    node = Path(settings.tools["node"])
    # The distribution's `mount` and containerd come first; the pinned daemons are started by their full path.
    os.environ["PATH"] += f":{node}/bin"
    # The daemons collect garbage less often, until one of them nears this soft limit.
    os.environ.update(GOGC="400", GOMEMLIMIT="600MiB")

    def start(command: list[str], wrapper: list[str] | None = None) -> None:
        name = command[0]
        path = program(name) if name == "containerd" else str(node / "bin" / name)
        _supervise(name, [*(wrapper or []), path, *command[1:]], fail)

    machine.prepare(settings)
    start(daemons.etcd())
    token = credentials.issue(node / "bin/openssl")
    server = f"https://{NODE_IP}:{API_PORT}"
    credentials.write_kubeconfig(credentials.KUBECONFIG, server, token)
    _until("etcd", lambda: _listens("127.0.0.1", 2379))
    start(daemons.api_server())
    cluster = ControllerClient(credentials.KUBECONFIG)
    start(machine.containerd(node, settings.tools.values()))
    enlarged = machine.as_large_as(settings)
    repositories = Repositories(Path(settings.tools["tokenizer"]), settings.gguf_files, settings.real_repositories)
    for service in (Hub((NODE_IP, 80), repositories), Registry(settings.tools)):
        threading.Thread(target=service.serve_forever, args=[None], daemon=True).start()
    _until("containerd", machine.SOCKET.exists)
    _until("the API server", lambda: cluster.get("Service", namespace="default", name="kubernetes"))

    start(daemons.kubelet(), enlarged)
    with ThreadPoolExecutor() as pool:
        list(pool.map(cluster.apply, definitions()))
    for manifest in [serve_webhook(), *_hub_service(), _NVIDIA_RUNTIME]:
        cluster.apply(manifest)
    # The garbage collector looks for new kinds only twice a minute, so it starts after them.
    _until("the CRDs", lambda: all(_has(crd, "Established") for crd in cluster.all("CustomResourceDefinition")))
    for command in (daemons.controller_manager(), daemons.scheduler(settings.nodes), daemons.dns()):
        start(command)
    serve_storage(cluster, _model_files(repositories, settings))
    Operator(cluster)
    _start_lws_on_demand(cluster, fail)
    cluster.control(["ComputeDomain"], lambda: _serve_compute_domains(cluster))

    _until("the kubelet", lambda: cluster.get("Node", name=NODE_NAME))
    start(daemons.proxy())
    _until("a ready node", lambda: _has(cluster.get("Node", name=NODE_NAME), "Ready"))
    _add_gpus(cluster, settings)
    _until("the controllers", lambda: cluster.get("ConfigMap", namespace="default", name="kube-root-ca.crt"))
    _until("the default service account", lambda: cluster.get("ServiceAccount", namespace="default", name="default"))
    _until("DNS", lambda: _listens(NODE_IP, 53))
    hub_address = cluster.get("Service", namespace="sandbox", name="hub")["spec"]["clusterIP"]
    _until("kube-proxy", lambda: _listens(hub_address, 80))

    with socket.socket(fileno=os.dup(settings.api_socket)) as api:
        outside = f"https://127.0.0.1:{api.getsockname()[1]}"
    credentials.write_kubeconfig(Path(settings.folder, "kubeconfig"), outside, token)


def _supervise(name: str, command: list[str], fail: Fail) -> None:
    log = LOGS / f"{name}.log"
    with log.open("w") as output:
        process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=output, stderr=output)

    def wait() -> None:
        code = process.wait()
        fail("\n".join([f"{name} exited with {code}:", *log.read_text(errors="replace").splitlines()[-5:]]))

    threading.Thread(target=wait, daemon=True).start()


def _start_lws_on_demand(cluster: ControllerClient, fail: Fail) -> None:
    """Most sandboxes never see a LeaderWorkerSet, and so need not wait for another Python to start."""
    started = threading.Event()

    def start() -> None:
        if not started.is_set() and cluster.all(lws.LWS):
            started.set()
            _supervise("lws", [sys.executable, "-P", "-m", lws.__name__], fail)

    cluster.control([lws.LWS], start)


def _serve_compute_domains(cluster: ControllerClient) -> None:
    """Gives each domain the template that its pods name. Its claims ask for no device, so they need no driver."""
    for domain in cluster.all("ComputeDomain"):
        metadata = domain["metadata"]
        if "deletionTimestamp" in metadata or owned_by(domain, cluster.all("ResourceClaimTemplate")):
            continue
        name = domain["spec"]["channel"]["resourceClaimTemplate"]["name"]
        template = {
            "apiVersion": "resource.k8s.io/v1",
            "kind": "ResourceClaimTemplate",
            "metadata": {
                "name": name,
                "namespace": metadata["namespace"],
                "ownerReferences": [owner_reference(domain)],
            },
            "spec": {"spec": {"devices": {}}},
        }
        cluster.apply(template)


def _until(what: str, check: Callable[[], object]) -> None:
    """The host bounds the wait, and shows the last of these lines if it runs out."""
    print(f"{time.strftime('%X')} Waiting for {what}", file=sys.stderr, flush=True)
    while True:
        with suppress(*CONNECTION_ERRORS, ApiError):
            if check():
                return
        time.sleep(0.1)


def _listens(host: str, port: int) -> bool:
    with socket.socket() as probe:
        probe.settimeout(0.1)
        return probe.connect_ex((host, port)) == 0


def _has(resource: Object, condition: str) -> bool:
    conditions = resource["status"].get("conditions") or []
    return any((found["type"], found["status"]) == (condition, "True") for found in conditions)


def _add_gpus(cluster: ControllerClient, settings: NodeSettings) -> None:
    """To the scheduler a GPU is only a number."""
    node = {"name": NODE_NAME}
    if settings.gpu_product:
        labels = {"nvidia.com/gpu.present": "true", "nvidia.com/gpu.product": settings.gpu_product}
        if settings.gpu_product.startswith("NVIDIA-GB"):
            labels["nvidia.com/gpu.clique"] = "sandbox.0"
        cluster.patch("Node", node, {"metadata": {"labels": labels}})
    resources = _OTHER_RESOURCES | ({"nvidia.com/gpu": str(settings.gpus)} if settings.gpus else {})
    cluster.patch("Node", node, {"status": {"capacity": resources, "allocatable": resources}})


def _model_files(repositories: Repositories, settings: NodeSettings) -> dict[str, bytes]:
    """Mock weights for each folder that the stack expects to find on its volume."""
    files: dict[str, bytes] = {}
    for folder, plugins in settings.model_folders.items():
        files |= {f"{folder}/{name}": file.content for name, file in repositories["mock/weights"].files.items()}
        files |= {f"{folder}/{name}": b"" for name in plugins}
    return files


def _hub_service() -> list[Object]:
    metadata = {"namespace": "sandbox", "name": "hub"}
    return [
        {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "sandbox"}},
        {"apiVersion": "v1", "kind": "Service", "metadata": metadata, "spec": {"ports": [{"port": 80}]}},
        {
            "apiVersion": "discovery.k8s.io/v1",
            "kind": "EndpointSlice",
            "metadata": metadata | {"labels": {"kubernetes.io/service-name": "hub"}},
            "addressType": "IPv4",
            "endpoints": [{"addresses": [NODE_IP]}],
            "ports": [{"name": "", "port": 80}],
        },
    ]
