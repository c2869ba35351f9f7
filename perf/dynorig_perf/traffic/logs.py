"""Reads the requests of a JSON Lines log or a CSV file, one at a time, and the times of their arrival."""

import csv
import functools
import hashlib
import itertools
import json
import re
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NamedTuple

from dateutil import parser

from dynorig_perf.errors import InputError
from dynorig_perf.text import open_text
from dynorig_perf.workloads.rows import ROW_LIMIT_CHARACTERS, RowError, read_rows
from dynorig_perf.workloads.sharegpt import OUTPUT_KEYS, nested_object, request_body
from dynorig_perf.workloads.trace import LENGTH_LIMIT_TOKENS, UNIX_SECONDS

_LOG_LIMIT_BYTES = 1 << 40
_HEADER_LINES = 20
_MEDIA_FILLER = " the" * 1000
"""Gives an image or a file the weight of about 1,000 tokens."""
_NAMES = {
    "time": "timestamp time ts datetime createdat starttime startedat requesttime arrivaltime",
    "input": "prompttokens inputtokens contexttokens requesttokens inputlength",
    "output": "completiontokens outputtokens generatedtokens responsetokens outputlength",
}
_SYSTEM_NAMES = ("system", "systemprompt", "instructions")
_PROMPT_NAMES = ("messages", "input", "inputtext", "prompt", "prompttext", "userprompt", "text")
_REQUEST_COUNTS = ("requests", "numrequests", "nummodelrequests", "requestcount")
_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
_DAY_SECONDS = 86_400
_NO_DATE = datetime(1, 1, 1)
_TIME_REMEDY = "Write the times as 2024-01-05T09:00:00.250Z, or as Unix time."


class Columns(NamedTuple):
    """The columns or keys that the user named."""

    time: str | None = None
    input: str | None = None
    output: str | None = None


class LoggedRequest(NamedTuple):
    time: object
    input_tokens: int | None
    output_tokens: int | None
    prompt: str = ""
    """Everything that the model read, in order."""
    model: str = ""
    output_limit: int | None = None
    failed: bool = False
    request_id: object = None
    several_answers: bool = False


def read_log(path: Path, columns: Columns) -> Iterator[tuple[str, LoggedRequest]]:
    """Yields each request after its place for messages."""
    with open_text(path) as file:
        if not (head := file.read(1 << 16)):
            raise InputError(f"{path} is empty. Export the log again.")
    is_json = re.match(r"\s*(\{|\[\s*[{\]])", head)
    rows = read_rows(path, str(path), _LOG_LIMIT_BYTES) if is_json else _csv_rows(path, columns)
    for place, row in rows:
        try:
            yield place, _request(row, columns)
        except RowError as error:
            raise InputError(f"{place}: {error}") from None
        except RecursionError:
            raise InputError(f"{place}: this is nested too deeply. Remove the row.") from None


class TimeReader:
    """Reads each time as seconds. Only their differences mean anything."""

    def __init__(self, unit: str | None) -> None:
        self._unit = unit
        self._first: tuple[str, float] | None = None

    def __call__(self, value: object) -> float:
        text = str(value).strip()
        if re.fullmatch(r"\d{1,20}([.,]\d+)?", text):
            form, seconds, day_first = "a number", self._number(float(text.replace(",", "."))), None
        else:
            form, seconds, day_first = _date(text)
        # It does not matter whether 05/01 is in May or in January, as long as every row would move alike.
        shift = 0 if day_first is None else round(day_first - seconds)
        self._first = self._first or (form, shift)
        if form != self._first[0]:
            raise RowError(f"the time is {form}, but the first one is {self._first[0]}. {_TIME_REMEDY}")
        if shift != self._first[1]:
            raise RowError(f"the dates may start with the day or with the month. {_TIME_REMEDY}")
        return seconds

    def _number(self, number: float) -> float:
        if self._unit:
            return number * _DAY_SECONDS if self._unit == "d" else number / _PER_SECOND[self._unit]
        for per_second in _PER_SECOND.values():
            if UNIX_SECONDS[0] < number / per_second < UNIX_SECONDS[1]:
                return number / per_second
        if self._first:
            raise RowError(f"the time {number:g} is not Unix time, unlike the earlier ones. Correct or remove the row.")
        raise RowError(
            f"the time {number:g} is not Unix time, so its unit is unknown. "
            "Add --time-unit, such as s, or d for a spreadsheet's dates."
        )


