"""Whose cluster it is."""

from collections.abc import Callable, Mapping

from dynorig.aws import names
from dynorig.aws.address import Address
from dynorig_perf.errors import RunError


class NotOwnerError(RunError):
    """The cluster is someone else's, so the command must stop without changing anything."""


def require_owner(address: Address, tags: Mapping[str, str], caller: Callable[[], str]) -> None:
    """Rejects a cluster with these tags unless the caller created it or `cluster.owner` names its owner."""
    if tags.get(names.CLUSTER_TAG) != address.cluster:
        raise NotOwnerError(
            f"dynorig did not create the cluster {address.cluster} and leaves it alone. Set cluster.name."
        )
    owner = tags.get(names.OWNER_TAG, "nobody")
    if owner != address.owner and owner != (me := caller()):
        raise NotOwnerError(
            f"The cluster {address.cluster} belongs to {owner}, and you are {me}, so it is left alone. "
            f"If you do mean that cluster, add `--set cluster.owner={owner}`. "
            "If not, give your stack a cluster.name of its own."
        )
