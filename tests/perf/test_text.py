import gzip

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dynorig_perf.errors import InputError
from dynorig_perf.text import read_text

CLEAN = "name: Zürich 東京\n\nworkers: 8\n"
FORMS = {
    "plain": str.encode,
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16 without a bom": lambda text: text.encode("utf-16-be"),
    "gzip": lambda text: gzip.compress(text.encode()),
    "gzipped utf-16": lambda text: gzip.compress(text.encode("utf-16")),
}


def read(folder, content, limit=1 << 22):
    (folder / "file").write_bytes(content)
    return read_text(folder / "file", limit_bytes=limit)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("copies", [1, 40_000])
def test_a_file_as_people_save_it_gives_the_clean_text(tmp_path, form, copies):
    assert read(tmp_path, FORMS[form](CLEAN * copies)) == CLEAN * copies


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN.encode() + "city: Zürich\n".encode("cp1252"), "line 4: this is not UTF-8"),
        (gzip.compress(CLEAN.encode(), mtime=0)[:-6], "incomplete gzip"),
        (gzip.compress(b" " * 5000, mtime=0), "limit of 1,000 bytes"),
        (b" " * 1001, "limit of 1,000 bytes"),
        (b"PK\x03\x04\x14\x00\x00\x00", "not a text file"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:f2\n", "git lfs pull"),
    ],
)
def test_an_unreadable_file_is_refused_by_name_and_cause(tmp_path, content, message):
    with pytest.raises(InputError, match=message) as refusal:
        read(tmp_path, content, limit=1000)

    assert str(tmp_path / "file") in str(refusal.value)


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(InputError, match="absent cannot be read: No such file"):
        read_text(tmp_path / "absent", limit_bytes=10)


@given(st.binary(max_size=40) | st.binary(max_size=40).map(lambda tail: b"\x1f\x8b" + tail))
def test_any_bytes_give_text_or_a_message(tmp_path_factory, content):
    try:
        text = read(tmp_path_factory.getbasetemp(), content)
    except InputError:
        return
    assert "\r" not in text
    assert "\0" not in text
