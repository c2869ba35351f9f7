"""Questions with known answers. One reader serves the offline check, the staging Job and `measure`."""

import json
import re
from collections.abc import Iterator
from decimal import Decimal
from pathlib import Path
from typing import Any, NamedTuple

from dynorig_perf.errors import InputError
from dynorig_perf.specs import AccuracySpec
from dynorig_perf.workloads.rows import read_rows

# OpenAI's GSM8K test set, under the MIT licence.
GSM8K_URL = (
    "https://raw.githubusercontent.com/openai/grade-school-math/3101c7d5072418e28b9008a6636bde82a006892c"
    "/grade_school_math/data/test.jsonl"
)
GSM8K_SHA256 = "3730d312f6e3440559ace48831e51066acaca737f6eabec99bccb9e4b3c39d14"
GSM8K_ROWS = 1319
MAX_QUESTIONS = 100_000
MARK = "####"
"""Precedes the final answer, in GSM8K's solutions and in the model's replies."""

_EXAMPLE = 'Write each row like {"question": "What is 6 x 7?", "answer": "42"}.'
_OUTPUT_TOKENS = 2048
_NUMBER = re.compile(r"-?[0-9][0-9,]*(?:\.[0-9]+)?")


class Question(NamedTuple):
    question: str
    answer: str

    def as_gsm8k_row(self) -> str:
        """Results hold the hash of these rows, so another form would make old and new scores incomparable."""
        return json.dumps({"question": self.question, "answer": f"{MARK} {self.answer}"})


def with_source(spec: AccuracySpec) -> AccuracySpec:
    """Fills in where a public task's questions are."""
    public = {"source": GSM8K_URL, "sha256": spec.sha256 or GSM8K_SHA256}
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


def grade(reply: str, expected: str) -> tuple[bool, bool]:
    """Whether the reply is correct, and whether it lacks a marked answer and so was graded by how it ends."""
    _, mark, rest = reply.rpartition(MARK)
    marked = rest.strip().partition("\n")[0] if mark else ""
    if _NUMBER.fullmatch(expected):
        number = _NUMBER.search(marked)
        found = [number[0]] if number else _NUMBER.findall(reply)[-1:]
        return [_value(each) for each in found] == [_value(expected)], not number
    if mark:
        return _plain(marked) == _plain(expected), False
    ending = _plain(reply.strip().rpartition("\n")[2])
    return bool(re.search(rf"(^|[\s*`\"']){re.escape(_plain(expected))}$", ending)), True


def _value(number: str) -> Decimal:
    return Decimal(number.replace(",", ""))


def _plain(text: str) -> str:
    """Without case and decoration."""
    return " ".join(text.casefold().split()).strip(" .!*`\"'")


def _questions(path: Path, name: str) -> Iterator[Question]:
    for count, (place, row) in enumerate(read_rows(path, name), 1):
        if count > MAX_QUESTIONS:
            raise InputError(f"{name} has more than {MAX_QUESTIONS:,} questions. Use a smaller file.")
        question, solution = _text(row, "question", place), _text(row, "answer", place)
        answer = solution.rpartition(MARK)[2].strip()
        if len(answer.splitlines()) != 1 or not any(char.isalnum() for char in answer):
            raise InputError(
                f"{place}: `answer` must be a number or one line of text. "
                f"End a worked solution with a line such as `{MARK} 42`."
            )
        yield Question(question, answer)


def _text(row: dict[str, Any], key: str, place: str) -> str:
    values = [value for name, value in row.items() if name.strip().lower() == key]
    if len(values) != 1:
        raise InputError(f"{place}: the row has {'more than one' if values else 'no'} `{key}`. {_EXAMPLE}")
    (value,) = values
    if type(value) not in (str, int, float) or value != value or not str(value).strip():  # NaN differs from itself.
        raise InputError(f"{place}: `{key}` must be text or a number, not {json.dumps(value)[:40]}. {_EXAMPLE}")
    return str(value).strip()
