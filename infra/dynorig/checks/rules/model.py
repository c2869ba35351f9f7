"""Checks the settings against the model: its commit, context and attention heads, and room for its KV cache."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass

from dynorig.checks.rules.workload import Totals
from dynorig.config.plan import Plan
from dynorig_components.kv_cache import WORKING_BYTES, KvSize, kv_pool_bytes, kv_size
from dynorig_components.specs.deployment import WorkerGroup
from dynorig_components.specs.download import is_commit
from dynorig_components.specs.model import ModelFacts, ModelLimits
from dynorig_perf.errors import Problem

_GIB = 2**30
_EXTENDS_CONTEXT = re.compile(r"ALLOW_LONG_MAX_MODEL_LEN|ALLOW_OVERWRITE_LONGER|hf.overrides|model.override|rope.scal")
_QUANTIZES = re.compile(r"quantization|\"-q\"|quant.algo")
_SPLITS_CONTEXT = re.compile(r"context.parallel|\bdcp\b|\bcp.size")


@dataclass(frozen=True)
class KvFit:
    """How many requests one worker's KV cache holds. The counts are upper bounds."""

    group: WorkerGroup
    size: KvSize
    pool_bytes: int | None
    """None if the GPU's memory or the size of the weights is unknown."""
    typical_tokens: int | None
    longest_tokens: int | None

    def requests(self, tokens: int | None) -> int | None:
        return self.pool_bytes // self.size.of(tokens) if tokens and self.pool_bytes is not None else None


def kv_fits(plan: Plan, totals: Totals | None) -> list[KvFit]:
    """Returns one fit for each worker group, or none if the cache cannot be sized."""
    facts, context, fits = _served_model(plan), plan.deployment.context_length, []
    if facts is None:
        return []
    context = context or facts.max_context_length
    lengths = (totals.typical_tokens, totals.longest_tokens or context) if totals else (None, context)
    typical, longest = (min(tokens, context) if tokens and context else tokens for tokens in lengths)
    for group in plan.deployment.groups:
        if (size := kv_size(facts, group.kv_dtype, group.tensor_parallel or group.gpus_per_copy)) is None:
            return []
        fits.append(KvFit(group, size, pool_bytes(plan, group), typical, longest))
    return fits


def problems(plan: Plan, fits: list[KvFit]) -> Iterator[Problem]:
    if facts := _served_model(plan):
        yield from _context(plan, facts)
        yield from _heads(plan, facts)
        yield from _blocks(plan, facts)
    for fit in fits:
        yield from _room(plan, fit)
    yield from _commits(plan)


def download_limits(plan: Plan) -> ModelLimits:
    """Returns what the download Job must check, because the offline checks lacked the facts for it."""
    facts, groups = _served_model(plan), plan.deployment.groups
    gpu_bytes = plan.hardware.gpu_memory_gi * _GIB
    rooms = [group.gpus * (gpu_bytes * (group.memory_fraction or 1) - WORKING_BYTES) for group in groups]
    # Weights that are quantized as they load, or partly offloaded, take less room than their files.
    whole = not _mentions(plan, _QUANTIZES) and not any(group.offloads_weights for group in groups)
    check_size = whole and min(rooms, default=0) > 0 and (None in plan.weight_bytes().values() or not facts)
    check_context = not (facts and facts.max_context_length) and not _mentions(plan, _EXTENDS_CONTEXT)
    return ModelLimits(
        checkpoints=list(plan.deployment.weights),
        draft_folders=list(plan.deployment.draft_folders),
        weight_bytes=int(min(rooms)) if check_size else None,
        context_length=plan.deployment.context_length if check_context else None,
    )


def gpus_sharing_weights(plan: Plan, group: WorkerGroup) -> int:
    """Data-parallel ranks may share the experts of a mixture of experts, which are most of its weights."""
    facts = _served_model(plan)
    return group.gpus_per_copy * (group.model_copies if facts and facts.active_parameters_billion else 1)


def pool_bytes(plan: Plan, group: WorkerGroup, working_bytes: int = WORKING_BYTES) -> int | None:
    """Returns the room for the KV cache of one copy of the model, or None if it is unknown."""
    model, *drafts = plan.weight_bytes().values() if plan.deployment.repository else [None]
    is_modelled = not group.offloads_weights and gpus_sharing_weights(plan, group) == group.gpus_per_copy
    if not (model and group.gpus and plan.hardware.gpu_memory_gi and is_modelled):
        return None
    weights = model + sum(filter(None, drafts))
    return kv_pool_bytes(group, plan.hardware.gpu_memory_gi * _GIB, weights, working_bytes)


def worker_noun(group: WorkerGroup) -> str:
    return "worker" if group.role == "aggregated" else f"{group.role} worker"


