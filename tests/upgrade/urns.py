"""Lists the URNs of each kind of stack. Each released commit wrote its `urns.json` with this function."""

import os
from pathlib import Path
from unittest import mock

import pulumi

from dynorig.config.load import load_plan
from dynorig.offline.mocks import declare
from dynorig.program import deploy

STACKS = {
    "eks-dynamo": ("b200", "cluster.admins=['arn:aws:iam::000000000000:role/ci']"),
    "eks-plain": ("b200", "serving.dynamo=false", "serving.engine=vllm", "serving.image=vllm/vllm-openai:v0.20.0"),
    "eks-block": ("gb200", "cluster.reservationId=cr-0123456789abcdef0"),
    "existing-dynamo": ("b200", "cluster.kind=existing"),
    "existing-plain": ("cpu",),
    "sandbox-dynamo": ("sandbox",),
    "sandbox-plain": ("cpu", "cluster.kind=sandbox"),
    "sandbox-manifest": ("team",),
    "sandbox-prefill": ("split",),
    "eks-manifest": ("team", "cluster.kind=eks"),
}


def urns(kind, project):
    """Each is `parent type$type::name`, which is what Pulumi's in-process mocks keep of a URN."""
    stack, *sets = STACKS[kind]
    plan, found = load_plan(stack, sets=sets, cwd=project), set()

    def program():
        register = pulumi.runtime.settings.get_monitor().RegisterResource

        def record(request):
            response = register(request)
            found.add(response.urn.split("::", 2)[2])
            return response

        pulumi.runtime.settings.get_monitor().RegisterResource = record
        deploy(plan, token="token", pull_credentials='{"auths": {}}', results=Path("results"))

    with mock.patch.dict(os.environ, DYNORIG_SANDBOX="sandbox", KUBECONFIG=os.devnull):
        declare(program, stack, {"aws:region": plan.region} if plan.region else {})
    return sorted(urn for urn in found if not urn.startswith("pulumi:pulumi:Stack::"))
