import json
import re
import tempfile
from datetime import UTC, datetime
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from typer.testing import CliRunner

from bench.agent_log import agent_log
from dynorig.cli.main import app
from dynorig_perf.errors import InputError
from dynorig_perf.specs import WorkloadSpec
from dynorig_perf.traffic.importer import import_log, load_tokenizer
from dynorig_perf.traffic.logs import Columns, TimeReader
from dynorig_perf.workloads import survey
from dynorig_perf.workloads.rows import RowError
from tests.perf.test_text import FORMS
from tests.perf.test_workloads import lines, read

HEADER = "TIMESTAMP,ContextTokens,GeneratedTokens\n"
CSV = HEADER + "2024-01-05 09:00:00.1000000,300,40\n2024-01-05 09:00:01.6000000,900,25\n"
TRACE = [
    {"timestamp": 0, "input_length": 300, "output_length": 40},
    {"timestamp": 1500, "input_length": 900, "output_length": 25},
]
BODY = {"messages": [{"role": "user", "content": "Why?"}]}
USAGE = {"prompt_tokens": 9, "completion_tokens": 3}
quick = settings(max_examples=60, derandomize=True, deadline=None)


def imported(content, **options):
    with tempfile.TemporaryDirectory() as folder:
        log, trace = Path(folder, "log"), Path(folder, "trace")
        log.write_bytes(content if isinstance(content, bytes) else content.encode())
        shape = import_log(log, trace, **options)
        return shape, [json.loads(line) for line in trace.read_text().splitlines()]


@pytest.mark.parametrize(("requests", "system_tokens", "block_tokens"), [(2000, 1200, 64), (40, 40_000, 512)])
def test_an_agent_log_keeps_its_lengths_and_reuse_and_none_of_its_words(
    tmp_path, requests, system_tokens, block_tokens
):
    log, shared = zip(*agent_log(requests, system_tokens), strict=True)
    truth = sum(shared) / sum(row["usage"]["prompt_tokens"] for row in log)

    shape, rows = imported(lines(log))

    assert [(row["input_length"], row["output_length"]) for row in rows] == [
        tuple(row["usage"].values()) for row in log
    ]
    assert set(re.findall("[a-zA-Z_]+", lines(rows))) == {"timestamp", "input_length", "output_length", "hash_ids"}
    (tmp_path / "trace").write_text(lines(rows))
    spec = WorkloadSpec(kind="trace", schedule="timestamps")
    found = survey(spec, tmp_path / "trace", None)
    assert (found.rows, found.warnings, shape.block_tokens) == (requests, [], block_tokens)
    assert found.scheduled_seconds == pytest.approx(log[-1]["timestamp"] - log[0]["timestamp"], abs=0.001)
    assert found.shared_tokens / found.input_tokens == shape.reuse == pytest.approx(truth, abs=0.02)


@pytest.mark.parametrize(
    "content",
    [
        *(form(CSV) for form in FORMS.values()),
        CSV.replace(",", ";").replace(".", ","),
        "Traffic, January\n\n" + CSV.replace(",", "\t"),
        CSV.replace("2024-01-05", "05.01.2024"),
        CSV.replace("2024-01-05", "Jan 5 2024"),
        CSV.replace("TIMESTAMP", "Date,Time").replace(" ", ","),
        HEADER + "1704445201600,900,25\n1704445200100,300.0,40\n",
    ],
    ids=lambda _: "form",
)
def test_a_csv_file_gives_the_same_trace_however_it_was_saved(content):
    assert imported(content)[1] == TRACE


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (HEADER + "5,1,1\n", "line 2: .* --time-unit"),
        (HEADER + "1704445200,1,1\n0,1,1\n", "line 3: .* unlike the earlier ones"),
        ("start_time,input_tokens,output_tokens,num_model_requests\n1704445200,9000,900,212\n", "sums 212 requests"),
        (lines([BODY | {"request_id": 1, "max_tokens": 9}, {"requestId": 1, "usage": USAGE}]), "line 2: .* twice"),
        (HEADER + "15:46.7,1,1\n", "line 2: .* not a date"),
        (HEADER + "05/01/2024 23:59:59,1,1\n06/01/2024 00:00:01,1,1\n", "line 3: .* day or with the month"),
        (CSV + "2024-01-05T09:00:02+02:00,1,1\n", "line 4: .* time zone"),
        (CSV + ",1,1\n", "line 4: only some"),
        (CSV.replace("900", "1.000"), "line 3: '1.000' is not a token count"),
        (CSV.replace("900", "1,900"), "line 3: the row has 4 cells"),
        (CSV.replace("900", '"900'), "not valid CSV"),
        ("time," + CSV, "`time` or `TIMESTAMP`.* --time-column"),
        (CSV.replace("Context", "In"), "names with --input-column"),
        (lines([BODY]), "1 with no output length"),
    ],
)
def test_an_ambiguous_log_is_rejected_with_the_cause(content, cause):
    with pytest.raises(InputError, match=cause):
        imported(content)


