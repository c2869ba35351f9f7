import subprocess
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dynorig_components.deployment.shell import UNKNOWN, ScriptError, commands

ENV = {"A": "one two", "B": "x", "EMPTY": ""}
PARTS = [
    *("a", "--b=1", "/c.d", "7", "a\\ b", "'{\"k\": 1}'", "''", '""', '"a  b"', '"\\"q\\" \\$B \\n"', '"l1\nl2"'),
    *("${A}", '"$A"', '" ${B}-$B "', "${EMPTY}", '"${EMPTY}"', "${EMPTY:-d e}", '"${UNSET:-$A}"', "${EMPTY-d}"),
    *("${B:+--on}", "${EMPTY:+--on}", '"${list[@]}"', "${list[@]}", '"${none[@]}"', "${C}"),
]
WORDS = st.lists(st.sampled_from(PARTS), min_size=1, max_size=3).map("".join)
START = 'list=(p "q r"); none=()\nC="$B/y"\n'


@given(st.lists(WORDS, max_size=4), st.sampled_from([" ", " \\\n  ", "\t", " \\ "]))
def test_words_are_those_that_bash_passes(words, gap):
    script = START + "printf '%s\\0' " + gap.join(["first", *words])
    printed = subprocess.run(["/bin/bash", "-c", script], env=ENV, capture_output=True, text=True, check=True).stdout

    (command,) = commands(script, ENV)

    assert command.words[2:] == printed.split("\0")[:-1]


@given(st.text("ab=$(){}[]<>|&;\"'\\ \n#@:-", max_size=25))
def test_any_text_is_read_or_rejected(script):
    try:
        found = commands(script, ENV)
    except ScriptError:
        return
    assert all("\x01" not in word and "\x02" not in word for command in found for word in command.words)


def test_an_operator_that_is_not_modelled_gives_an_unknown_word():
    (command,) = commands("run ${A##* } ${#A} $((1 + 1)) `date`", ENV)
    assert command.words == ["run", *[UNKNOWN] * 4]


VARIABLES = "".join(f"v{number}=1\n" for number in range(6000))


@pytest.mark.parametrize(
    "script",
    [
        "".join(f"v{number}=1; echo\n" for number in range(6000)),
        VARIABLES + "eval x\n" * 6000,
        VARIABLES + "if a; then b=1; fi\n" * 3000,
        "a=0123456789\n" + "a=$a$a\n" * 13 + "".join(f"v{number}=x$a\n" for number in range(6000)),
    ],
    ids=["commands", "eval", "branches", "long values"],
)
def test_a_script_that_would_take_gigabytes_is_refused_early(script):
    tracemalloc.start()
    try:
        with pytest.raises(ScriptError, match=r"too large|expands to over"):
            commands(script, ENV)
        assert tracemalloc.get_traced_memory()[1] < 60_000_000
    finally:
        tracemalloc.stop()


def test_thousands_of_variables_before_one_command_are_read():
    (command,) = commands(VARIABLES + "run $v5999", ENV)

    assert command.words == ["run", "1"]
