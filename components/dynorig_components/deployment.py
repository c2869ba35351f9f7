"""Resolves a recipe's `serving` keys into a `ModelDeployment`."""

import json
from dataclasses import dataclass

from dynorig_components.engines import checkpoints, engine_for
from dynorig_components.faked_acceptance import faked_acceptance
from dynorig_components.manifests import serving as manifests
from dynorig_components.specs.deployment import ModelDeployment, WorkerGroup, WorkerRole
from dynorig_components.specs.serving import ServingSpec
from dynorig_perf.job.layout import VOLUME


@dataclass(frozen=True)
class _GroupSettings:
    name: str
    role: WorkerRole
    serving: ServingSpec
    key: str
    config_map: str


def resolve_deployment(serving: ServingSpec) -> ModelDeployment:
    """The worker groups, checkpoints and Kubernetes objects that `serving` describes."""
    settings = _group_settings(serving)
    specs = [each.serving for each in settings]
    groups = tuple(map(_group, settings))
    wanted = [checkpoint for spec in (serving, *specs) for checkpoint in checkpoints(spec)]
    drafts = [name for spec in specs for name in engine_for(spec).draft_models(spec)]
    files = {each.config_map: dict(engine_for(each.serving).launch(each.serving).files) for each in settings}
    tokenizer = serving.tokenizer or (str(VOLUME / serving.model_path) if serving.model_path else serving.model)
    return ModelDeployment(
        name=serving.name,
        model=serving.model,
        engine=serving.engine,
        tokenizer=tokenizer,
        tokenizer_revision=serving.revision if tokenizer == serving.model else "main",
        context_length=min(spec.context_length for spec in specs),
        groups=groups,
        checkpoints=tuple(each for index, each in enumerate(wanted) if each not in wanted[:index]),
        weights={serving.model: serving.model_file} | {name: None for name in drafts if name != serving.model},
        images=tuple(dict.fromkeys(spec.image for spec in (serving, *specs))),
        prefix_caching=any(engine_for(spec).prefix_caching(spec) for spec in specs),
        start_timeout_minutes=max(spec.start_timeout_minutes for spec in specs),
        graph=manifests.graph(serving, groups) if serving.dynamo else None,
        frontend=manifests.FRONTEND if serving.dynamo else None,
        model_folders=(serving.model_path.rstrip("/"),) if serving.model_path else (),
        config_maps={name: data for name, data in files.items() if data},
        faked_acceptance=tuple(dict.fromkeys(name for spec in specs for name in _faked_acceptance(spec))),
    )


def _faked_acceptance(serving: ServingSpec) -> list[str]:
    return faked_acceptance(serving.env, json.dumps([serving.engine_config, serving.args]))


def _group_settings(serving: ServingSpec) -> list[_GroupSettings]:
    if prefill := serving.for_prefill():
        return [
            _GroupSettings("prefill", "prefill", prefill, "serving.prefill", f"{serving.name}-prefill-config"),
            _GroupSettings("decode", "decode", serving, "serving", f"{serving.name}-decode-config"),
        ]
    return [_GroupSettings("agg", "aggregated", serving, "serving", f"{serving.name}-config")]


def _group(settings: _GroupSettings) -> WorkerGroup:
    serving = settings.serving
    engine = engine_for(serving)
    return WorkerGroup(
        name=settings.name,
        role=settings.role,
        replicas=serving.workers,
        gpus=serving.gpus_per_worker,
        pod=manifests.worker_pod(serving, settings.config_map),
        memory_gi=serving.memory_gi,
        shared_memory_gi=serving.shared_memory_gi,
        host_cache_bytes=engine.host_cache_bytes(serving),
        memory_fraction=engine.memory_fraction(serving),
        offloads_weights=engine.offloads_weights(serving),
        kv_cache=engine.kv_cache(serving),
        serving=serving,
        key=settings.key,
    )
