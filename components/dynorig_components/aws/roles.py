"""IAM roles that one AWS service may assume."""

import json
from collections.abc import Mapping, Sequence

import pulumi
import pulumi_aws as aws


class ServiceRole(pulumi.ComponentResource):
    """A role with AWS's managed policies. Depend on the component, or the policies may go while they are in use."""

    arn: pulumi.Output[str]

    def __init__(
        self,
        name: str,
        *,
        service: str,
        policies: Sequence[str],
        partition: str,
        tags: Mapping[str, str],
        actions: Sequence[str] = ("sts:AssumeRole",),
        permissions_boundary: str | None = None,
        opts: pulumi.ResourceOptions | None = None,
    ) -> None:
        """
        Args:
            name: The Pulumi name, which prefixes the names of the children.
            service: The service principal that may assume the role, such as `eks.amazonaws.com`.
            policies: The names of the AWS managed policies to attach.
            partition: The AWS partition, usually `aws`.
            tags: Tags for every AWS resource.
            actions: The actions that the trust policy allows.
            permissions_boundary: The ARN of the policy that bounds the role, if the account requires one.
            opts: Pulumi's resource options.
        """
        super().__init__("dynorig:aws:ServiceRole", name, None, opts)
        child = pulumi.ResourceOptions(parent=self)
        trust = {"Principal": {"Service": service}, "Action": list(actions)}
        role = iam_role(name, trust, permissions_boundary, tags, child)
        for policy in policies:
            aws.iam.RolePolicyAttachment(
                f"{name}-{policy.rpartition('/')[2]}",
                role=role.name,
                policy_arn=f"arn:{partition}:iam::aws:policy/{policy}",
                opts=child,
            )
        self.arn = role.arn
        self.register_outputs({"arn": self.arn})


def iam_role(
    name: str, trust: Mapping[str, object], boundary: str | None, tags: Mapping[str, str], opts: pulumi.ResourceOptions
) -> aws.iam.Role:
    """Every role's name starts with `dynorig-`, so that an IAM policy can limit dynorig to its own roles."""
    return aws.iam.Role(
        f"dynorig-{name}", assume_role_policy=allow_policy(trust), permissions_boundary=boundary, tags=tags, opts=opts
    )


def allow_policy(statement: Mapping[str, object]) -> str:
    return json.dumps({"Version": "2012-10-17", "Statement": [{"Effect": "Allow", **statement}]})
