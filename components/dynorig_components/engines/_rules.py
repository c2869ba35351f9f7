"""Offline rules that apply to more than one engine."""

import re
from collections.abc import Collection, Iterator, Mapping

from pydantic.alias_generators import to_camel

from dynorig_components.engines import ENGINES, engine_for, engine_named
from dynorig_components.engines._flags import Flags, args_problems, form_problems
from dynorig_components.engines._options import config_key, option_problems, shown
from dynorig_components.engines._settings import Settings, lookup, number, repositories
from dynorig_components.specs.serving import VERSION_TAG_PATTERN, ServingSpec, image_name_and_tag
from dynorig_perf.errors import Problem

SET_MODEL = "Set serving.model and serving.revision instead."
SET_GPUS = "Set serving.gpusPerWorker instead: each worker's GPUs form one tensor-parallel group."
SET_CONTEXT = "Set serving.contextLength instead."
SET_KV_EVENTS = "Set serving.kvEvents instead."
SET_TOKEN = "Use the secret dynorig:hfToken, or HF_TOKEN in your environment."
SET_BY_DYNORIG = "Remove it: the probes and the benchmark rely on dynorig's own setting."
SET_BY_FRONTEND = "Remove it: Dynamo's frontend serves HTTP, not the worker."
OTHER_ROLES = {
    "disaggregation-mode": "Set serving.prefill instead. One role without the other never serves a request.",
    **dict.fromkeys(
        ("classify-worker", "embedding-worker", "headless", "image-diffusion-worker", "video-generation-worker"),
        "Remove it: such a worker answers no chat request.",
    ),
    **dict.fromkeys(("encode-endpoint", "route-to-encoder"), "Remove it: a recipe has no encode worker."),
    **dict.fromkeys(("discovery-backend", "namespace"), "Remove it: the frontend would not find the worker."),
}
"""Flags that take a worker out of the deployment that the recipe describes, each with its remedy."""


def is_gemma_4(serving: ServingSpec) -> bool:
    return "gemma-4" in serving.model.lower()


def common_problems(serving: ServingSpec) -> Iterator[Problem]:
    yield from form_problems(serving.args)
    yield from _image_problems(serving)
    if serving.kv_events and not serving.dynamo:
        yield Problem("serving.kvEvents", "is true, but only Dynamo's router reads the events.", "Set it to false.")
    for key, value in (("router", serving.router), ("runtime_version", serving.runtime_version)):
        if value and key in serving.model_fields_set and not serving.dynamo:
            message = f"is {value}, which has no effect, because serving.dynamo is false."
            yield Problem(f"serving.{to_camel(key)}", message, "Set it to null, or serve with Dynamo.", warning=True)
    if serving.prefill and not serving.dynamo:
        message = "is set, but only Dynamo routes a request through two workers."
        yield Problem("serving.prefill", message, "Remove it, or use a Dynamo image with serving.dynamo true.")
    if serving.model_path and serving.revision != "main":
        message = "is set, but serving.modelPath serves a folder as it is."
        yield Problem("serving.revision", message, "Set one of the two to null.")
    for variable in ("HF_HOME", "HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"):
        if variable in serving.env:
            message = "would hide the downloaded model, so that each worker fetches it again with its GPUs on."
            yield Problem(f"serving.env.{variable}", message, "Remove it.")
    if "POD_UID" in serving.env:
        yield Problem("serving.env.POD_UID", "is already set to the pod's own uid.", "Remove it.")


def _image_problems(serving: ServingSpec) -> Iterator[Problem]:
    name, _ = image_name_and_tag(serving.image)
    images = engine_for(serving).IMAGES
    if name in images.names:
        if serving.dynamo and images.dynamo and name != image_name_and_tag(images.dynamo)[0]:
            remedy = f"Set serving.dynamo to false, or use {images.dynamo}."
            yield Problem("serving.image", f"{serving.image} has no Dynamo in it.", remedy)
    elif owner := next((engine for engine in ENGINES if name in engine_named(engine).IMAGES.names), None):
        message = f"{serving.image} holds {owner}, but serving.engine is {serving.engine}."
        example = images.dynamo if serving.dynamo else images.plain
        other = f"an image such as {example}" if example else f"an image with {serving.engine}"
        yield Problem("serving.image", message, f"Use {other}, or set serving.engine to {owner}.")


