"""An outcome as Markdown that fits in a pull request's comment. Whatever a user wrote is shown as code."""

import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from dynorig.diffs import Field, changed_lines, changed_words, differences
from dynorig.preview.changes import OPERATIONS, Change, effects, only_measures_again, unaffected
from dynorig.preview.comparison import PreviewOutcome
from dynorig.preview.side import Revision
from dynorig_perf.secrets import redact, redact_tree
from dynorig_perf.text import printable

LIMIT = 12_000
"""In characters. GitHub takes 65,536 in a comment, which may hold several stacks."""

_VALUE_LENGTH = 80
_PATH_LENGTH = 140
_MESSAGE_LENGTH = 400
_MOST_FIELDS = 12
_MOST_SETTINGS = 25
_DONE = {"delete": "deleted", "replace": "replaced", "update": "updated", "create": "created"}
_CUT = "\n\n… and more. `dynorig preview --json` prints the whole plan."


def render(outcome: PreviewOutcome) -> str:
    text = "\n\n".join(_blocks(outcome))
    return text if len(text) <= LIMIT else text[: LIMIT - len(_CUT)].rpartition("\n")[0] + _CUT


def _blocks(outcome: PreviewOutcome) -> Iterator[str]:
    head, base, changes = outcome.head, outcome.base, outcome.changes
    assert head.file
    before, settings = (base.revision, base.settings) if base else (None, [])
    yield f"### {_code(head.file.name)}: {_headline(outcome)}"
    if base and base.obstacle:
        detail = f" {_code(redact(base.detail), _MESSAGE_LENGTH)}" if base.detail else ""
        yield f"The base, {_code(base.commit[:7])}, {base.obstacle}, so this is what a first `up` does.{detail}"
    elif base:
        calm = unaffected(changes) if changes else []
        yield " ".join([f"Compared with {_code(base.commit[:7])}.", *calm])
    if changes or settings or (before and _estimates(before) != _estimates(head)):
        yield _cost(before, head)
    known = before.warnings if before else []
    for warning in [warning for warning in head.warnings if warning not in known][:5]:
        yield f"Warning: {_code(warning, _MESSAGE_LENGTH)}"
    if settings:
        yield "**Settings**"
        yield "\n".join(f"- {line}" for line in _lines(settings, _MOST_SETTINGS))
    if changes:
        counts = Counter(change.operation for change in changes)
        yield "**Resources:** " + ", ".join(f"{counts[op]} {_DONE[op]}" for op in OPERATIONS if counts[op])
        yield "\n".join(_resources(changes))


def _headline(outcome: PreviewOutcome) -> str:
    base, changes = outcome.base, outcome.changes
    if not changes:
        differs = base and (base.settings or (base.revision and _estimates(base.revision) != _estimates(outcome.head)))
        return "every resource stays as it is" if differs else "no changes"
    if only_measures_again(changes):
        return "the benchmark runs again, nothing else changes"
    return ", ".join(effects(changes)) or "resources change, and the serving and its benchmark stay as they are"


def _estimates(revision: Revision) -> tuple[float | None, ...]:
    return revision.run_usd, revision.gpu_minutes, revision.hourly_usd


def _cost(before: Revision | None, after: Revision) -> str:
    rows = [("One run", "${:,.2f}"), ("GPUs held", "{:,.1f} min"), ("GPU nodes, an hour", "${:,.2f}")]
    lines = ["| Estimate | Base | Now | Change |\n|---|--:|--:|--:|" if before else "| Estimate | |\n|---|--:|"]
    for index, (title, form) in enumerate(rows):
        values = [_estimates(revision)[index] for revision in (before, after) if revision]
        cells = ["unknown" if value is None else form.format(value) for value in values]
        if before:
            cells.append(_difference(values[0], values[1], form))
        # GitHub reads what lies between two dollar signs as a formula.
        lines.append("| " + " | ".join([title, *cells]).replace("$", "\\$") + " |")
    return "\n".join(lines)


def _difference(old: float | None, new: float | None, form: str) -> str:
    if old is None or new is None:
        return "unknown"
    return "none" if old == new else ("+" if new > old else "-") + form.format(abs(new - old))


def _resources(changes: Sequence[Change]) -> Iterator[str]:
    for operation in OPERATIONS:
        group = [change for change in changes if change.operation == operation]
        if operation in ("create", "delete"):
            for component in sorted({change.component for change in group}):
                names = [_named(change) for change in group if change.component == component]
                yield f"- **{_DONE[operation]}** {', '.join(names)}"
            continue
        for change in group:
            yield f"- **{_DONE[operation]}** {_named(change)}"
            fields = _lines(list(differences(redact_tree(change.old), redact_tree(change.new))), _MOST_FIELDS)
            yield from (f"  - {line}" for line in fields or ["follows a secret, or a resource that it depends on"])


def _named(change: Change) -> str:
    return f"{change.kind if change.kind.isalnum() else _code(change.kind)} {_code(change.name)}"


def _lines(fields: Sequence[Field], most: int) -> list[str]:
    rest = [f"and {len(fields) - most} more"] if len(fields) > most else []
    return [*(f"{_code(field.path, _PATH_LENGTH)}: {_moved(field.old, field.new)}" for field in fields[:most]), *rest]


def _moved(old: Any, new: Any) -> str:
    texts = [value or "" for value in (old, new) if isinstance(value, str | None)]
    if len(texts) == 2 and any(text.count("\n") > 1 for text in texts):
        return "lines: {} added, {} removed".format(*changed_lines(*texts))
    if _are_words(old) and _are_words(new) and max(len(_text(old)), len(_text(new))) > _VALUE_LENGTH:
        old, new = (" ".join(words) for words in changed_words(old, new))
    before, after = _text(old), _text(new)
    if before == after:
        before, after = json.dumps(old, default=str), json.dumps(new, default=str)
    if max(len(before), len(after)) > _VALUE_LENGTH:  # The part that is shown must hold the difference.
        common = next((at for at, pair in enumerate(zip(before, after, strict=False)) if pair[0] != pair[1]), None)
        start = (min(len(before), len(after)) if common is None else common) - _VALUE_LENGTH // 2
        before, after = (f"…{text[start:]}" if start > 0 else text for text in (before, after))
    return " → ".join("unset" if value is None else _code(text) for value, text in ((old, before), (new, after)))


def _are_words(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, str) for item in value)


def _text(value: Any) -> str:
    return value if isinstance(value, str) and value.strip() else json.dumps(value, ensure_ascii=False, default=str)


def _code(text: str, length: int = _VALUE_LENGTH) -> str:
    """One line between more backticks than it holds, where no mention, link or tag takes effect."""
    text = printable(text if len(text) <= length else f"{text[: length - 1]}…")
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence} {text} {fence}" if len(fence) > 1 else f"`{text}`"
