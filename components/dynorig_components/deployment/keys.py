"""Checks that a recipe's `serving` keys can be rendered as they are meant. The workers' own rules come after."""

import json
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from pydantic.alias_generators import to_camel

from dynorig_components.deployment.components import SYSTEM_PORT
from dynorig_components.deployment.workers import router_options
from dynorig_components.engines import (
    SET_BY_DYNORIG,
    SET_NODES,
    Engine,
    args_settings,
    config_settings,
    engine_named,
    form_problems,
    is_on,
    known_options,
    other_parallel_sizes,
    settings_in,
    shown,
)
from dynorig_components.specs.deployment import ModelDeployment, Origin, WorkerGroup
from dynorig_components.specs.manifest import ManifestSpec
from dynorig_components.specs.serving import FrontendSpec, ServingSpec
from dynorig_components.suggestions import TYPO, closest
from dynorig_perf.errors import Problem

_MODEL_SPECIFIC = re.compile(r"[\w-]*(?:tool.call.parser|reasoning.parser|jinja.template|chat.template)\b")
_FRONTEND_RESERVED = {
    "router-mode": "Set serving.router instead.",
    **dict.fromkeys(
        ("http-host", "http-port", "tls-cert-path", "tls-key-path", "kserve-grpc-server", "model-name", "model-path"),
        SET_BY_DYNORIG,
    ),
    **dict.fromkeys(
        ("discovery-backend", "namespace", "namespace-prefix"), "Remove it: the frontend would not find the workers."
    ),
}
"""By flag, the remedy. Each also has a variable: DYN_ and its name."""


def origin_of(serving: ServingSpec) -> Origin:
    """Returns where the options of one worker group are written. `serving` holds that group's keys."""
    engine = engine_named(serving.engine)
    in_args = frozenset(args_settings(engine, serving))
    in_config = frozenset(name.partition(".")[0] for name in config_settings(engine, serving))
    return Origin("serving.prefill" if serving.role == "prefill" else "serving", in_config - in_args, in_args)


def key_problems(groups: Sequence[tuple[ServingSpec, WorkerGroup]]) -> list[Problem]:
    """Checks each worker group's keys. A problem that prefill workers inherit is reported under `serving`."""
    found: dict[Problem, Problem] = {}
    for serving, group in groups:
        own = (*_dynamo(serving, group), *_gpus(serving), *_model(serving), *_variables(serving), *_options(serving))
        for problem in own:
            found[problem] = replace(problem, key=group.setting(problem.key))
    serving = groups[-1][0]
    of_frontend = _frontend(serving) if serving.dynamo else ()
    return [*found.values(), *(replace(each, key=f"serving.frontend.{each.key}") for each in of_frontend)]


def kept_from_other_model(
    serving: ServingSpec | ManifestSpec, deployment: ModelDeployment, overrides: Mapping[str, object]
) -> Iterator[Problem]:
    """Warns of the recipe's keys that were written for its own model, if a stack replaces that model."""
    if not isinstance(serving, ServingSpec) or "serving.model" not in overrides:
        return
    changed = json.dumps(overrides)
    kept = [f"the draft model {name}" for name in list(deployment.weights)[1:] if name not in changed]
    flags = " ".join([*serving.engine_config, *serving.args])
    kept += [flag.lstrip("-") for flag in _MODEL_SPECIFIC.findall(flags) if flag.lstrip("-") not in changed]
    for key, words, value in (
        ("revision", "the revision", None if serving.revision == "main" else serving.revision),
        ("tokenizer", "the tokenizer", serving.tokenizer),
        ("modelPath", "the weights in", serving.model_path),
    ):
        if value and f"serving.{key}" not in overrides:
            kept.append(f"{words} {value}")
    if kept:
        yield Problem(
            "serving.model",
            f"is not the recipe's model, but these settings for that model remain: {', '.join(kept)}.",
            f"Change those that do not suit it, or start from `dynorig init NAME --model {serving.model}`.",
            warning=True,
        )


