"""The few Kubernetes calls that the stand-in controllers make, on plain dictionaries."""

import logging
import ssl
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import httpx

Object = dict[str, Any]
log = logging.getLogger(__name__)

_GROUPS = {
    "CustomResourceDefinition": "apis/apiextensions.k8s.io/v1",
    "Deployment": "apis/apps/v1",
    "DynamoGraphDeployment": "apis/nvidia.com/v1beta1",
    "EndpointSlice": "apis/discovery.k8s.io/v1",
    "Role": "apis/rbac.authorization.k8s.io/v1",
    "RoleBinding": "apis/rbac.authorization.k8s.io/v1",
    "StorageClass": "apis/storage.k8s.io/v1",
}


class RefusedError(Exception):
    """The API server's own words."""


def _path(kind: str, metadata: Object | None = None) -> str:
    metadata = metadata or {}
    namespace = f"namespaces/{metadata['namespace']}/" if "namespace" in metadata else ""
    plural = kind.lower() + ("es" if kind.endswith("s") else "s")
    return f"/{_GROUPS.get(kind, 'api/v1')}/{namespace}{plural}/{metadata.get('name', '')}".rstrip("/")


class Cluster:
    def __init__(self, server: str, token: str, authority: Path) -> None:
        self.http = httpx.Client(
            base_url=server,
            headers={"Authorization": f"Bearer {token}"},
            verify=ssl.create_default_context(cafile=authority),
            timeout=30,
            trust_env=False,
        )

    def get(self, kind: str, **metadata: str) -> Object:
        return self._call("GET", _path(kind, metadata))

    def all(self, kind: str, selector: str = "") -> list[Object]:
        return list(self._call("GET", _path(kind), params={"labelSelector": selector})["items"])

    def apply(self, manifest: Object) -> Object:
        return self._call(
            "PATCH",
            _path(manifest["kind"], manifest["metadata"]),
            params={"fieldManager": "sandbox", "force": "true"},
            headers={"Content-Type": "application/apply-patch+yaml"},
            json=manifest,
        )

    def patch(self, kind: str, metadata: Object, changes: Object) -> Object:
        path = _path(kind, metadata) + ("/status" if "status" in changes else "")
        return self._call("PATCH", path, headers={"Content-Type": "application/merge-patch+json"}, json=changes)

    def delete(self, kind: str, metadata: Object) -> None:
        """The object stays until its pods are gone."""
        self._call("DELETE", _path(kind, metadata), params={"propagationPolicy": "Foreground"})

    def control(self, kinds: Sequence[str], reconcile: Callable[[], None]) -> Callable[[], None]:
        """Calls `reconcile` in the background whenever an object of these kinds changes. Returns a way to nudge it."""
        changed = threading.Event()

        def watch(kind: str) -> None:
            while True:
                with (
                    suppress(httpx.HTTPError),
                    self.http.stream("GET", _path(kind), params={"watch": "true"}, timeout=None) as events,
                ):
                    for _ in events.iter_raw():
                        changed.set()
                time.sleep(0.5)

        def work() -> None:
            while changed.wait():
                changed.clear()
                try:
                    reconcile()
                except Exception:
                    log.exception("Reconciling %s failed, and is tried again", kinds[0])
                    threading.Timer(1, changed.set).start()
                time.sleep(0.05)  # Changes come in bursts.

        for kind in kinds:
            threading.Thread(target=watch, args=[kind], daemon=True).start()
        threading.Thread(target=work, daemon=True).start()
        return changed.set

    def _call(self, method: str, path: str, **options: Any) -> Object:
        response = self.http.request(method, path, **options)
        body: Object = response.json()
        if response.is_error and (method, response.status_code) != ("DELETE", 404):
            raise RefusedError(body["message"])
        return body
