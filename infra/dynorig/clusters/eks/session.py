"""boto3 for one cluster, with its errors turned into messages, and a check that its credentials will last."""

import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from typing import Any

import boto3
import botocore.session
from botocore import exceptions
from botocore.config import Config

from dynorig.clusters.eks import names
from dynorig.clusters.eks.names import Address, stamp
from dynorig.clusters.protocol import NotOwnerError
from dynorig_components.kube.waits import pause
from dynorig_perf.errors import RunError
from dynorig_perf.events import Printer

_CONFIG = Config(retries={"mode": "standard", "total_max_attempts": 4}, connect_timeout=10, read_timeout=30)
_IMPATIENT = Config(retries={"mode": "standard", "total_max_attempts": 2}, connect_timeout=3, read_timeout=10)
_REJECTED = {"AuthFailure", "ExpiredToken", "InvalidClientTokenId", "InvalidSignature", "RequestExpired"}
_REJECTED |= {"SignatureDoesNotMatch", "UnrecognizedClient"}
_DENIED = {"AccessDenied", "UnauthorizedOperation"}
_LIVE_STATES = ("pending", "running", "stopping", "stopped")
_POLL_SECONDS = 5
_PATIENCE_SECONDS = 30 * 60
_LOG_IN = "Log in (`aws sso login`) or set aws:profile, and check with `aws sts get-caller-identity`."

# AWS's own name comes first. The others are those of common login tools.
_EXPIRY_VARIABLES = ("AWS_CREDENTIAL_EXPIRATION", "AWS_SESSION_EXPIRATION")
_EXPIRY_SETTINGS = ("aws_credential_expiration", "aws_session_expiration", "aws_expiration", "x_security_token_expires")
_RENEW = (
    "Use a profile that renews itself (`aws sso login`, `aws login` or `credential_process`), with no AWS_ACCESS_KEY_ID"
    " in the environment, or get credentials that last longer."
)


class Aws:
    """The region of one stack."""

    def __init__(self, address: Address) -> None:
        # The Pulumi provider reads AWS_REGION, and boto3 does not.
        region = address.region or os.environ.get("AWS_REGION")
        self._session = boto3.Session(profile_name=address.profile, region_name=region)
        self._clients: dict[str, Any] = {}
        self.address = address
        self.region = self._session.region_name

    @property
    def cluster(self) -> str:
        return self.address.cluster

    def cluster_filter(self, tag: str = names.CLUSTER_TAG) -> dict[str, Any]:
        """EC2's filter for the resources whose `tag` names the cluster."""
        return {"Name": f"tag:{tag}", "Values": [self.cluster]}

    def client(self, service: str) -> Any:
        if service not in self._clients:
            self._clients[service] = self._session.client(service, config=_CONFIG)  # type: ignore[call-overload]
        return self._clients[service]

    def impatient_client(self, service: str, region: str) -> Any:
        """A client that gives up soon, for a request that is not worth a wait while the GPUs bill."""
        return self._session.client(service, region, config=_IMPATIENT)  # type: ignore[call-overload]

    def every(self, service: str, call: str, path: str, **request: object) -> list[Any]:
        """What the JMESPath `path` finds in all pages of a reply."""
        pages = self.client(service).get_paginator(call).paginate(**request)
        return [found for found in pages.search(path) if found is not None]

    def find(self, service: str, call: str, **request: object) -> dict[str, Any] | None:
        """The reply to a call, or None if there is no such resource."""
        try:
            return dict(getattr(self.client(service), call)(**request))
        except exceptions.ClientError as error:
            if error_code(error) == "ResourceNotFound":
                return None
            raise

    def pool(self, name: str = names.GPU_POOL) -> dict[str, Any] | None:
        reply = self.find("eks", "describe_nodegroup", clusterName=self.cluster, nodegroupName=name)
        return reply["nodegroup"] if reply else None

    def control_plane(self) -> dict[str, Any] | None:
        reply = self.find("eks", "describe_cluster", name=self.cluster)
        return reply["cluster"] if reply else None

    def own_cluster(self) -> dict[str, Any] | None:
        """The control plane. Rejects one that someone else created, unless `cluster.owner` names them."""
        if (cluster := self.control_plane()) is None:
            return None
        if cluster.get("tags", {}).get(names.CLUSTER_TAG) != self.cluster:
            raise NotOwnerError(
                f"dynorig did not create the cluster {self.cluster} and leaves it alone. Set cluster.name."
            )
        owner = cluster["tags"].get(names.OWNER_TAG, "nobody")
        identity = self.client("sts").get_caller_identity
        if (
            owner != self.address.owner
            and owner != (me := names.owner(identity()["Arn"]))
            and (owner, me) != self.address.deployed_as
        ):
            raise NotOwnerError(
                f"The cluster {self.cluster} belongs to {owner}, and you are {me}, so it is left alone. "
                f"If you do mean that cluster, add `--set cluster.owner={owner}`. "
                "If not, give your stack a cluster.name of its own."
            )
        return cluster

    def tag_cluster(self, key: str, value: str) -> None:
        eks = self.client("eks")
        eks.tag_resource(resourceArn=eks.describe_cluster(name=self.cluster)["cluster"]["arn"], tags={key: value})

    def instances(self, pool: str | None = None, states: Sequence[str] = _LIVE_STATES) -> list[dict[str, Any]]:
        """The cluster's instances. By default, those that have not begun to shut down."""
        filters = [self.cluster_filter(), {"Name": "instance-state-name", "Values": list(states)}]
        if pool:
            filters.append({"Name": f"tag:{names.POOL_TAG}", "Values": [pool]})
        return self.every("ec2", "describe_instances", "Reservations[].Instances[]", Filters=filters)

    def nat_gateways(self, scope: dict[str, Any] | None = None) -> list[dict[str, Any]]:
        """Those that are not gone: the cluster's own, or all that match EC2's filter `scope`."""
        path = "NatGateways[?State != 'deleted' && State != 'failed'][]"
        return self.every("ec2", "describe_nat_gateways", path, Filter=[scope or self.cluster_filter()])

    def addresses(self) -> list[dict[str, Any]]:
        """The cluster's Elastic IP addresses."""
        return list(self.client("ec2").describe_addresses(Filters=[self.cluster_filter()])["Addresses"])


