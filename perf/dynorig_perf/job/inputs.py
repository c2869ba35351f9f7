"""What the staging and benchmark Jobs are told to do, as JSON in the variable `DYNORIG_INPUT`."""

from dynorig_perf.endpoint import Endpoint
from dynorig_perf.model import Record, Spec
from dynorig_perf.result import Phase, Provenance, Published
from dynorig_perf.specs import BenchmarkSpec, WorkloadSpec


class StagingInput(Spec):
    workload: WorkloadSpec
    """Its `source` is a URL, or the path on the volume at which an upload appears, whole."""
    context_length: int


class StagedWorkload(Record):
    """The staging Job's summary."""

    path: str
    """The clean file on the volume, as AIPerf reads it."""
    sha256: str
    """Of the file as it came."""
    rows: int
    input_tokens: int = 0
    """Of all its prompts, from which the benchmark estimates AIPerf's memory."""


class BenchmarkInput(Spec):
    stack: str
    benchmark: BenchmarkSpec
    endpoint: Endpoint
    workload: StagedWorkload | None
    """Null for `fixed`."""
    deployment_id: str
    """Changes when the deployment is removed and made again."""
    start_timeout_minutes: int
    """How long the workers may take to serve."""


class Context(Spec):
    """What only the program knows of a run. It joins the result outside the cluster, so a change runs nothing."""

    published: Published = Published()
    provenance: Provenance = Provenance()
    phases: list[Phase] = []
