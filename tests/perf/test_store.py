import json
import os
from pathlib import Path

import pytest

from dynorig_perf import store
from dynorig_perf.costs import priced
from dynorig_perf.errors import InputError
from dynorig_perf.repeats import summarize
from dynorig_perf.result import Provenance, Timeline
from tests.perf.exports import broken_point, point, result

# Never regenerate this file: it stands for the results that users keep.
FORMAT_1 = Path(__file__).parent / "fixtures" / "format-1"


def holds(whole, part):
    if isinstance(part, dict):
        return all(key in whole and holds(whole[key], value) for key, value in part.items())
    if isinstance(part, list):
        return len(whole) == len(part) and all(map(holds, whole, part))
    return whole == part


def test_a_format_1_result_opens_with_nothing_lost():
    stored = json.loads((FORMAT_1 / "result.json").read_text())

    assert holds(store.load(FORMAT_1).model_dump(mode="json"), stored)


def test_a_saved_result_loads_the_same_and_writes_missing_metrics_as_null(tmp_path):
    saved = result(point(), broken_point(16))

    path = store.save(saved, tmp_path / "new")

    assert store.load(path) == store.load(path.parent) == saved
    assert json.loads(path.read_text())["points"][1]["outputTokensPerSecondPerGpu"] is None


def test_a_failed_save_leaves_the_last_result_whole(tmp_path, monkeypatch):
    def full_disk(_):
        raise OSError("No space left on device")

    path = store.save(result(), tmp_path)
    monkeypatch.setattr(os, "fsync", full_disk)

    with pytest.raises(OSError, match="No space"):
        store.save(result(stack="later"), tmp_path)

    assert (list(tmp_path.iterdir()), store.load(path)) == ([path], result())


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_new_keys_and_windows_encodings_change_nothing(tmp_path, encoding):
    document = result().model_dump(mode="json") | {"added": 1}
    for part in (document["points"][0], document["published"], document["provenance"]):
        part["added"] = 1
    document["published"]["points"] = [{"concurrency": 1, "added": 1}]
    (tmp_path / "result.json").write_text(json.dumps(document, indent=1), encoding=encoding, newline="\r\n")

    assert store.load(tmp_path).points == result().points


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"format": 2, "runs": []}', "format 2, and this dynorig reads format 1. Upgrade"),
        ("", "is empty"),
        ('{"format": 1,\n"sta', "truncated or is not JSON at line 2"),
        ("[" * 100_000, "not JSON"),
        ('{"request_count": {}}', "use `dynorig analyze`"),
        ('{"format": 1, "stack": "a", "runId": "b", "valid": true}', "simulated: Field required"),
        (None, "does not exist"),
    ],
    ids=["newer", "empty", "truncated", "nested", "foreign", "incomplete", "missing"],
)
def test_an_unusable_result_is_rejected_by_file_name(tmp_path, text, message):
    if text is not None:
        (tmp_path / "result.json").write_text(text)

    with pytest.raises(InputError, match=message) as rejection:
        store.load(tmp_path)

    assert str(tmp_path / "result.json") in str(rejection.value)


def test_repeats_give_the_mean_and_spread_of_the_valid_ones():
    [summary] = summarize([point(8, 90), point(16, 5), point(8, 100), broken_point(8), point(8, 110)])

    assert (summary.concurrency, summary.repeats) == (8, 3)
    assert summary.figures["outputTokensPerSecond"].model_dump() == pytest.approx(
        {"mean": 100, "stdev": 10, "min": 90, "max": 110, "low": 75.159, "high": 124.841}, abs=1e-3
    )
    assert "cacheHitPercent" not in summary.figures


def test_a_price_gives_the_runs_cost_and_dollars_per_million_tokens():
    points = point(8, 10_000), point(8, 5_000), broken_point(16)
    run = result(*points, provenance=Provenance(hourly_cost_usd=108), timeline=Timeline(gpu_held_seconds=1800))

    dollars = priced(run)

    assert dollars.provenance.cost_usd == 54
    assert [each.usd_per_million_output_tokens for each in dollars.points] == [3, 6, None]
    assert dollars.repeats[0].figures["usdPerMillionOutputTokens"].mean == 4.5
    assert priced(result()) == result()


def test_a_credential_is_neither_written_nor_shown_from_a_result_that_holds_one(tmp_path):
    env = {"AWS_SECRET_ACCESS_KEY": "MadeUp0123456789", "TLLM_SPEC_DECODE_FORCE_NUM_ACCEPTED_TOKENS": "2.88"}
    measured = result(point(8), provenance={"config": {"serving": {"env": env}}})
    (tmp_path / "earlier.json").write_text(measured.model_dump_json())

    assert "MadeUp" not in store.save(measured, tmp_path).read_text()
    shown = store.load(tmp_path / "earlier.json").provenance.config["serving"]["env"]
    assert shown == env | {"AWS_SECRET_ACCESS_KEY": "[hidden]"}
