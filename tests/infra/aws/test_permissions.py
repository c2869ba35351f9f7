"""The check that every test with `cloud` ends with sees dynorig's own calls, and can fail."""

import pytest
from botocore.stub import Stubber

from dynorig.clusters.eks import pool
from dynorig.clusters.eks.names import Address
from dynorig.clusters.eks.session import Aws
from tests.infra.aws.permissions import Permission, denied, documented_policy


def test_dynorigs_calls_are_checked_and_a_tests_own_are_not(cloud, gateway):
    cloud.cluster()
    assert gateway.permissions == set()

    pool.stop(Aws(Address("b200", "dynorig-b200", "us-east-2")), print)

    read_only = {"Statement": [{"Effect": "Allow", "Action": "*:Describe*", "Resource": "*"}]}
    assert Permission("eks:UpdateNodegroupConfig") in denied(gateway.permissions, read_only)


def test_a_scripted_call_is_checked_too(cloud, gateway):
    Stubber(cloud["iam"]).add_client_error("create_user")

    assert denied(gateway.permissions, documented_policy()) == [Permission("iam:CreateUser")]
    gateway.permissions.clear()


@pytest.mark.parametrize(("role", "allowed"), [("dynorig-eks-node-1234567", True), ("someone-elses", False)])
def test_the_policy_lets_dynorig_pass_only_its_own_roles(role, allowed):
    passing = Permission("iam:PassRole", f"arn:aws:iam::123456789012:role/{role}")

    assert denied([passing], documented_policy()) == ([] if allowed else [passing])
