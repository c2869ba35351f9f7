import hashlib
import json
import tracemalloc
from unittest.mock import ANY

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dynorig_perf.errors import InputError
from dynorig_perf.specs import WorkloadSpec
from dynorig_perf.workloads import survey
from dynorig_perf.workloads.rows import read_rows
from tests.perf.test_text import FORMS

ROWS = [
    {"input_length": 1100, "output_length": 40, "hash_ids": [7, 8, 9]},
    {"input_length": 512, "output_length": 2, "hash_ids": [7]},
    {"input_length": 2048, "output_length": 100, "hash_ids": [7, 8, 10, 11]},
]
STAGED = [ROWS[0] | {"hash_ids": [7, 8, ANY]}, *ROWS[1:]]
"""A block that is cut short gets an id of its own."""


def lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def read(folder, content, kind="trace", **settings):
    path, kept = folder / "workload", []
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return survey(WorkloadSpec(kind=kind, **settings), path, 2048, keep=kept.append), kept


def chat(*turns):
    return {"id": "x", "conversations": [{"from": speaker, "value": text} for speaker, text in turns]}


def test_rows_beyond_the_context_are_sent_but_counted_apart(tmp_path):
    found, kept = read(tmp_path, lines(ROWS))

    assert (found.rows, found.too_long, found.input_tokens, found.output_tokens) == (3, 1, 1612, 42)
    assert found.sha256 == hashlib.sha256(lines(ROWS).encode()).hexdigest()
    assert kept == STAGED


@pytest.mark.parametrize(
    "content",
    [
        *(form(lines(ROWS)) for form in FORMS.values()),
        "\n" + lines(ROWS).replace("\n", "\n \n").rstrip(),
        json.dumps(ROWS, indent=2),
        "".join("\ufeff" + lines([row]) for row in ROWS),
        lines(
            row | {"input_length": float(row["input_length"]), "output_length": str(row["output_length"])}
            for row in ROWS
        ),
    ],
)
def test_a_trace_as_people_save_it_gives_the_clean_rows(tmp_path, content):
    assert read(tmp_path, content)[1] == STAGED


def test_timing_reaches_aiperf_only_on_request_and_what_is_dropped_is_named(tmp_path):
    timed = [row | {"timestamp": at, "delay": 5, "user": "u"} for at, row in enumerate(ROWS)]

    found, kept = read(tmp_path, lines(timed))

    assert kept == STAGED
    assert sorted(warning.split(" 3 rows")[0] for warning in found.warnings) == [
        f"`{key}` is ignored in" for key in ("delay", "timestamp", "user")
    ]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (json.dumps(ROWS[0] | {"hash_ids": [1, 2]}), "2 hash_ids, but an input_length of 1100 needs 3"),
        (json.dumps(ROWS[1] | {"hash_ids": [True]}), "not a list of whole numbers"),
        (json.dumps(ROWS[1] | {"hash_ids": [2**64]}), "up to 64 bits"),
        (json.dumps(ROWS[0] | {"output_length": 0}), "`output_length` is 0"),
        (json.dumps(ROWS[0] | {"input_length": float("nan")}), "`input_length` is NaN"),
        (json.dumps(ROWS[0] | {"session_id": "s", "delay": -1}), "`delay` is -1"),
        (json.dumps(ROWS[1] | {"hash_ids": list(range(32))}), "blockTokens: blocks of 16 would fit"),
        (json.dumps(ROWS[0] | {"text_input": "hi"}), "`text_input` would change"),
        ('{"Input_Length": 5, "output_length": 5}', "Rename `Input_Length`"),
        ('{"input_length": 5, "output_length": 5, "hashIds": [1]}', "Name it `hash_ids`"),
        (json.dumps(chat(("human", "hi"))), "kind to sharegpt"),
        ('{"input_length": 5, "outp', "not valid JSON"),
        ("<!DOCTYPE html>", "expected a JSON object, found '<!DOCTYPE"),
        ('{"a": ' + "[" * 100_000, "nested too deeply"),
    ],
    ids=lambda value: value[:40],
)
def test_a_row_that_cannot_be_replayed_as_meant_is_rejected_by_line(tmp_path, row, message):
    with pytest.raises(InputError, match=message) as refusal:
        read(tmp_path, lines([ROWS[0] | {"session_id": "s"}]) + "\n" + row, requests=1)

    assert str(refusal.value).startswith(f"{tmp_path / 'workload'}, line 3: ")


