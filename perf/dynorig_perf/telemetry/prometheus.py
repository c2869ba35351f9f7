"""Turns a server's `/metrics` page into values under the common names."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from statistics import fmean
from typing import NamedTuple

from dynorig_perf.endpoint import Role
from dynorig_perf.telemetry.names import AVERAGED, DYNAMO_FRONTEND, DYNAMO_ROUTER, DYNAMO_WORKER, ENGINES, Reading
from dynorig_perf.telemetry.samples import Source
from dynorig_perf.text import printable

_TABLES = (*ENGINES.values(), DYNAMO_WORKER, DYNAMO_FRONTEND, DYNAMO_ROUTER)
_WANTED = re.compile("(?:{})[{{ ]".format("|".join(re.escape(each.metric) for table in _TABLES for each in table)))
_LARGEST = 1e18


class _Line(NamedTuple):
    metric: str
    labels: Mapping[str, str]
    value: float


def read_page(
    page: Iterable[str], name: str, role: Role | None = None, model: str | None = None
) -> dict[Source, dict[str, float]]:
    """Empty for a page with no known metric.

    Without `role`, the metrics show it. `model` leaves out the other models of a frontend.
    """
    lines = _parse(page)
    own = [line for line in lines if not model or line.labels.get("model", model).lower() == model.lower()]
    if frontend := _values(own, DYNAMO_FRONTEND):
        found = {Source(name, "frontend"): frontend}
        for worker in {line.labels["worker_id"] for line in own if "worker_id" in line.labels}:
            if load := _values([line for line in own if line.labels.get("worker_id") == worker], DYNAMO_ROUTER):
                found[Source(printable(worker)[:40], "router")] = load
        return found
    engine = next((engine for engine, table in ENGINES.items() if _values(lines, table)), None)
    values = _values(lines, [*ENGINES.get(engine or "", []), *DYNAMO_WORKER])
    is_prefill = any(line.labels.get("dynamo_component") == "prefill" for line in lines)
    return {Source(name, role or ("prefill" if is_prefill else "aggregated"), engine): values} if values else {}


def _parse(page: Iterable[str]) -> list[_Line]:
    # Imported here, so that a `benchmark.image` without it loses only the telemetry.
    from prometheus_client.parser import text_string_to_metric_families

    lines = []
    for text in filter(_WANTED.match, page):  # Most of a page is histograms, and the parser is slow.
        with suppress(ValueError, IndexError):
            samples = [sample for family in text_string_to_metric_families(text) for sample in family.samples]
            lines += [_Line(each.name, each.labels, each.value) for each in samples if abs(each.value) < _LARGEST]
    return lines


def _values(lines: list[_Line], table: list[Reading]) -> dict[str, float]:
    parts: dict[str, list[float]] = defaultdict(list)
    for signal, metric, scale, labels in table:
        for line in lines:
            if line.metric == metric and all(line.labels.get(key, value) == value for key, value in labels.items()):
                parts[signal].append(line.value * scale)
    return {signal: (fmean if signal in AVERAGED else math.fsum)(values) for signal, values in parts.items()}
