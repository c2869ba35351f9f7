"""A recipe for a Hugging Face model: Dynamo and vLLM, on the cheapest instance type that holds it."""

import math
import tempfile
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from dynorig.config.facts import instances
from dynorig.scaffold.draft import FEWEST_CPUS, Draft, first_benchmark, region_of
from dynorig.scaffold.model_config import facts_from_config
from dynorig_components.kv_cache import WORKING_BYTES, kv_size
from dynorig_components.specs.hardware import HardwareSpec
from dynorig_components.specs.model import ModelFacts
from dynorig_components.specs.serving import Repository
from dynorig_perf.errors import InputError
from dynorig_perf.job import hub
from dynorig_perf.job.model_limits import weight_bytes

IMAGE = "nvcr.io/nvidia/ai-dynamo/vllm-runtime:1.5.0"
_MEMORY_FRACTION = 0.9
_LONGEST_CONTEXT = 32_768
_FULL_CONTEXTS = 4
"""A worker gets enough GPUs to hold this many requests as long as the context."""
_UNKNOWN_CACHE_SHARE = 0.25
"""A KV cache that cannot be sized is assumed to take this share of the weights' size."""
_SHARED_MEMORY_GI = 8


def from_model(name: str, model: str, instance: str | None) -> Draft:
    facts, listing = read_hub(model)
    context = min(facts.max_context_length or _LONGEST_CONTEXT, _LONGEST_CONTEXT)
    instance, hardware, gpus = _place(facts, context, instance)
    workers = hardware.gpus_per_node // gpus
    engine_config: dict[str, float | bool] = {"gpu-memory-utilization": _MEMORY_FRACTION}
    notes = []
    if facts.cuts_blocks(facts.expert_width, gpus):
        engine_config["enable-expert-parallel"] = True
        notes.append(f"Expert parallelism is on, because the experts' FP8 blocks do not divide over {gpus} GPUs.")
    recipe = {
        "description": f"{facts.repository} on one {instance}, with Dynamo and vLLM.",
        "cluster": {"kind": "eks"},
        "hardware": {"instanceType": instance},
        "storage": {"sizeGi": math.ceil(sum(file.size for file in listing.files) * 1.1 / 2**30) + 20},
        "serving": {
            "name": name,
            "model": facts.repository,
            "revision": listing.commit,
            "engine": "vllm",
            "image": IMAGE,
            "workers": workers,
            "gpusPerWorker": gpus,
            "contextLength": context,
            "sharedMemoryGi": min(_SHARED_MEMORY_GI * gpus, hardware.worker_memory_gi(gpus) // 2),
            "engineConfig": engine_config,
        },
        "benchmark": first_benchmark(workers, context),
        "models": [facts.model_dump(exclude_none=True, exclude={"files_gb"})],
    }
    if context < (facts.max_context_length or 0):
        notes.append(f"The context is {context:,} tokens. The model allows up to {facts.max_context_length:,}.")
    if any(file.path.startswith("modeling") and file.path.endswith(".py") for file in listing.files):
        notes.append("The repository has its own code. If vLLM needs it, set serving.engineConfig.trust-remote-code.")
    return Draft(recipe, region_of(instance), notes=notes)


def read_hub(model: str) -> tuple[ModelFacts, hub.Listing]:
    """`model` is `owner/name` or its page's URL, with an optional `@revision`."""
    repository, _, revision = model.strip().removeprefix("https://huggingface.co/").rstrip("/").partition("@")
    try:
        TypeAdapter(Repository).validate_python(repository)
    except ValidationError:
        raise InputError("--model: write a Hugging Face repository as owner/name or owner/name@revision.") from None
    hub.prepare_client()
    listing = hub.probe(repository, revision or "main", [])
    sizes = {file.path: file.size for file in listing.files if not file.path.endswith(".gguf")}
    if "config.json" not in sizes or not weight_bytes(sizes):
        raise InputError(
            f"{repository} has no config.json or no weights that vLLM loads. For a GGUF file, write a recipe that "
            "extends dgx-spark-q4 or cpu. For an adapter, name a repository with the merged weights."
        )
    with tempfile.TemporaryDirectory() as folder:
        config = hub.fetch_config(listing, Path(folder))
        if not config.get("quantization_config"):  # Older releases of ModelOpt write it to a file of its own.
            config["quantization_config"] = hub.fetch_config(listing, Path(folder), "hf_quant_config.json")
    return facts_from_config(repository, config, weight_bytes(sizes), listing.parameters), listing


def _place(facts: ModelFacts, context: int, chosen: str | None) -> tuple[str, HardwareSpec, int]:
    """Returns the instance type, its hardware and the GPUs for each worker. Room for one request is the last resort."""
    for contexts in (_FULL_CONTEXTS, 1):
        for instance in [chosen] if chosen else _candidates():
            hardware = HardwareSpec.model_validate(instances()[instance])
            for gpus in (1, 2, 4, 8):
                if gpus <= hardware.gpus_per_node and _holds(facts, hardware, gpus, context, contexts):
                    return instance, hardware, gpus
    where = f"one {chosen}" if chosen else "one node of any known instance type"
    raise InputError(
        f"The {facts.weights_gb:,.1f} GB of weights of {facts.repository}, with a KV cache for {context:,} tokens, do "
        f"not fit on {where}. Use a quantized checkpoint{' or a larger --instance' if chosen else ''}."
    )


def _candidates() -> list[str]:
    """Returns the types that can be rented on demand, the cheapest first."""
    known = instances()
    usable = [name for name, facts in known.items() if "onDemandUsd" in facts and facts["cpus"] >= FEWEST_CPUS]
    return sorted(usable, key=lambda name: known[name]["onDemandUsd"])


def _holds(facts: ModelFacts, hardware: HardwareSpec, gpus: int, context: int, requests: int) -> bool:
    if any(layers.attention_heads % gpus for layers in facts.layers if layers.kind != "unknown"):
        return False
    if facts.cuts_blocks(facts.mlp_width, gpus):
        return False
    weights, size = facts.weight_bytes() or 0, kv_size(facts, "auto", gpus)
    cache = requests * size.of(context) if size else weights * _UNKNOWN_CACHE_SHARE * requests / _FULL_CONTEXTS
    return weights + cache <= gpus * (hardware.gpu_memory_gi * 2**30 * _MEMORY_FRACTION - WORKING_BYTES)
