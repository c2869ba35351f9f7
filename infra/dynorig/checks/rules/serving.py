"""Applies the engine's own rules to each worker group, and warns about risky ways to serve a model."""

import json
import re
from collections.abc import Iterator
from dataclasses import replace

from dynorig.clusters import kind_of
from dynorig.config.plan import Plan
from dynorig_components.engines import engine_for
from dynorig_components.specs.serving import PrefillSpec, ServingSpec
from dynorig_perf.errors import Problem

_PREFILL_KEYS = {field.alias for field in PrefillSpec.model_fields.values()}
_GEMMA_4_CAVEATS = {
    "trtllm": "TensorRT-LLM's list of supported models says that Gemma 4 cannot be disaggregated",
    "sglang": "SGLang is not known to disaggregate Gemma 4",
}
_MODEL_SPECIFIC = re.compile(r"[\w-]*(?:tool.call.parser|reasoning.parser|jinja.template|chat.template)\b")


def engine_problems(plan: Plan, serving: ServingSpec) -> Iterator[Problem]:
    """A problem that prefill workers inherit is reported once, under `serving`."""
    engine = engine_for(serving)
    shared = engine.problems(serving, plan.hardware.gpu_product)
    yield from shared
    if prefill := serving.for_prefill():
        for problem in engine.problems(prefill, plan.hardware.gpu_product):
            if problem not in shared:
                key = problem.key.removeprefix("serving.")
                own = key.partition(".")[0] in _PREFILL_KEYS
                yield replace(problem, key=f"serving.prefill.{key}") if own else problem
    yield from _kept_from_other_model(plan, serving)
    if serving.model_path and not (kind_of(plan).simulated or getattr(plan.cluster, "claim", None)):
        message = "is set, but this stack creates its PVC, which starts empty."
        remedy = "Set cluster.claim to the PVC that has the folder, or copy the folder to the stack's PVC."
        yield Problem("serving.modelPath", message, remedy, warning=True)


def disaggregation_problems(plan: Plan) -> Iterator[Problem]:
    deployment = plan.deployment
    prefill = next((group for group in deployment.groups if group.role == "prefill"), None)
    if prefill is None or deployment.graph is None:
        return
    if kind_of(plan).rents_nodes:
        yield Problem(
            prefill.key,
            "has prefill workers, and on EKS their KV cache moves over TCP, because dynorig does not set up EFA.",
            "Expect a longer TTFT than with RDMA, and say so wherever you quote the result.",
            warning=True,
        )
    gemma_4 = any("gemma-4" in name.lower() for name in (deployment.model, *deployment.weights))
    if gemma_4 and (caveat := _GEMMA_4_CAVEATS.get(deployment.engine)):
        yield Problem(
            prefill.key,
            f"has prefill workers, but {caveat}.",
            "vLLM is reported to serve Gemma 4 this way.",
            warning=True,
        )


def faked_acceptance_problems(plan: Plan) -> Iterator[Problem]:
    if faked := plan.deployment.faked_acceptance:
        message = f"fakes draft acceptance with {' and '.join(faked)}."
        remedy = "The result is marked, because real traffic would be slower and the answers are not the model's."
        yield Problem(plan.deployment.groups[0].key, message, remedy, warning=True)


def _kept_from_other_model(plan: Plan, serving: ServingSpec) -> Iterator[Problem]:
    if "serving.model" not in plan.overrides:
        return

    def inherited(key: str) -> bool:
        return not any(override.startswith(f"serving.{key}") for override in plan.overrides)

    changed = json.dumps(plan.overrides)
    kept = [f"the draft model {name}" for name in engine_for(serving).draft_models(serving) if name not in changed]
    flags = " ".join([*serving.engine_config, *serving.args])
    kept += [flag.lstrip("-") for flag in _MODEL_SPECIFIC.findall(flags) if flag.lstrip("-") not in changed]
    if serving.revision != "main" and inherited("revision"):
        kept.append(f"the revision {serving.revision}")
    if serving.tokenizer and inherited("tokenizer"):
        kept.append(f"the tokenizer {serving.tokenizer}")
    if serving.model_path and inherited("modelPath"):
        kept.append(f"the weights in {serving.model_path}")
    if kept:
        yield Problem(
            "serving.model",
            f"is not the recipe's model, but these settings for that model remain: {', '.join(kept)}.",
            f"Change those that do not suit it, or start from `dynorig init NAME --model {serving.model}`.",
            warning=True,
        )