def test_options_name_the_columns_and_the_unit():
    assert imported("at,a,b\n5,300,40\n6.5,900,25\n", columns=Columns("at", "a", "b"), time_unit="s")[1] == TRACE
    assert imported(HEADER + "45296.375,300,40\n45296.37501736,900,25\n", time_unit="d")[1] == TRACE


@pytest.mark.parametrize("tick", [1, 60])
def test_requests_that_share_a_tick_of_a_coarse_clock_are_spread_over_it_in_order(tick):
    content = HEADER + "".join(f"{1704445200 + at // 200 * tick},{at + 1},1\n" for at in range(600))

    shape, rows = imported(content)

    ticks = [row["timestamp"] / 1000 / tick for row in rows]
    assert [(int(each), row["input_length"]) for each, row in zip(ticks, rows, strict=True)] == [
        (at // 200, at + 1) for at in range(600)
    ]
    assert (ticks[0], ticks) == (0, sorted(ticks))
    assert sum(each % 1 > 0.5 for each in ticks) == pytest.approx(300, abs=40)
    assert (shape.estimated.total(), imported(content)[1]) == (600, rows)


def test_a_row_that_was_exported_twice_counts_once_but_a_retry_counts_again():
    rows = [BODY | {"request_id": "a", "ts": 1704445200 + at, "usage": USAGE} for at in (0, 0, 2, 0, 2)]

    shape, trace = imported(lines(rows))

    assert ([row["timestamp"] for row in trace], shape.left_out.total()) == ([0, 2000], 3)


def test_the_sum_of_several_answers_is_called_an_estimate():
    assert imported(lines([BODY | {"n": 3, "usage": USAGE}]))[0].estimated.total() == 1


@pytest.mark.parametrize(
    "row",
    [
        BODY | {"ts": 1704445200, "usage": USAGE},
        BODY | {"ts": 1704445200, "usage": {"input_tokens": 2, "cache_read_input_tokens": 7, "output_tokens": 3}},
        {"body": json.dumps(BODY), "response": {"created": 1704445200, "usage": USAGE}},
        BODY | {"ts": 1704445200, "max_tokens": 99, "response": json.dumps({"body": json.dumps({"usage": USAGE})})},
        BODY | {"ts": 1704445200, "usage": json.dumps(USAGE), "response": "{an answer"},
        {"@timestamp": "2024-01-05T09:00:00Z", "request": {"body": BODY}, "response": {"body": {"usage": USAGE}}},
    ],
)
def test_a_request_may_be_bare_or_wrapped(row):
    assert imported(lines([row]))[1] == [{"timestamp": 0, "input_length": 9, "output_length": 3, "hash_ids": [0]}]


def test_models_share_no_prefix():
    rows = [{"model": model, "prompt": "word " * 500, "usage": USAGE | {"prompt_tokens": 512}} for model in "aba"]

    first, second, third = (row["hash_ids"] for row in imported(lines(rows))[1])

    assert first == third != second


def test_the_tokens_of_different_images_are_not_shared():
    prompts = [["word " * 120, {"type": "image_url", "image_url": {"url": url}}] for url in "ab"]

    shape, _ = imported(lines({"input": each, "usage": USAGE | {"prompt_tokens": 1150}} for each in prompts))

    assert shape.reuse == pytest.approx(150 / 2300, abs=0.02)


def test_the_command_says_what_it_estimated_and_left_out(tmp_path):
    log = [BODY | {"usage": USAGE}, BODY | {"max_tokens": 5}, BODY | {"max_tokens": 5, "status": 429}]
    (tmp_path / "log").write_text(lines(row | {"ts": 1704445200 + at} for at, row in enumerate(log)))

    said = CliRunner().invoke(app, ["import", str(tmp_path / "log"), "-o", str(tmp_path / "trace")]).stdout

    for line in ("2 over 1.0 seconds", "1 input lengths", "1 output lengths", "1 that failed", "schedule: timestamps"):
        assert line in said


@pytest.mark.parametrize("name", ["log", "notes", "link"])
def test_no_file_is_overwritten(tmp_path, name):
    for each in ("log", "notes"):
        (tmp_path / each).write_text(CSV)
    (tmp_path / "link").symlink_to(tmp_path / "log")

    with pytest.raises(InputError, match="never overwritten"):
        import_log(tmp_path / "log", tmp_path / name)

    assert (tmp_path / name).read_text() == CSV


def test_a_tokenizer_counts_prompts_and_its_code_never_runs(tmp_path):
    (tmp_path / "custom.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    (tmp_path / "tokenizer_config.json").write_text('{"auto_map": {"AutoTokenizer": ["custom.Custom", null]}}')
    with pytest.raises(InputError, match="no usable tokenizer"):
        load_tokenizer(str(tmp_path))
    model = {"type": "WordLevel", "vocab": {"?": 0}, "unk_token": "?"}
    tokenizer = {"version": "1.0", "added_tokens": [], "pre_tokenizer": {"type": "Whitespace"}, "model": model}
    (tmp_path / "tokenizer.json").write_text(json.dumps(tokenizer))

    _, rows = imported(lines([{"prompt": "lengthy " * 70, "max_tokens": 1}]), tokenize=load_tokenizer(str(tmp_path)))

    assert rows[0]["input_length"] == 70
    assert not (tmp_path / "ran").exists()


@quick
@given(
    st.lists(st.tuples(st.integers(0, 10**9), st.integers(1, 10**7), st.integers(1, 10**7)), min_size=1, max_size=5),
    st.sampled_from(",;\t|"),
    st.sampled_from([str, lambda ms: ms / 1000, lambda ms: datetime.fromtimestamp(ms / 1000, UTC).isoformat()]),
)
def test_any_csv_rows_come_back_in_order_of_arrival(rows, separator, spell):
    content = HEADER + "".join(f"{spell(1_700_000_000_000 + ms)},{given},{made}\n" for ms, given, made in rows)

    _, trace = imported(content.replace(",", separator))

    rows.sort(key=lambda row: row[0])
    assert [tuple(row.values())[1:] for row in trace] == [row[1:] for row in rows]
    times = [ms - rows[0][0] for ms, *_ in rows]
    if len(set(times)) == len(times) or any(ms % 1000 for ms, *_ in rows):
        assert [row["timestamp"] for row in trace] == times


KEYS = st.sampled_from(["request", "body", "usage", "response", "messages", "prompt", "ts", "max_tokens", *USAGE])
VALUES = st.recursive(
    st.none() | st.integers(-1, 2000) | st.floats() | st.text(max_size=9),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=6,
)


@quick
@given(st.lists(st.dictionaries(KEYS, VALUES, max_size=2), min_size=1, max_size=3))
def test_every_row_of_any_log_is_imported_or_counted_or_the_log_is_rejected(rows):
    try:
        shape, trace = imported(lines(BODY | {"usage": USAGE} | row for row in rows), time_unit="s")
    except InputError:
        return
    assert len(trace) + shape.left_out.total() == len(rows)
    assert all(len(row.get("hash_ids", [])) in (0, -(-row["input_length"] // shape.block_tokens)) for row in trace)


@quick
@given(st.from_regex(r"[\d/. A-Z-]{0,12}\d:\d\d:\d\d[\d+.: A-Z-]{0,7}", fullmatch=True))
def test_any_time_is_read_or_rejected(text):
    try:
        seconds = TimeReader(None)(text)
    except RowError:
        return
    assert abs(seconds) < 1e12


CHAT = [{"role": role, "content": "Why?"} for role in ("user", "assistant", "user")]


@pytest.mark.parametrize("turns", ["first", "all"])
@pytest.mark.parametrize(
    ("row", "messages", "output"),
    [
        ({"custom_id": "a", "method": "POST", "body": {"messages": CHAT, "max_completion_tokens": 50}}, CHAT, 50),
        ({"prompt": "Why?"}, CHAT[:1], 256),
        ({"text": "Why?", "output_length": 7}, CHAT[:1], 7),
    ],
)
def test_a_batch_line_or_a_plain_prompt_is_one_request_of_a_workload(tmp_path, row, messages, output, turns):
    found, kept = read(tmp_path, lines([row]), "sharegpt", turns=turns)

    assert [(each["messages"], each["output_length"]) for each in kept] == [(messages, output)]
    assert found.warnings == []
    assert read(tmp_path, lines([row]), "sharegpt", output_tokens=9)[1][0]["output_length"] == 9


def test_a_batch_file_for_another_api_is_rejected_with_what_would_be_read(tmp_path):
    with pytest.raises(InputError, match=r"holds no .* chat completion request"):
        read(tmp_path, lines([{"url": "/v1/embeddings", "body": {"input": "Why?"}}]), "sharegpt")


def csv_with(header, cells):
    rows = (f"2024-01-05 09:00:0{at},1000,10,{cells.format(at=at)}" for at in range(4))
    return "\n".join([f"Timestamp,Prompt Tokens,Completion Tokens,{header}", *rows])


@pytest.mark.parametrize("header", ["Prompt,Model,Status", "PROMPT,MODEL,Status Code", "Prompt Text,model,status_code"])
def test_the_prompt_the_model_and_the_status_are_read_in_any_spelling(header):
    cells = "shared words " * 300 + "{at},m,200"
    failed = "\n2024-01-05 09:00:09,1000,10,other,m,500"

    _, expected = imported(csv_with("prompt,model,status", cells) + failed)

    assert imported(csv_with(header, cells) + failed)[1] == expected
    assert len(expected) == 4
    assert expected[0]["hash_ids"][0] == expected[1]["hash_ids"][0]


def test_a_count_or_a_systems_name_is_not_taken_for_the_prompt():
    _, trace = imported(csv_with("System,Input", "production,900"), columns=Columns(input="Input"))

    assert [(row["input_length"], "hash_ids" in row) for row in trace] == [(900, False)] * 4
