"""What the staging and benchmark Jobs are told to do, as JSON in the variable `DYNORIG_ORDER`."""

from dynorig_perf.model import Record, Spec
from dynorig_perf.result import Phase, Provenance, Published
from dynorig_perf.specs import BenchmarkSpec, WorkloadSpec


class StagingOrder(Spec):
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


class Target(Spec):
    """The deployment under test."""

    url: str
    model: str
    tokenizer: str
    tokenizer_revision: str = "main"
    context_length: int
    workers: int
    gpus: int
    dynamo: bool
    """A Dynamo frontend answers at `url`, so its `/health` lists the workers."""
    prefix_caching: bool
    pod_selector: str
    """Selects every pod of the deployment in the Job's namespace, old ones too."""
    spec_hashes: dict[str, str]
    """By role (`worker`, `frontend`), the value of the pods' spec label once they are current."""


class BenchmarkOrder(Spec):
    stack: str
    benchmark: BenchmarkSpec
    target: Target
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
