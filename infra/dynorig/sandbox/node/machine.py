"""Turns the new namespaces into a machine of the node's own."""

import os
import resource
import subprocess
import sys
from pathlib import Path

from dynorig.sandbox.settings import LOGS, NODE_IP, SERVICE_NETWORK, STATE, VOLUMES, NodeSettings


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
