"""Where dynorig keeps what is neither the user's nor a cache."""

import hashlib
import os
from pathlib import Path


def state_home() -> Path:
    home = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state") / "dynorig"
    home.mkdir(parents=True, exist_ok=True, mode=0o700)
    return home


def kept_sandboxes(root: Path) -> Path:
    """Holds a folder for each stack of a project whose sandbox stays up between commands."""
    return state_home() / "sandboxes" / hashlib.sha256(bytes(root)).hexdigest()[:12]
