"""A client for one namespace: lightkube with plain dictionaries, retried through brief API server outages.

It connects with a kubeconfig as kubectl would.
"""

import base64
import contextlib
import json
import os
import ssl
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, BinaryIO, TypeVar, cast
from urllib.parse import urlsplit
from urllib.request import getproxies, proxy_bypass

import httpx2
import lightkube
import yaml
from lightkube.config.client_adapter import sync_check_output, verify_cluster
from lightkube.config.kubeconfig import KubeConfig, SingleConfig
from lightkube.config.models import User
from lightkube.core.generic_client import BasicRequest

from dynorig_components.kube.waits import pause
from dynorig_perf.errors import RunError
from dynorig_perf.job import guard
from dynorig_perf.model import Spec
from dynorig_perf.secrets import redact

Object = dict[str, Any]
T = TypeVar("T")

OUTAGE_SECONDS = 90
_GROUPS = guard.GROUPS | dict.fromkeys(("replicasets", "statefulsets"), "apis/apps/v1")
_EXEC_API = "client.authentication.k8s.io"


class Connection(Spec):
    namespace: str
    kubeconfig: str | None = None
    """A kubeconfig's text or path. Unset, the one that kubectl would use."""
    context: str | None = None


class _RetryableError(Exception):
    """A failure that is worth another try."""


@dataclass(frozen=True)
class _Context:
    config: SingleConfig
    cluster: dict[str, Any]
    """The cluster's entry as written. lightkube's model of it has no `proxy-url` or `tls-server-name`."""


class KubeApi:
    def __init__(self, connection: Connection, *, patience_seconds: float = OUTAGE_SECONDS) -> None:
        self.namespace = connection.namespace
        self.patience_seconds = patience_seconds
        self._client = connect(connection.kubeconfig, connection.context, connection.namespace)

    def path(self, plural: str, name: str = "") -> str:
        return f"/{_GROUPS.get(plural, 'api/v1')}/namespaces/{self.namespace}/{plural}/{name}".rstrip("/")

    def send(
        self,
        method: str,
        path: str,
        *,
        params: Mapping[str, str] | None = None,
        body: object = None,
        content_type: str = "application/json",
        timeout: float | None = 10,
        stream: bool = False,
    ) -> httpx2.Response:
        """One attempt. lightkube's typed calls cannot proxy to a Service or read a previous container's log."""
        request = BasicRequest(
            method, path, None, dict(params or {}), body, {"Content-Type": content_type}, httpx2.Timeout(timeout)
        )
        connection = self._client._client
        try:
            return cast(httpx2.Response, connection.send(connection.build_adapter_request(request), stream=stream))
        except FileNotFoundError as missing:
            raise RunError(f"The kubeconfig runs `{missing.filename}`, which is not on PATH. Install it.") from None
        except lightkube.ConfigError as error:
            raise RunError(f"The kubeconfig gave no credentials: {error}. Log in to the cluster again.") from None

    def request(self, method: str, path: str, **options: Any) -> httpx2.Response:
        """`send`, retried while the API server is unreachable or overloaded."""

        def attempt() -> httpx2.Response:
            response = self.send(method, path, **options)
            if response.status_code == 429 or response.is_server_error:
                raise _RetryableError(f"HTTP {response.status_code}: {reason(response)}")
            return response

        return self._with_retries(attempt, (httpx2.TransportError, _RetryableError))

    def read(self, path: str, **params: str) -> Object | None:
        """The object or list at `path`, or None if there is none."""
        response = self.request("GET", path, params=params)
        return None if response.status_code == 404 else cast(Object, _accepted(response).json())

    def get(self, plural: str, name: str) -> Object | None:
        return self.read(self.path(plural, name))

    def list(self, plural: str, **params: str) -> list[Object]:
        return cast(list[Object], (self.read(self.path(plural), **params) or {}).get("items") or [])

    def list_if_allowed(self, path: str, **params: str) -> Sequence[Object] | None:
        """Returns None if the list cannot be read, as for a user with rights to one namespace only."""
        response = self.request("GET", path, params=params)
        return response.json()["items"] if response.is_success else None

    def delete(self, plural: str, name: str) -> None:
        self.delete_at(self.path(plural, name))

    def delete_at(self, path: str) -> None:
        response = self.request("DELETE", path, params={"propagationPolicy": "Background"})
        if response.status_code != 404:
            _accepted(response)

    def log(self, pod: str, **params: str) -> str:
        """A container's log, with credentials hidden. Empty if it has not started or its node does not answer."""
        try:
            response = self.send("GET", self.path("pods", f"{pod}/log"), params=params)
        except httpx2.TransportError:
            return ""
        return redact(response.text) if response.is_success else ""

    def follow_log(self, pod: str, container: str, *, previous: bool) -> Iterator[bytes]:
        """A container's log from its start until it ends. The caller must hide the credentials in it."""
        params = {"container": container, "previous" if previous else "follow": "true"}
        try:
            response = self.send("GET", self.path("pods", f"{pod}/log"), params=params, timeout=None, stream=True)
            with contextlib.closing(response):
                if not response.is_success:
                    response.read()
                yield from _accepted(response).iter_bytes()
        except httpx2.TransportError as error:
            raise RunError(f"The log of {pod} broke off ({error}).") from None

    def python(self, pod: str, script: str, *args: str, stdin: IO[bytes], stdout: IO[bytes]) -> None:
        """Runs a script in a pod. It is tried again after a broken connection, so both streams must be seekable."""

        def run() -> Any:
            stdin.seek(0)
            stdout.seek(0)
            stdout.truncate()
            return self._client.exec(
                pod,
                command=["python3", "-c", script, *args],
                stdin=cast(BinaryIO, stdin),
                stdout=cast(BinaryIO, stdout),
                stderr=True,
                timeout=3600,
            )

        # A WebSocket fails with the exceptions of several libraries.
        done = self._with_retries(run, (Exception,))
        if done.exit_code:
            cause = (done.stderr or "").strip().rpartition("\n")[2]
            raise RunError(f"Copying files through the pod {pod} failed: {cause}")

    def _with_retries(self, attempt: Callable[[], T], retryable: tuple[type[Exception], ...]) -> T:
        give_up = time.monotonic() + self.patience_seconds
        while True:
            try:
                return attempt()
            except retryable as error:
                if time.monotonic() > give_up:
                    raise RunError(
                        f"The Kubernetes API at {self._client.config.cluster.server} has not answered for"
                        f" {self.patience_seconds:.0f} s ({error}). Check that kubectl reaches it, then try again."
                    ) from None
            pause(1)


