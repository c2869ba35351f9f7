"""Results on disk."""

import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from pydantic import ValidationError

from dynorig_perf.atomic import write_atomically
from dynorig_perf.errors import InputError
from dynorig_perf.model import Record
from dynorig_perf.result import Point, Result
from dynorig_perf.secrets import redact_tree

FILE_NAME = "result.json"
_FORMAT = 1
_MAX_BYTES = 16 * 2**20
_MAX_NUMBER = 1e15
_RUN_FILES = ("points", "warmups", "accuracy", "logs")
_REPORTS = ("report.html", "report.md", "report.csv")


def save(result: Result, folder: Path) -> Path:
    """Writes `folder/result.json`, and returns that path."""
    write_record(folder / FILE_NAME, result)
    return folder / FILE_NAME


def write_record(path: Path, record: Record) -> None:
    """Writes JSON with no credential in it."""
    document = redact_tree(json.loads(record.model_dump_json()))
    write_atomically(path, json.dumps(document, indent=2, ensure_ascii=False) + "\n")


def move_aside(folder: Path, also: Sequence[str] = ()) -> Path | None:
    """Moves all that a run or its report left in the folder to a new `earlier/N`, which it returns. None if nothing.

    Files of other names stay, because the folder may be the user's own, such as `.`.
    """
    own = (*_REPORTS, FILE_NAME) if (folder / FILE_NAME).exists() else ()
    found = [name for name in dict.fromkeys((*_RUN_FILES, *also, *own)) if os.path.lexists(folder / name)]
    if not found:
        return None
    numbers = [int(path.name) for path in folder.glob("earlier/*") if path.name.isdecimal()]
    aside = folder / "earlier" / str(max(numbers, default=0) + 1)
    aside.mkdir(parents=True)
    for name in found:
        (folder / name).rename(aside / name)
    return aside


def load(file_or_folder: Path) -> Result:
    path = file_or_folder / FILE_NAME if file_or_folder.is_dir() else file_or_folder
    document = _read(path)
    version = document.get("format") if isinstance(document, dict) else None
    if not isinstance(version, int | float):
        raise InputError(
            f"{path} is not a dynorig result: it has no `format` number. For an AIPerf export, use `dynorig analyze`."
        )
    if version > _FORMAT:
        raise InputError(f"{path} is in format {version}, and this dynorig reads format {_FORMAT}. Upgrade dynorig.")
    try:
        result = Result.model_validate(redact_tree(document))  # An earlier release stored credentials.
    except RecursionError:
        raise InputError(f"{path} is nested too deeply to be a dynorig result.") from None
    except ValidationError as invalid:
        faults = "; ".join(f"{'.'.join(map(str, error['loc']))}: {error['msg']}" for error in invalid.errors()[:3])
        raise InputError(f"{path} is damaged ({faults}). Copy it again from the run's folder.") from None
    settings = {"config", "overrides", "sandbox_overrides"}
    if key := next(_out_of_range(result.model_dump(exclude={"provenance": settings})), None):
        raise InputError(f"{path} is damaged ({key} is out of range). Copy it again from the run's folder.")
    return result


def find(path: Path) -> list[Path]:
    """The result that a path names or, for a folder of runs, every result under it."""
    if not path.is_dir():
        return [path]
    if (path / FILE_NAME).exists():
        return [path / FILE_NAME]
    if found := sorted(path.rglob(FILE_NAME)):
        return found
    raise InputError(f"{path} holds no {FILE_NAME}. Give a run's folder; for an AIPerf export, use `dynorig analyze`.")


def owner_of(export: Path) -> tuple[Result | None, Point | None]:
    """The nearest result beside or above an export's folder, and its point for that folder if it has one."""
    export = export.resolve()
    for depth, folder in enumerate((export, *export.parents)):
        path = folder / FILE_NAME
        if not path.is_file():
            continue
        try:
            document = _read(path)
        except InputError as error:
            if depth > 2:  # A run keeps its exports two folders down.
                continue
            raise InputError(f"{error} It may say that this export is simulated or not valid.") from None
        if not isinstance(document, dict) or not isinstance(document.get("format"), int | float):
            continue  # Other tools write files of this name too.
        result = load(path)
        points = (point for point in result.points if point.folder and folder / point.folder == export)
        return result, next(points, None)
    return None, None


def _out_of_range(value: object, key: str = "") -> Iterator[str]:
    """The keys of numbers that no run gives, and on which a sum or a plot would overflow."""
    if isinstance(value, dict | list):
        for name, child in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _out_of_range(child, f"{key}.{name}".lstrip("."))
    elif isinstance(value, int | float) and value and not 1 / _MAX_NUMBER**2 <= abs(value) <= _MAX_NUMBER:
        yield key


def _read(path: Path) -> object:
    try:
        with path.open("rb") as file:
            content = file.read(_MAX_BYTES + 1)
    except FileNotFoundError:
        raise InputError(f"{path} does not exist. Give a {FILE_NAME} that `dynorig run` wrote.") from None
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from None
    if len(content) > _MAX_BYTES:
        raise InputError(f"{path} is over {_MAX_BYTES >> 20} MiB, so it is not a dynorig result.")
    try:
        return json.loads(content)
    except (ValueError, RecursionError) as error:
        where = f" at line {error.lineno}" if isinstance(error, json.JSONDecodeError) else ""
        state = f"truncated or is not JSON{where}" if content.strip() else "empty"
        raise InputError(f"{path} is {state}. Copy it again from the run's folder.") from None