def _dynamo(serving: ServingSpec, group: WorkerGroup) -> Iterator[Problem]:
    if serving.dynamo and not group.options.dynamo:
        yield Problem("dynamo", f"is true, but {serving.engine} is not a Dynamo backend.", "Set it to false.")
    elif group.options.dynamo and not serving.dynamo:
        yield Problem("dynamo", f"is false, but {serving.engine} runs only as a Dynamo worker.", "Set it to true.")
    elif not serving.dynamo:
        if serving.kv_events:
            yield Problem("kvEvents", "is true, but only Dynamo's router reads the events.", "Set it to false.")
        if serving.frontend != FrontendSpec():
            yield Problem("frontend", "is set, but only Dynamo has a frontend.", "Remove it, or serve with Dynamo.")
        if serving.nodes_per_worker > 1:
            message = f"is {serving.nodes_per_worker}, but only Dynamo's operator joins pods into one worker."
            yield Problem("nodesPerWorker", message, "Set it to 1, or serve with Dynamo.")
        if serving.prefill:
            message = "is set, but only Dynamo routes a request through two workers."
            yield Problem("prefill", message, "Remove it, or use a Dynamo image with serving.dynamo true.")
        for key, value in (("router", serving.router), ("runtime_version", serving.runtime_version)):
            if value and key in serving.model_fields_set:
                message = f"is {value}, which has no effect, because serving.dynamo is false."
                yield Problem(to_camel(key), message, "Set it to null, or serve with Dynamo.", warning=True)
    elif serving.kv_events and not group.options.prefix_caching:
        message = "is true, but the engine's prefix cache is off, so it has no events to send."
        yield Problem("kvEvents", message, "Turn the cache on, or the events off.")
    elif serving.kv_events and serving.router != "kv":
        message = f"is true, but the {serving.router} router does not read the events."
        yield Problem("kvEvents", message, "Set serving.router to kv.", warning=True)


def _gpus(serving: ServingSpec) -> Iterator[Problem]:
    gpus, nodes = serving.gpus_per_worker, serving.nodes_per_worker
    sizes = other_parallel_sizes(engine_named(serving.engine), serving)
    if nodes > 1 and (gpus % nodes or not gpus):
        message = f"is {gpus}, which cannot be shared evenly by nodesPerWorker, {nodes}."
        yield Problem("gpusPerWorker", message, "Give the GPUs of all the worker's nodes together.")
    elif gpus > (ways := math.prod(sizes.values())) and gpus % ways:
        terms = " x ".join(f"{name} {size}" for name, size in sizes.items())
        yield Problem("gpusPerWorker", f"is {gpus}, which {terms} does not divide.", f"Use a multiple of {ways}.")


def _model(serving: ServingSpec) -> Iterator[Problem]:
    file = serving.model_file or ""
    if serving.model_path and serving.revision != "main":
        message = "is set, but serving.modelPath serves a folder as it is."
        yield Problem("revision", message, "Set one of the two to null.")
    if not engine_named(serving.engine).loads_gguf:
        if file:
            message = f"is set, but {serving.engine} loads a whole repository."
            yield Problem("modelFile", message, "Remove it, or use the engine llamacpp.")
    elif not re.fullmatch(r"(\w[\w.+-]*/)*\w[\w.+-]*\.gguf", file):
        message = f"is {shown(serving.model_file)}, but {serving.engine} loads one GGUF file."
        yield Problem("modelFile", message, "Give its path in the repository, such as model-Q4_K_M.gguf.")
    elif re.search(r"-(?!00001)\d{5}-of-\d{5}\.gguf$", file):
        yield Problem("modelFile", "is a later part of a split model.", "Name the part numbered 00001.")


def _variables(serving: ServingSpec) -> Iterator[Problem]:
    for section, names in (("env", serving.env), ("secretEnv", serving.secret_env)):
        for name in names:
            key = f"{section}.{name}"
            if section == "secretEnv" and name in serving.env:
                yield Problem(key, "is also in serving.env.", "Set it in one place.")
            elif name == "DYN_SYSTEM_PORT" and serving.env.get(name) != str(SYSTEM_PORT):
                yield Problem(key, f"would move the port from {SYSTEM_PORT}, where the probes are sent.", "Remove it.")
            else:
                yield from _variable(name, key)