def has_tag(resource: dict[str, Any], key: str, value: str) -> bool:
    """For a resource as EC2 or EFS describes it."""
    return {"Key": key, "Value": value} in resource.get("Tags", resource.get("TagSet", []))


def error_code(error: exceptions.ClientError) -> str:
    return str(error.response.get("Error", {}).get("Code", "")).removesuffix("Exception")


@contextmanager
def connect(address: Address, failing: str) -> Iterator[Aws]:
    """Turns what boto3 raises into a RunError that starts with `failing` and gives the next step."""
    try:
        yield Aws(address)
    except exceptions.ClientError as error:
        code = error_code(error)
        advice = _LOG_IN if code in _REJECTED else "Try again."
        advice = "Ask for that permission; docs/aws.md lists them all." if code in _DENIED else advice
        raise RunError(f"{failing}: {error}\n{advice}") from None
    except exceptions.NoRegionError:
        raise RunError(f"{failing}: no region is set. Set aws:region in the stack, or export AWS_REGION.") from None
    except (exceptions.ConnectionError, exceptions.HTTPClientError) as error:
        raise RunError(f"{failing}: {error}\nCheck the network and try again.") from None
    except exceptions.BotoCoreError as error:
        raise RunError(f"{failing}: {error}\n{_LOG_IN}") from None


def wait_until(done: Callable[[], bool], what: str) -> None:
    """Polls until AWS has changed `what`. Unlike boto3's waiters, it ends when Pulumi is interrupted."""
    give_up = time.monotonic() + _PATIENCE_SECONDS
    while not done():
        if time.monotonic() > give_up:
            raise RunError(f"AWS is still busy with {what} after {_PATIENCE_SECONDS // 60} minutes. Try again later.")
        pause(_POLL_SECONDS)


def require_lasting_credentials(profile: str | None, needed: timedelta, warn: Printer) -> None:
    """Raises RunError if the credentials cannot renew themselves and expire within `needed`. It makes no request."""
    source, settings, keys = _fixed_credentials(profile)
    if not any(value for key, value in settings.items() if key.lower() in ("aws_session_token", "aws_security_token")):
        return
    run = f"the run may take {needed / timedelta(minutes=1):,.0f} minutes"
    try:
        expiry = datetime.fromisoformat(next((settings[key] for key in keys if settings.get(key)), "")).astimezone(UTC)
    except ValueError:
        warn(
            f"The AWS credentials in {source} are temporary and do not say when they expire, and {run}."
            f" If they expire first, the GPUs stay on until the deadline. {_RENEW}"
        )
        return
    if expiry < datetime.now(UTC) + needed:
        raise RunError(
            f"The AWS credentials in {source} expire at {stamp(expiry)} and cannot renew themselves, but {run}."
            f" dynorig could then not turn the GPUs off, so nothing was changed.\n{_RENEW}"
        )


def _fixed_credentials(profile: str | None) -> tuple[str, Mapping[str, str], tuple[str, ...]]:
    """Where the keys are written, the settings there, and those that may hold the expiry.

    The order is boto3's. Asking boto3 itself would run a login helper or call AWS.
    """
    if not profile and os.environ.get("AWS_ACCESS_KEY_ID"):
        return "the environment", os.environ, _EXPIRY_VARIABLES
    session = botocore.session.Session()
    try:
        profiles = session.full_config["profiles"]
    except exceptions.BotoCoreError:  # The first request reports it.
        profiles = {}
    name, seen = profile or session.get_config_variable("profile") or "default", set()
    while name not in seen:  # A role can be assumed again only while its source's keys last.
        seen.add(name)
        name = profiles.get(name, {}).get("source_profile", name)
    return f"the profile {name}", profiles.get(name, {}), _EXPIRY_SETTINGS