def test_a_file_is_cut_to_its_first_rows_and_never_replayed_twice(tmp_path):
    assert read(tmp_path, lines(ROWS), requests=2)[1] == STAGED[:2]
    with pytest.raises(InputError, match=r"holds 3 usable rows, but benchmark\.workload\.requests is 4"):
        read(tmp_path, lines(ROWS), requests=4)


@pytest.mark.parametrize(("content", "kind"), [("", "trace"), ("[]", "sharegpt"), ('[{"title": "hi"}]', "sharegpt")])
def test_a_file_without_requests_is_rejected(tmp_path, content, kind):
    with pytest.raises(InputError, match="holds no"):
        read(tmp_path, content, kind)


def test_sharegpt_gives_the_first_human_turn_of_each_usable_conversation(tmp_path):
    conversations = [
        chat(("gpt", "continued"), ("human", "12345678"), ("human", "later")),
        chat(),
        chat(("gpt", "alone")),
        chat(("human", " \n")),
        chat(("human", "half a pair \ud83d")),
        {"messages": [{"role": "user", "content": "four"}]},
    ]

    found, kept = read(tmp_path, json.dumps(conversations), "sharegpt", output_tokens=10)

    assert [row["messages"] for row in kept] == [[{"role": "user", "content": text}] for text in ("12345678", "four")]
    assert (found.input_tokens, found.output_tokens, found.skipped) == (3, 20, 4)


def test_an_array_that_was_cut_short_is_rejected(tmp_path):
    with pytest.raises(InputError, match="line 1: this is not valid JSON"):
        read(tmp_path, json.dumps(ROWS)[:-1])


def test_a_large_file_is_never_held_whole(tmp_path):
    (tmp_path / "large").write_text(json.dumps([chat(("human", "word " * 1000))] * 4000))
    tracemalloc.start()
    found = survey(WorkloadSpec(kind="sharegpt"), tmp_path / "large", 2048)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()

    assert found.rows == 4000
    assert peak < (tmp_path / "large").stat().st_size / 5


@pytest.mark.parametrize(("form", "place"), [("{}\n", "line 1"), ("[{}]", "item 1")])
def test_an_endless_row_is_refused_without_being_held(tmp_path, monkeypatch, form, place):
    monkeypatch.setattr("dynorig_perf.workloads.rows.ROW_LIMIT_CHARACTERS", 1000)
    (tmp_path / "large").write_text(form.format(json.dumps({"text": "x" * 20_000_000})))
    tracemalloc.start()
    with pytest.raises(InputError, match=f"{place}: the row is longer than 1,000"):
        survey(WorkloadSpec(kind="sharegpt"), tmp_path / "large", 2048)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()

    assert peak < 4_000_000


@given(st.lists(st.tuples(st.integers(1, 12), st.lists(st.integers(0, 2), min_size=3, max_size=3)), min_size=1))
def test_each_block_id_stands_for_one_length_so_every_row_is_sent_at_its_own(tmp_path_factory, shapes):
    rows = [{"input_length": size, "output_length": 1, "hash_ids": ids[: -(-size // 4)]} for size, ids in shapes]

    kept = read(tmp_path_factory.getbasetemp(), lines(rows * 2), block_tokens=4)[1]

    blocks = {}  # As in AIPerf, the first use of an id fixes its length.
    for row in kept:
        sizes = [blocks.setdefault(id_, min(4, row["input_length"] - 4 * at)) for at, id_ in enumerate(row["hash_ids"])]
        assert sum(sizes) == row["input_length"]
    assert kept[: len(rows)] == kept[len(rows) :]


VALUES = st.recursive(st.none() | st.booleans() | st.floats(allow_nan=False) | st.text(), st.lists, max_leaves=4)


@given(st.lists(st.dictionaries(st.text(max_size=3), VALUES, max_size=3), max_size=4), st.booleans())
def test_both_forms_give_back_whatever_python_wrote(tmp_path_factory, rows, as_array):
    path = tmp_path_factory.getbasetemp() / "rows"
    path.write_text(json.dumps(rows, indent=1) if as_array else lines(rows))

    found = dict(read_rows(path, "file"))

    assert found == {f"file, {'item' if as_array else 'line'} {at}": row for at, row in enumerate(rows, 1)}