def _variable(name: str, key: str) -> Iterator[Problem]:
    if name in ("HF_HOME", "HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"):
        message = "would hide the downloaded model, so that each pod fetches it again with the GPUs on."
        yield Problem(key, message, "Remove it.")
    elif name == "POD_UID":
        yield Problem(key, "is already set to the pod's own uid.", "Remove it.")
    elif not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
        remedy = "Use letters, digits and underscores, and start with no digit."
        yield Problem(key, "is not the name of an environment variable.", remedy)


def _frontend(serving: ServingSpec) -> Iterator[Problem]:
    """Checks the frontend's keys. The problems' keys start below `serving.frontend`."""
    frontend = serving.frontend
    reserved = {f"DYN_{flag.upper().replace('-', '_')}": remedy for flag, remedy in _FRONTEND_RESERVED.items()}
    for name in frontend.env:
        if name in reserved:
            yield Problem(f"env.{name}", "cannot be set here.", reserved[name])
        yield from _variable(name, f"env.{name}")
    yield from _frontend_args(frontend.args)
    synced = is_on(router_options(settings_in(frontend.args), frontend.env).get("replica-sync"))
    if frontend.replicas > 1 and serving.router == "kv" and not synced:
        message = f"is {frontend.replicas}, and each kv router counts only the load that it sent itself."
        remedy = "Add --router-replica-sync to serving.frontend.args."
        yield Problem("replicas", message, remedy, warning=True)


def _frontend_args(args: Sequence[str]) -> Iterator[Problem]:
    """Checks the frontend's flags. Another release may know more of them, so only a typo is an error."""
    flags, known = settings_in(args), known_options("dynamo-frontend")
    # With an engine's chat processor, the frontend takes that engine's flags too.
    is_open = "--dyn-chat-processor" in flags
    if malformed := _form(args, Engine(name="the frontend", underscores=is_open)):
        yield from malformed
        return
    for flag in flags:
        name = flag.lstrip("-").removeprefix("no-")
        if name in _FRONTEND_RESERVED:
            yield Problem("args", f"has {flag}, which cannot be set here.", _FRONTEND_RESERVED[name])
        elif name not in known and not is_open:
            typo = closest(name, known, TYPO)
            remedy = f"Did you mean --{typo}?" if typo else "Check that the image's version takes it."
            yield Problem("args", f"has {flag}, which is not a known flag of the frontend.", remedy, warning=not typo)


def _options(serving: ServingSpec) -> Iterator[Problem]:
    """Finds options that are dynorig's to set. `engineConfig`, as a pasted file, may repeat a derived value."""
    engine = engine_named(serving.engine)
    reserved, derived = engine.reserved(serving), engine.launch(serving).derived
    in_config = config_settings(engine, serving)
    for name in filter(reserved.__contains__, in_config):
        value = derived.get(name, serving.nodes_per_worker if reserved[name] == SET_NODES else None)
        if value is None:
            yield Problem(f"engineConfig.{name}", "cannot be set here.", reserved[name])
        elif str(in_config[name]) != str(value):
            message = f"is {shown(in_config[name])}, but the other settings make it {shown(value)}."
            yield Problem(f"engineConfig.{name}", message, reserved[name])
    yield from _form(serving.args, engine)
    for name in args_settings(engine, serving):
        if name in reserved:
            yield Problem("args", f"has --{name}, which cannot be set here.", reserved[name])
        elif name in in_config and not engine.file_options:
            yield Problem("args", f"has --{name}, which serving.engineConfig sets too.", "Set it in one place.")


def _form(args: Sequence[str], engine: Engine) -> list[Problem]:
    """Checks that `args` are flags with their values."""
    malformed = list(form_problems(args, engine))
    if malformed or not args or settings_in(args[:1]):
        return malformed
    remedy = "List only flags and their values. dynorig writes the rest of the command."
    return [Problem("args", f"starts with {shown(args[0])}, which is not a flag.", remedy)]
