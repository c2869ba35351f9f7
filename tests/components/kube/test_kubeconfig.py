"""Real TLS and a real CONNECT proxy on loopback, as a kubeconfig from Teleport or a bastion needs."""

import base64
import json
import select
import socket
import ssl
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import yaml

from dynorig_components.kube.api import Connection, KubeApi
from dynorig_perf.errors import RunError
from tests.certificates import private_tls

NAME = "kube.example.invalid"


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response_only(200)
        self.end_headers()
        self.wfile.write(json.dumps({"items": [{"kind": "Pod"} | self.client()]}).encode())

    def client(self):
        return {"client": "certificate"} if self.connection.getpeercert() else {}

    def do_CONNECT(self):
        self.server.tunnels.append(self.path)
        with socket.create_connection(self.server.upstream) as upstream:
            self.send_response_only(200)
            self.end_headers()
            other = {upstream: self.connection, self.connection: upstream}
            while data := (source := select.select(list(other), [], [])[0][0]).recv(65536):
                other[source].sendall(data)


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tls")
    request = f"req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key -out cert -subj /CN={NAME}"
    subprocess.run(
        ["openssl", *request.split(), "-addext", f"subjectAltName=DNS:{NAME}"],
        cwd=folder,
        check=True,
        capture_output=True,
    )
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(folder / "cert", folder / "key")
    tls.load_verify_locations(folder / "cert")
    tls.verify_mode = ssl.CERT_OPTIONAL
    api, proxy = (ThreadingHTTPServer(("127.0.0.1", 0), Handler) for _ in range(2))
    api.socket = tls.wrap_socket(api.socket, server_side=True)
    api.pair = {"clientCertificateData": (folder / "cert").read_text(), "clientKeyData": (folder / "key").read_text()}
    proxy.upstream, proxy.tunnels = api.server_address, []
    for server in (api, proxy):
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    yield api, proxy, base64.b64encode((folder / "cert").read_bytes()).decode()
    api.shutdown()
    proxy.shutdown()


def pods(authority, cluster, user=None):
    config = {
        "current-context": "c",
        "clusters": [{"name": "c", "cluster": cluster | {"certificate-authority-data": authority}}],
        "users": [{"name": "c", "user": user or {"token": "t"}}],
        "contexts": [{"name": "c", "context": {"cluster": "c", "user": "c"}}],
    }
    return KubeApi(Connection(namespace="team", kubeconfig=yaml.safe_dump(config)), patience_seconds=0).list("pods")


def test_the_certificate_is_checked_against_tls_server_name(servers):
    api, _, authority = servers
    cluster = {"server": f"https://127.0.0.1:{api.server_port}"}

    assert pods(authority, cluster | {"tls-server-name": NAME}) == [{"kind": "Pod"}]
    for wrong in ({}, {"tls-server-name": "other.invalid"}):
        with pytest.raises(RunError, match="CERTIFICATE_VERIFY_FAILED"):
            pods(authority, cluster | wrong)


@pytest.mark.parametrize(("host", "extra"), [(NAME, {}), ("127.0.0.1", {"tls-server-name": NAME})])
def test_requests_go_through_proxy_url(servers, host, extra):
    _, proxy, authority = servers
    cluster = {"server": f"https://{host}:1", "proxy-url": f"http://127.0.0.1:{proxy.server_port}"}

    assert pods(authority, cluster | extra) == [{"kind": "Pod"}]
    assert proxy.tunnels[-1] == f"{host}:1"


@pytest.mark.parametrize("gives_certificate", [True, False])
def test_an_exec_plugin_may_give_a_client_certificate_or_a_token(servers, gives_certificate):
    api, _, authority = servers
    output = json.dumps({"status": api.pair if gives_certificate else {"token": "t"}})
    plugin = {"apiVersion": "client.authentication.k8s.io/v1", "command": "printf", "args": ["%s", output]}

    (pod,) = pods(
        authority, {"server": f"https://127.0.0.1:{api.server_port}", "tls-server-name": NAME}, {"exec": plugin}
    )

    assert ("client" in pod) == gives_certificate


def test_the_environments_proxy_is_used_also_without_a_scheme(servers, monkeypatch):
    _, proxy, authority = servers
    monkeypatch.setenv("https_proxy", f"127.0.0.1:{proxy.server_port}")

    assert pods(authority, {"server": f"https://{NAME}:2"}) == [{"kind": "Pod"}]
    assert proxy.tunnels[-1] == f"{NAME}:2"


def test_an_authority_that_python_3_13_finds_too_plain_is_trusted(tmp_path, monkeypatch):
    create = ssl.create_default_context

    def create_strict(*arguments, **options):
        context = create(*arguments, **options)
        context.verify_flags |= ssl.VERIFY_X509_STRICT
        return context

    monkeypatch.setattr(ssl, "create_default_context", create_strict)
    authority, tls = private_tls(tmp_path, strict=False)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as api:
        api.socket = tls.wrap_socket(api.socket, server_side=True)
        threading.Thread(target=api.serve_forever, args=[0.01], daemon=True).start()
        with socket.create_connection(api.server_address) as plain, pytest.raises(ssl.SSLCertVerificationError):
            create_strict(cafile=authority).wrap_socket(plain, server_hostname="127.0.0.1")
        found = pods(
            base64.b64encode(authority.read_bytes()).decode(), {"server": f"https://127.0.0.1:{api.server_port}"}
        )
        api.shutdown()

    assert found == [{"kind": "Pod"}]