def dynamo_problems(serving: ServingSpec) -> Iterator[Problem]:
    _, tag = image_name_and_tag(serving.image)
    if not serving.runtime_version and not re.fullmatch(VERSION_TAG_PATTERN, tag):
        message = f"is not set, and Dynamo's operator can read no version from the tag of {serving.image}."
        yield Problem("serving.runtimeVersion", message, "Set it to the image's Dynamo version, such as 1.5.0.")
    if serving.kv_events and not engine_for(serving).prefix_caching(serving):
        message = "is true, but the engine's prefix cache is off, so it has no events to send."
        yield Problem("serving.kvEvents", message, "Turn the cache on, or the events off.")
    elif serving.kv_events and serving.router != "kv":
        message = f"is true, but the {serving.router} router does not read the events."
        yield Problem("serving.kvEvents", message, "Set serving.router to kv.", warning=True)


def tensor_parallel_problems(serving: ServingSpec) -> Iterator[Problem]:
    """For the engines that load a whole repository and split it over the worker's GPUs."""
    if serving.model_file:
        message = f"is set, but {serving.engine} loads a whole repository."
        yield Problem("serving.modelFile", message, "Remove it, or use the engine llamacpp.")
    if serving.gpus_per_worker.bit_count() > 1:
        message = f"is {serving.gpus_per_worker}, and it must divide the model's attention heads."
        yield Problem("serving.gpusPerWorker", message, "For most models use 1, 2, 4 or 8.", warning=True)


def flag_problems(
    flags: Flags, reserved: Mapping[str, str], derived: Settings, *, configured: Collection[str], complete: bool
) -> Iterator[Problem]:
    """Checks `engineConfig` and `args`. The three functions that it calls explain the arguments."""
    free = {name: value for name, value in flags.in_config.items() if name not in reserved}
    yield from reserved_problems(flags.in_config, reserved, derived)
    yield from option_problems(free, flags.options, complete=complete)
    yield from args_problems(
        flags.in_args, flags.options, reserved=reserved, configured=[*configured, *flags.in_config]
    )


def reserved_problems(given: Settings, reserved: Mapping[str, str], derived: Settings) -> Iterator[Problem]:
    """A key that dynorig derives may be repeated, as in a pasted engine file, but not contradicted."""
    for name, remedy in reserved.items():
        if name not in given:
            continue
        if name not in derived:
            yield Problem(config_key(name), "cannot be set here.", remedy)
        elif str(given[name]) != str(derived[name]):
            message = f"is {shown(given[name])}, but the other settings make it {shown(derived[name])}."
            yield Problem(config_key(name), message, remedy)


def range_problems(settings: Settings, minimums: Mapping[str, int], fraction: str | None = None) -> Iterator[Problem]:
    for name, minimum in minimums.items():
        if (value := number(lookup(settings, name))) is not None and value < minimum:
            yield Problem(config_key(name), f"is {value:g}.", f"Use {minimum} or more.")
    if fraction and (value := number(lookup(settings, fraction))) is not None and not 0 < value <= 1:
        yield Problem(config_key(fraction), f"is {value:g}.", "Use a share above 0 and at most 1, such as 0.85.")


def draft_problems(settings: Settings, *names: str) -> Iterator[Problem]:
    for name in names:
        if (draft := lookup(settings, name)) is not None and not repositories(draft):
            message = f"is {shown(draft)}, which is not a Hugging Face repository, so dynorig does not download it."
            yield Problem(config_key(name), message, "Write it as owner/name, or put it on the volume.", warning=True)
