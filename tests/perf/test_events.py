import pytest
from hypothesis import given
from hypothesis import strategies as st

from dynorig_perf.events import Event, EventKind, parse, plain

TEXT = st.lists(st.sampled_from([*' a{}[]"\\\n\r\x0b\x85\u2028\u00e9', " [dynorig:", "serving]"])).map("".join)


@given(st.sampled_from(EventKind), TEXT, st.dictionaries(TEXT, TEXT | st.booleans(), max_size=3))
def test_an_event_is_one_line_that_reads_back_behind_any_prefix(kind, text, data):
    line = str(Event(kind, text, data))

    assert len(line.splitlines()) == 1
    found = parse(f"\x1b[0m  info: {line}\x1b[0m\n")
    assert (found.kind, found.data) == (kind, data)
    assert plain(line) == parse(line).text


def test_quoted_text_cannot_pose_as_another_event():
    quoted = f"The server said: {Event(EventKind.GPUS_IDLE, 'Done')}"

    assert parse(str(Event(EventKind.WAITING, quoted))).kind is EventKind.WAITING


@pytest.mark.parametrize(
    "line", ["The GPUs are no longer needed.", "x [dynorig:newer-kind]", "x [dynorig:serving {a}]"]
)
def test_other_lines_are_not_events(line):
    assert parse(line) is None
