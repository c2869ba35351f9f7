"""An EKS cluster that the stack creates."""

from ipaddress import IPv4Network
from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from dynorig_components.specs.hardware import Purchase
from dynorig_perf.model import Spec

Cidr = Annotated[str, AfterValidator(lambda text: str(IPv4Network(text)))]
ZoneId = Annotated[str, Field(pattern=r"^[a-z]+\d+(-[a-z]+\d+)?-az\d+$")]
Principal = Annotated[str, Field(pattern=r"^arn:aws[\w-]*:iam::\d{12}:(role|user)/\S+$")]
Version = Annotated[str, Field(pattern=r"^\d+\.\d+\.\d+(-[\w.]+)?$")]


class EksSpec(Spec):
    """The cluster, and how its GPUs are bought."""

    kind: Literal["eks"]
    name: str | None = Field(default=None, pattern=r"^[A-Za-z0-9][A-Za-z0-9_-]*$", max_length=48)
    """The cluster's name, unique in the account and region. Defaults to `dynorig-<stack>`."""
    owner: str | None = Field(default=None, pattern=r"^[A-Za-z0-9_.:/=+@-]+$", max_length=256)
    """`park` and `down` skip other owners' clusters. Defaults to the AWS caller; a team can share one value."""
    purchase: Purchase | None = None
    """How the GPU nodes are bought. Defaults to the first of `hardware.purchases`."""
    reservation_id: str | None = Field(default=None, pattern=r"^cr-[0-9a-f]{8,17}$")
    """The reservation or Capacity Block to use. dynorig never buys one."""
    zones: list[ZoneId] = []
    """Zone IDs for the GPU nodes, such as `use2-az1`. Defaults to the block's zone, or all that offer the type."""
    version: str = Field(default="1.35", pattern=r"^1\.\d\d$")
    """The Kubernetes version, in quotes."""
    api_allow_list: list[Cidr] = Field(default=["0.0.0.0/0"], min_length=1, max_length=40)
    """CIDR ranges that may reach the Kubernetes API. Every request also needs AWS credentials."""
    admins: list[Principal] = []
    """IAM roles and users that administer the cluster, besides its creator."""
    system_instance_type: str | None = None
    """The node for the frontend, the operator and the Jobs. Defaults to `m7i.8xlarge` (`m7g.8xlarge` on arm64)."""
    root_volume_gi: int = Field(default=200, ge=50, le=16384)
    """Each node's root volume size. It stores the images if there is no local NVMe."""
    platform_version: Version = "1.5.1"
    """The version of the `dynamo-platform` chart."""
    device_plugin_version: Version = "0.20.0"
    """The version of the `nvidia-device-plugin` chart."""
    tags: dict[str, str] = Field(default={}, max_length=40)
    """Extra tags for every AWS resource."""
