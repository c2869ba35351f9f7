from dataclasses import replace

import pytest

from dynorig_components.deployment.render import resolve_deployment
from dynorig_components.deployment.telemetry import settings_of, settings_of_any_server
from dynorig_components.specs.deployment import Origin
from tests.components.engines.samples import serving


def groups(*arguments, **changes):
    return settings_of(resolve_deployment(serving(*arguments, **changes))).groups


@pytest.mark.parametrize(
    ("engine", "config", "cache"),
    [
        ("trtllm", {}, "kv_cache_config.free_gpu_memory_fraction"),
        ("trtllm", {"kv_cache_config": {"max_tokens": 9000}}, "kv_cache_config.max_tokens"),
        ("vllm", {}, "gpu-memory-utilization"),
        ("vllm", {"gpu-memory-utilization": 0.5, "kv-cache-memory-bytes": "4G"}, "kv-cache-memory-bytes"),
        ("sglang", {"max-total-tokens": 9000}, "max-total-tokens"),
    ],
)
def test_the_advice_for_the_cache_is_the_key_that_decides_its_size(engine, config, cache):
    (group,) = groups(engine, config)

    assert group.names.kv_cache == f"`serving.engineConfig.{cache}`"


def test_a_limit_is_known_only_if_the_user_has_set_it():
    (group,) = groups("vllm", args=["--max-num-seqs", "12"], workers=3)

    assert (group.replicas, group.max_requests, group.max_tokens) == (3, 12, None)
    assert (group.names.batch, group.names.workers) == ("max-num-seqs in `serving.args`", "`serving.workers`")


def test_prefill_workers_are_advised_in_their_own_keys():
    names = {group.role: group.names for group in groups("trtllm", prefill={"workers": 2})}

    assert names["decode"].batch == "`serving.engineConfig.max_batch_size`"
    assert names["prefill"].step_tokens == "`serving.prefill.engineConfig.max_num_tokens`"
    assert names["prefill"].workers == "`serving.prefill.workers`"


def test_a_manifest_is_advised_by_component():
    deployment = resolve_deployment(serving("trtllm"))
    group = replace(deployment.groups[0], name="Writer", origin=Origin())

    settings = settings_of(replace(deployment, groups=(group,)))

    assert settings.groups[0].names.batch == "Writer's max_batch_size in `serving.manifest`"
    assert settings.groups[0].names.workers == "Writer's replicas in `serving.manifest`"
    assert settings.router == "`--router-mode` in `serving.manifest`"


def test_any_other_server_is_advised_in_its_engines_flags():
    assert {engine: names.batch for engine, names in settings_of_any_server().flags.items()} == {
        "llamacpp": "`--parallel`",
        "sglang": "`--max-running-requests`",
        "trtllm": "`max_batch_size`",
        "vllm": "`--max-num-seqs`",
    }
