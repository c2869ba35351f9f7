"""Finds a kubeconfig context the way kubectl does, and connects lightkube to it."""

import base64
import json
import os
import ssl
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit
from urllib.request import getproxies, proxy_bypass

import httpx2
import lightkube
import yaml
from lightkube.config.client_adapter import sync_check_output, verify_cluster
from lightkube.config.kubeconfig import KubeConfig, SingleConfig
from lightkube.config.models import User

from dynorig_perf.errors import RunError

_EXEC_API = "client.authentication.k8s.io"


@dataclass(frozen=True)
class _Context:
    config: SingleConfig
    cluster: dict[str, Any]
    """The cluster's entry as written. lightkube's model of it has no `proxy-url` or `tls-server-name`."""


def load_context(kubeconfig: str | None, context: str | None) -> SingleConfig:
    """`kubeconfig` is a kubeconfig's text, its path, or None for the one that kubectl would use."""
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


def _with_plugin_certificate(config: SingleConfig) -> SingleConfig:
    """Teleport's exec plugin returns a client certificate, and lightkube reads only tokens."""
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
