"""Lengths of time, written as `3h`, `90m` or `1h30m`."""

import re
from datetime import timedelta

_LONGEST = timedelta(days=366)
_PART = r"(?:([0-9]{1,7}(?:\.[0-9]{1,3})?) ?%s ?)?"
_FORM = re.compile("".join(_PART % unit for unit in "dhms"))


def parse_deadline(value: object) -> timedelta | None:
    if value is None or isinstance(value, timedelta):
        return value
    text = str(value).strip().lower()
    if text == "none":
        return None
    if not text or not (match := _FORM.fullmatch(text)):
        raise ValueError("write it with a unit, such as 3h, 90m or 1h30m, or write none")
    days, hours, minutes, seconds = (float(part or 0) for part in match.groups())
    length = timedelta(seconds=round(((days * 24 + hours) * 60 + minutes) * 60 + seconds))
    if not timedelta(minutes=1) <= length <= _LONGEST:
        raise ValueError(f"write from 1m to {_LONGEST.days}d, or none")
    return length


def format_deadline(length: timedelta | None) -> str:
    if length is None:
        return "none"
    minutes, seconds = divmod(round(length.total_seconds()), 60)
    parts = zip((*divmod(minutes, 60), seconds), "hms", strict=True)
    return "".join(f"{count}{unit}" for count, unit in parts if count) or "0m"
