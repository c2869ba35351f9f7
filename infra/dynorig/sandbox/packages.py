"""`python -m dynorig.sandbox.packages` installs the distribution packages that the sandbox lacks."""

import os
import platform
import shutil
import subprocess
import sys

from dynorig.sandbox.support import INSTEAD, missing_packages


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
