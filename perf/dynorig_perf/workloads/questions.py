"""Questions with known answers. One reader serves the offline check, the staging Job and `measure`."""

import json
import re
from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

from dynorig_perf.errors import InputError
from dynorig_perf.specs import AccuracySpec
from dynorig_perf.workloads.rows import read_rows

# OpenAI's GSM8K test set, under the MIT licence.
_GSM8K_URL = (
    "https://raw.githubusercontent.com/openai/grade-school-math/3101c7d5072418e28b9008a6636bde82a006892c"
    "/grade_school_math/data/test.jsonl"
)
GSM8K_SHA256 = "3730d312f6e3440559ace48831e51066acaca737f6eabec99bccb9e4b3c39d14"
GSM8K_ROWS = 1319
_MAX_QUESTIONS = 100_000
MARK = "####"
"""Precedes the final answer, in GSM8K's solutions and in the model's replies."""

_EXAMPLE = 'Write each row like {"question": "What is 6 x 7?", "answer": "42"}.'
_OUTPUT_TOKENS = 2048
_LABELS = frozenset(
    {"id", "idx", "index", "topic", "category", "subject", "type", "level", "difficulty", "tags", "split"}
    | {"solution", "explanation", "rationale"}
)
"""Keys that a question can be answered without."""
_QUANTITY = re.compile(
    r"(?P<sign>[-+]?)(?P<currency>[$€£¥]?) ?"
    r"(?P<number>-?(?:(?:\d{1,3}(?:,\d{3}){1,30}|\d{1,99})(?:\.\d{1,99})?|\.\d{1,99})(?:e[-+]?\d{1,3})?)"
    r"(?: ?/ ?(?P<divisor>[1-9]\d{0,99}))?(?: ?(?P<symbol>[%$€£¥])| (?P<word>[^\W\d]+))?"
)
_SYMBOLS = {"dollar": "$", "dollars": "$", "usd": "$", "euro": "€", "euros": "€", "percent": "%"}
_LATEX = re.compile(r"\\(?:boxed|text)\{([^{}]*)\}")
_LEAD_IN = re.compile(r"(?:\b(?:is|are|was|were|be|equals)|:)[*`]* |(?<![<>!])=")
_DOUBT = re.compile(r"\b(?:not|no|never|neither|nor|or|cannot|if|whether|unless|wrong|incorrect|false)\b|n['\u2019]t\b")
_ANSWER_HEADING = re.compile(r"(?:final )?answer:?")
_DECORATION_CHARACTERS = 200


class Question(NamedTuple):
    question: str
    answer: str

    def as_gsm8k_row(self) -> str:
        """Results hold the hash of these rows, so another form would make old and new scores incomparable."""
        return json.dumps({"question": self.question, "answer": f"{MARK} {self.answer}"})


def with_source(spec: AccuracySpec) -> AccuracySpec:
    """Fills in where a public task's questions are."""
    public = {"source": _GSM8K_URL, "sha256": spec.sha256 or GSM8K_SHA256}
    return spec if spec.source else spec.model_copy(update=public)


