"""No damage to a real export may give a valid point with other metrics."""

import functools
import json
import shutil
import tempfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dynorig_perf.errors import InputError
from dynorig_perf.result import Metrics
from dynorig_perf.verdict import judge
from tests.perf.exports import counts, in_a_row, record, write_export
from tests.perf.record_sandbox_exports import FIXTURES

RECORDS, SUMMARY = "profile_export.jsonl", "profile_export_aiperf.json"
VALID = [
    *(FIXTURES / "sandbox" / case for case in ("clean", "over-context", "time-capped")),
    *sorted(FIXTURES.glob("timed/*-closed-loop")),
]


def records_of(folder):
    return [json.loads(line) for line in (folder / RECORDS).read_text().splitlines()]


def judge_changed(source, records, summary=None):
    with tempfile.TemporaryDirectory() as name:
        folder = shutil.copytree(source, Path(name, "export"))
        (folder / RECORDS).write_text("".join(json.dumps(each) + "\n" for each in records))
        if summary is not None:
            (folder / SUMMARY).write_text(json.dumps(summary))
        return judge(folder, gpus=1)


def shifted(row, seconds):
    moved = {
        key: value + round(seconds * 1e9) for key, value in row["metadata"].items() if key.endswith("_ns") and value
    }
    return row | {"metadata": row["metadata"] | moved}


def metrics(point):
    return point.model_dump(include=set(Metrics.model_fields), exclude_none=True)


@functools.cache
def true_metrics(source):
    return metrics(judge(source, gpus=1))


@pytest.mark.slow
@pytest.mark.parametrize("source", VALID, ids=lambda path: path.name)
@given(data=st.data())
def test_no_duplication_loss_or_shift_gives_a_valid_point_with_other_metrics(source, data):
    records = records_of(source)
    for _ in range(data.draw(st.integers(1, 2))):
        chosen = data.draw(st.sets(st.integers(0, len(records) - 1), min_size=1, max_size=len(records) - 1))
        seconds = data.draw(st.sampled_from([-1, 1])) * 10 ** data.draw(st.floats(-2, 4))
        copies = [shifted(records[place], data.draw(st.sampled_from([0, seconds]))) for place in chosen]
        records = data.draw(
            st.sampled_from(
                [
                    records + copies,
                    [row for place, row in enumerate(records) if place not in chosen] * (1 + (len(records) < 4)),
                    [shifted(row, seconds) if place in chosen else row for place, row in enumerate(records)],
                    [shifted(row, seconds) if place >= min(chosen) else row for place, row in enumerate(records)],
                ]
            )
        )
        if len(records) < 2:
            break

    try:
        point = judge_changed(source, records)
    except InputError:
        return

    # A shift within the clock's slack of 50 ms passes, which is 2% of the shortest of these runs.
    assert not point.valid or metrics(point) == pytest.approx(true_metrics(source), rel=0.025)


@given(st.sampled_from(VALID), st.randoms(use_true_random=False), st.integers(-(10**6), 10**6))
def test_the_order_of_the_records_and_the_time_of_day_change_nothing(source, chance, seconds):
    records = [shifted(row, seconds) for row in records_of(source)]
    chance.shuffle(records)

    assert metrics(judge_changed(source, records)) == pytest.approx(true_metrics(source))


def test_a_capped_runs_records_appended_to_themselves_are_rejected():
    records = records_of(FIXTURES / "sandbox/time-capped")

    with pytest.raises(InputError, match=f"has {len(records)} duplicate records"):
        judge_changed(FIXTURES / "sandbox/time-capped", records * 2)


@pytest.mark.parametrize("seconds", [-2, 3600])
def test_a_run_whose_later_half_is_shifted_is_not_valid(seconds):
    records = records_of(FIXTURES / "sandbox/clean")
    half = len(records) // 2

    point = judge_changed(
        FIXTURES / "sandbox/clean", records[:half] + [shifted(row, seconds) for row in records[half:]]
    )

    assert (point.valid, point.output_tokens_per_second) == (False, None)
    assert "clock jumped" in point.problems[0]


@pytest.mark.parametrize(("seconds", "problem"), [(-2, "go back by"), (3600, "No request was in flight for 3,")])
def test_a_clock_that_jumps_for_the_summary_too_is_found_from_the_records(seconds, problem):
    source = FIXTURES / "sandbox/clean"
    records = [shifted(row, seconds * (row["metadata"]["session_num"] >= 12)) for row in records_of(source)]
    summary = json.loads((source / SUMMARY).read_text()) | {"benchmark_duration": None, "end_time": None}

    assert problem in judge_changed(source, records, summary).problems[0]


def test_more_cached_tokens_than_the_prompt_has_are_rejected():
    records = records_of(FIXTURES / "sandbox/clean")
    records[3]["metrics"]["usage_prompt_cache_read_tokens"] = {"value": 100_000}

    with pytest.raises(InputError, match=r"line 4.*100,000 cached tokens in a prompt of"):
        judge_changed(FIXTURES / "sandbox/clean", records)


@pytest.mark.parametrize(
    ("summary", "cause"), [({}, "not an AIPerf summary"), ({"input_config": {}}, "summary counts 0")]
)
def test_some_records_under_an_empty_summary_are_rejected(summary, cause):
    with pytest.raises(InputError, match=cause):
        judge_changed(FIXTURES / "sandbox/clean", records_of(FIXTURES / "sandbox/clean")[:10], summary)


def test_the_records_of_one_run_under_the_summary_of_another_are_rejected():
    summary = json.loads((FIXTURES / "sandbox/clean" / SUMMARY).read_text())

    with pytest.raises(InputError, match="768 output tokens and the summary counts 996"):
        judge_changed(FIXTURES / "sandbox/clean", records_of(FIXTURES / "sandbox/time-capped"), summary)


@pytest.mark.parametrize(("missing", "hung"), [(0, 1), (30, 1), (97, 0)])
def test_a_request_without_a_record_is_hung_unless_it_was_sent_just_before_the_cap(tmp_path, missing, hung):
    records = [record(second, session_num=second) for second in range(100) if second != missing]

    point = judge(
        write_export(tmp_path, records, requests=500, duration=100, seconds=100), gpus=1, max_failed_percent=0
    )

    assert (point.hung, point.requests, point.valid) == (hung, counts(500, 99, failed=hung), not hung)


def test_requests_that_end_after_the_cap_may_be_missing_from_the_summary(tmp_path):
    write_export(tmp_path, in_a_row(20), requests=60, duration=20)
    with (tmp_path / RECORDS).open("a") as file:
        print(json.dumps(record(20)), file=file)

    assert judge(tmp_path, gpus=1).output_tokens_per_second == 100
