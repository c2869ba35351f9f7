"""Asks the API server, before a GPU is started, whether it would admit each pod and accept the deployment."""

import json
import re
import sys
from collections import Counter
from typing import Any

from dynorig_components.kube.api import KubeApi, Object, reason
from dynorig_components.kube.failures import step_api
from dynorig_components.kube.waits import pause
from dynorig_components.manifests.pods import STACK_LABEL
from dynorig_components.manifests.tenancy import as_quantity, pod_amounts, quantity
from dynorig_perf.errors import RunError

_DRY_RUN = {"dryRun": "All", "fieldValidation": "Strict"}
_STARTING = re.compile(r'serviceaccount "default" not found|status unknown for quota')
"""What a namespace or a quota answers in its first moments."""
_REMEDIES = {
    r"must specify.*limits\.|less than or equal to \w+ limit|No limit is specified": (
        "Set cluster.limitRatio, such as 2. Each container then gets limits of that many times its requests."
    ),
    r"PodSecurity.*non-default capabilities": (
        "Set serving.capabilities to [], or remove the capabilities from the manifest."
    ),
    r"PodSecurity.*hostPath": "Unset cluster.localDisk, or remove the hostPath volume from the manifest.",
    r'PodSecurity "restricted': "The pods run as root, so they need a namespace whose level is baseline.",
}
_OTHER_REMEDY = "Correct what it names. cluster.podPatch sets labels, annotations and fields of every pod."
_QUOTA_KEYS = {"count/pods": "pods", **{name: f"requests.{name}" for name in ("cpu", "memory", "ephemeral-storage")}}


def try_pods(args: dict[str, Any]) -> dict[str, Any]:
    pods = json.loads(args["pods"])
    with step_api(args) as api:
        if problems := [*_refusals(api, pods), *_quota_problems(api, pods)]:
            raise RunError("\n".join(problems))
    return {}


def dry_run_serving(args: dict[str, Any]) -> dict[str, Any]:
    manifest, stack = json.loads(args["manifest"]), args["stack"]
    name, objects = manifest["metadata"]["name"], [manifest, *map(json.loads, args.get("extraObjects", []))]
    with step_api(args) as api:
        # Pulumi's server-side apply would take over an object of the same name, and delete it with the stack.
        found = [api.read(f"{_path(api, each)}/{each['metadata']['name']}") for each in objects]
        found += [api.get("configmaps", each) for each in args.get("configMaps", [])]
        if foreign := [each for each in found if each and not _belongs_to(stack, each, name)]:
            listed = " and ".join(f"the {each['kind']} {each['metadata']['name']}" for each in foreign)
            raise RunError(
                f"The namespace {api.namespace} already has {listed}, which this stack did not create and will not"
                " take over. Use another namespace or another name."
            )
        for each in objects:
            _require_acceptance(api, each)
    return {}


def mark_replacement(args: dict[str, Any]) -> dict[str, Any]:
    """Does nothing. In a preview, its Step's result is unknown exactly when the graph is about to be replaced."""
    return {}


def _refusals(api: KubeApi, pods: list[Object]) -> list[str]:
    lines: list[str] = []
    for pod in pods:
        refusal = _pod_refusal(api, pod)
        if 'cannot create resource "pods"' in refusal:
            print("Warning: this account may not create pods, so they are not tried in advance.", file=sys.stderr)
            return []
        # The quota comes last in admission. What is in use now may be this stack's, or be free by then.
        if refusal and "exceeded quota" not in refusal:
            lines.append(f"The namespace {api.namespace} would reject the pod {pod['name']}: {refusal}")
    remedies = [
        remedy
        for line in lines
        for remedy in [text for cause, text in _REMEDIES.items() if re.search(cause, line)] or [_OTHER_REMEDY]
    ]
    return [*lines, *dict.fromkeys(remedies)]


def _pod_refusal(api: KubeApi, pod: Object) -> str:
    """Returns the API server's reason for rejecting the pod, or nothing."""
    metadata = pod["template"].get("metadata", {}) | {"generateName": "dynorig-trial-"}
    metadata = {key: metadata[key] for key in ("generateName", "labels", "annotations") if key in metadata}
    body = {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": pod["template"]["spec"]}
    for _ in range(20):
        response = api.request("POST", api.path("pods"), params=_DRY_RUN, body=body)
        refusal = "" if response.is_success else reason(response)
        if not _STARTING.search(refusal):
            break
        pause(0.5)
    return re.sub(r'^\w+ "dynorig-trial-\w*" is (forbidden|invalid): ', "", refusal)


def _quota_problems(api: KubeApi, pods: list[Object]) -> list[str]:
    needed = _peak(pods)
    problems = []
    for quota in api.list_if_allowed(api.path("resourcequotas")) or []:
        spec = quota["spec"]
        if spec.get("scopes") or spec.get("scopeSelector"):
            continue  # It counts only some of the pods.
        for key, hard in spec.get("hard", {}).items():
            amount, allowed = needed[_QUOTA_KEYS.get(key, key)], quantity(hard)
            if allowed is not None and round(amount, 3) > round(allowed, 3):
                problems.append(
                    f"The ResourceQuota {quota['metadata']['name']} allows {key}={hard}, but the pods need"
                    f" {as_quantity(key, amount)} at the same time."
                )
    remedy = (
        "Have the quota raised, or lower serving.workers, serving.cpus, serving.memoryGi, benchmark.cpus,"
        " benchmark.memoryGi or cluster.limitRatio."
    )
    return [*problems, remedy] if problems else []


def _peak(pods: list[Object]) -> Counter[str]:
    """The least that a quota must allow: all lasting pods together, or any one that ends before them."""
    lasting: Counter[str] = Counter()
    passing: Counter[str] = Counter()
    for pod in pods:
        one = pod_amounts(pod["template"]["spec"]) + Counter(pods=1)
        if pod["ends_early"]:
            passing |= one
        else:
            lasting.update({key: amount * pod["replicas"] for key, amount in one.items()})
    return lasting | passing


def _path(api: KubeApi, manifest: Object) -> str:
    return f"/apis/{manifest['apiVersion']}/namespaces/{api.namespace}/{manifest['kind'].lower()}s"


def _belongs_to(stack: str, resource: Object, serving: str) -> bool:
    metadata = resource["metadata"]
    if owner := metadata.get("labels", {}).get(STACK_LABEL):
        return bool(owner == stack)
    # Earlier releases did not label their Deployment and their ConfigMap.
    by_pulumi = any(each["manager"].startswith("pulumi-kubernetes") for each in metadata.get("managedFields", []))
    return by_pulumi and (resource["kind"], metadata["name"]) in {
        ("Deployment", serving),
        ("ConfigMap", f"{serving}-config"),
    }


def _require_acceptance(api: KubeApi, manifest: Object) -> None:
    response = api.request("POST", _path(api, manifest), params=_DRY_RUN, body=manifest)
    # A conflict with the running version is only reported after admission and validation have passed.
    if not response.is_success and response.status_code != 409:
        raise RunError(
            f"The cluster would reject the {manifest['kind']} {manifest['metadata']['name']}: {reason(response)}\n"
            "Correct the setting that it names. `dynorig render` prints the manifest."
        )
