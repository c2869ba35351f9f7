"""A client for one namespace that rides out brief outages of the API server."""

import os
import time
from collections.abc import Callable, Generator
from functools import cached_property
from pathlib import Path
from typing import IO, Any, BinaryIO, TypeVar, cast

import httpx
import lightkube
import yaml
from lightkube.config import client_adapter
from lightkube.config.kubeconfig import KubeConfig, SingleConfig

from dynorig_components.kube.interrupt import pause
from dynorig_perf.errors import RunError
from dynorig_perf.model import Spec

Object = dict[str, Any]
T = TypeVar("T")

OUTAGE_SECONDS = 90
_GROUPS = {"jobs": "apis/batch/v1", "deployments": "apis/apps/v1", "dynamographdeployments": "apis/nvidia.com/v1beta1"}


class Connection(Spec):
    namespace: str
    kubeconfig: str | None = None
    """A kubeconfig's text or path. Unset, the one that kubectl would use."""
    context: str | None = None


class _PassingError(Exception):
    """A failure that is worth another try."""


class KubeApi:
    def __init__(self, connection: Connection, *, patience_seconds: float = OUTAGE_SECONDS) -> None:
        self.namespace = connection.namespace
        self.patience_seconds = patience_seconds
        self._config = load_context(connection.kubeconfig, connection.context)
        cluster, user = self._config.cluster, self._config.user
        try:
            trust = client_adapter.verify_cluster(cluster, user, self._config.abs_file)  # type: ignore[arg-type]
            auth = _Credentials(client_adapter.user_auth(user))
        except (OSError, lightkube.ConfigError) as error:
            raise RunError(f"The kubeconfig context {self._config.context_name} is not usable: {error}.") from None
        self.http = httpx.Client(base_url=cluster.server, verify=trust, auth=auth, timeout=10)

    def path(self, plural: str, name: str = "") -> str:
        return f"/{_GROUPS.get(plural, 'api/v1')}/namespaces/{self.namespace}/{plural}/{name}".rstrip("/")

    def request(self, method: str, path: str, **options: Any) -> httpx.Response:
        def send() -> httpx.Response:
            response = self.http.request(method, path, **options)
            if response.status_code == 429 or response.is_server_error:
                raise _PassingError(f"HTTP {response.status_code}")
            return response

        return self._patiently(send, (httpx.TransportError, _PassingError))

    def read(self, path: str, **params: str) -> Object | None:
        """The object or list at `path`, or None if there is none."""
        response = self.request("GET", path, params=params)
        return None if response.status_code == 404 else cast(Object, _accepted(response).json())

    def get(self, plural: str, name: str) -> Object | None:
        return self.read(self.path(plural, name))

    def list(self, plural: str, **params: str) -> list[Object]:
        return cast(list[Object], (self.read(self.path(plural), **params) or {}).get("items") or [])

    def delete(self, plural: str, name: str) -> None:
        response = self.request("DELETE", self.path(plural, name), params={"propagationPolicy": "Background"})
        if response.status_code != 404:
            _accepted(response)

    def log(self, pod: str, **params: str) -> str:
        """Empty when the container has not started or its node does not answer."""
        try:
            response = self.http.get(self.path("pods", f"{pod}/log"), params=params)
        except httpx.TransportError:
            return ""
        return response.text if response.is_success else ""

    def python(self, pod: str, script: str, *args: str, stdin: IO[bytes], stdout: IO[bytes]) -> None:
        """Runs a script in a pod. It is tried again after a broken connection, so both streams must be seekable."""

        def run() -> Any:
            stdin.seek(0)
            stdout.seek(0)
            stdout.truncate()
            return self._exec_client.exec(
                pod,
                command=["python3", "-c", script, *args],
                stdin=cast(BinaryIO, stdin),
                stdout=cast(BinaryIO, stdout),
                stderr=True,
                timeout=3600,
            )

        # A WebSocket fails with the exceptions of several libraries.
        done = self._patiently(run, (Exception,))
        if done.exit_code:
            cause = (done.stderr or "").strip().rpartition("\n")[2]
            raise RunError(f"Copying files through the pod {pod} failed: {cause}")

    @cached_property
    def _exec_client(self) -> lightkube.Client:
        return lightkube.Client(self._config, namespace=self.namespace)

    def _patiently(self, attempt: Callable[[], T], passing: tuple[type[Exception], ...]) -> T:
        give_up = time.monotonic() + self.patience_seconds
        while True:
            try:
                return attempt()
            except lightkube.ConfigError as error:
                raise RunError(f"The kubeconfig gave no credentials: {error}. Log in to the cluster again.") from None
            except passing as error:
                if time.monotonic() > give_up:
                    raise RunError(
                        f"The Kubernetes API at {self.http.base_url} has not answered for"
                        f" {self.patience_seconds:.0f} s ({error}). Check that kubectl reaches it, then try again."
                    ) from None
            pause(1)


class _Credentials(httpx.Auth):
    """lightkube's tokens and exec plugins, on httpx."""

    def __init__(self, source: Any) -> None:
        self._source = source or httpx.Auth()

    def sync_auth_flow(self, request: httpx.Request) -> Generator[httpx.Request, httpx.Response, None]:
        try:
            yield from self._source.sync_auth_flow(request)
        except FileNotFoundError as missing:
            raise RunError(f"The kubeconfig runs `{missing.filename}`, which is not on PATH. Install it.") from None


def load_context(kubeconfig: str | None, context: str | None) -> SingleConfig:
    if kubeconfig and ("\n" in kubeconfig or kubeconfig.startswith("{")):
        where, configs = "the kubeconfig", [KubeConfig.from_dict(yaml.safe_load(kubeconfig))]
    else:
        where = kubeconfig or os.environ.get("KUBECONFIG") or "~/.kube/config"
        paths = [Path(entry).expanduser() for entry in where.split(os.pathsep)]
        try:
            configs = [KubeConfig.from_file(path) for path in paths if path.is_file()]
        except (OSError, KeyError, TypeError, AttributeError, ValueError, yaml.YAMLError):
            raise RunError(f"{where} is not a kubeconfig. Check it with `kubectl config view`.") from None
    name = context or next((config.current_context for config in configs if config.current_context), None)
    for config in configs:
        if name in config.contexts and (found := config.get(name)):
            return found
    known = ", ".join(sorted(name for config in configs for name in config.contexts)) or "none"
    wanted = f"context named {context}" if context else "current context"
    raise RunError(f"cluster.context: {where} has no {wanted} (it has: {known}). Set cluster.context or KUBECONFIG.")


def _accepted(response: httpx.Response) -> httpx.Response:
    if response.is_success:
        return response
    is_status = response.headers.get("content-type") == "application/json"
    message = response.json().get("message") if is_status else response.text[:200]
    raise RunError(
        f"The Kubernetes API refused {response.request.method} {response.url.path}: {message}."
        " Check the credentials and rights of this kubeconfig context."
    )
