"""What telemetry needs of a deployment: its limits under the names that the user sets, and a way to read its GPUs."""

import itertools
import re
from collections.abc import Callable
from pathlib import Path, PurePosixPath

from dynorig_components.deployment.components import Component
from dynorig_components.engines import Engine, Fact, WorkerOptions, all_engines
from dynorig_components.engines._options import config_key
from dynorig_components.engines._settings import lookup
from dynorig_components.specs.deployment import MANIFEST_KEY, ModelDeployment, WorkerGroup
from dynorig_perf.errors import Problem
from dynorig_perf.telemetry import nvidia_smi
from dynorig_perf.telemetry.samples import GroupSettings, ServerSettings, SettingNames

# Without Python or nvidia-smi there are no readings, and the hook still succeeds.
_FROM_SHELL = 'python3 -IS -c "$0" "$1" >/dev/null 2>&1 || true'


def settings_of(deployment: ModelDeployment) -> ServerSettings:
    groups = [_group_settings(group) for group in deployment.groups]
    if not deployment.dynamo:
        return ServerSettings(groups=groups)
    is_manifest = deployment.groups[0].origin.key == MANIFEST_KEY
    router = f"`--router-mode` in `{MANIFEST_KEY}`" if is_manifest else "`serving.router`"
    return ServerSettings(groups=groups, router=router)


def settings_of_any_server() -> ServerSettings:
    """For a server whose settings are not known: each engine's own flags."""

    def flags(engine: Engine) -> SettingNames:
        return _names(WorkerOptions(engine), lambda name: f"`{name}`" if engine.file_options else f"`--{name}`")

    return ServerSettings(flags={engine.name: flags(engine) for engine in all_engines()})


def sample_gpus(component: Component, group: WorkerGroup) -> None:
    """Starts the GPU reader from a postStart hook, unless there is one already or its port would open on the node.

    Only the engine's own container sees exactly its GPUs. Its command stays as it is written, and no container,
    privilege or right is added.
    """
    has_hook = component.main.get("lifecycle", {}).get("postStart")
    if not group.gpus or has_hook or component.pod.get("hostNetwork") or not (runner := _runner(component, group)):
        return
    command = [*runner, Path(nvidia_smi.__file__).read_text(encoding="utf-8"), str(_free_port(component))]
    component.main.setdefault("lifecycle", {})["postStart"] = {"exec": {"command": command}}


def _group_settings(group: WorkerGroup) -> GroupSettings:
    def written(key: str) -> str:
        found = group.locate(Problem(key, "", ""))
        return f"{found.message}in `{found.key}`" if found.message else f"`{found.key}`"

    def stated(fact: Fact) -> int | None:
        """A limit that the user set. A default can depend on the GPU, and an unread file may replace a flag."""
        is_known = group.is_readable and not group.options.unread_file and _set_option(group.options, fact)
        return group.options.count(fact) if is_known else None

    names = _names(group.options, lambda name: written(config_key(name)))
    workers = written("replicas" if group.origin.key == MANIFEST_KEY else "workers")
    return GroupSettings(
        role=group.role,
        replicas=group.replicas,
        has_one_batch=group.is_one_replica,
        max_requests=stated("max_requests"),
        max_tokens=stated("max_tokens"),
        names=names.model_copy(update={"workers": workers}),
    )


def _names(options: WorkerOptions, written: Callable[[str], str]) -> SettingNames:
    def option(*facts: Fact) -> str | None:
        known = (_set_option(options, fact) or next(iter(options.engine.options_of(fact)), None) for fact in facts)
        return next(filter(None, known), None)

    found = {
        "batch": option("max_requests"),
        "step_tokens": option("max_tokens"),
        "kv_cache": _set_option(options, "kv_size") or option("memory_fraction", "free_memory_fraction"),
    }
    return SettingNames(**{field: written(name) for field, name in found.items() if name})


def _set_option(options: WorkerOptions, fact: Fact) -> str | None:
    names = options.engine.options_of(fact)
    return next((name for name in names if lookup(options.settings, name) not in (None, "")), None)


def _free_port(component: Component) -> int:
    """A port that no flag, variable or container of the pod names. The reader would take it before its owner starts."""
    named = set(re.findall(r"\d+", str([component.fields, component.env])))
    return next(port for port in itertools.count(nvidia_smi.PORT) if str(port) not in named)


def _runner(component: Component, group: WorkerGroup) -> list[str] | None:
    """A program that the image is known to have. The kubelet kills a container whose hook cannot start."""
    program = next(iter(component.main.get("command", [])), "" if component.plain else "/bin/sh")
    name = PurePosixPath(program).name
    if name in ("sh", "bash"):
        return [program, "-c", _FROM_SHELL]
    if re.fullmatch(r"python[\d.]*", name):
        return [program, "-IS", "-c"]
    return ["/bin/sh", "-c", _FROM_SHELL] if group.options.engine.is_in(group.image) else None
