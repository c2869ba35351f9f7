import pytest

from dynorig.config.errors import ConfigError
from dynorig.measure.settings import read_api_key, read_settings
from dynorig_perf.errors import InputError


def test_with_no_options_the_sweep_is_short(tmp_path):
    spec = read_settings(None, [], tmp_path).benchmark

    assert (spec.concurrency, spec.workload.requests, spec.workload.time_cap_seconds) == ([1, 4, 16], 48, 20)


def test_the_default_workload_grows_with_the_load_and_is_never_capped_once_changed(tmp_path):
    wide = read_settings(None, ["benchmark.concurrency=64", "benchmark.workload.outputTokens=9"], tmp_path).benchmark
    rates = read_settings(None, ["benchmark.requestRate=[2, 4.5]"], tmp_path).benchmark

    assert (wide.workload.requests, wide.workload.time_cap_seconds) == (192, None)
    assert (rates.pace, rates.listed_loads, rates.workload.requests) == ("requestRate", [2, 4.5], 200)


def test_like_takes_a_recipes_workload_and_published_rows(tmp_path):
    settings = read_settings("dgx-spark", ["benchmark.workload.requests=64"], tmp_path)

    workload = settings.benchmark.workload
    assert (settings.benchmark.concurrency, workload.kind, workload.requests) == ([32], "sharegpt", 64)
    assert settings.like.published.points[0].output_tokens_per_second == 264.7
    assert settings.overrides == {"benchmark.workload.requests": 64}


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("serving.workers=2", "serving.workers: has no effect"),
        ("benchmark.concurency=2", "Did you mean benchmark.concurrency"),
        ("benchmark.requestRate=0", "benchmark.requestRate: 0 is not allowed"),
        ("benchmark={concurrency: 4, requestRate: 2}", "is set together with benchmark.requestRate"),
        ("benchmark.workload={kind: trace, source: absent}", "absent is not a file"),
        ("benchmark.workload={kind: trace, source: 'http://h/t', speedup: 2}", "no effect without a schedule"),
        ("benchmark.workload.schedule=timestamps", "a fixed workload would not use it"),
        ("benchmark.workload.sharedPrefixTokens=256", "part of the 256 inputTokens"),
        ("benchmark.slo.goodPercent=99", "nothing says which requests are good"),
        ("benchmark.search={min: 0.5, max: 4}", "search.over to requestRate"),
    ],
)
def test_a_setting_that_cannot_work_is_rejected_by_name(tmp_path, setting, message):
    with pytest.raises(ConfigError, match=message):
        read_settings(None, [setting], tmp_path)


def test_only_a_key_that_is_named_is_read(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-secret\n")

    assert read_api_key(None, None) is None
    assert read_api_key("OPENAI_API_KEY", None).headers == {"Authorization": "Bearer sk-secret"}
    assert read_api_key("OPENAI_API_KEY", "X-Key").headers == {"X-Key": "sk-secret"}


@pytest.mark.parametrize(
    ("variable", "header", "advice"),
    [
        ("sk-secret", None, "give the variable's name"),
        ("WITH_SCHEME", None, "Set it to the key alone"),
        ("MINE", "api-key: sk-secret", "Give only the name"),
        (None, "api-key", "Name its variable with --api-key-env"),
    ],
)
def test_a_key_that_cannot_be_sent_is_rejected_unseen(monkeypatch, variable, header, advice):
    monkeypatch.setenv("WITH_SCHEME", "Bearer sk-secret")
    monkeypatch.setenv("MINE", "sk-secret")

    with pytest.raises(InputError, match=advice) as rejection:
        read_api_key(variable, header)

    assert "sk-secret" not in str(rejection.value)
