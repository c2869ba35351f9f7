"""Whether this machine can run the sandbox. As a program, it installs the distribution packages that are missing."""

import os
import platform
import pwd
import re
import shutil
import subprocess
import sys
from pathlib import Path

from dynorig_perf.errors import RunError

INSTEAD = (
    "Run dynorig in a Linux virtual machine, or point a stack at a cluster of your own (`cluster: {kind: existing}`). "
    "`dynorig check`, `render`, `preview`, `analyze` and `report` need no sandbox."
)
OLDEST_CONTAINERD = (1, 6)
FEWEST_SUBORDINATE_IDS = 65535
_SYSTEM_FOLDERS = ("/usr/sbin", "/usr/bin", "/usr/local/bin", "/usr/libexec/catatonit", "/usr/libexec/podman")
_PACKAGE_OF = {
    "containerd": "containerd",
    "ctr": "containerd",
    "nft": "nftables",
    "ip": "iproute2",
    "catatonit": "catatonit",
}
_NAMESPACE_SWITCHES = (
    ("user.max_user_namespaces", "0", "15000", "User namespaces are turned off"),
    ("kernel.unprivileged_userns_clone", "0", "1", "User namespaces are turned off for plain users"),
    ("kernel.apparmor_restrict_unprivileged_userns", "1", "0", "AppArmor restricts user namespaces"),
)


def search_path() -> str:
    """PATH, with the folders that a plain user's may lack."""
    return os.pathsep.join([*os.get_exec_path(), *_SYSTEM_FOLDERS])


def program(name: str) -> str:
    return shutil.which(name, path=search_path()) or name


def missing_packages() -> list[str]:
    """Returns their Debian and Ubuntu names."""
    wanted = _PACKAGE_OF | ({"newuidmap": "uidmap"} if os.geteuid() else {})
    return sorted({package for name, package in wanted.items() if not shutil.which(name, path=search_path())})


def containerd_version() -> tuple[int, int]:
    banner = subprocess.run([program("containerd"), "--version"], capture_output=True, text=True).stdout
    found = re.search(r" v?(\d+)\.(\d+)\.", banner)
    return (int(found[1]), int(found[2])) if found else (0, 0)


def require_support(root: Path = Path("/")) -> None:
    """Raises RunError with the reason and the fix, unless the sandbox can run here."""
    if (system := platform.system()) != "Linux":
        name = "macOS" if system == "Darwin" else system
        raise RunError(f"The sandbox needs Linux namespaces, which {name} lacks. {INSTEAD}")
    plain_user = os.geteuid() != 0
    for key, blocking, allowing, reason in _NAMESPACE_SWITCHES:
        if (plain_user or key.startswith("user.")) and _read(root / "proc/sys" / key.replace(".", "/")) == blocking:
            raise RunError(
                f"{reason} here, and the sandbox needs them. "
                f"Allow them with `sudo sysctl -w {key}={allowing}`. Or: {INSTEAD}"
            )
    if missing := missing_packages():
        raise RunError(
            f"The sandbox needs these packages: {', '.join(missing)}. Run `make setup`, or "
            f"`sudo apt-get update && sudo apt-get install {' '.join(missing)}`, or your distribution's equivalent."
        )
    if plain_user:
        _require_subordinate_ids(root)
    if (version := containerd_version()) < OLDEST_CONTAINERD:
        raise RunError(
            f"The sandbox needs containerd 1.6 or later, and {program('containerd')} is {version[0]}.{version[1]}. "
            "Install a newer one."
        )


def _require_subordinate_ids(root: Path) -> None:
    uid = os.geteuid()
    try:
        user = pwd.getpwuid(uid).pw_name
    except KeyError:
        user = str(uid)
    for name in ("subuid", "subgid"):
        counts = re.findall(rf"^(?:{re.escape(user)}|{uid}):\d+:(\d+)$", _read(root / "etc" / name), re.MULTILINE)
        if not counts or int(counts[0]) < FEWEST_SUBORDINATE_IDS:
            raise RunError(
                f"The sandbox runs pods under several user ids, and /etc/{name} gives {user} no range of 65,536. "
                f"Add one that no other user has: `sudo usermod --add-subuids 100000-165535 "
                f"--add-subgids 100000-165535 {user}`."
            )


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""


def main() -> int:
    if platform.system() != "Linux":
        print(f"The sandbox runs only on Linux, so there is nothing to install for it. {INSTEAD}", file=sys.stderr)
        return 0
    missing = missing_packages()
    if not missing:
        return 0
    names = " ".join(missing)
    sudo = ["sudo"] if os.geteuid() else []
    if not all(shutil.which(needed) for needed in [*sudo, "apt-get"]):
        print(f"To use the sandbox, install these packages (as Debian names them) as root: {names}", file=sys.stderr)
        return 0
    print(f"Installing the sandbox's packages with {'sudo ' if sudo else ''}apt-get: {names}", file=sys.stderr)
    apt = [*sudo, "env", "DEBIAN_FRONTEND=noninteractive", "apt-get", "-qq", "-o", "DPkg::Lock::Timeout=300"]
    # One broken source fails the update, though the others may have all that is needed.
    subprocess.run([*apt, "update"], stdout=sys.stderr)
    if subprocess.run([*apt, "install", "--yes", "--no-install-recommends", *missing], stdout=sys.stderr).returncode:
        print(f"That failed. Install them by hand: sudo apt-get install {names}", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