def _csv_rows(path: Path, columns: Columns) -> Iterator[tuple[str, dict[str, Any]]]:
    with open_text(path) as file:
        lines = iter(lambda: file.readline(ROW_LIMIT_CHARACTERS), "")
        try:
            start, header, separator = _header(lines, columns)
        except (RowError, csv.Error) as error:
            raise InputError(f"{path}: {error}") from None
        reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
        try:
            for cells in reader:
                place = f"{path}, line {start + reader.line_num}"
                if not "".join(cells).strip() or list(map(_plain, cells)) == list(map(_plain, header)):
                    continue
                if any(cells[len(header) :]) or any(header[len(cells) :]):
                    raise InputError(
                        f"{place}: the row has {len(cells)} cells, but the header has {len(header)}. "
                        f"Complete or remove it, and quote any cell that holds {separator!r}."
                    )
                yield place, dict(zip(header, cells, strict=False))
        except csv.Error as error:
            line = start + reader.line_num
            raise InputError(f"{path}, line {line}: this is not valid CSV ({error}). Check its quotes.") from None


def _header(lines: Iterator[str], columns: Columns) -> tuple[int, list[str], str]:
    """The line number, names and separator of the first line that names all three columns. Titles may precede it."""
    missing = list(_NAMES)
    for number, line in enumerate(itertools.islice(lines, _HEADER_LINES), 1):
        for separator in ",;\t|":
            names = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
            lacking = [column for column in _NAMES if _key(names, column, columns) is None]
            if not lacking:
                return number, names, separator
            missing = min(missing, lacking, key=len)
    raise RowError(
        f"it does not start with a JSON object, and no CSV header in its first {_HEADER_LINES} lines names the "
        f"{', '.join(missing)}. Remove what precedes the JSON, or give the header's names with "
        f"{', '.join(f'--{each}-column' for each in missing)}."
    )


def _key(keys: Iterable[str], column: str, columns: Columns) -> str | None:
    chosen = getattr(columns, column)
    names = [_plain(chosen)] if chosen else _NAMES[column].split()
    found = [key for key in keys if _plain(key) in names]
    if len(found) > 1:
        raise RowError(f"the {column} may be `{found[0]}` or `{found[1]}`. Choose one with --{column}-column.")
    return found[0] if found else None


@functools.lru_cache(1024)
def _plain(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())


def _by_plain_name(row: dict[str, Any]) -> dict[str, Any]:
    return {_plain(key): cell for key, cell in row.items()}


def _request(row: dict[str, Any], columns: Columns) -> LoggedRequest:
    named = _by_plain_name(row)
    for count in (str(named[key]) for key in _REQUEST_COUNTS if key in named):
        if count.isdecimal() and count.lstrip("0") not in ("", "1"):
            raise RowError(f"this row sums {count[:20]} requests. Export a log with one row for each request.")
    body, response = request_body(row) or row, _object(row, "response")
    reply = _object(response, "body") or response
    places = [_object(row, "usage"), _object(reply, "usage"), row, body]

    def value(column: str) -> Any:
        keys = ((place, _key(place, column, columns)) for place in places)
        return next((place[key] for place, key in keys if key and place[key] not in (None, "")), None)

    time, input_tokens = value("time"), _count(value("input"))
    if named.get("date") and re.match(r"\s*\d\d?:", str(time)):
        time = f"{named['date']} {time}"
    for usage in places[:2]:
        if "input_tokens" in usage and "prompt_tokens" not in usage and not columns.input:
            # Anthropic's form of usage leaves cached tokens out of `input_tokens`.
            cached = sum(_count(usage.get(f"cache_{use}_input_tokens")) or 0 for use in ("read", "creation"))
            input_tokens = _count((input_tokens or 0) + cached) if cached else input_tokens
            break
    statuses = (str(place.get(key)) for place in (named, _by_plain_name(response)) for key in ("status", "statuscode"))
    # A column such as `Input` holds no prompt if the user has named it as a count.
    chosen = {_plain(column) for column in columns if column}
    asked = {key: cell for key, cell in _by_plain_name(body).items() if key not in chosen}
    return LoggedRequest(
        row.get("created", reply.get("created")) if time is None and not columns.time else time,
        input_tokens,
        _count(value("output")),
        _prompt(asked),
        str(asked.get("model", "")),
        next((body[key] for key in OUTPUT_KEYS if type(body.get(key)) is int and body[key] > 0), None),
        any(re.fullmatch(r"[45]\d\d", status) for status in statuses)
        or any(isinstance(place.get("error"), dict) and place["error"] for place in (row, reply)),
        named.get("requestid"),
        type(body.get("n")) is int and body["n"] > 1,
    )


