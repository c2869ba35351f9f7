"""What the command line tells the program: the graphs of one Pulumi update, and how to run them."""

import functools
import os
import re
from pathlib import Path

from dynorig.config.plan import Plan
from dynorig_perf.errors import InputError
from dynorig_perf.model import Record

INVOCATION_VARIABLE = "DYNORIG_INVOCATION"
SANDBOX_VARIABLE = "DYNORIG_SANDBOX"
"""The folder of a running sandbox."""
ALONE = 0
"""The position of a graph that shares the pool with no other. Those of a round count from 1."""


class ProgramInvocation(Record):
    root: Path | None = None
    """The project, or the user's folder outside one. Unset under bare Pulumi."""
    plan_file: Path | None = None
    """The resolved plans, as the JSON of `Graphs`. With a manifest, it can be larger than the environment allows."""
    stack_file: Path | None = None
    """The copy of the stack's file that Pulumi was given."""
    releases_gpus: bool = False
    """The command releases the GPUs when the benchmark is over."""
    cluster_stays: bool = True
    """False for a sandbox that ends with the command."""
    sets: list[str] = []
    sandbox: bool = False
    """With no `plan_file`, the program resolves the plan from these two. In a preview, each commit has its own way."""
    is_rehearsal: bool = False
    """The providers are mocks and the state is thrown away, so the cluster and the PVC may be replaced."""

    @staticmethod
    def current() -> "ProgramInvocation":
        return ProgramInvocation.model_validate_json(os.environ.get(INVOCATION_VARIABLE, "{}"))


def refuse_sandbox_state(cluster_kind: str) -> None:
    """Refuses to keep a real stack's state in the sandbox, where it would vanish and leave the GPUs on."""
    sandbox = os.environ.get(SANDBOX_VARIABLE)
    if cluster_kind != "sandbox" and sandbox and sandbox in os.environ.get("PULUMI_BACKEND_URL", ""):
        raise InputError(
            f"cluster.kind: is {cluster_kind}, but this shell keeps Pulumi's state in the sandbox."
            " Open a new shell for real stacks, or pass --sandbox."
        )


class Graph(Record):
    """One deployment with its benchmark. It may also be a plain Deployment."""

    plan: Plan
    results: Path
    run_folders: bool = True
    """Save to `results/<run id>`. If false, save to `results` itself."""
    title: str | None = None
    """The run's name in reports. Defaults to the stack's name."""
    position: int = ALONE
    round_name: str = ""
    """Replaces `serving.name` in a round."""

    @property
    def name(self) -> str:
        return self.round_name or self.plan.serving.name

    @functools.cached_property
    def served(self) -> Plan:
        """The plan under this graph's name."""
        if not self.round_name:
            return self.plan
        return self.plan.model_copy(update={"serving": self.plan.serving.model_copy(update={"name": self.name})})

    @property
    def benchmark_job(self) -> str:
        return self.object_name("benchmark" if self.position else self.plan.benchmark.name)

    def object_name(self, name: str) -> str:
        return f"{self.name}-{name}" if self.position else self.plan.object_name(name)

    def resource_name(self, name: str) -> str:
        return f"graph{self.position}-{name}" if self.position else name


class Graphs(Record):
    """What a command hands to the program."""

    graphs: list[Graph]


def split_resource_name(urn: str) -> tuple[int, str]:
    """The position and the name that `Graph.resource_name` was given. A shared resource has the position ALONE."""
    name = urn.rpartition("::")[2]
    found = re.fullmatch(r"graph(\d+)-(.*)", name)
    return (int(found[1]), found[2]) if found else (ALONE, name)
