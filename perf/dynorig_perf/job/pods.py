"""The deployment's pods, through the Job's service account. AIPerf's image has no Kubernetes client."""

import json
import os
import ssl
from http.client import HTTPException
from pathlib import Path
from urllib.error import HTTPError
from urllib.parse import urlencode
from urllib.request import HTTPSHandler, ProxyHandler, Request, build_opener

from dynorig_perf.client import HttpTransport, Json, NoReplyError, ServerClient
from dynorig_perf.job.runtime import TransientError

_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")


def _url_host(address: str) -> str:
    return f"[{address}]" if ":" in address else address


class Pods:
    def __init__(self, selector: str) -> None:
        host, port = os.environ["KUBERNETES_SERVICE_HOST"], os.environ["KUBERNETES_SERVICE_PORT"]
        namespace = (_ACCOUNT / "namespace").read_text().strip()
        self._url = f"https://{_url_host(host)}:{port}/api/v1/namespaces/{namespace}/pods"
        self._selector = selector
        trust = ssl.create_default_context(cafile=_ACCOUNT / "ca.crt")
        trust.verify_flags &= ~ssl.VERIFY_X509_STRICT  # Python 3.13's default rejects the CA of many clusters.
        self._opener = build_opener(ProxyHandler({}), HTTPSHandler(context=trust))

    def list(self) -> list[Json]:
        pods: list[Json] = self._get(f"?{urlencode({'labelSelector': self._selector})}").get("items") or []
        return pods

    def own(self) -> Json:
        return self._get(f"/{os.uname().nodename}")

    def _get(self, suffix: str) -> Json:
        """Empty for a pod that is gone."""
        token = (_ACCOUNT / "token").read_text().strip()  # The kubelet rotates it.
        request = Request(self._url + suffix, headers={"Authorization": f"Bearer {token}"})
        try:
            with self._opener.open(request, timeout=5) as response:
                body: Json = json.load(response)
        except HTTPError as error:
            if error.code == 404:
                return {}
            raise TransientError(
                f"The Kubernetes API answered HTTP {error.code} about pods. "
                "The Job's service account must be allowed to get and list them."
            ) from None
        except (OSError, HTTPException, ValueError) as error:
            raise TransientError(f"The Kubernetes API does not answer ({error}). Check the cluster.") from None
        return body


def image_digests(pods: list[Json]) -> dict[str, str]:
    """From each image's name to the digest that runs."""
    images = {}
    for pod in pods:
        names = {each["name"]: each["image"] for each in pod.get("spec", {}).get("containers", [])}
        for status in _containers(pod):
            if status.get("imageID") and status["name"] in names:
                images[names[status["name"]]] = status["imageID"].rpartition("@")[2]
    return images


def passes_readiness_probe(pod: Json, container: Json) -> bool:
    """Sends the container's readiness probe now. False also if it has no HTTP probe, or cannot be reached."""
    probe, address = container.get("readinessProbe", {}).get("httpGet"), pod["status"].get("podIP")
    if not probe or not address or probe.get("host") or probe.get("scheme", "HTTP") != "HTTP":
        return False
    named_ports = {port.get("name"): port["containerPort"] for port in container.get("ports", [])}
    url = f"http://{_url_host(address)}:{named_ports.get(probe['port'], probe['port'])}"
    try:
        return ServerClient(HttpTransport(url), get_seconds=1).get(f"/{probe.get('path', '').lstrip('/')}").ok
    except NoReplyError:
        return False


def pod_change(before: Json, now: Json | None) -> str | None:
    """How a pod has restarted or left, if it has."""
    if now is None or now["metadata"].get("deletionTimestamp"):
        return "was removed"
    restarts = {status["name"]: status.get("restartCount") for status in _containers(before)}
    for status in _containers(now):
        state = status.get("state", {})
        if status.get("restartCount") != restarts.get(status["name"]) or "running" not in state:
            ending = state.get("terminated") or status.get("lastState", {}).get("terminated")
            return f"restarted ({ending.get('reason')}, exit code {ending.get('exitCode')})" if ending else "restarted"
    return None


def _containers(pod: Json) -> list[Json]:
    return pod.get("status", {}).get("containerStatuses") or []
