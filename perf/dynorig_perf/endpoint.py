"""What a benchmark needs to know about the server that it measures."""

from typing import Literal

from pydantic import Field, SecretStr

from dynorig_perf.model import Spec

Role = Literal["frontend", "aggregated", "prefill", "decode"]


class PodGroup(Spec):
    """Identical pods: the frontend, or one worker group."""

    name: str
    """Unique in the deployment. A recipe's own groups are called `frontend` and `worker`."""
    role: Role
    replicas: int
    spec_hash: str
    """The value of the pods' `dynorig.io/spec` label once they are up to date."""


class WatchedPods(Spec):
    """The pods behind an endpoint. A point is not valid if one of them restarts."""

    selector: str
    """A label selector for every pod of the deployment in the Job's namespace, old pods included."""
    groups: list[PodGroup]
    dynamo: bool
    """A Dynamo frontend answers at the URL, so its `/health` lists the workers."""

    @property
    def workers(self) -> int:
        return sum(group.replicas for group in self.groups if group.role != "frontend")


class Abilities(Spec):
    """The parts of the API that some OpenAI-compatible servers lack."""

    usage: bool = True
    """It ends a stream with token counts. Otherwise the client counts, with the tokenizer."""
    ignore_eos: bool = True
    """It can be made to answer at exactly the length that is asked for."""
    max_completion_tokens: bool = True
    """It obeys this field. Otherwise requests carry the older `max_tokens`."""
    keep_alive: bool = True
    """It takes another request on a connection that has carried a stream. Otherwise each request opens its own."""

    @property
    def limit_field(self) -> str:
        """The request's field that limits the answer's length."""
        return "max_completion_tokens" if self.max_completion_tokens else "max_tokens"


class Endpoint(Spec):
    """An OpenAI-compatible server. A `ModelServer` gives one, and so does a URL."""

    url: str
    """Without `/v1`."""
    model: str
    """The served name, as `/v1/models` lists it."""
    tokenizer: str
    tokenizer_revision: str = "main"
    trust_tokenizer_code: bool = True
    """Python code that comes with the tokenizer may run. False unless the user chose the tokenizer."""
    context_length: int | None = None
    """None if the server does not say."""
    gpus: int | None = None
    """The GPUs of all workers together: 0 on CPUs, and None if unknown."""
    prefix_caching: bool = True
    """False only if the server is known not to cache prompts."""
    abilities: Abilities = Abilities()
    api_key: SecretStr | None = Field(default=None, exclude=True)
    """Never serialized."""
    pods: WatchedPods | None = None
    """None outside Kubernetes, where restarts cannot be seen."""
