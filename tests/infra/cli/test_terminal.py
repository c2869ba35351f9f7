"""What a server, a pod or a path contains reaches the terminal as text."""

import shlex
import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dynorig.cli import main
from dynorig.cli.options import down_command
from dynorig.config.load import load_plan
from dynorig.progress import Progress
from dynorig_perf.errors import InputError, RunError
from dynorig_perf.job.runtime import say
from dynorig_perf.text import printable
from tests.e2e.harness import ROOT

SAID = "\x1b[31mBusy\x1b[0m\x1b]0;title\x07\x9b2J\u202e"
SHOWN = r"Busy\x1b]0;title\x07\x9b2J\u202e"


@given(st.text(st.characters(exclude_categories=())), st.booleans())
def test_no_control_character_is_left_and_a_second_pass_changes_nothing(text, lines):
    shown = printable(text, lines=lines)

    controls = {char for char in shown if unicodedata.category(char) in ("Cc", "Cs", "Zl", "Zp")}
    assert controls <= ({"\n", "\t"} if lines else set())
    assert printable(shown, lines=lines) == shown


def test_ordinary_text_of_any_script_is_unchanged():
    text = "\u65e5\u672c\u3000\u8a9e 10\u00a0ms \U0001f469\u200d\U0001f4bb C:\\x1b"

    assert printable(text) == text


def test_a_servers_words_cannot_drive_the_terminal_in_progress_a_log_or_an_error(capsys, monkeypatch):
    def fail():
        raise RunError(f"{SAID}\nThe next step.")

    monkeypatch.setattr(type(main.app), "__call__", lambda _: fail())
    say(SAID)
    Progress()(SAID)
    with pytest.raises(SystemExit):
        main.main()

    printed = capsys.readouterr()
    assert printed.out == f"{SHOWN}\n"
    assert printed.err.endswith(f" {SHOWN}\nerror: {SHOWN}\nThe next step.\n")


def test_a_path_in_a_printed_command_stays_one_word(tmp_path):
    manifest = tmp_path / "a; b $(c).yaml"
    manifest.write_text((ROOT / "docs/example-graph.yaml").read_text())

    with pytest.raises(InputError) as refusal:
        load_plan(manifest.name, cwd=tmp_path)

    assert shlex.split(str(refusal.value).split("`")[1])[-1].endswith(manifest.name)
    assert shlex.split(down_command(str(manifest), sandbox=False)) == ["dynorig", "down", str(manifest)]