def _served_model(plan: Plan) -> ModelFacts | None:
    return plan.model_facts(plan.deployment.repository or "")


def _mentions(plan: Plan, setting: re.Pattern[str]) -> bool:
    """Searches the workers' commands, variables and files."""
    deployment = plan.deployment
    texts = [
        json.dumps(dict(each))
        for each in (*(group.pod for group in deployment.groups), *deployment.config_maps.values())
    ]
    return any(map(setting.search, texts))


def _commits(plan: Plan) -> Iterator[Problem]:
    for repository, commit in sorted(plan.download.commits.items()):
        revisions = [each.revision for each in plan.deployment.checkpoints if each.repository == repository]
        if not revisions:
            message = f"pins {repository}, which is not downloaded, so the pin has no effect."
            yield Problem("download.commits", message, "Correct its spelling, or remove it.", warning=True)
        elif other := next((each for each in revisions if is_commit(each) and each != commit), None):
            message = f"pins {repository} to {commit}, but the workers ask for the commit {other}."
            yield Problem("download.commits", message, "Remove the pin, and set the revision to the one that you want.")


def _context(plan: Plan, facts: ModelFacts) -> Iterator[Problem]:
    context, most = plan.deployment.context_length, facts.max_context_length
    if context and most and context > most:
        extended = _mentions(plan, _EXTENDS_CONTEXT)
        yield Problem(
            plan.deployment.groups[-1].setting("contextLength"),
            f"the context is {context:,} tokens, but {facts.repository} supports {most:,}.",
            "Check that your RoPE settings cover it." if extended else f"Use {most} or less.",
            warning=extended,
        )


def _heads(plan: Plan, facts: ModelFacts) -> Iterator[Problem]:
    heads = {layers.attention_heads for layers in facts.layers if layers.kind in ("full", "sliding")} - {1}
    for group in plan.deployment.groups:
        if uneven := [count for count in heads if count % (group.tensor_parallel or 1)]:
            size = group.tensor_parallel
            message = f"splits the model {size} ways, which does not divide its {min(uneven)} attention heads."
            choices = [str(gpus) for gpus in range(1, 9) if not any(count % gpus for count in heads)]
            key, verb = ("gpusPerWorker", "Use") if size == group.gpus else ("args", "Make the tensor parallel size")
            yield group.locate(Problem(key, message, f"{verb} one of {', '.join(choices)}."))


def _blocks(plan: Plan, facts: ModelFacts) -> Iterator[Problem]:
    for group in plan.deployment.groups:
        if not (group.options.engine.needs_whole_blocks and (size := group.tensor_parallel)):
            continue
        # Without expert parallelism, the data-parallel ranks split each expert too.
        expert_size = 1 if group.options.is_on("expert_parallel") else size * group.model_copies
        for part, width, ways, other_remedy in (
            ("dense layers", facts.mlp_width, size, ", or another checkpoint"),
            ("experts", facts.expert_width, expert_size, ", or set enable-expert-parallel"),
        ):
            if facts.cuts_blocks(width, ways):
                choices = ", ".join(str(gpus) for gpus in (1, 2, 4, 8) if not facts.cuts_blocks(width, gpus))
                message = (
                    f"splits the model's {part} {ways} ways, but {width:,} / {ways} is not a multiple of their "
                    f"FP8 blocks of {facts.weight_block_size}, so the engine does not start."
                )
                key = "gpusPerWorker" if ways == group.gpus else "args"
                yield group.locate(Problem(key, message, f"Use one of {choices}{other_remedy}."))
                break


def _room(plan: Plan, fit: KvFit) -> Iterator[Problem]:
    """Reports a request that the cache cannot hold. It is an error only if it would not fit with no activations."""
    group = fit.group
    at_start = group.options.engine.needs_full_context and group.context_length
    tokens = at_start or fit.longest_tokens
    # With no pool at all the weights do not fit, which another rule reports.
    if not tokens or not fit.pool_bytes or fit.requests(tokens):
        return
    why = "The engine does not start without room for one full context" if at_start else "That is the longest request"
    impossible = fit.size.of(tokens) > (pool_bytes(plan, group, 0) or 0) and not _mentions(plan, _QUANTIZES)
    yield Problem(
        group.setting("contextLength"),
        f"{tokens:,} tokens need {fit.size.of(tokens) / _GIB:,.1f} GiB of KV cache, but the weights leave "
        f"a {worker_noun(group)} about {fit.pool_bytes / _GIB:,.1f} GiB. {why}.",
        "Lower the context, use an FP8 KV cache, or give each worker more GPUs.",
        # Other kinds of parallelism split the cache in ways that are not modelled.
        warning=not (impossible and group.is_one_replica) or _mentions(plan, _SPLITS_CONTEXT),
    )
