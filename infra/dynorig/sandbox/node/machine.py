"""Turns the new namespaces into a machine of the node's own, with containerd, runc and the pod network."""

import json
import os
import resource
import shlex
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path

from dynorig.sandbox.node.images import ADDRESS, PAUSE_IMAGE
from dynorig.sandbox.settings import LOGS, NODE_IP, POD_NETWORK, SERVICE_NETWORK, STATE, VOLUMES, NodeSettings
from dynorig.sandbox.support import containerd_version

SOCKET = Path("/run/containerd/containerd.sock")
_MIRROR = "http://{}:{}".format(*ADDRESS)
_DROP_LIMITS = """import json, sys
path = sys.argv[sys.argv.index("--bundle") + 1] + "/config.json"
spec = json.load(open(path))
spec["linux"].update(cgroupsPath=None, resources=None)
open(path, "w").write(json.dumps(spec))
"""


def call(*command: str | Path, stdin: str = "", keep: tuple[int, ...] = ()) -> str:
    return subprocess.run(command, input=stdin, capture_output=True, text=True, check=True, pass_fds=keep).stdout


def prepare(settings: NodeSettings) -> None:
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    needed = [settings.folder, *settings.tools.values(), sys.prefix, sys.base_prefix, __file__]
    for folder in ("/run", "/var/log", "/var/lib"):
        _cover(Path(folder), [Path(path).resolve() for path in needed])
    call("mount", "--make-rshared", "/")
    # Root in here may be root on the host, whose cgroups are not the sandbox's to change.
    for line in Path("/proc/self/mounts").read_text().splitlines():
        _, target, kind, *_ = line.split()
        if kind in ("cgroup", "cgroup2"):
            call("mount", "-o", "remount,bind,ro", target)
    for inside in (LOGS, VOLUMES):
        inside.mkdir(parents=True)
        call("mount", "--bind", Path(settings.folder, inside.name), inside)
    os.chdir(STATE)
    # No route leads out, so a pull of an unknown image fails at once.
    network = f"""link set lo up
        link add cni0 address 02:00:00:00:00:01 type bridge
        address add {NODE_IP}/16 dev cni0
        link set cni0 up
        route add {SERVICE_NETWORK} dev cni0
    """
    call("ip", "-batch", "-", stdin=network)
    Path("/proc/sys/net/ipv4/ip_forward").write_text("1")


def _cover(folder: Path, needed: list[Path]) -> None:
    """Hides a system folder under an empty one, except for the children that hold a needed path."""
    children = {folder / path.relative_to(folder).parts[0] for path in needed if folder in path.parents}
    kept = {child: os.open(child, os.O_PATH) for child in children}
    call("mount", "-t", "tmpfs", "-o", "mode=755", "none", folder)
    for child, descriptor in kept.items():
        child.mkdir()
        call("mount", "--no-canonicalize", "--rbind", f"/proc/self/fd/{descriptor}", child, keep=(descriptor,))
        os.close(descriptor)


def as_large_as(settings: NodeSettings) -> list[str]:
    """Returns a command prefix under which the kubelet sees the pool's CPUs and memory instead of the host's."""
    _, *rest = Path("/proc/meminfo").read_text().splitlines()
    memory = [f"MemTotal: {settings.memory_gi << 20} kB", *rest]
    Path("meminfo").write_text("\n".join(memory) + "\n")
    for cpu in range(settings.cpus):
        topology = Path(f"numa/node0/cpu{cpu}/topology")
        topology.mkdir(parents=True)
        (topology / "core_id").write_text(f"{cpu}\n")
        (topology / "physical_package_id").write_text("0\n")
    Path("numa/node0/meminfo").write_text("".join(f"Node 0 {line}\n" for line in memory))
    Path("numa/node0/distance").write_text("10\n")
    Path("numa/online").write_text(f"0-{settings.cpus - 1}\n")
    script = """mount --make-rslave /proc; mount --make-rslave /sys
        mount --bind meminfo /proc/meminfo
        mount --bind numa /sys/devices/system/node
        mount --bind numa/online /sys/devices/system/cpu/online
        exec "$@"
    """
    return ["unshare", "--mount", "--propagation", "unchanged", "sh", "-ec", script, "-"]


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
