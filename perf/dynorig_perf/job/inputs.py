"""The inputs of the staging and benchmark Jobs, and their form as pod annotations.

Pulumi's diff names the annotations that change. Of one JSON document it would print every line.
"""

import ast
import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

from dynorig_perf.endpoint import Endpoint
from dynorig_perf.model import Record, Spec
from dynorig_perf.result import Phase, Provenance, Published
from dynorig_perf.specs import AccuracySpec, BenchmarkSpec, Traffic, WorkloadSpec
from dynorig_perf.telemetry.samples import ServerSettings

_PREFIX = "input.dynorig.io/"
_LONGEST_NAME = 63
_WORD = re.compile(r"[A-Za-z][A-Za-z0-9]*")


class StagingInput(Spec):
    workload: WorkloadSpec
    """Its `source` is a URL, or the path on the volume at which an upload appears once it is complete."""
    context_length: int | None
    accuracy: AccuracySpec | None = None
    """Its `source` is like the workload's, or unset for a public task."""
    untrusted_tokenizer: str | None = None
    """The folder of a tokenizer that must load without its own code."""


class StagedWorkload(Record):
    """The staging Job's summary."""

    path: str
    """The clean file on the volume, as AIPerf reads it."""
    sha256: str
    """The checksum of the original file."""
    rows: int
    input_tokens: int = 0
    """The total of all its prompts, from which the benchmark estimates AIPerf's memory."""
    conversations: int = 0
    """Fewer than `rows` if some have several turns."""
    repeated: int = 0
    """Literal prompts that are the same as an earlier one."""
    differences: list[str] = []
    """What in the file is not sent as it stands."""
    scheduled_seconds: float | None = None
    """With `schedule`, the time from the first conversation's start to the last one's."""
    block_tokens: int | None = None
    """A trace's block size, as set or as its rows show it. Null stands for the usual one."""


class StagedQuestions(Record):
    """The `questions` of the staging Job's summary."""

    path: str
    """The selected questions, in GSM8K's format."""
    sha256: str
    source_sha256: str
    """The checksum of the original file."""
    rows: int


class BenchmarkInput(Spec):
    stack: str
    benchmark: BenchmarkSpec
    endpoint: Endpoint
    workload: StagedWorkload | None
    """Null for `fixed`."""
    questions: StagedQuestions | None = None
    """Null without `benchmark.accuracy`."""
    settings: ServerSettings = ServerSettings()
    """What a diagnosis may know and advise."""
    deployment_id: str = ""
    """Changes when the deployment is removed and made again."""
    start_timeout_minutes: int = 0
    """How long the workers may take to serve."""
    capacity_wait_seconds: float = 0
    """How long they may wait for their nodes before that."""
    efa_traffic: dict[str, list[Traffic]] = {}
    """By worker group, what must be proven to go over EFA."""


class Context(Spec):
    """What only the Pulumi program knows. It is added to the result outside the cluster, so a change runs no Job."""

    published: Published = Published()
    provenance: Provenance = Provenance()
    phases: list[Phase] = []


def as_annotations(job_input: Mapping[str, Any]) -> dict[str, str]:
    return {_PREFIX + path: json.dumps(leaf) for key in job_input for path, leaf in _leaves(key, job_input[key])}


def from_annotations(annotations: Mapping[str, str]) -> dict[str, Any]:
    """Rebuilds the input, and ignores other annotations."""
    tree: dict[str, Any] = {}
    for name, text in annotations.items():
        if name.startswith(_PREFIX):
            *parents, last = name.removeprefix(_PREFIX).split(".")
            branch = tree
            for parent in parents:
                branch = branch.setdefault(parent, {})
            branch[last] = text
    return {key: _restored(branch) for key, branch in tree.items()}


def parse_downward_file(text: str) -> dict[str, str]:
    """Reads the annotations. The kubelet writes a line for each: its name, `=`, and its value as a quoted string."""
    lines = (line.partition("=") for line in text.split("\n") if line.startswith(_PREFIX))
    return {name: ast.literal_eval(quoted) for name, _, quoted in lines}


def _leaves(path: str, value: Any) -> Iterator[tuple[str, Any]]:
    """A value stays whole if its keys cannot be part of an annotation's name."""
    parts: dict[str, Any] = {}
    if isinstance(value, dict) and all(map(_WORD.fullmatch, value)):
        parts = {f"{path}.{key}": item for key, item in value.items()}
    elif isinstance(value, list) and all(isinstance(item, dict) for item in value):
        parts = {f"{path}.{index}": item for index, item in enumerate(value)}
    if parts and max(map(len, parts)) <= _LONGEST_NAME:
        for part in parts.items():
            yield from _leaves(*part)
    else:
        yield path, value


def _restored(branch: str | dict[str, Any]) -> Any:
    if isinstance(branch, str):
        return json.loads(branch)
    if "0" in branch:
        return [_restored(branch[str(index)]) for index in range(len(branch))]
    return {key: _restored(item) for key, item in branch.items()}
