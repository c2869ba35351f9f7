"""The schedules by which AWS turns a node pool off, whatever becomes of the machine that started it."""

import json
from collections.abc import Mapping
from datetime import datetime, timedelta

import pulumi
import pulumi_aws as aws

from dynorig_components.aws.cluster import Account
from dynorig_components.aws.roles import allow_policy, iam_role
from dynorig_components.specs.eks import BACKSTOP_DELAY


class Deadline(pulumi.ComponentResource):
    """Scales a pool to zero at `expires_at`, and again every five minutes, as EKS rejects that while the pool is busy.

    EKS never scales a pool whose creation failed, though some of its nodes may run, so a backstop deletes the pool
    half an hour later. Both name the pool in advance: make the pool depend on this component.
    """

    def __init__(
        self,
        name: str,
        *,
        cluster_name: str,
        pool_name: str,
        expires_at: pulumi.Input[str],
        account: Account,
        tags: Mapping[str, str],
        permissions_boundary: str | None = None,
        opts: pulumi.ResourceOptions | None = None,
    ) -> None:
        """
        Args:
            name: The Pulumi name, which prefixes the names of the children.
            cluster_name: The EKS cluster, which also prefixes the schedules' names.
            pool_name: The node group to turn off. It need not exist yet.
            expires_at: When to turn it off, in RFC 3339 and UTC.
            account: The cluster's account and region.
            tags: Tags for every AWS resource.
            permissions_boundary: The ARN of the policy that bounds the role, if the account requires one.
            opts: Pulumi's resource options.
        """
        super().__init__("dynorig:aws:Deadline", name, None, opts)
        child = pulumi.ResourceOptions(parent=self)
        trust = {
            "Principal": {"Service": "scheduler.amazonaws.com"},
            "Action": "sts:AssumeRole",
            "Condition": {"StringEquals": {"aws:SourceAccount": account.id}},
        }
        role = iam_role(name, trust, permissions_boundary, tags, child)
        pool_arn = f"arn:{account.partition}:eks:{account.region}:{account.id}:nodegroup/{cluster_name}/{pool_name}/*"
        rights = {"Action": ["eks:UpdateNodegroupConfig", "eks:DeleteNodegroup"], "Resource": pool_arn}
        policy = aws.iam.RolePolicy(f"dynorig-{name}", role=role.name, policy=allow_policy(rights), opts=child)

        def schedule(kind: str, call: str, delay: timedelta, **request: object) -> None:
            aws.scheduler.Schedule(
                f"{name}-{kind}",
                name=f"{cluster_name}-{kind}",
                description=f"Turns off the GPUs of {cluster_name}",
                schedule_expression="rate(5 minutes)",
                start_date=pulumi.Output.from_input(expires_at).apply(
                    lambda time: f"{datetime.fromisoformat(time) + delay:%Y-%m-%dT%H:%M:%SZ}"
                ),
                flexible_time_window={"mode": "OFF"},
                action_after_completion="NONE",
                target={
                    "arn": f"arn:{account.partition}:scheduler:::aws-sdk:eks:{call}",
                    "role_arn": role.arn,
                    # Scheduler takes PascalCase, unlike EKS itself.
                    "input": json.dumps({"ClusterName": cluster_name, "NodegroupName": pool_name, **request}),
                    # A late retry could hit a pool that was started after the deadline was raised.
                    "retry_policy": {"maximum_retry_attempts": 2, "maximum_event_age_in_seconds": 60},
                },
                opts=pulumi.ResourceOptions(parent=self, depends_on=[policy]),
            )

        zero = {"MinSize": 0, "DesiredSize": 0, "MaxSize": 1}
        schedule("deadline", "updateNodegroupConfig", timedelta(), ScalingConfig=zero)
        schedule("backstop", "deleteNodegroup", BACKSTOP_DELAY)
        self.register_outputs({})