def _object(row: dict[str, Any], key: str) -> dict[str, Any]:
    try:
        return nested_object(row, key)
    except RowError:  # The model's own answer may start with a brace.
        return {}


def _count(value: object) -> int | None:
    if value is None or not (text := str(value).strip()):
        return None
    # 1.000 and 1,000 are left to the error: each may be one or a thousand.
    if not (whole := re.fullmatch(r"(\d{1,9})([.,]00?)?", text)) or int(whole[1]) > LENGTH_LIMIT_TOKENS:
        limit = f"{LENGTH_LIMIT_TOKENS:,}"
        raise RowError(f"{text[:40]!r} is not a token count. Give a whole number up to {limit}, with no separators.")
    return int(whole[1])


def _prompt(body: dict[str, Any]) -> str:
    """Joins the texts of a body with plain names. Tools come first, as in most chat templates."""
    if not any(body.get(key) for key in _PROMPT_NAMES):  # A system prompt alone would make all requests look alike.
        return ""
    parts = [json.dumps(body["tools"], ensure_ascii=False)] if body.get("tools") else []
    keys = (*_SYSTEM_NAMES, *_PROMPT_NAMES)
    return "\n".join([*parts, *(_text(body[key]) for key in keys if body.get(key))])


def _text(value: object) -> str:
    if isinstance(value, list):
        return "\n".join(map(_text, value))
    if not isinstance(value, dict):
        return str(value)
    if re.search("image|audio|video|file", str(value.get("type"))):
        # The size of encoded media says nothing about its tokens.
        return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest() + _MEDIA_FILLER
    # The role leads, in whatever order the keys were logged.
    keys = sorted(value.keys() - {"type", "cache_control"}, key=lambda key: (key != "role", key))
    return "\n".join(_text(value[key]) for key in keys if value[key])


def _date(text: str) -> tuple[str, float, float | None]:
    """The date's form, its seconds, and its seconds if the day comes before the month."""
    try:
        # A spreadsheet may cut a time down to 09:00 or 15:46.7, and the arrivals are then lost.
        if len(text) > 60 or not re.search(r"\d:\d\d:\d\d", text):
            raise ValueError
        try:
            dates = [datetime.fromisoformat(text)]
        except ValueError:
            orders = [False] if text[:4].isdecimal() else [False, True]
            dates = [parser.parse(text, default=_NO_DATE, dayfirst=order, tzinfos=_zone) for order in orders]
        if dates[0].year == _NO_DATE.year:
            raise ValueError
        seconds = [date.replace(tzinfo=date.tzinfo or UTC).timestamp() for date in dates]
    except (ValueError, ArithmeticError):
        raise RowError(f"{text[:40]!r} is not a date with a time to the second. {_TIME_REMEDY}") from None
    return f"a date {'with' if dates[0].tzinfo else 'without'} a time zone", seconds[0], seconds[-1]


def _zone(name: str | None, offset: int | None) -> int | None:
    """A name such as CST stands for several zones."""
    if name and offset is None:
        raise RowError(f"the time zone {name} has no fixed meaning. {_TIME_REMEDY}")
    return offset
