"""The limits that a diagnosis needs, and the names under which the user would raise them."""

from collections.abc import Callable

from dynorig_components.engines import Engine, Fact, WorkerOptions, all_engines
from dynorig_components.engines._options import config_key
from dynorig_components.engines._settings import lookup
from dynorig_components.specs.deployment import MANIFEST_KEY, ModelDeployment, WorkerGroup
from dynorig_perf.errors import Problem
from dynorig_perf.telemetry.settings import GroupSettings, ServerSettings, SettingNames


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


def _group_settings(group: WorkerGroup) -> GroupSettings:
    def written(key: str) -> str:
        found = group.locate(Problem(key, "", ""))
        return f"{found.message}in `{found.key}`" if found.message else f"`{found.key}`"

    def stated(fact: Fact) -> int | None:
        """An engine's real default can depend on its GPU, and a file that was not read may replace a flag."""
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