def reason(response: httpx2.Response) -> str:
    """The API server's explanation of an error."""
    is_status = response.headers.get("content-type") == "application/json"
    return str(response.json().get("message")) if is_status else response.text[:200]


def load_context(kubeconfig: str | None, context: str | None) -> SingleConfig:
    """Finds a context. `kubeconfig` is a kubeconfig's text, its path, or None for the one that kubectl would use."""
    return _find(kubeconfig, context).config


def connect(kubeconfig: str | None, context: str | None, namespace: str) -> lightkube.Client:
    found = _find(kubeconfig, context)
    config, proxy = found.config, found.cluster.get("proxy-url") or None
    if (plugin := config.user and config.user.exec) and plugin.apiVersion == f"{_EXEC_API}/v1":
        plugin.apiVersion = f"{_EXEC_API}/v1beta1"  # lightkube rejects v1 by name, though the output is the same.
    try:
        if server_name := found.cluster.get("tls-server-name"):
            config = _with_plugin_certificate(config)
        return lightkube.Client(config, namespace, transport=_transport(config, server_name, proxy))
    except (OSError, ValueError, ImportError, AssertionError, lightkube.ConfigError) as error:
        raise RunError(f"The kubeconfig context {config.context_name} is not usable: {error}.") from None


def _accepted(response: httpx2.Response) -> httpx2.Response:
    if response.is_success:
        return response
    raise RunError(
        f"The Kubernetes API rejected {response.request.method} {response.request.url.path}: {reason(response)}."
        " Check the credentials and permissions of this kubeconfig context."
    )


def _with_plugin_certificate(config: SingleConfig) -> SingleConfig:
    """Uses the client certificate that an exec plugin such as Teleport's returns. lightkube reads only tokens."""
    if not (plugin := config.user and config.user.exec):
        return config
    env = os.environ | {each.name: each.value for each in plugin.env or []}
    status = json.loads(sync_check_output([plugin.command, *(plugin.args or [])], env)).get("status", {})
    if "token" in status:
        return config
    certificate, key = (
        base64.b64encode(status.get(name, "").encode()).decode() for name in ("clientCertificateData", "clientKeyData")
    )
    return config._replace(user=User(client_cert_data=certificate, client_key_data=key))


def _transport(config: SingleConfig, server_name: str | None, proxy: str | None) -> httpx2.HTTPTransport:
    """Trusts what kubectl trusts. Any `server_name` is sent as the SNI, and the certificate is checked against it."""

    class NamedSocket(ssl.SSLSocket):
        @classmethod
        def _create(cls, **options: Any) -> Any:
            return super()._create(**options | {"server_hostname": server_name})  # type: ignore[misc]

    trust = verify_cluster(config.cluster, config.user, config.abs_file)  # type: ignore[arg-type]
    trust.verify_flags &= ~ssl.VERIFY_X509_STRICT  # Python 3.13's default rejects the CA of many clusters.
    if server_name:  # httpx's own `sni_hostname` option is ignored in a proxy tunnel.
        trust.sslsocket_class = NamedSocket
    # A client that is given a transport no longer reads HTTPS_PROXY.
    server = urlsplit(config.cluster.server)
    if proxy is None and not proxy_bypass(server.netloc):
        proxy = getproxies().get(server.scheme)
    return httpx2.HTTPTransport(verify=trust, proxy=f"http://{proxy}" if proxy and "://" not in proxy else proxy)


def _find(kubeconfig: str | None, context: str | None) -> _Context:
    is_text = kubeconfig and ("\n" in kubeconfig or kubeconfig.startswith("{"))
    where = "the kubeconfig" if is_text else kubeconfig or os.environ.get("KUBECONFIG") or "~/.kube/config"
    try:
        files: list[tuple[Any, Path | None]] = [(yaml.safe_load(kubeconfig or ""), None)]
        if not is_text:
            paths = [Path(entry).expanduser() for entry in where.split(os.pathsep)]
            files = [(yaml.safe_load(path.read_bytes()), path) for path in paths if path.is_file()]
        configs = [KubeConfig.from_dict(content, path) for content, path in files]
        name = context or next((config.current_context for config in configs if config.current_context), None)
        for config, (content, _) in zip(configs, files, strict=True):
            if name in config.contexts and (found := config.get(name)):
                clusters = {each["name"]: each["cluster"] for each in content["clusters"]}
                return _Context(found, clusters[found.context.cluster])
    except (OSError, KeyError, TypeError, AttributeError, ValueError, yaml.YAMLError):
        raise RunError(f"{where} is not a kubeconfig. Check it with `kubectl config view`.") from None
    known = ", ".join(sorted(name for config in configs for name in config.contexts)) or "none"
    wanted = f"context named {context}" if context else "current context"
    raise RunError(f"cluster.context: {where} has no {wanted} (it has: {known}). Set cluster.context or KUBECONFIG.")
