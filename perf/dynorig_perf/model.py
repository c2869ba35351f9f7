"""The base of every spec and stored record: frozen, and camelCase in YAML and JSON."""

from pydantic import BaseModel, ConfigDict
from pydantic.alias_generators import to_camel


class Spec(BaseModel):
    """Settings that users write. Not strict, because `pulumi config set --path` stores 0.9 as a string."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        alias_generator=to_camel,
        validate_by_name=True,
        serialize_by_alias=True,
        allow_inf_nan=False,
        defer_build=True,
    )


class Record(Spec):
    """Data that dynorig stores. Unknown keys are ignored, so that a release can add some."""

    model_config = ConfigDict(extra="ignore")