def output_tokens(spec: AccuracySpec, context_length: int | None) -> int:
    return spec.output_tokens or min(_OUTPUT_TOKENS, (context_length or 2 * _OUTPUT_TOKENS) // 2)


def read_questions(spec: AccuracySpec, path: Path, name: str) -> list[Question]:
    """Validates every row, and returns those that `requests` selects."""
    questions = list(_questions(path, name))
    if not questions:
        raise InputError(f"{name} has no questions. {_EXAMPLE}")
    if spec.requests and spec.requests > len(questions):
        raise InputError(
            f"{name} has {len(questions):,} questions, but benchmark.accuracy.requests is {spec.requests:,}. "
            f"Set it to {len(questions)} or less."
        )
    return questions[: spec.requests]


def grade(reply: str, expected: str, question: str = "") -> tuple[bool, bool]:
    """Whether the reply is correct, and whether it lacks a marked answer and so was graded by its last line.

    The whole answer must match. A number may be followed by one word of `question`, as its unit.
    """
    _, mark, rest = reply.rpartition(MARK)
    line, wanted = _plain(rest.strip().partition("\n")[0]), _plain(expected)
    # Markdown's headings begin with the mark too.
    is_heading = _ANSWER_HEADING.fullmatch(line) or (_QUANTITY.fullmatch(wanted) and not re.search(r"\d", line))
    if unparsed := not mark or bool(is_heading and line != wanted):
        line = _plain(reply.strip().rpartition("\n")[2])
    units = set(re.findall(r"\w+", question.casefold()))
    lead_ins = _LEAD_IN.finditer(line, max(0, len(line) - len(wanted) - _DECORATION_CHARACTERS))
    for start in (0, *(found.end() for found in lead_ins)):
        if _is_same(_plain(line[start:]), wanted, units) and not _DOUBT.search(line[:start].rpartition(". ")[2]):
            return True, unparsed
    return False, unparsed


def _is_same(given: str, expected: str, units: set[str]) -> bool:
    ours, theirs = _QUANTITY.fullmatch(given), _QUANTITY.fullmatch(expected)
    if not ours or not theirs:
        return given == expected
    unit, wanted = _unit(ours), _unit(theirs)
    left_out = (not unit and not wanted.isalpha()) or (not wanted and (not unit.isalpha() or unit in units))
    return _value(ours) == _value(theirs) and (unit == wanted or left_out)


def _value(quantity: re.Match[str]) -> Fraction:
    value = Fraction(quantity["number"].replace(",", "")) / int(quantity["divisor"] or 1)
    return -value if quantity["sign"] == "-" else value


def _unit(quantity: re.Match[str]) -> str:
    """A word, a symbol or nothing."""
    word = quantity["word"] or ""
    return _SYMBOLS.get(word, word) or quantity["symbol"] or quantity["currency"]


def _plain(text: str) -> str:
    """Without case and decoration. A leading point stays, because it may begin a number."""
    text = _LATEX.sub(r"\1", text).replace("\\$", "$").replace("\\%", "%").replace("\u2212", "-").replace("**", "")
    text = " ".join(text.casefold().split()).lstrip(" *`\"'").rstrip(" .!*`\"'")
    return text.strip("$ ") if text.startswith("$") and text.endswith("$") else text


def _questions(path: Path, name: str) -> Iterator[Question]:
    for count, (place, row) in enumerate(read_rows(path, name), 1):
        if count > _MAX_QUESTIONS:
            raise InputError(f"{name} has more than {_MAX_QUESTIONS:,} questions. Use a smaller file.")
        question, solution = _text(row, "question", place), _text(row, "answer", place)
        _require_nothing_else(row, place)
        answer = solution.rpartition(MARK)[2].strip()
        if len(answer.splitlines()) != 1 or not any(char.isalnum() for char in answer):
            raise InputError(
                f"{place}: `answer` must be a number or one line of text. "
                f"End a worked solution with a line such as `{MARK} 42`."
            )
        yield Question(question, answer)


def _require_nothing_else(row: dict[str, Any], place: str) -> None:
    for name, value in row.items():
        key = name.strip().lower()
        is_label = key in _LABELS or key.startswith("_") or key.endswith("_id")
        if key not in ("question", "answer") and not is_label and value not in (None, "", [], {}):
            raise InputError(
                f"{place}: only `question` is sent, so the model would not see {json.dumps(name[:40])}. Move its text "
                "into `question` or, if the answer does not depend on it, begin the key with `_`."
            )


def _text(row: dict[str, Any], key: str, place: str) -> str:
    values = [value for name, value in row.items() if name.strip().lower() == key]
    if len(values) != 1:
        raise InputError(f"{place}: the row has {'more than one' if values else 'no'} `{key}`. {_EXAMPLE}")
    (value,) = values
    if type(value) not in (str, int, float) or value != value or not str(value).strip():  # NaN differs from itself.
        raise InputError(f"{place}: `{key}` must be text or a number, not {json.dumps(value)[:40]}. {_EXAMPLE}")
    return str(value).strip()
