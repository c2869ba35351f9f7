"""The Unix socket through which a running sandbox takes commands."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def control_address(folder: Path) -> Iterator[str]:
    """A socket's path may have 107 bytes, so this one goes through a descriptor of its folder."""
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        yield f"/proc/self/fd/{descriptor}/control.sock"
    finally:
        os.close(descriptor)
