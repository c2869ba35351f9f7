"""Reads a recipe's or a user's objects into a `ModelDeployment`. What cannot be determined is reported as a problem."""

import copy
import re
from collections.abc import Iterator, Sequence

from dynorig_components.deployment.components import (
    Component,
    copied_components,
    is_token_secret,
    maps_in,
    references,
    servers_in,
)
from dynorig_components.deployment.injection import injection_problems
from dynorig_components.deployment.multinode import claim_sources
from dynorig_components.deployment.weights import model_claims, read_weights
from dynorig_components.deployment.workers import Frontend, Worker, read_frontend, read_worker
from dynorig_components.engines import UNKNOWN, is_off
from dynorig_components.manifests.pods import GRAPH_LABEL, Manifest
from dynorig_components.specs.deployment import MANIFEST_KEY as KEY
from dynorig_components.specs.deployment import ModelDeployment, WorkerRole
from dynorig_components.specs.manifest import ManifestSpec
from dynorig_components.specs.serving import STACK_SECRET, VERSION_TAG_PATTERN, image_name_and_tag
from dynorig_perf.errors import Problem
from dynorig_perf.job.runtime import VOLUME

_TOKEN_VARIABLES = ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN")
# From this release on, a worker with no --disaggregation-mode registers as aggregated and never decodes for a prefill.
_STRICT_ROLES = (1, 5, 0)


def read_deployment(objects: Sequence[Manifest], spec: ManifestSpec) -> ModelDeployment:
    """Reads one graph or Deployment with at least one worker, in the form that `shapes` describes."""
    graph, config_maps = _renamed(objects, spec.name)
    is_renamed = graph["metadata"]["name"] != servers_in(objects)[0]["metadata"]["name"]
    extra_objects = claim_sources(objects, graph, f"{spec.name}-" * is_renamed)
    components = copied_components(graph)
    backend = graph["spec"].get("backendFramework", "")
    workers = [read_worker(each, config_maps, backend) for each in components if each.is_worker and each.replicas]
    frontend = next((each for each in components if each.type == "frontend"), None)
    weights = read_weights(workers, spec)
    modes = {worker.mode for worker in workers}
    groups = tuple(worker.group(_role(worker, "prefill" in modes)) for worker in workers)
    contexts = [group.context_length for group in groups if group.context_length]
    served = workers[0].served_name or (None if workers[0].options.text("served_name") else spec.model)
    repository = weights.model.repository if weights.model else spec.model
    problems = [*_commands(workers, backend), *_roles(workers, spec), *_names(workers), *_contexts(workers, spec)]
    for worker, group in zip(workers, groups, strict=True):
        problems += injection_problems(worker, group, config_maps)
    routing = read_frontend(frontend, config_maps) if frontend else Frontend()
    estimates_caches = is_off(routing.router_options.get("kv-events"))
    ports = {each.component.name: each.port for each in workers} | ({frontend.name: routing.port} if frontend else {})
    for index, component in enumerate(components):
        if spec.runtime_version and not component.plain and not image_version(component):
            fields = (
                graph["spec"]["services"][component.name] if component.alpha else graph["spec"]["components"][index]
            )
            fields.setdefault("runtimeVersionOverride", spec.runtime_version)
    return ModelDeployment(
        manifest=graph,
        config_maps=config_maps,
        extra_objects=tuple(extra_objects),
        model=served or "",
        repository=repository,
        tokenizer=weights.tokenizer.repository if weights.tokenizer else str(VOLUME / (weights.model_path or "")),
        tokenizer_revision=weights.tokenizer.revision if weights.tokenizer else "main",
        context_length=min([*contexts, *filter(None, [spec.context_length])], default=None),
        groups=groups,
        checkpoints=tuple(weights.checkpoints(for_benchmark=True)),
        served_checkpoints=tuple(weights.checkpoints(for_benchmark=False)),
        weights=({repository: weights.file} if repository else {})
        | {each.repository: None for each in weights.drafts if each.repository != repository},
        images=tuple(dict.fromkeys(_images(sorted(components, key=lambda each: each is not frontend)))),
        start_timeout_minutes=spec.start_timeout_minutes,
        frontend=frontend.name if frontend else None,
        frontend_replicas=frontend.replicas if frontend else 0,
        ports={name: port for name, port in ports.items() if port},
        router=routing.router,
        router_options=routing.router_options,
        router_knows_caches=estimates_caches or any(worker.options.is_on("kv_events") for worker in workers),
        model_folders=tuple(dict.fromkeys([*weights.volume_folders, *weights.draft_folders])),
        draft_folders=tuple(dict.fromkeys(weights.draft_folders)),
        folders_without_source=tuple(folder for folder, source in weights.sources.items() if not source),
        foreign_folders=tuple(dict.fromkeys(weights.foreign_folders)),
        claims=model_claims(workers),
        token_secrets=frozenset(_token_secrets(graph)),
        secret_keys=frozenset(
            reference["key"]
            for reference, key in references(graph["spec"], "Secret")
            if reference[key] == STACK_SECRET and "key" in reference
        ),
        trusts_tokenizer_code=weights.tokenizer_is_engines and workers[0].options.is_on("trusts_code"),
        faked_acceptance=tuple(dict.fromkeys(name for worker in workers for name in worker.faked_acceptance())),
        complete=bool(served) and all(each.gpus_are_known for each in workers) and modes <= {None, "prefill", "decode"},
        problems=tuple(dict.fromkeys([*problems, *weights.problems])),
    )


