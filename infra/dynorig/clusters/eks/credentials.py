"""Rejects credentials that will expire before the run can turn its GPUs off."""

import os
from collections.abc import Mapping
from datetime import UTC, datetime, timedelta

import botocore.session
from botocore.exceptions import BotoCoreError

from dynorig.clusters.eks.names import stamp
from dynorig.clusters.protocol import Progress
from dynorig_perf.errors import RunError

# AWS's own name comes first. The others are those of common login tools.
_EXPIRY_VARIABLES = ("AWS_CREDENTIAL_EXPIRATION", "AWS_SESSION_EXPIRATION")
_EXPIRY_SETTINGS = ("aws_credential_expiration", "aws_session_expiration", "aws_expiration", "x_security_token_expires")
_REMEDY = (
    "Use a profile that renews itself (`aws sso login`, `aws login` or `credential_process`), with no AWS_ACCESS_KEY_ID"
    " in the environment, or get credentials that last longer."
)


def require_lasting_credentials(profile: str | None, needed: timedelta, warn: Progress) -> None:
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
            f" If they expire first, the GPUs stay on until the deadline. {_REMEDY}"
        )
        return
    if expiry < datetime.now(UTC) + needed:
        raise RunError(
            f"The AWS credentials in {source} expire at {stamp(expiry)} and cannot renew themselves, but {run}."
            f" dynorig could then not turn the GPUs off, so nothing was changed.\n{_REMEDY}"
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
    except BotoCoreError:  # The first request reports it.
        profiles = {}
    name, seen = profile or session.get_config_variable("profile") or "default", set()
    while name not in seen:  # A role can be assumed again only while its source's keys last.
        seen.add(name)
        name = profiles.get(name, {}).get("source_profile", name)
    return f"the profile {name}", profiles.get(name, {}), _EXPIRY_SETTINGS
