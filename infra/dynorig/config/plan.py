"""The models of a recipe and of a plan, which is a recipe and a stack merged, with their budget and deadline."""

import functools
import re
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import timedelta
from typing import Annotated, Any, Self

from pydantic import AfterValidator, Discriminator, Field, JsonValue, PlainSerializer, PlainValidator, Tag

from dynorig.config.facts import bundled_model
from dynorig_components.deployment.multinode import claims_compute_domain, missing_domains
from dynorig_components.deployment.render import resolve_deployment
from dynorig_components.deployment.transport import Nodes
from dynorig_components.manifests.pods import Manifest
from dynorig_components.specs.cluster import ExistingSpec
from dynorig_components.specs.deployment import ModelDeployment
from dynorig_components.specs.download import DownloadSpec, StorageSpec
from dynorig_components.specs.eks import EksSpec
from dynorig_components.specs.hardware import HardwareSpec
from dynorig_components.specs.manifest import ManifestSpec
from dynorig_components.specs.model import ModelFacts
from dynorig_components.specs.serving import ServingSpec
from dynorig_perf.model import Spec
from dynorig_perf.result import Published
from dynorig_perf.specs import BenchmarkSpec, Transport

_AMOUNT = r"([0-9]{1,7}(?:\.[0-9]{1,2})?)"
_LONGEST_DEADLINE = timedelta(days=366)
_DURATION_PART = r"(?:([0-9]{1,7}(?:\.[0-9]{1,3})?) ?%s ?)?"
_DURATION = re.compile("".join(_DURATION_PART % unit for unit in "dhms"))


@dataclass(frozen=True)
class Budget:
    """Exactly one of the two is set."""

    usd: float | None = None
    seconds: float | None = None


def parse_budget(text: str) -> Budget:
    found = re.fullmatch(rf"{_AMOUNT} ?usd|\${_AMOUNT}", text.strip().lower())
    if found and (usd := float(found[1] or found[2])):
        return Budget(usd=usd)
    try:
        if length := parse_deadline(text):
            return Budget(seconds=length.total_seconds())
    except ValueError:
        pass
    raise ValueError("write dollars such as 300usd, or a GPU time of at least a minute such as 90m or 2h")


def _checked_budget(text: str) -> str:
    parse_budget(text)
    return text


class TuneSpec(Spec):
    """The variants that `tune` and `predict` compare. No other command reads this."""

    vary: dict[str, JsonValue] = {}
    """From a dotted `serving` or `benchmark` key to its values, or from any other name to a list of settings that
    change together. It replaces an inherited `vary` as a whole."""
    budget: Annotated[str, AfterValidator(_checked_budget)] | None = None
    """The most that a search may spend on GPUs, such as `300usd` or `90m`."""


def parse_deadline(value: object) -> timedelta | None:
    if value is None or isinstance(value, timedelta):
        return value
    text = str(value).strip().lower()
    if text == "none":
        return None
    if not text or not (match := _DURATION.fullmatch(text)):
        raise ValueError("write it with a unit, such as 3h, 90m or 1h30m, or write none")
    days, hours, minutes, seconds = (float(part or 0) for part in match.groups())
    length = timedelta(seconds=round(((days * 24 + hours) * 60 + minutes) * 60 + seconds))
    if not timedelta(minutes=1) <= length <= _LONGEST_DEADLINE:
        raise ValueError(f"write from 1m to {_LONGEST_DEADLINE.days}d, or none")
    return length


def format_deadline(length: timedelta | None) -> str:
    if length is None:
        return "none"
    minutes, seconds = divmod(round(length.total_seconds()), 60)
    parts = zip((*divmod(minutes, 60), seconds), "hms", strict=True)
    return "".join(f"{count}{unit}" for count, unit in parts if count) or "0m"


Deadline = Annotated[
    timedelta | None,
    PlainValidator(parse_deadline, json_schema_input_type=str),
    PlainSerializer(format_deadline, return_type=str, when_used="json"),
]


def _serving_form(serving: object) -> str:
    is_manifest = "manifest" in serving if isinstance(serving, dict) else isinstance(serving, ManifestSpec)
    return "manifest" if is_manifest else "keys"


Serving = Annotated[
    Annotated[ServingSpec, Tag("keys")] | Annotated[ManifestSpec, Tag("manifest")], Discriminator(_serving_form)
]


