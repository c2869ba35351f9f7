"""An EKS cluster that the stack creates."""

from typing import Literal

from dynorig_perf.model import Spec


class EksSpec(Spec):
    """The cluster, and how its GPUs are bought."""

    kind: Literal["eks"]
