"""`python -m dynorig.tools.conda_forge PREFIX SPEC...` installs packages from conda-forge."""

import asyncio
import os
import sys

import rattler


async def install(prefix: str, specs: list[str]) -> None:
    records = await rattler.solve(["conda-forge"], specs, virtual_packages=rattler.VirtualPackage.detect())
    await rattler.install(records, prefix, show_progress=False, execute_link_scripts=False)


if __name__ == "__main__":
    try:
        asyncio.run(install(sys.argv[1], sys.argv[2:]))
    except Exception as error:  # rattler's errors share no base class
        sys.exit(str(error))
    # rattler's threads can crash an interpreter that is shutting down.
    os._exit(0)
