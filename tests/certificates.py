"""Certificates for servers on loopback."""

import ssl
import subprocess


def private_tls(folder, *, strict=True):
    """A new authority's PEM file, and a server's context with its certificate for 127.0.0.1.

    Unless `strict`, the authority states no key usage, as those of many clusters do not.
    """
    request = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes"
    for options in (
        "-keyout ca.key -out ca.pem -subj /CN=authority" + " -addext keyUsage=keyCertSign" * strict,
        "-keyout key -out cert -subj /CN=server -CA ca.pem -CAkey ca.key -addext subjectAltName=IP:127.0.0.1"
        " -addext basicConstraints=CA:FALSE",
    ):
        subprocess.run(f"{request} {options}".split(), cwd=folder, check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(folder / "cert", folder / "key")
    return folder / "ca.pem", tls
