"""containerd, runc and the pod network."""

import json
import shlex
from collections.abc import Iterable
from pathlib import Path

from dynorig.sandbox.node.images import PAUSE_IMAGE
from dynorig.sandbox.node.machine import call
from dynorig.sandbox.node.registry import ADDRESS
from dynorig.sandbox.settings import POD_NETWORK, STATE
from dynorig.sandbox.support import containerd_version

SOCKET = Path("/run/containerd/containerd.sock")
_MIRROR = "http://{}:{}".format(*ADDRESS)
_DROP_LIMITS = """import json, sys
path = sys.argv[sys.argv.index("--bundle") + 1] + "/config.json"
spec = json.load(open(path))
spec["linux"].update(cgroupsPath=None, resources=None)
open(path, "w").write(json.dumps(spec))
"""


def containerd(node: Path, shown_to_pods: Iterable[str]) -> list[str]:
    bridge = {
        "type": "bridge",
        "bridge": "cni0",
        "isGateway": True,
        "hairpinMode": True,
        "ipam": {"type": "host-local", "subnet": POD_NETWORK, "routes": [{"dst": "0.0.0.0/0"}]},
    }
    (STATE / "cni").mkdir()
    (STATE / "cni/pods.conflist").write_text(json.dumps({"cniVersion": "1.0.0", "name": "pods", "plugins": [bridge]}))

    version = containerd_version()
    (STATE / "runc").write_text(runc_wrapper(version, node))
    (STATE / "runc").chmod(0o755)

    spec = json.loads(call("ctr", "oci", "spec"))
    spec["mounts"] += [
        _read_only("/usr"),
        # Manifests mount volumes below /usr/local, so their mount points must be creatable.
        {"destination": "/usr/local", "source": "tmpfs", "type": "tmpfs", "options": ["mode=755"]},
        *map(_read_only, shown_to_pods),
    ]
    for part, key in (("process", "rlimits"), ("linux", "cgroupsPath"), ("linux", "resources")):
        spec[part].pop(key, None)
    (STATE / "spec.json").write_text(json.dumps(spec))

    (STATE / "hosts/_default").mkdir(parents=True)
    (STATE / "hosts/_default/hosts.toml").write_text(f'[host."{_MIRROR}"]\ncapabilities = ["pull", "resolve"]\n')
    (STATE / "containerd.toml").write_text(containerd_config(version, node))
    return ["containerd", "--config", "containerd.toml"]


def _read_only(path: str) -> dict[str, object]:
    return {"destination": path, "source": path, "type": "bind", "options": ["rbind", "ro"]}


def runc_wrapper(version: tuple[int, int], node: Path) -> str:
    """Rootless runc accepts read-only cgroups as long as no limits are requested."""
    lines = ["#!/bin/sh"]
    if version >= (2, 0):
        # containerd 2 has no `disable_cgroup`.
        python = shlex.join([str(node / "bin/python3"), "-ISc", _DROP_LIMITS])
        lines.append(f'case " $* " in *" --bundle "*) {python} "$@" || exit;; esac')
    return "\n".join([*lines, f'exec {shlex.quote(str(node / "bin/runc"))} --rootless=true "$@"\n'])


def containerd_config(version: tuple[int, int], node: Path) -> str:
    """containerd 2 splits the one CRI plugin of 1.6 and 1.7 in two."""
    if version >= (2, 0):
        head = f"""version = 3
[plugins."io.containerd.cri.v1.images"]
snapshotter = "native"
pinned_images.sandbox = "{PAUSE_IMAGE}"
registry.config_path = "{STATE}/hosts"
use_local_image_pull = true
[plugins."io.containerd.cri.v1.runtime"]"""
    else:
        head = f"""version = 2
[plugins."io.containerd.grpc.v1.cri"]
containerd.snapshotter = "native"
sandbox_image = "{PAUSE_IMAGE}"
registry.mirrors."*".endpoint = ["{_MIRROR}"]
disable_cgroup = true"""
    return f"""disabled_plugins = ["io.containerd.internal.v1.opt"]
{head}
disable_apparmor = true
restrict_oom_score_adj = true
cni.bin_dir = {json.dumps(str(node / "lib/cni"), ensure_ascii=False)}
cni.conf_dir = "{STATE}/cni"
containerd.runtimes.runc.runtime_type = "io.containerd.runc.v2"
containerd.runtimes.runc.base_runtime_spec = "{STATE}/spec.json"
containerd.runtimes.runc.options.BinaryName = "{STATE}/runc"
"""