def image_version(component: Component) -> tuple[int, ...] | None:
    """Returns the Dynamo release that the operator reads from the image's tag or from `runtimeVersionOverride`."""
    _, tag = image_name_and_tag(component.main.get("image", ""))
    version = str(component.fields.get("runtimeVersionOverride") or tag)
    match = re.fullmatch(VERSION_TAG_PATTERN, version)
    return tuple(map(int, match.groups()[:3])) if match else None


def _renamed(objects: Sequence[Manifest], name: str) -> tuple[Manifest, dict[str, dict[str, str]]]:
    """Copies the graph and its ConfigMaps. A new `name` goes on both, so that they can run beside the original."""
    graph = copy.deepcopy(servers_in(objects)[0])
    config_maps = {each["metadata"]["name"]: each.get("data", {}) for each in objects if each["kind"] == "ConfigMap"}
    if name in ("", original := graph["metadata"]["name"]):
        return graph, config_maps
    graph["metadata"]["name"] = name
    for reference, key in references(graph["spec"], "ConfigMap"):
        if reference[key] in config_maps:
            reference[key] = f"{name}-{reference[key]}"
    for selector in maps_in(graph["spec"]):
        if selector.get(GRAPH_LABEL) == original:
            selector[GRAPH_LABEL] = name
        if selector.get("key") == GRAPH_LABEL and isinstance(selector.get("values"), list):
            selector["values"] = [name if value == original else value for value in selector["values"]]
    return graph, {f"{name}-{key}": data for key, data in config_maps.items()}


def _images(components: Sequence[Component]) -> Iterator[str]:
    return (each["image"] for component in components for each in component.containers if each.get("image"))


def _token_secrets(graph: Manifest) -> Iterator[str]:
    """Yields the Secrets that hold the token: their name says so, or they fill a token variable."""
    for reference, key in references(graph["spec"], "Secret"):
        if is_token_secret(reference[key]):
            yield reference[key]
    for component in copied_components(graph):
        for name in _TOKEN_VARIABLES:
            secret = component.env.get(name, {}).get("valueFrom", {}).get("secretKeyRef")
            if secret and secret["name"] != STACK_SECRET:
                yield secret["name"]


def _role(worker: Worker, disaggregated: bool) -> WorkerRole:
    if worker.mode == "prefill":
        return "prefill"
    return "decode" if disaggregated or (worker.mode == "decode" and not worker.unreadable) else "aggregated"


