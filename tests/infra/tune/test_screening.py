import functools
import http.server
import json
import threading

import pytest

from dynorig.config.load import load_plan
from dynorig.tune.screening import plan_screening, reuse, sample_of, trace_rows


def trace(order):
    """Each turn of a conversation repeats its history and adds a block."""
    return [
        {"input_length": 512 * (turn + 4), "output_length": 8, "hash_ids": [1000 * chat + n for n in range(turn + 4)]}
        for chat, turn in order
    ]


ONE_BY_ONE = trace((chat, turn) for chat in range(64) for turn in range(8))
INTERLEAVED = trace((chat, turn) for turn in range(8) for chat in range(64))


def test_the_start_of_a_trace_is_used_when_it_keeps_the_reuse():
    assert sample_of(ONE_BY_ONE, 64) == ONE_BY_ONE[:64]


def test_whole_conversations_are_taken_in_order_when_the_start_has_only_first_turns():
    sample = sample_of(INTERLEAVED, 64)

    assert reuse(INTERLEAVED[:64]) == 0
    assert reuse(sample) == pytest.approx(reuse(INTERLEAVED))
    assert sample == [row for row in INTERLEAVED if row in sample]


def test_a_trace_at_a_url_is_fetched_to_choose_the_sample_and_an_unreachable_one_is_no_error(tmp_path):
    (tmp_path / "t.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in INTERLEAVED))
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        source = f"benchmark.workload.source=http://127.0.0.1:{server.server_port}"
        gone, plan = (
            load_plan("b200", cwd=tmp_path, sets=[f"{source}/{name}", "benchmark.concurrency=4"])
            for name in ("gone", "t.jsonl")
        )
        assert trace_rows(gone, tmp_path, may_download=True) is None
        assert trace_rows(plan, tmp_path, may_download=False) is None
        rows = trace_rows(plan, tmp_path, may_download=True)
        assert trace_rows(gone, tmp_path, may_download=True) is None  # The other URL's copy does not stand in.
        server.shutdown()

    screening = plan_screening(plan, tmp_path, requests=len(rows), replay_seconds=None, rows=rows)

    assert screening.overrides["benchmark.workload.source"] == str(tmp_path / "screening.jsonl")
    assert len((tmp_path / "screening.jsonl").read_text().splitlines()) == 64


def test_a_screening_of_long_conversations_has_one_for_each_slot(tmp_path):
    rows = [{"session_id": f"s{at // 50}", "input_length": 5, "output_length": 5} for at in range(400)]
    plan = load_plan("b200", cwd=tmp_path, sets=["benchmark.concurrency=4"])

    screening = plan_screening(plan, tmp_path, requests=len(rows), replay_seconds=None, rows=rows)

    assert screening.overrides["benchmark.workload.requests"] == 151