class Recipe(Spec):
    """What is served on which hardware, how it is measured, and what was published for it."""

    description: str = ""
    """One line on what the recipe serves."""
    hardware: HardwareSpec
    serving: Serving
    """The model and how it is served."""
    models: list[ModelFacts] = []
    """The shapes of unknown checkpoints, for the offline checks. `init` writes them."""
    download: DownloadSpec = DownloadSpec()
    storage: StorageSpec = StorageSpec()
    benchmark: BenchmarkSpec
    published: Published = Published()
    tune: TuneSpec = TuneSpec()
    cluster: Annotated[EksSpec | ExistingSpec, Field(discriminator="kind")]
    """Where the recipe runs."""
    deadline: Deadline = timedelta(hours=3)
    """How long the GPUs may be on, such as `3h` or `90m`; or `none`. Outside EKS, the default limits only `tune`."""
    parked: bool = False
    """`true` releases the GPUs and keeps the cluster and the downloaded model."""


class Plan(Recipe):
    """Everything that the program needs, resolved. It holds no secret."""

    stack: str
    recipe: str
    region: str | None = None
    overrides: dict[str, Any] = Field(default_factory=dict)
    """By dotted key, the settings that differ from the recipe's."""
    sandbox_overrides: dict[str, Any] = Field(default_factory=dict)
    """By dotted key, the settings that the sandbox changed. They are not in `overrides`."""
    recipe_gpus: int | None = None
    """The GPUs that the recipe itself uses, and so those behind its published metrics."""
    manifest_objects: list[dict[str, Any]] = Field(default_factory=list, exclude_if=lambda objects: not objects)
    """The content of `serving.manifest`, with its placeholders filled."""

    def model_copy(self, *, update: Mapping[str, Any] | None = None, deep: bool = False) -> Self:
        """Drops the cached `deployment` if `update` may outdate it."""
        copied = super().model_copy(update=update, deep=deep)
        if {*(update or ())} - {"overrides", "sandbox_overrides", "recipe_gpus"}:
            vars(copied).pop("deployment", None)
        return copied

    @functools.cached_property
    def deployment(self) -> ModelDeployment:
        """What is served: worker groups, checkpoints and the objects to apply. Copy an object before changing it."""
        return resolve_deployment(self.serving, self.served_objects, nodes=self.gpu_nodes)

    @property
    def served_objects(self) -> list[Manifest]:
        """The manifest's objects, with the ComputeDomains that its pods expect and that a new namespace lacks."""
        return [*self.manifest_objects, *([] if self.shared_namespace else missing_domains(self.manifest_objects))]

    @property
    def gpu_nodes(self) -> Nodes:
        return Nodes(self.hardware, on_eks=isinstance(self.cluster, EksSpec))

    @property
    def transport(self) -> Transport | None:
        """What carries traffic between the workers' pods. None if there is none, and nothing asks for a fabric."""
        return self.deployment.transport

    @property
    def needs_efa(self) -> bool:
        """The GPU nodes need their EFA interfaces and its device plugin."""
        return self.transport == "efa"

    @property
    def needs_compute_domain(self) -> bool:
        """The cluster needs NVIDIA's DRA driver. A graph on GB200 may need EFA too."""
        return self.transport == "nvlink" or any(map(claims_compute_domain, self.deployment.groups))

    @property
    def gpus(self) -> int:
        return self.deployment.gpus

    @property
    def enforced_deadline(self) -> timedelta | None:
        """A cluster that the stack does not own has one only if it is set."""
        return self.deadline if isinstance(self.cluster, EksSpec) or "deadline" in self.model_fields_set else None

    def model_facts(self, repository: str) -> ModelFacts | None:
        """The recipe's own facts take precedence over the bundled ones."""
        own = (facts for facts in self.models if facts.repository.lower() == repository.lower())
        return next(own, None) or bundled_model(repository)

    def weight_bytes(self) -> dict[str, int | None]:
        """The size of each checkpoint that a worker loads, the model first. None is an unknown size."""
        return {
            name: facts.weight_bytes(file) if (facts := self.model_facts(name)) else None
            for name, file in self.deployment.weights.items()
        }

    @property
    def shared_namespace(self) -> str | None:
        """The user's own namespace, if the stack does not make one."""
        return self.cluster.namespace if isinstance(self.cluster, ExistingSpec) else None

    @property
    def namespace(self) -> str:
        return self.shared_namespace or f"dynorig-{self.stack.lower()}"

    def object_name(self, name: str) -> str:
        """In a shared namespace, a published name such as `hf-token-secret` may be someone else's."""
        return f"{self.serving.name}-{name}" if self.shared_namespace else name