def _commands(workers: Sequence[Worker], backend: str) -> Iterator[Problem]:
    for worker in workers:
        name, options = worker.component.name, worker.options
        if worker.unreadable:
            message = f"cannot read the command of {name}: {worker.unreadable}."
            remedy = "Its role is taken from its type. A draft model or faked acceptance would go unnoticed."
            yield Problem(KEY, message, remedy, warning=True)
        if options.hidden_flags:
            message = f"has an argument of {name} that only a run could tell, and it may hold flags."
            yield Problem(KEY, message, "If it is a variable, set it in the container's env.", warning=True)
        if options.invalid_file:
            message = f"gives {name} the file {options.invalid_file}, which is not a valid YAML map."
            yield Problem(KEY, message, "Correct it in its ConfigMap.")
        if options.unread_file:
            mount = worker.component.mount_of(options.unread_file)
            absent = bool(mount and "configMap" in mount.volume)
            path = options.unread_file.replace(UNKNOWN, "...")
            message = f"gives {name} the file {path}, which is in no ConfigMap of the manifest."
            yield Problem(KEY, message, "Add it, so that dynorig can read its settings.", warning=not absent)
    engines = sorted({backend, *(worker.options.engine.name for worker in workers)} - {""})
    if len(engines) > 1:
        yield Problem(KEY, f"mixes the engines {' and '.join(engines)}.", "Use one, also in backendFramework.")


def _roles(workers: Sequence[Worker], spec: ManifestSpec) -> Iterator[Problem]:
    modes = {worker.mode for worker in workers}
    for worker in workers:
        name, mode = worker.component.name, worker.mode
        if mode not in (None, "prefill", "decode"):
            stated = "that only a run could tell" if UNKNOWN in str(mode) else f"`{mode}`"
            message = f"gives {name} a --disaggregation-mode {stated}."
            yield Problem(KEY, message, "dynorig runs aggregated, prefill and decode workers only.")
        elif mode is None and "prefill" in modes:
            version = image_version(worker.component) or tuple(map(int, (spec.runtime_version or "0").split(".")))
            message = (
                f"has a prefill worker, but {name} has no --disaggregation-mode. It decodes only before Dynamo 1.5."
            )
            yield Problem(KEY, message, "Add `--disaggregation-mode decode`.", warning=version < _STRICT_ROLES)
    if modes == {"prefill"} or (
        "prefill" not in modes and any(w.mode == "decode" and not w.unreadable for w in workers)
    ):
        present, absent = ("prefill", "decode") if "prefill" in modes else ("decode", "prefill")
        message = f"has a {present} worker and no {absent} worker, so the frontend would never serve the model."
        yield Problem(KEY, message, f"Add a {absent} worker, or remove --disaggregation-mode.")


def _names(workers: Sequence[Worker]) -> Iterator[Problem]:
    names = {worker.served_name for worker in workers}
    if any(worker.options.text("served_name") and not worker.served_name for worker in workers):
        remedy = "Write --served-model-name in the file, or fill its variable with serving.manifestValues."
        yield Problem(KEY, "cannot tell the served model name.", remedy)
    elif len(names - {None}) > 1:
        message = f"serves several names: {', '.join(sorted(filter(None, names)))}."
        yield Problem(KEY, message, "Give every worker the same --served-model-name.")


def _contexts(workers: Sequence[Worker], spec: ManifestSpec) -> Iterator[Problem]:
    key = "serving.contextLength"
    hidden = next((worker.component.name for worker in workers if worker.context_is_hidden), None)
    contexts = [worker.options.count("context") or 0 for worker in workers]
    if hidden and not spec.context_length:
        yield Problem(key, f"is not set, and dynorig cannot tell the context of {hidden}.", "Set it.")
    elif spec.context_length and all(contexts) and spec.context_length != min(contexts):
        message = f"is {spec.context_length:,}, but the workers take {min(contexts):,}."
        yield Problem(key, message, "The workers are deployed as written: change it there, or remove this key.")
