"""Lets the benchmark Job read a worker's GPUs.

Only the engine's own container sees exactly its GPUs, so a postStart hook starts the reader there. The command stays as
it is written, and no container, privilege or right is added.
"""

import re
from pathlib import Path, PurePosixPath

from dynorig_components.deployment.components import Component
from dynorig_components.specs.deployment import WorkerGroup
from dynorig_perf.telemetry import nvidia_smi

# Without Python or nvidia-smi there are no readings, and the hook still succeeds.
_FROM_SHELL = 'python3 -IS -c "$0" "$1" >/dev/null 2>&1 || true'


def sample_gpus(component: Component, group: WorkerGroup) -> None:
    """Adds nothing where the container has its own hook, or where the port would be opened on the node."""
    has_hook = component.main.get("lifecycle", {}).get("postStart")
    if not group.gpus or has_hook or component.pod.get("hostNetwork") or not (runner := _runner(component, group)):
        return
    command = [*runner, Path(nvidia_smi.__file__).read_text(encoding="utf-8"), str(nvidia_smi.PORT)]
    component.main.setdefault("lifecycle", {})["postStart"] = {"exec": {"command": command}}


def _runner(component: Component, group: WorkerGroup) -> list[str] | None:
    """A program that the image is known to have. The kubelet kills a container whose hook cannot start."""
    program = next(iter(component.main.get("command", [])), "" if component.plain else "/bin/sh")
    name = PurePosixPath(program).name
    if name in ("sh", "bash"):
        return [program, "-c", _FROM_SHELL]
    if re.fullmatch(r"python[\d.]*", name):
        return [program, "-IS", "-c"]
    return ["/bin/sh", "-c", _FROM_SHELL] if group.options.engine.is_in(group.image) else None
