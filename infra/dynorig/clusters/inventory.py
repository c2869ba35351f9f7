"""The clusters that stacks have created, found with no stack. This module loads boto3."""

from datetime import UTC, datetime

from dynorig.aws.inventory import describe_region


def describe_clusters(region: str | None) -> list[str]:
    """Lines that give each cluster's owner, age and cost."""
    return describe_region(region, datetime.now(UTC))
