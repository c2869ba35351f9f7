"""`nvidia-smi`, for start scripts that count their GPUs or check that they are idle."""

import json
import os
import ssl
import sys
from pathlib import Path
from urllib.request import Request, urlopen

_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")


def _visible_gpus() -> int:
    """No device plugin runs here, so this reads the pod's GPU limit, as Dynamo's service account may."""
    path = f"/api/v1/namespaces/{os.environ['POD_NAMESPACE']}/pods/{os.environ['POD_NAME']}"
    token = {"Authorization": f"Bearer {(_ACCOUNT / 'token').read_text()}"}
    request = Request(f"https://{os.environ['KUBERNETES_SERVICE_HOST']}{path}", headers=token)
    with urlopen(request, context=ssl.create_default_context(cafile=_ACCOUNT / "ca.crt")) as response:
        containers = json.load(response)["spec"]["containers"]
    return sum(int(each["resources"].get("limits", {}).get("nvidia.com/gpu", 0)) for each in containers)


def report(arguments: list[str], gpus: int) -> list[str]:
    options = {name: value for name, _, value in (argument.partition("=") for argument in arguments)}
    if "--query-compute-apps" in options:
        return []
    if "--query-gpu" not in options:
        if options.keys() - {"-L", "--list-gpus"}:
            sys.exit(f"The sandbox's nvidia-smi does not support: {' '.join(arguments)}")
        return [f"GPU {index}: Mock GPU (UUID: GPU-mock-{index})" for index in range(gpus)]
    fields = options["--query-gpu"].split(",")
    rows = [] if "noheader" in options.get("--format", "") else [fields]
    for index in range(gpus):
        values = {"index": str(index), "uuid": f"GPU-mock-{index}", "name": "Mock GPU"}
        rows.append([values.get(field, "0") for field in fields])
    return [", ".join(row) for row in rows]


if __name__ == "__main__":
    sys.stdout.writelines(f"{line}\n" for line in report(sys.argv[1:], _visible_gpus()))
